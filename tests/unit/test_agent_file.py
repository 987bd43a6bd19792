"""An agent file loads as it was meant, or gets one message with its line, cause and remedy."""

import json
from pathlib import Path
from textwrap import dedent

import pytest

from twogear.agent import Agent, read_agent_name, read_policy
from twogear.engine.errors import ConfigError
from twogear.engine.spec.catalog import Descriptor
from twogear.engine.spec.fields import Pattern
from twogear.tools.toolbox import Offer

TOOLS = '''
from twogear import tool

@tool(risk="low", effect="read", owner="support")
def get_order(order_id: str) -> dict:
    """Look an order up."""
    return {}

@tool(risk="high")
def refund(order_id: str, cents: int = 0) -> dict:
    return {}

def helper() -> None: ...
'''
HEAD = "name: shop\npython: [tools.py]\n"
SECRET = "sk-do-not-print"
BLOCK_ALL = {"policy_id": "strict", "rules": [{"if": "true", "then": "block"}]}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", SECRET)
    monkeypatch.delenv("UNSET", raising=False)
    (tmp_path / "tools.py").write_text(TOOLS)

    def write(text: str, name: str = "agent.yaml") -> Path:
        (tmp_path / name).write_text(dedent(text), encoding="utf-8")
        return tmp_path / name

    return write


def refusal(action, *args) -> str:
    with pytest.raises(ConfigError) as caught:
        action(*args)
    return str(caught.value)


def refund(*lines: str) -> str:
    """An allowlist whose given lines start on line 6 of the file."""
    return "tools:\n  get_order:\n  refund:\n" + "".join(f"    {line}\n" for line in lines)


def check(tool="get_order", args="{order_id: x}", done_if="result.found") -> str:
    return refund("check:", f"  tool: {tool}", f"  args: {args}", f"  done_if: {done_if}")


