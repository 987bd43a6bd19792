"""Inbox items as input requests, and their answers as the inbox's."""

import json
from collections.abc import Sequence
from typing import Any

from twogear.api.refusals import Refused
from twogear.api.uhp import ids
from twogear.engine.answers import Action, Answer
from twogear.engine.conversation import with_attachments
from twogear.engine.records import ItemKind

# Each option's id, with its action and label. The other kinds are answered with text.
_OPTIONS: dict[ItemKind, dict[str, tuple[Action, str]]] = {
    "approval": {"yes": ("approve", "Approve"), "no": ("reject", "Reject")},
    "quarantine": {"yes": ("approve", "Release"), "no": ("reject", "Stop the task")},
    "unknown_outcome": {
        "done": ("done", "It took effect"),
        "retry": ("retry", "It did not: send it again"),
        "failed": ("failed", "It did not: go on without it"),
    },
}


def _prompt(data: dict[str, Any], content: dict[str, Any]) -> str:
    # As ASCII, so that no character in an argument can hide or reorder what is being approved.
    call, message = f"{data.get('tool')}({json.dumps(content.get('args'))})", content.get("message") or ""
    match data["kind"]:
        case "approval":
            role = f" It takes the role {data['role']}." if data["role"] else ""
            return f"Approve {call}? It waits because {message}.{role}"
        case "unknown_outcome":
            return f"Did {call} take effect? {message}"
        case "quarantine":
            return f"Release this task from quarantine?\n{message}"
        case "escalation":
            return f"A person must take this task over ({data['reason']}). What is its final answer? {message}".strip()
    return str(message)


def input_request(data: dict[str, Any], content: dict[str, Any]) -> dict[str, Any]:
    """The output item for an `asked` record."""
    options = _OPTIONS.get(data["kind"], {})
    about = {"item": data["item"], "kind": data["kind"], "role": data["role"]}
    item: dict[str, Any] = {
        "id": ids.input_request(data["item"]),
        "type": "input_request",
        "kind": "confirm" if "yes" in options else "choice" if options else "free_text",
        "prompt": _prompt(data, content),
        "twogear": about | {"tool": data.get("tool"), "args": content.get("args")},
    }
    if options:
        item["options"] = [{"id": option, "label": label} for option, (_, label) in options.items()]
    return item if data["expires_at"] is None else item | {"expires_at": int(data["expires_at"])}


def as_answer(kind: ItemKind, given: str, text: str, files: Sequence[str]) -> Answer:
    """`text` and `files` are whatever was sent along with the answer."""
    options, remark = _OPTIONS.get(kind), with_attachments(text, files)
    if options is None and given.strip():
        return Answer("answer", text=f"{given}\n\n{remark}" if remark else given)
    remedy = f"Answer with one of: {', '.join(options)}" if options else "Answer with some text"
    if options and given in options:
        action = options[given][0]
        # The call that is released may read them, and nobody else would have seen that change.
        if not (files and action in ("approve", "retry")):
            return Answer(action, reason=remark or None)
        remedy = "It would release the call as it was shown, so send it without files"
    raise Refused(
        422,
        "input_response_invalid",
        f"This answer does not fit. {remedy}. The request still waits.",
        param="input",
    )
