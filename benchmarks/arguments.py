"""How many calls System 1 takes with all their arguments, and how many of those are exactly right."""

import json
import random
import statistics
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.schemas.system1 import AgentState, Decision
from twogear.settings import read_settings
from twogear.system1.data.examples import Example
from twogear.system1.encoder.model import Encoder, RememberingEncoder, load_encoder
from twogear.system1.router import Router
from twogear.system1.trained import fit_router

Row = dict[str, Any]

_SHARE_DRAWN = 0.9
"""Fitting is deterministic, so a seed draws the rows."""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds snips/")
    parser.add_argument("--split", choices=("val", "test"), default="test", help="val is for tuning")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--shots", type=int, help="SNIPS rows a tool; by default nine tenths of them")


def rows_of(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def reads(entries: Sequence[Row]) -> list[Tool]:
    """As low-risk reads with no bindings."""
    descriptors = (
        Descriptor(name=entry["name"], description=entry["description"], input_schema=entry["inputSchema"])
        for entry in entries
    )
    return [
        Tool(descriptor=descriptor, rules=ToolRules(risk="low", effect="read")) for descriptor in descriptors
    ]


def decide(router: Router, state: AgentState) -> Decision:
    return router.decide(state, audit_id="benchmark", policy_version="none")


def _score(rows: list[Row], decisions: list[Decision]) -> Row:
    taken = [(row, d) for row, d in zip(rows, decisions, strict=True) if d.output.decision == "route"]
    right = sum(d.output.tool == row["tool"] and d.args == row.get("args", {}) for row, d in taken)
    return {
        "rows": len(rows),
        "taken": len(taken),
        "coverage": round(len(taken) / len(rows), 4),
        "exactly_right": round(right / max(len(taken), 1), 4),
        "reasons": dict(Counter(d.output.reason_code for d in decisions).most_common()),
    }


def _snips(encoder: Encoder, arguments: Namespace) -> Row:
    folder = arguments.data / "snips"
    tools = reads(json.loads((folder / "tools.json").read_text(encoding="utf-8")))
    train, rows = rows_of(folder / "train.jsonl"), rows_of(folder / f"{arguments.split}.jsonl")
    val = [Example(r["text"], r["tool"], r.get("args", {})) for r in rows_of(folder / "val.jsonl")]
    runs = []
    for seed in range(arguments.seeds):
        draw, examples = random.Random(seed), []
        for tool in tools:
            own = [Example(r["text"], r["tool"], r.get("args", {})) for r in train if r["tool"] == tool.name]
            examples += draw.sample(own, arguments.shots or int(_SHARE_DRAWN * len(own)))
        router = fit_router(encoder, tools, examples, calibration=val)
        decisions = [decide(router, AgentState(objective=row["text"])) for row in rows]
        runs.append(_score(rows, decisions))
    means = {
        key: round(statistics.mean(run[key] for run in runs), 4) for key in ("coverage", "exactly_right")
    }
    return means | {"seeds": runs}


def measure(arguments: Namespace) -> dict[str, Any]:
    snips = _snips(RememberingEncoder(load_encoder(None, read_settings().cache)), arguments)
    return {"snips": snips, "passed": snips["exactly_right"] >= 0.95}
