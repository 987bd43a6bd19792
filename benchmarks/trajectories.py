"""How often System 1 names the next tool of a recorded conversation, and how often wrongly."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.arguments import Row, reads, rows_of
from twogear.schemas.system1 import AgentState, CatalogEntry, DecisionOutput, Event
from twogear.settings import read_settings
from twogear.system1.compiler import is_follow_up
from twogear.system1.data.examples import Example
from twogear.system1.encoder.model import load_encoder
from twogear.system1.preflight import Preflight
from twogear.system1.trained import fit_router

_SETS = ("tau_airline", "bfcl_multi_turn")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, required=True, help=f"the folder that holds {' and '.join(_SETS)}"
    )
    parser.add_argument("--split", choices=("val", "test"), default="test")


def steps_of(conversation: Row) -> Iterator[Example]:
    """A row for each move of the agent. A reply is a move with no tool."""
    objective, events = "", list[Event]()
    catalog = [CatalogEntry(name=name) for name in conversation.get("available", ())]
    for event in conversation["events"]:
        kind, tool = event["type"], event.get("tool")
        if kind in ("call", "reply"):
            state = AgentState(
                objective=objective,
                session_id=str(conversation["task"]),
                recent_events=events,
                tool_catalog=catalog,
            )
            yield Example(objective, tool, state=state)
        if kind == "call":
            # One set has no results, so each call stands as a success until a result says otherwise.
            events.append(Event(type="tool_call", name=tool, status="ok", args=event["args"]))
            events.append(Event(type="tool_result", name=tool, status="ok"))
        elif kind == "result":
            status = "error" if event["text"].startswith("Error") else "ok"
            events[-1] = Event(type="tool_result", name=tool, status=status, text=event["text"])
        elif kind == "reply":
            events.append(Event(type="assistant_message", text=event["text"]))
        elif objective:
            events.append(Event(type="user_message", text=event["text"]))
        else:
            objective = event["text"]


def _score(steps: list[tuple[Example, DecisionOutput]]) -> Row:
    taken = [(step, output) for step, output in steps if output.decision == "route"]
    calls = [(step, output) for step, output in steps if step.tool]
    first = sum(bool(output.candidates and output.candidates[0].tool == step.tool) for step, output in calls)
    return {
        "steps": len(steps),
        "calls": len(calls),
        "first_candidate_right": round(first / max(len(calls), 1), 4),
        "taken": len(taken),
        "wrong": (wrong := sum(step.tool != output.tool for step, output in taken)),
        "coverage": round(len(taken) / max(len(steps), 1), 4),
        "error": round(wrong / max(len(taken), 1), 4),
        "flagged": sum(output.reason_code == "instruction_text" for _, output in steps),
    }


def measure(arguments: Namespace) -> dict[str, Any]:
    encoder, found = load_encoder(None, read_settings().cache), {}
    for name in _SETS:
        folder = arguments.data / name
        # The tool alone is measured, so its arguments must not hold it back.
        entries = json.loads((folder / "tools.json").read_text(encoding="utf-8"))
        tools = reads([entry | {"inputSchema": {"type": "object"}} for entry in entries])
        train, rows = (
            [step for conversation in rows_of(folder / f"{split}.jsonl") for step in steps_of(conversation)]
            for split in ("train", arguments.split)
        )
        router = fit_router(encoder, tools, train)
        system1 = Preflight(router)
        steps = [(step, system1.decide(step.state)) for step in rows if step.state]
        found[name] = _score(steps) | {
            "follow_ups": _score([pair for pair in steps if is_follow_up(pair[0])]),
            "model": router.explain(),
        }
    return found
