"""A remote harness's output items, in words for people and the planner."""

from itertools import takewhile
from typing import Any

from twogear.engine.effects import excerpt
from twogear.engine.templates import as_text
from twogear.tools.harness import Response

Item = dict[str, Any]

_PROGRESS_CHARACTERS = 2000
# Keeps a talkative harness from filling the audit. The result is complete regardless.
_MOST_REPORTED = 2000


def settled(items: list[Item], *, ended: bool) -> list[Item]:
    """Those that will not change any more."""
    return list(takewhile(lambda item: ended or item.get("status") != "in_progress", items))[:_MOST_REPORTED]


def _parts(item: Item, key: str) -> list[Item]:
    parts = item.get(key)
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []


def _text(item: Item, key: str = "content") -> str:
    return "".join(as_text(part.get("text", "")) for part in _parts(item, key))


def summary(item: Item) -> str:
    match kind := item.get("type"):
        case "message":
            text = _text(item)
        case "reasoning":
            text = _text(item, "summary")
        case "function_call":
            text = f"calls {item.get('name')}({as_text(item.get('arguments', ''))})"
        case "function_call_output":
            text = f"got {as_text(item.get('output', ''))}"
        case "input_request":
            text = f"asks {item.get('prompt')}"
        case _:
            text = str(kind)
    return excerpt(text, _PROGRESS_CHARACTERS)


def prompt(question: Item) -> str:
    options = [f"{option.get('id')} ({option.get('label')})" for option in _parts(question, "options")]
    if not options and question.get("kind") == "confirm":
        options = ["yes", "no"]
    return as_text(question.get("prompt", "")) + (f"\nAnswer one of: {', '.join(options)}" if options else "")


def result(response: Response) -> dict[str, Any]:
    messages = [_text(item) for item in response.output if item.get("type") == "message"]
    reason = (response.error or {}).get("message") or (response.incomplete_details or {}).get("reason")
    outcome = {"status": response.status, "output": messages[-1] if messages else ""}
    return outcome | {"reason": as_text(reason)} if reason else outcome
