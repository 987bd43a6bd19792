"""`Agent(...)` builds what the file builds."""

from pathlib import Path

import pytest

from twogear import Agent, tool
from twogear.agent import read_agent_name
from twogear.engine.errors import ConfigError
from twogear.system1.data.examples import Example
from twogear.tools.toolbox import Offer


@tool(risk="low", effect="read")
def get_order(order_id: str) -> dict:
    """Look an order up."""
    return {"id": order_id}


def refund(order_id: str) -> dict:
    return {"id": order_id}


def definition(agent: Agent):
    return agent.define([Offer(function.descriptor) for function in agent.functions])


def test_python_and_a_file_give_the_same_definition(tmp_path):
    (tmp_path / "tools.py").write_text(f"from {__name__} import get_order\n")
    (tmp_path / "agent.yaml").write_text(
        "name: shop\npython: [tools.py]\ntools:\n  get_order: {timeout: 5s}\nbudget: {time: 1m}\n"
    )
    built = Agent("shop", tools=[get_order, {"get_order": {"timeout": 5}}], budget={"time": "1m"})
    assert definition(built).version == definition(Agent.load(tmp_path)).version
    assert built.source is None


def test_a_listed_function_is_allowed_whether_or_not_it_is_decorated():
    tools = definition(Agent("shop", tools=[get_order, refund, get_order])).tools
    assert {name: (tool.rules.risk, tool.rules.effect) for name, tool in tools.items()} == {
        "get_order": ("low", "read"),
        "refund": ("medium", "once"),
    }


def test_a_row_in_python_says_all_that_a_row_in_a_file_can():
    row = {"text": "where is it", "after": "get_order", "tool": None, "risk": "high"}
    (example,) = Agent("shop", tools=[get_order], system1={"examples": [row]}).examples()

    assert (example.state.recent_events[0].name, example.risk) == ("get_order", "high")


def test_examples_may_be_rows_or_a_path(tmp_path):
    rows = [{"text": "where is it", "tool": "get_order"}, Example("hello", None)]
    (tmp_path / "rows.csv").write_text("text,tool\nwhere is it,get_order\nhello,\n")
    from_rows = Agent("shop", tools=[get_order], system1={"examples": rows})
    from_path = Agent("shop", tools=[get_order], system1={"examples": Path("rows.csv")}, folder=tmp_path)
    assert from_rows.examples() == from_path.examples() == [Example("where is it", "get_order"), rows[1]]
    assert from_rows.spec.system1.mode == "active"


def test_python_strings_do_not_read_the_environment():
    assert Agent("shop", instructions="${HOME}").spec.instructions == "${HOME}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": {"step": 3}}, r"budget\.step: unknown key\. Did you mean `steps`\?"),
        ({"tools": [3]}, r"tools\[0\]: this is not a tool"),
        ({"tools": [lambda: 1]}, r"tools\[0\]: .* not a named function"),
        ({"tools": [get_order, tool(name="get_order")(refund)]}, r"tools\.get_order: .* offered twice"),
        ({"tools": [tool(name="ask_user")(refund)]}, r"tools\.ask_user: .* Rename the tool"),
        ({"tools": [tool(reply="{{order.id}}")(refund)]}, r"tools\.refund\.reply: .* names nothing"),
        ({"system1": {"examples": [{"text": "hi"}]}}, r"system1\.examples\[0\]: the row names no `tool`"),
        (
            {"tools": [refund], "system1": {"examples": [{"text": "pay", "tool": "refnd"}]}},
            r"system1\.examples\[0\]: .* The nearest is 'refund'",
        ),
    ],
)
def test_a_mistake_names_its_argument(arguments, message):
    with pytest.raises(ConfigError, match=rf"^Agent\('shop'\): {message}"):
        Agent("shop", **arguments)


def test_a_python_file_loads_with_paths_relative_to_itself(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "hello", "tool": null}\n')
    file = tmp_path / "shop.py"
    file.write_text("import twogear\nagent = twogear.Agent('shop', system1={'examples': 'rows.jsonl'})\n")
    agent = Agent.load(file)
    assert (agent.source, agent.folder) == (file.resolve(), tmp_path.resolve())
    assert agent.examples() == [Example("hello", None)]
    assert read_agent_name(file) == "shop"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", r"shop\.py: it defines no agent"),
        ("a, b = Agent('a'), Agent('b')", r"shop\.py: it defines several agents \(a, b\)"),
        ("a = Agent('a', budget={'steps': 0})", r"shop\.py:2: Agent\('a'\): budget\.steps"),
    ],
)
def test_a_python_file_defines_exactly_one_sound_agent(tmp_path, source, message):
    (tmp_path / "shop.py").write_text(f"from twogear import Agent\n{source}\n")
    with pytest.raises(ConfigError, match=message):
        Agent.load(tmp_path / "shop.py")


def test_a_tools_file_loads_from_any_folder_or_its_encoding_is_named(tmp_path):
    (folder := tmp_path / "mes agents" / "店 [1]").mkdir(parents=True)
    (folder / "agent.yaml").write_text("name: shop\npython: [mes outils.py]\n")
    source = 'from twogear import tool\r\n@tool\r\ndef look() -> str:\r\n    "Café."\r\n'

    def described(text, encoding):
        (folder / "mes outils.py").write_bytes(text.encode(encoding))
        return Agent.load(folder).functions[0].descriptor.description

    assert described(source, "utf-8-sig") == described(f"# coding: cp1252\n{source}", "cp1252") == "Café."
    with pytest.raises(ConfigError, match=r"outils\.py: Python cannot read the encoding"):
        described(source, "utf-16")
    with pytest.raises(ConfigError, match=r"outils\.py:4: the byte 0xE9 .* Save it as UTF-8"):
        described(source, "cp1252")
