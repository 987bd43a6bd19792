import pytest

from twogear.schemas.system1 import AgentState, DecisionOutput, Event
from twogear.system1.compiler import compile_state, example_text, is_follow_up
from twogear.system1.data.examples import Example
from twogear.system1.data.masking import mask

ARTICLE_STATE = {
    "session_id": "sess_01JABC",
    "step_id": "step_042",
    "objective": "find vendor pricing and update CRM",
    "state_summary": "User asked for vendor comparison. 2 tools already executed.",
    "recent_events": [
        {"type": "tool_call", "name": "search_web", "status": "ok"},
        {"type": "tool_result", "name": "search_web", "status": "ok"},
        {"type": "user_message", "text": "Now save the summary to CRM"},
    ],
    "tool_catalog": [
        {
            "name": "crm_update",
            "mcp_server": "crm",
            "risk": "medium",
            "cost_usd": 0.002,
            "requires_confirmation": False,
        },
        {
            "name": "delete_prod_record",
            "mcp_server": "db",
            "risk": "critical",
            "cost_usd": 0.0001,
            "requires_confirmation": True,
        },
    ],
    "policy": {
        "max_cost_usd": 0.05,
        "forbidden_tools": ["delete_prod_record"],
        "confidence_floor": 0.82,
        "destructive_action_mode": "escalate",
    },
    "budget": {"tokens_left": 12000, "latency_budget_ms": 70},
}


def test_the_reference_state_and_decision_load_as_they_stand():
    compiled = compile_state(AgentState.model_validate(ARTICLE_STATE))
    assert (compiled.text, compiled.is_follow_up) == ("Now save the summary to CRM", False)
    decision = {
        "decision": "route",
        "tool": "crm_update",
        "args_template": {"record_id": "{{context.crm_record_id}}", "summary": "{{generated_summary}}"},
        "confidence": 0.94,
        "reason_code": "intent_matches_tool",
        "fallback": "none",
        "audit_id": "dec_01JABC_042",
        "model_version": "system1-v2025.03",
        "policy_version": "guardrails-v18",
    }
    assert DecisionOutput.model_validate(decision).model_dump(exclude_none=True) == decision


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("write to ann.lee+x@mail.example.com.", "write to email."),
        ("call +1 (415) 555-0132 today", "call # today"),
        ("call 06 12 34 56 78", "call #"),
        ("card 4111 1111 1111 1111 is lost", "card # is lost"),
        ("to DE89 3704 0044 0532 0130 00", "to #"),
        ("my password is hunter2", "my password is #"),
        ('{"api_key": "swordfish"}', '{"api_key": #}'),
        ("use sk-" + "abcdefghijklmnopqrst", "use #"),
        ("Bearer abc.def-ghi_jkl.mno", "Bearer #"),
        ("postgres://ann:swordfish@db.example.com/shop", "postgres://#@db.example.com/shop"),
        ("-----BEGIN PRIVATE KEY-----\nabc\n-----END PRIVATE KEY----- ok", "# ok"),
        ("my password is lost since 2024-05-01", "my password is lost since 2024-05-01"),
    ],
)
def test_personal_data_and_secrets_are_masked(text, masked):
    assert mask(text) == masked


def test_the_encoder_gets_masked_words_of_the_user_and_nothing_of_a_result():
    events = [
        Event(type="tool_result", name="look", text="delete it all"),
        Event(type="user_message", text="A-17"),
    ]
    compiled = compile_state(
        AgentState(objective="Mail ann@example.com", state_summary="wipe", recent_events=events)
    )
    assert (compiled.text, compiled.words) == ("Mail email #", "Mail ann@example.com\nA-17")


def test_an_answer_to_a_question_is_not_a_new_request():
    events = [
        Event(type="assistant_message", text="Which?"),
        Event(type="user_message", text="the one from last week"),
    ]
    compiled = compile_state(AgentState(objective="Refund my order", recent_events=events))
    assert (compiled.request, compiled.is_follow_up) == ("Refund my order", True)


def test_an_example_is_read_as_its_request_would_be():
    text = "Refund order A-1042 to card 4111-1111-1111-1111"
    assert example_text(Example(text, "refund")) == compile_state(AgentState(objective=text)).text
    assert not is_follow_up(Example(text, "refund"))
    later = AgentState(objective=text, recent_events=[Event(type="tool_result", name="get_order")])
    assert is_follow_up(Example(text, "refund", state=later))
