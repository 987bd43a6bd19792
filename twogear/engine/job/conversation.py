"""What a job adds to its conversation or session, for the jobs after it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from twogear.engine.job import records as r
from twogear.engine.job.encoding import Record
from twogear.engine.job.transcript import Message
from twogear.engine.templates import as_text, excerpt

REMEMBERED_CHARACTERS = 64_000
_CALL_CHARACTERS = 500
_RESULT_CHARACTERS = 2000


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


class Notes:
    """Follows a job's records.

    Text that System 1 had yet to screen, or had quarantined, is not passed on to a planner: a new job must not
    be a way around that. Writes are named, so that none is made twice.
    """

    def __init__(self, started: r.Started) -> None:
        self.said = list(started.task.earlier)
        self._results: list[r.Recalled] = []
        self._screened = 0
        self._unscreened = [with_attachments(started.goal, started.task.files)]
        self._is_external, self._errors = started.external, list[Message]()
        self._calls: dict[int, r.Judged] = {}
        self._question = ""

    def feed(self, record: Record) -> None:
        match record:
            case r.Decided(to="quarantine") | r.Decided(source="code", output="step"):
                pass
            case r.Decided() | r.Answered(kind="quarantine", action="approve"):
                self.said += [Message(role="user", text=excerpt(text)) for text in self._unscreened if text]
                self._unscreened, self._screened = [], len(self._results)
            case r.Judged():
                self._calls[record.step] = record
            case r.CallResult(outcome="ok"):
                known = record.trusted if record.trusted_result is None else record.trusted_result
                # An outside agent has read it all, so any part of it may come back as an argument.
                text = record.excerpt if self._is_external else excerpt(record.excerpt, _RESULT_CHARACTERS)
                call = r.Recalled(
                    tool=record.tool, args=self._calls[record.step].args, trusted=known, excerpt=text
                )
                self._results.append(replace(call, read=record.effect == "read"))
                if record.effect != "read":
                    how = "ran, but not to its end" if record.unfinished else "succeeded"
                    self.said.append(self._on_record(record.step, how))
            case r.CallResult(outcome="failed"):
                self._errors.append(Message(role="assistant", text=record.error))
            case r.Asked(reason="planner_asked"):
                self.said.append(Message(role="assistant", text=record.message or ""))
                self._question = record.item
            case r.Answered() if record.item == self._question:
                self._unscreened.append(record.text)
            case r.Steered():
                self._unscreened.append(record.text)
            case r.Ended():
                self.said = self.at(record).said

    def _on_record(self, step: int, how: str) -> Message:
        call = self._calls[step]
        shown = f"{call.tool}({excerpt(as_text(call.args), _CALL_CHARACTERS)})"
        return Message(role="assistant", text=f"[On record: {shown} {how}.]")

    def at(self, ended: r.Ended) -> r.Remembered:
        results = [replace(each, screened=index < self._screened) for index, each in enumerate(self._results)]
        if self._is_external:  # No user has spoken, and no planner reads on. Only what tools said matters.
            return r.Remembered(said=list(self._errors), results=results)
        said = list(self.said)
        if ended.unresolved_step:
            said.append(self._on_record(ended.unresolved_step, "may or may not have taken effect"))
        closing = ended.output or f"[On record: the job ended as {ended.status} ({ended.stop_reason}).]"
        said.append(Message(role="assistant", text=excerpt(closing)))
        return r.Remembered(said=said, results=results)
