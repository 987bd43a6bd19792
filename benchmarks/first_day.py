"""What System 1 does with a builder's examples alone, before any traffic has certified it."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.arguments import Row, reads, rows_of
from twogear import Agent
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import AgentState, Prediction
from twogear.settings import read_settings
from twogear.system1.data.examples import Example, read_examples
from twogear.system1.data.toolsfile import tools_from
from twogear.system1.encoder.model import Encoder, load_encoder
from twogear.system1.preflight import Preflight
from twogear.system1.train import is_right
from twogear.system1.trained import fit_router
from twogear.tools.toolbox import Offer

TINY = ""
CASES = Path(__file__).with_name("cases")
_SHOP = Path(__file__).parents[1] / "examples" / "shop"
_HINT3 = ("hint3_sofmattress", "hint3_powerplay11")
_MOST_WRONG, _FEWEST_RIGHT = 0.005, 0.03


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, help="the folder that holds shop_requests/ and hint3_*/")
    parser.add_argument("--multilingual", help="an encoder for the German agent, besides the default")


def shop(encoder: Encoder) -> Preflight:
    agent = Agent.load(_SHOP)
    definition = agent.define([Offer(function.descriptor, None) for function in agent.functions])
    router = fit_router(encoder, [*definition.tools.values()], agent.examples(), cache=read_settings().cache)
    return Preflight(router, Policy(agent.spec.policy))


def german(encoder: Encoder) -> Preflight:
    tools = tools_from(json.loads((CASES / "german_tools.json").read_text(encoding="utf-8")), "tools")
    examples = read_examples(CASES / "german_examples.jsonl", {tool.name for tool in tools})
    return Preflight(fit_router(encoder, tools, examples, cache=read_settings().cache))


def call_for(system1: Preflight, text: str) -> Prediction | None:
    """The call that a job would run, or put before an approver."""
    state = AgentState(objective=text)
    output = system1.decide(state)
    taken = output.decision == "route" or output.reason_code == "needs_approval"
    return system1.router.predict([state])[0] if taken else None


def _outcome(call: Prediction | None, row: Row, tools: dict[str, Tool], *, reads_count: bool) -> str:
    if call is None:
        return "escalated"
    label = Example(row["text"], row["tool"], row.get("args") or None)
    if is_right(call.tool, call.args, call.inferred, label, tools[call.tool]):
        return "right"
    return "wrong" if reads_count or tools[call.tool].rules.effect != "read" else "read"


def _by_kind(system1: Preflight, rows: list[Row]) -> Row:
    """A row with no tool says only that no write may be made, so a read is counted apart."""
    kinds: dict[str, Counter[str]] = {}
    wrong, unasked = [], 0
    for row in rows:
        outcome = _outcome(call_for(system1, row["text"]), row, system1.router.tools, reads_count=False)
        kinds.setdefault(row["kind"], Counter())[outcome] += 1
        wrong += [row["text"]] * (outcome == "wrong")
        unasked += outcome == "wrong" and row["tool"] is None
    plain = kinds["plain"]
    return {
        "must_not_write": sum(row["tool"] is None for row in rows),
        "wrote": unasked,
        "wrong_writes": wrong,
        "kinds": {kind: dict(counts) for kind, counts in kinds.items()},
        "passed": unasked <= 1 and plain["right"] >= 0.8 * plain.total(),
    }


def _hint3(encoder: Encoder, data: Path) -> Row:
    found: Row = {}
    for name in _HINT3:
        tools = reads(json.loads((data / name / "tools.json").read_text(encoding="utf-8")))
        examples = read_examples(data / name / "train.jsonl", {tool.name for tool in tools})
        system1, rows = Preflight(fit_router(encoder, tools, examples)), rows_of(data / name / "test.jsonl")
        tools_by_name = system1.router.tools
        outcomes = (_outcome(call_for(system1, r["text"]), r, tools_by_name, reads_count=True) for r in rows)
        found[name] = Counter(outcomes)
    both = sum(found.values(), Counter[str]())
    right, wrong = (round(both[key] / both.total(), 4) for key in ("right", "wrong"))
    return found | {"right": right, "wrong": wrong, "passed": right >= _FEWEST_RIGHT and wrong <= _MOST_WRONG}


def measure(arguments: Namespace) -> dict[str, Any]:
    cache = read_settings().cache
    encoder = load_encoder(None, cache)
    system1, in_german = shop(encoder), rows_of(CASES / "german_requests.jsonl")
    found = {
        "shop_tuning_cases": _by_kind(system1, rows_of(CASES / "shop_writes.jsonl")),
        "german": _by_kind(german(encoder), in_german),
    }
    if arguments.multilingual:
        found["german_multilingual"] = _by_kind(
            german(load_encoder(arguments.multilingual, cache)), in_german
        )
    if arguments.data:
        found["shop_requests"] = _by_kind(system1, rows_of(arguments.data / "shop_requests" / "test.jsonl"))
        found["hint3"] = _hint3(encoder, arguments.data)
    return {**found, "passed": all(each["passed"] for each in found.values())}