MISTAKES = [
    (r'instructions: "\U99999999"', 3, "single quotes"),
    ("```", 3, "Markdown fence"),
    ("// the limits\nbudget: {}", 3, "Use `#`"),
    ("instructions:\u00a0Be brief\nbudget: {}", 3, "U+00A0"),
    ("budget:\n\tsteps: 3", 4, "Indent with spaces"),
    ("budget:\n  steps: 3\n\ttokens: 3", 5, "Indent with spaces"),
    ("budget:\n\u00a0\u00a0steps: 3", 4, "U+00A0"),
    ("budget: {steps: 3\ninstructions: x", 3, "bracket is not closed"),
    ('instructions: "open\nbudget: {}', 3, "quote is not closed"),
    ("instructions: Note: be brief", 3, "put quotes around"),
    ("instructions\nbudget: {}", 3, "colon"),
    ("instructions: a\x07", 3, "U+0007"),
    ("instructions: *nowhere", 3, "no anchor"),
    ("instructions: !include x.md", 3, "tags are not supported"),
    ("---\nname: other", 4, "second document"),
    ("name: again", 3, "given twice, first on line 1"),
    ("budgit: {}", 3, "Did you mean `budget`?"),
    ("recipes: {}", 3, "unknown key"),
    ("workspace: [a]", 3, "true or false"),
    ("budget:\n  steps: many", 4, "'many' does not fit here. Write a whole number"),
    ("budget:\n  steps: true", 4, "Write a whole number"),
    ("budget:\n  steps: 0", 4, "at least 1"),
    ("budget:\n  cost_usd: 0,5", 4, "decimal point"),
    ("budget:\n  time: soon", 4, "not a duration"),
    ("budget:\n  time: ${SECRET}", 4, "the value of ${SECRET} is not a duration"),
    ("budget:\n  steps: ${SECRET}", 4, "the value of ${SECRET} does not fit"),
    ("budget: 20", 3, "Write a mapping"),
    ("instructions: ${UNSET}", 3, "UNSET is not set"),
    ("instructions: ${UNSET:?x}", 3, "malformed"),
    ("system1:\n  mode: false", 4, "`active` or `shadow` or `off`"),
    ("system1:\n  examples: absent.jsonl", 4, "there is no file"),
    ("system1:\n  encoder: ./absent", 4, "there is no folder"),
    ("system2:\n  api: chat", 3, "system2.model: this key is required"),
    ("system2:\n  model: m\n  base_url: ${SECRET}", 5, "not a URL"),
    (f"system2: {{model: m, api_key:{SECRET}}}", 3, "lacks a space"),
    ("mcp:\n  bank: {timeout: 3s}", 4, "exactly one of"),
    ("mcp:\n  bank:\n    command: python bank.py", 5, "Write a list"),
    ("policy: absent.yaml", 3, "there is no file"),
    ("policy:\n  rules:\n    - then: block\n      if: tool ==", 6, "not valid CEL"),
    ("policy:\n  rules:\n    - if: 'true'\n      then: deny", 6, "`block`"),
    ("tools: [get_order]", 3, "`name:` for each tool"),
    ("tools:\n  get_ordr:", 4, "Did you mean `get_order`?"),
    ("tools:\n  helper:", 4, "no Python function or MCP server offers"),
    ("tools:\n  ask_user:", 4, "Rename the tool"),
    (refund("risk: hihg"), 6, "`high`"),
    (refund("risk:"), 6, "an empty value"),
    (refund("risk: critical", "approval: none"), 5, "always needs approval"),
    (refund("approval: false"), 6, "`none`"),
    (refund("approval:", "  role: finance", "  expires: never"), 8, "not a duration"),
    (refund("approval: {rol: finance}"), 6, "Did you mean `role`?"),
    (refund("args:", "  order_id: {pattern: 'A-('}"), 7, "not a regular expression"),
    (refund(r'args: {order_id: {pattern: "A-\d+"}}'), 6, "single quotes"),
    (refund(r'args: {order_id: {pattern: "\bA"}}'), 6, "backspace"),
    (refund("args: {order_id: {pattern: ‘A-1’}}"), 6, "curly quotes"),
    (refund("args:", "  order: x"), 7, "Did you mean `order_id`?"),
    (refund("args:", "  order_id: {{context.id}}"), 7, "Put the value in quotes"),
    (refund("args:", "  order_id: '{{result.id}}'"), 7, "Begin it with context"),
    (refund("reply: {{result.id}} is paid"), 6, "Put the value in quotes"),
    (refund("reply: Paid order #{{result.id}}"), 6, "starts a comment"),
    (refund("reply: '{{order.id}}'"), 6, "result or args or context"),
    (refund("reply: '{{result.id}'"), 6, "not closed"),
    (refund("reply: '{{result.items[0]}}'"), 6, "not a dotted path"),
    (refund("reply: '{{args.cent}}'"), 6, "Did you mean `cents`?"),
    (check(tool="get_ordr"), 7, "Did you mean `get_order`?"),
    (check(tool="refund"), 7, "`effect: read`"),
    (check(args="{order_id: '{{result.id}}'}"), 8, "args or context or idempotency_key"),
    (check(args="{order_id: x, extra: y}"), 8, "no parameter 'extra'"),
    (check(args="{}"), 8, "requires the argument 'order_id'"),
    (check(done_if="found"), 9, "not valid CEL"),
]


@pytest.mark.parametrize(("text", "line", "words"), MISTAKES)
def test_a_mistake_gets_one_message_with_its_line_and_no_secret(write, text, line, words):
    path = write(HEAD + text + "\n")
    message = refusal(Agent.load, path)
    assert message.startswith(f"{path}:{line}: ")
    assert words in message
    assert message.endswith(".") and "\n" not in message and SECRET not in message


@pytest.mark.parametrize("text", ["", "# nothing\n", "- a\n", "just words\n", "python: []\n"])
def test_a_file_that_is_no_agent_is_refused(write, text):
    path = write(text)
    assert refusal(Agent.load, path).startswith(f"{path}:1: ")


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 50)),
        "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 50)),
        "a: &a [*a]\n",
        "a: &a {<<: *a}\n",
        "a: " + "[" * 900 + "]" * 900,
    ],
    ids=["aliases", "merges", "loop", "merge loop", "brackets"],
)
def test_a_small_file_cannot_grow_without_bound(write, text):
    message = refusal(Agent.load, write(text))
    assert "too many times" in message or "levels deep" in message


