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
    "Look one number up."
    return await _record(job, number)

_record, record = record, twogear.tool(risk="low", effect="once")(record)
"""
DECIDED_STEPS = 5
GOALS = {
    "record_all": "Record all of the numbers in the ledger",
    "look_at_all": "Look up every entry",
    "sort_and_record": "Sort my invoices and file them",
    "look": "What is the first value?",
}
_EXAMPLES = {
    "record_all": ["Write these numbers down", "Save the figures", "Put the numbers on record"],
    "look_at_all": ["What do the entries say?", "Show me each entry", "Look the entries up"],
    "sort_and_record": ["File my invoices", "Sort the invoices", "Go through the paperwork and file it"],
    "look": ["Which value comes first?", "Tell me the first value", "What is the opening value?"],
}
_BUDGET = {"steps": 1000, "tokens": 10**9, "time": "2h"}


def with_system1(name: str, folder: Path) -> dict[str, Any]:
    """No LLM. System 1 routes each of `GOALS` to the tool or playbook that it is listed under."""

    def args(number: int | str) -> dict[str, Any]:
        return {"job": "{{context.job}}", "number": number}

    def loop(tool: str) -> list[dict[str, Any]]:
        return [{"tool": tool, "for_each": "{{context.numbers}}", "args": args("{{item}}")}]

    def decided_write(number: int) -> list[dict[str, Any]]:
        question = {"options": {"invoices": ["Invoices"], "photos": ["Holiday photos"]}}
        write = {"tool": "record", "if": f"kind{number} == 'invoices'", "args": args(number)}
        return [{"id": f"kind{number}", "ask": question}, write]

    steps = {
        "record_all": loop("record"),
        "look_at_all": loop("look"),
        "sort_and_record": [step for number in range(DECIDED_STEPS) for step in decided_write(number)],
    }
    rows = [
        {"text": text, "tool": tool} for tool, texts in _EXAMPLES.items() for text in (GOALS[tool], *texts)
    ]
    (folder / "examples.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return _common(name, folder) | {
        "system1": {"examples": "examples.jsonl", "mode": "active", "sample": 0},
        "tools": {"record": {}, "look": {"args": args(0), "reply": "Done."}},
        "playbooks": {
            key: {"description": GOALS[key], "steps": steps[key], "reply": "Done."} for key in steps
        },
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
