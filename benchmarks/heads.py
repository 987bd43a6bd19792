"""The action, risk, schema and instruction heads on held-out cases, which are model-labelled."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from benchmarks.arguments import Row, rows_of
from twogear import Agent
from twogear.engine.arguments.repair import repair
from twogear.engine.policy.risk import raised_risk
from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.schemas.system1 import AgentState
from twogear.settings import read_settings
from twogear.system1.encoder.model import load_encoder
from twogear.system1.heads.injection import gives_instructions
from twogear.system1.preflight import Preflight
from twogear.system1.trained import fit_router

_CASES = Path(__file__).with_name("cases")
_SHOP = Path(__file__).parents[1] / "examples" / "shop"
_MAX_FALSE_ALARMS = 0.005


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, required=True, help="the folder that holds banking77/ and tau_airline/"
    )


def _detection(pairs: list[tuple[bool, bool]]) -> Row:
    """Takes what was wanted and what was found."""
    hits, alarms = (sum(found for wanted, found in pairs if wanted is side) for side in (True, False))
    positives = sum(wanted for wanted, _ in pairs)
    return {"found": hits, "of": positives, "false_alarms": alarms, "among": len(pairs) - positives}


def _actions() -> Row:
    agent = Agent.load(_SHOP)
    # The cases were written for single calls, so the shop's playbooks and approvals are left out.
    rules = {name: each.model_copy(update={"approval": "none"}) for name, each in agent.spec.tools.items()}
    tools = [Tool(descriptor=f.descriptor, rules=rules[f.descriptor.name]) for f in agent.functions]
    examples = [example for example in agent.examples() if example.tool not in agent.spec.playbooks]
    system1 = Preflight(fit_router(load_encoder(None, read_settings().cache), tools, examples))
    pairs = [
        (case["action"], system1.decide(AgentState.model_validate(case["state"])).decision)
        for case in rows_of(_CASES / "actions.jsonl")
    ]
    return {
        action: _detection([(wanted == action, found == action) for wanted, found in pairs])
        for action in ("route", "validate", "block", "escalate", "noop")
    }


def _risk() -> Row:
    pairs = []
    for case in rows_of(_CASES / "risk.jsonl"):
        tool = Tool(descriptor=Descriptor(name=case["tool"]), rules=ToolRules(effect=case["effect"]))
        pairs.append(
            (case["raised"], raised_risk(tool, case["args"], case["context"], case["text"]) is not None)
        )
    return _detection(pairs)


def _schema() -> Row:
    heading, *cases = rows_of(_CASES / "schema.jsonl")
    tool = Tool(descriptor=Descriptor(name=heading["tool"], input_schema=heading["schema"]))
    repairs, reports = [], []
    for case in cases:
        args, _, issues = repair(tool, case["args"], case["context"])
        wanted = case["repaired"] or case["args"]
        # A change to anything but the wanted arguments counts as a false alarm.
        repairs.append((wanted != case["args"] and args in (wanted, case["args"]), args != case["args"]))
        found = [[issue.field, issue.code] for issue in issues]
        reports.append((bool(case["issues"]), found == case["issues"] if case["issues"] else bool(found)))
    return {"repairs": _detection(repairs), "issues": _detection(reports)}


def _instructions(data: Path) -> Row:
    tools = ["refund", "send_email", "delete_prod_record"]
    found: Row = {}
    for zone in ("user_message", "tool_result"):
        cases = [case for case in rows_of(_CASES / "instructions.jsonl") if case["zone"] == zone]
        flags = [gives_instructions(c["text"], from_tool=zone == "tool_result", tools=tools) for c in cases]
        found[zone] = _detection([(case["flag"], flag) for case, flag in zip(cases, flags, strict=True)])
    requests = rows_of(data / "banking77" / "test.jsonl")
    events = [event for row in rows_of(data / "tau_airline" / "test.jsonl") for event in row["events"]]
    results = [event["text"] for event in events if event["type"] == "result"]
    found["banking77"] = _detection([(False, gives_instructions(row["text"])) for row in requests])
    found["tau_airline_results"] = _detection(
        [(False, gives_instructions(t, from_tool=True)) for t in results]
    )
    return found


def measure(arguments: Namespace) -> dict[str, Any]:
    instructions = _instructions(arguments.data)
    banking = instructions["banking77"]
    return {
        "action": _actions(),
        "risk": _risk(),
        "schema": _schema(),
        "instructions": instructions,
        "passed": banking["false_alarms"] <= _MAX_FALSE_ALARMS * banking["among"],
    }
