"""What the next job in a conversation is told of the jobs before it."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from twogear.engine.job import records as r
from twogear.engine.job.encoding import Record
from twogear.engine.job.transcript import Message
from twogear.engine.templates import as_text, excerpt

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
    said: list[Message] = []
    calls: dict[int, str] = {}
    unscreened = question = ""

    def say(text: str) -> None:
        said.append(Message(role="assistant", text=text))

    for record in records:
        match record:
            case r.Started():
                said, unscreened = list(record.task.earlier), with_attachments(record.goal, record.task.files)
            case r.Decided(to="quarantine"):
                pass
            case r.Decided() | r.Answered(kind="quarantine", action="approve") if unscreened:
                said.append(Message(role="user", text=unscreened))
                unscreened = ""
            case r.Judged():
                calls[record.step] = f"{record.tool}({excerpt(as_text(record.args), _CALL_CHARACTERS)})"
            case r.CallResult(outcome="ok") if record.effect != "read":
                how = "ran, but not to its end" if record.unfinished else "succeeded"
                say(f"[On record: {calls[record.step]} {how}.]")
            case r.Asked(reason="planner_asked"):
                say(record.message or "")
                question = record.item
            case r.Answered() if record.item == question:
                unscreened = record.text
            case r.Ended():
                if record.unresolved_step:
                    say(f"[On record: {calls[record.unresolved_step]} may or may not have taken effect.]")
                say(record.output or f"[On record: the job ended as {record.status} ({record.stop_reason}).]")
    return remembered(said)