def test_a_folder_holds_one_agent_file(write, tmp_path):
    assert "twogear init" in refusal(Agent.load, tmp_path)
    path = write("name: shop\nworkspace: false\n", "agent.yml")
    assert Agent.load(tmp_path).source == path.resolve()
    write("name: other")
    assert "Keep one" in refusal(Agent.load, tmp_path)


def test_paths_are_relative_to_the_file(write, tmp_path, monkeypatch):
    write('{"text": "where is it", "tool": "get_order"}\n', "examples.jsonl")
    (tmp_path / "model").mkdir()
    write(HEAD + "system1: {examples: examples.jsonl, encoder: model}")
    monkeypatch.chdir(tmp_path.parent)
    agent = Agent.load(tmp_path.name)
    assert agent.spec.system1.encoder == str(tmp_path.resolve() / "model")
    assert [(example.text, example.tool) for example in agent.examples()] == [("where is it", "get_order")]


def test_a_wrong_example_fails_the_load(write):
    examples = write('{"text": "hi", "tool": null}\n{"text": "pay", "tool": "refnd"}\n', "examples.jsonl")
    path = write(HEAD + "system1: {examples: examples.jsonl}")
    assert refusal(Agent.load, path).startswith(f"{examples.resolve()}:2: ")


def test_text_keeps_its_spelling(write):
    spec = Agent.load(
        write("""\
        name: 007
        system1: {mode: off}
        mcp: {bank: {command: [bank, 08080], env: {VERSION: 1.10, DEBUG: true, SINCE: 2024-01-02}}}
        """)
    ).spec
    assert (spec.name, spec.system1.mode, spec.mcp["bank"].command) == ("007", "off", ["bank", "08080"])
    assert spec.mcp["bank"].env == {"VERSION": "1.10", "DEBUG": "true", "SINCE": "2024-01-02"}


def test_tabs_are_allowed_where_they_do_not_indent(write):
    spec = Agent.load(write("name:\tshop\t# ours\n\t\nbudget:\t\n  steps: 3\t\n")).spec
    assert (spec.name, spec.budget.steps) == ("shop", 3)


def test_anchors_and_merges_share_rules(write):
    text = "tools:\n  get_order: &base {args: {order_id: {pattern: A}}, retries: 1}\n"
    rules = Agent.load(write(HEAD + text + "  refund: {retries: 0, <<: *base}\n")).spec.tools["refund"]
    assert (rules.args, rules.retries) == ({"order_id": Pattern(pattern="A")}, 0)


def test_variables_fill_values_and_cannot_add_yaml(write, monkeypatch):
    monkeypatch.setenv("STEPS", "7")
    monkeypatch.setenv("WORDS", "hi\nbudget: {steps: 99} ${SECRET}")
    spec = Agent.load(
        write("""\
        name: ${UNSET:-shop}  # ${UNSET}
        instructions: ${WORDS} $${UNSET} ${{result.total}}
        budget: {steps: ${STEPS}, time: ${UNSET:-2m}}
        """)
    ).spec
    assert (spec.name, spec.budget.steps, spec.budget.time) == ("shop", 7, 120)
    assert spec.instructions == "hi\nbudget: {steps: 99} ${SECRET} ${UNSET} ${{result.total}}"


def test_there_is_a_planner_only_once_a_model_is_named(write, monkeypatch):
    path = write("name: a\nsystem2:\n  model: ${UNSET:-}\n  api_key: ${KEY}\n  base_url: ${URL:-}\n")
    monkeypatch.delenv("KEY", raising=False)
    monkeypatch.delenv("URL", raising=False)
    assert not Agent.load(path).define([]).has_planner
    monkeypatch.setenv("UNSET", "some-model")
    monkeypatch.setenv("KEY", SECRET)
    agent = Agent.load(path)
    assert agent.define([]).has_planner
    assert (agent.spec.system2.api_key, agent.spec.system2.base_url) == (SECRET, None)
    assert SECRET not in repr(agent) + repr(agent.spec) + agent.define([]).model_dump_json()


