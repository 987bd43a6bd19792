"""The Twogear agents of the step benchmark. Their tool is the one that the peers call."""

import inspect
import json
from pathlib import Path
from typing import Any

from benchmarks.peers import ledger

_TOOLS = """

import twogear

@twogear.tool(risk="low", effect="read")
async def look(job: str, number: int) -> int:
    "Look a number up."
    return await _record(job, number)

_record, record = record, twogear.tool(risk="low", effect="once")(record)
"""
WRITE_GOAL = "Record all of the numbers in the ledger"
READ_GOAL = "Look up every entry"
_EXAMPLES = {
    "record_all": [WRITE_GOAL, "Write these numbers down", "Save the figures", "Put the numbers on record"],
    "look_at_all": [READ_GOAL, "What do the entries say?", "Show me each entry", "Look the entries up"],
}
_BUDGET = {"steps": 1000, "tokens": 10**9, "time": "2h"}


def with_playbooks(folder: Path) -> dict[str, Any]:
    """No LLM. System 1 routes each job to a playbook that loops over the numbers in its context."""

    def loop(tool: str, description: str) -> dict[str, Any]:
        args = {"job": "{{context.job}}", "number": "{{item}}"}
        step = {"tool": tool, "for_each": "{{context.numbers}}", "args": args}
        return {"description": description, "steps": [step], "reply": "Done."}

    rows = [json.dumps({"text": text, "tool": tool}) for tool, texts in _EXAMPLES.items() for text in texts]
    (folder / "examples.jsonl").write_text("\n".join(rows), encoding="utf-8")
    return _common("playbooks", folder) | {
        "system1": {"examples": "examples.jsonl", "mode": "active"},
        "playbooks": {"record_all": loop("record", WRITE_GOAL), "look_at_all": loop("look", READ_GOAL)},
        # Routing is not what is measured here, and a wrong route fails the check on the job's effects.
        "policy": {"confidence_floor": {"low": 0.0}},
    }


def with_planner(folder: Path, llm_url: str) -> dict[str, Any]:
    """The LLM chooses every call. System 1 is off, which leaves its inference out."""
    return _common("planner", folder) | {
        "system1": {"mode": "off"},
        "system2": {"model": "scripted", "base_url": llm_url},
        "tools": {"record": {}},
    }


def _common(name: str, folder: Path) -> dict[str, Any]:
    (folder / "tools.py").write_text(inspect.getsource(ledger) + _TOOLS, encoding="utf-8")
    return {"name": name, "python": ["tools.py"], "budget": _BUDGET}
