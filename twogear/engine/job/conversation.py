"""What the next job in a conversation is told of the jobs before it."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from twogear.engine.job.effects import excerpt
from twogear.engine.job.records import Record
from twogear.engine.job.transcript import Message, Task
from twogear.engine.templates import as_text

# Each job stores what it is told, so this bounds a long conversation's growth.
REMEMBERED_CHARACTERS = 64_000
_CALL_CHARACTERS = 500


def remembered(messages: Iterable[Message]) -> list[Message]:
    """The newest that fit, with the roles in turn and the user first, as some providers insist."""
    merged = [
        Message(role=role, text=excerpt("\n\n".join(each["text"] for each in run)))
        for role, run in groupby(messages, lambda message: message["role"])
    ]
    size = sum(len(message["text"]) for message in merged)
    first = 0
    while first < len(merged) and (size > REMEMBERED_CHARACTERS or merged[first]["role"] != "user"):
        size -= len(merged[first]["text"])
        first += 1
    return merged[first:]


def with_attachments(text: str, paths: Sequence[str]) -> str:
    return f"{text}\n\n[Attached, in the workspace: {as_text(list(paths))}]".lstrip() if paths else text


def after(records: Sequence[Record]) -> list[Message]:
    """The conversation once this job has ended.

    Tool results are left out, and so is any text of the user's that System 1 had yet to screen or had
    quarantined: a new job must not be a way around that. Writes are named, so that none is made twice.
    """
    task = Task.of(records[0])
    said, unscreened = list(task.earlier), with_attachments(records[0].content["goal"], task.files)
    args: dict[int, str] = {}
    tools: dict[int, str] = {}
    unfinished: dict[int, bool] = {}
    question = ""

    def say(text: str) -> None:
        said.append(Message(role="assistant", text=text))

    for record in records:
        kind, data, content = record.kind, record.data, record.content
        screened = kind == "decision" and data.get("to") != "quarantine"
        released = kind == "answered" and (data["kind"], data["action"]) == ("quarantine", "approve")
        if unscreened and (screened or released):
            said.append(Message(role="user", text=unscreened))
            unscreened = ""
        if kind == "verdict":
            tools[data["step"]] = data["tool"]
            args[data["step"]] = excerpt(as_text(content["args"]), _CALL_CHARACTERS)
        elif kind == "delegated" and data["event"] == "ended":
            unfinished[data["step"]] = content["status"] != "completed"
        elif kind == "result" and data["outcome"] == "ok" and data["effect"] != "read":
            how = "ran, but not to its end" if unfinished.get(data["step"]) else "succeeded"
            say(f"[On record: {data['tool']}({args[data['step']]}) {how}.]")
        elif kind == "asked" and data["reason"] == "planner_asked":
            say(content["message"])
            question = data["item"]
        elif kind == "answered" and data.get("item") == question:
            unscreened = content.get("text", "")
        elif kind == "ended":
            if step := data["unresolved_step"]:
                say(f"[On record: {tools[step]}({args[step]}) may or may not have taken effect.]")
            ending = f"[On record: the job ended as {data['status']} ({data['stop_reason']}).]"
            say(content["output"] or ending)
    return remembered(said)