@pytest.mark.parametrize(
    ("tools", "allowed"),
    [("", ["get_order", "refund"]), ("tools:\n  refund:\n", ["refund"]), ("tools:\n", []), ("tools: {}", [])],
)
def test_a_tools_key_is_the_whole_allowlist(write, tools, allowed):
    agent = Agent.load(write(HEAD + tools))
    assert [function.descriptor.name for function in agent.functions] == allowed
    assert list(agent.define([Offer(function.descriptor) for function in agent.functions]).tools) == allowed


def test_the_files_keys_override_the_decorators(write):
    rules = Agent.load(write(HEAD + "tools:\n  get_order: {risk: medium}\n")).spec.tools["get_order"]
    assert (rules.risk, rules.effect, rules.owner) == ("medium", "read", "support")


SERVERS = "name: a\nmcp:\n  bank: {command: [bank], timeout: 5s}\n  mail: {command: [mail]}\n"


def offer(name: str, server: str = "bank", **schema) -> Offer:
    return Offer(Descriptor(name=name, input_schema={"type": "object", **schema}), server)


def test_a_servers_tools_are_allowed_only_by_listing(write):
    offers = [offer("pay"), offer("close"), offer("search"), offer("search", "mail")]
    assert Agent.load(write(SERVERS)).define(offers).tools == {}
    tools = Agent.load(write(SERVERS + "tools:\n  pay:\n  close: {timeout: 1s}\n")).define(offers).tools
    assert {name: (tool.server, tool.timeout) for name, tool in tools.items()} == {
        "pay": ("bank", 5),
        "close": ("bank", 1),
    }


@pytest.mark.parametrize(
    ("offers", "line", "words"),
    [
        ([offer("pays")], 6, "Did you mean `pays`?"),
        ([offer("pay"), offer("pay", "mail")], 6, "offered twice"),
        ([offer("pay", properties={"cents": {"type": "money"}})], 6, "schema is unusable"),
        ([offer("pay", properties={"cent": {}})], 7, "Did you mean `cent`?"),
    ],
)
def test_a_mismatch_with_a_server_is_reported_at_its_line(write, offers, line, words):
    path = write(SERVERS + "tools:\n  pay:\n    args: {cents: 5}\n")
    message = refusal(Agent.load(path).define, offers)
    assert message.startswith(f"{path}:{line}: ") and words in message


def test_a_policy_reads_the_same_inline_or_from_a_file(write):
    inline = Agent.load(write(f"name: a\npolicy: {json.dumps(BLOCK_ALL)}")).spec.policy
    file = write(json.dumps(BLOCK_ALL, indent="\t"), "policy.json")
    assert inline.rules[0].then == "block"
    assert inline == read_policy(file) == Agent.load(write("name: a\npolicy: policy.json")).spec.policy


def test_a_mistake_in_a_policy_file_names_that_file(write):
    file = write("rules:\n  - if: tol == 'refund'\n    then: block\n", "policy.yaml")
    assert refusal(Agent.load, write("name: a\npolicy: policy.yaml")).startswith(f"{file.resolve()}:2: ")


def test_the_name_and_policy_need_neither_tools_nor_other_variables(write, tmp_path):
    write("raise RuntimeError('imported')", "tools.py")
    write(HEAD + f"system2: {{model: ${{UNSET}}}}\npolicy: {json.dumps(BLOCK_ALL)}")
    assert (read_agent_name(tmp_path), read_policy(tmp_path).policy_id) == ("shop", "strict")


@pytest.mark.parametrize("text", ["name: a\npolcy: {rules: []}", "rule: []", "", "name: a\nrules: []"])
def test_a_wrong_file_never_passes_for_a_policy_with_no_rules(write, text):
    with pytest.raises(ConfigError):
        read_policy(write(text))
