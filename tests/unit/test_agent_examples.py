"""The agents that ship do what their READMEs say, with the real encoder and the real MCP servers."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from twogear import Agent, AgentState, Context, ToolError
from twogear.cli.init import write_starter
from twogear.engine.errors import ConfigError
from twogear.engine.policy.gate import Proposal, Tenant, judge
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.catalog import Definition
from twogear.engine.templates import render
from twogear.settings import read_settings
from twogear.system1.encoder.model import load_encoder
from twogear.system1.router import Router
from twogear.system1.trained import fit_router
from twogear.tools.toolbox import Toolbox

EXAMPLES = Path(__file__).parents[2] / "examples"
CONTEXT = {"repo": "/srv/repo"}
ORDER = {"order_id": "A-1042"}
REPO = {"repo_path": "/srv/repo"}


@pytest.fixture(scope="module")
async def fitted(tmp_path_factory) -> dict[str, tuple[Definition, Policy, Router]]:
    starter = tmp_path_factory.mktemp("starter")
    write_starter(starter)
    encoder, found = load_encoder(None, read_settings().cache), {}
    for name, folder in {"shop": EXAMPLES / "shop", "git": EXAMPLES / "git", "starter": starter}.items():
        agent = Agent.load(folder)
        async with Toolbox(agent.functions, agent.spec.mcp, agent.folder) as toolbox:
            definition = agent.define(toolbox.offered())
        tools, max_error = list(definition.tools.values()), agent.spec.system1.max_error
        router = fit_router(encoder, tools, agent.examples(), max_error=max_error, cache=None)
        found[name] = definition, Policy(agent.spec.policy), router
    return found


def first_step(definition: Definition, policy: Policy, router: Router, goal: str):
    decision = router.decide(AgentState(objective=goal, context=CONTEXT), audit_id="a", policy_version="p")
    output = decision.output
    if output.tool is None:
        return "escalate", None, {}
    tool = definition.tools[output.tool]
    proposal = Proposal(
        tool,
        decision.args,
        decision.origin,
        "system1",
        output.confidence,
        decision.certified,
        decision.assurance,
        decision.risk,
        goal,
    )
    verdict = judge(proposal, policy, Tenant("default"), CONTEXT)
    return verdict.outcome, output.tool, decision.args


@pytest.mark.parametrize(
    ("agent", "goal", "outcome", "tool", "args"),
    [
        ("starter", "Where is order A-1042?", "allow", "get_order", ORDER),
        ("starter", "Refund order A-1042", "approval", "refund", ORDER),
        ("shop", "Where is order A-1042?", "allow", "get_order", ORDER),
        ("shop", "Is SKU-200 in stock?", "allow", "check_stock", {"sku": "SKU-200"}),
        ("shop", "Refund order A-1042", "approval", "refund", ORDER),
        ("shop", "I want a refund for order A-1042", "approval", "refund", ORDER),
        ("shop", "Refund 500 cents of order A-1042", "approval", "refund", ORDER | {"cents": 500}),
        ("shop", "Please refund my espresso machine", "allow", "return_item", {}),
        ("git", "show the recent commits", "allow", "git_log", REPO),
        (
            "git",
            "What time is it in Europe/Lisbon?",
            "allow",
            "get_current_time",
            {"timezone": "Europe/Lisbon"},
        ),
        (
            "git",
            'Commit the staged changes with message "Hi"',
            "approval",
            "git_commit",
            REPO | {"message": "Hi"},
        ),
    ],
)
def test_a_routine_request_needs_no_llm(fitted, agent, goal, outcome, tool, args):
    assert first_step(*fitted[agent], goal) == (outcome, tool, args)


@pytest.mark.parametrize(
    "goal",
    [
        "Do you deliver to Iceland?",
        "Do not refund order A-1042",
        "Refund $5 of A-1042",
        "Refund half of A-1042",
    ],
)
@pytest.mark.parametrize("agent", ["shop", "starter"])
def test_a_shop_escalates_what_it_would_get_wrong(fitted, agent, goal):
    assert first_step(*fitted[agent], goal)[0] == "escalate"


def test_examples_alone_certify_nothing(fitted):
    assert not fitted["shop"][2].certified


@pytest.mark.parametrize("origin", ["user", "untrusted", "generated"])
def test_only_the_caller_chooses_the_repository(fitted, origin):
    definition, policy, _ = fitted["git"]
    proposal = Proposal(
        definition.tools["git_log"], {"repo_path": "/other"}, {"repo_path": origin}, "system2"
    )
    verdict = judge(proposal, policy, Tenant("default"), CONTEXT)
    assert (verdict.outcome, verdict.reason) == ("block", "policy_rule")


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_DB", str(tmp_path / "shop.db"))
    return {tool.descriptor.name: tool.function for tool in Agent.load(EXAMPLES / "shop").functions}


def keyed(key: str) -> Context:
    return Context(job_id="job", tenant="default", idempotency_key=key)


CALLER = {"context": keyed("k")}


@pytest.mark.parametrize(
    ("tool", "args", "words"),
    [
        ("get_order", ORDER | CALLER, "Order A-1042 is delivered."),
        (
            "list_orders",
            {"email": "Customer2@example.com"} | CALLER,
            "A-1044 (processing), A-1045 (delivered)",
        ),
        ("check_stock", {"sku": "sku-200"}, "costs $54.00. In stock: 12."),
        ("gift_card_balance", {"code": "GC-7001"}, "has $25.00 left"),
        ("find_refund", ORDER | CALLER, "$0.00 has been refunded"),
        ("send_invoice", ORDER | CALLER, "customer1@example.com"),
        (
            "change_address",
            {"order_id": "A-1044", "address": "5 Sample Road"} | CALLER,
            "delivered to 5 Sample Road.",
        ),
        ("cancel_order", {"order_id": "A-1044"} | CALLER, "Order A-1044 is cancelled."),
        ("refund", ORDER | CALLER, "Refunded $19.00 for order A-1042."),
    ],
)
def test_each_shop_tool_fills_its_reply(shop, tool, args, words):
    reply = Agent.load(EXAMPLES / "shop").spec.tools[tool].reply
    assert words in render(reply, {"result": shop[tool](**args), "args": args})


def test_every_payment_shows_even_when_a_new_shop_is_used_from_many_threads(shop, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: shop["refund"]("A-1042", keyed("same")), range(8)))
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        assert db.execute("SELECT order_id, cents FROM refunds").fetchall() == [("A-1042", 1900)] * 8


def test_the_refunds_check_does_not_take_an_earlier_payment_for_its_own(shop):
    shop["refund"]("A-1042", keyed("earlier"), cents=500)
    assert shop["find_refund"]("A-1042", keyed("k"), "earlier")["found"]
    assert not shop["find_refund"]("A-1042", keyed("k"), "this one")["found"]


def test_a_retry_ships_nothing_twice_and_an_order_is_replaced_once(shop):
    for tool in ("copy_order", "book_free_shipment"):
        assert shop[tool]("A-1042", keyed(tool))["id"] == shop[tool]("A-1042", keyed(tool))["id"]
    with pytest.raises(ToolError, match="already been replaced"):
        shop["book_free_shipment"]("A-1042", keyed("later"))
    assert shop["check_stock"]("SKU-100")["in_stock"] == 136
    shop["refund"]("A-1045", keyed("paid"))
    with pytest.raises(ToolError, match="has been refunded"):
        shop["book_free_shipment"]("A-1045", keyed("both"))


def test_a_refused_refund_pays_nothing(shop):
    with pytest.raises(ToolError, match=r"cost only \$19\.00"):
        shop["refund"]("A-1042", keyed("k"), cents=1901)
    assert not shop["find_refund"]("A-1042", keyed("k"))["found"]


def test_the_starter_pays_a_refund_once(tmp_path):
    write_starter(tmp_path / "new" / "shop")
    tools = {tool.descriptor.name: tool.function for tool in Agent.load(tmp_path / "new" / "shop").functions}
    assert not tools["find_refund"]("A-1042")["found"]
    assert tools["refund"]("A-1042")["amount"] == tools["find_refund"]("A-1042")["amount"] == "$19.00"
    with pytest.raises(ToolError, match="already been refunded"):
        tools["refund"]("A-1042")


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "tools.py").write_text("mine")
    with pytest.raises(ConfigError, match=r"tools\.py exists already"):
        write_starter(tmp_path)
    with pytest.raises(ConfigError, match="not a folder"):
        write_starter(tmp_path / "tools.py")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("tools.py", "mine")]
