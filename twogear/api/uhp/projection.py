"""A stretch of a job's records as a response, and as its events.

It reads only what is stored, so every API process gives the same events the same numbers, now and later.
"""

from dataclasses import dataclass
from typing import Any

from twogear.api.uhp import ids
from twogear.api.uhp.inputs import input_request
from twogear.engine.audit.chain import Link
from twogear.engine.canonical import dumps
from twogear.engine.job import records as r
from twogear.engine.limits import WRITTEN
from twogear.store.responses import Stretch

Json = dict[str, Any]

_REASONS = {"budget_steps": "max_steps", "budget_time": "timeout"}
_TERMINAL_EVENTS = {
    "completed": "completed",
    "incomplete": "incomplete",
    "failed": "failed",
    "cancelled": "failed",
}


@dataclass
class _Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cost_usd: float = 0.0
    estimated: bool = False
    unpriced: bool = False

    def add(self, record: r.Metered) -> None:
        if not isinstance(
            record, r.LlmFailed
        ):  # Its tokens are a reservation that the budget is charged, not a count.
            self.total_tokens += record.tokens
        self.input_tokens += record.input_tokens
        self.output_tokens += record.output_tokens
        self.cost_usd += record.cost_usd
        self.estimated |= record.usage_estimated
        self.unpriced |= record.unpriced_tokens > 0

    def view(self) -> Json | None:
        if self.estimated:
            return None
        return {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "total_tokens": self.total_tokens,
            "cost_usd": None if self.unpriced else round(self.cost_usd, 9),
        }


class Projection:
    def __init__(self, stretch: Stretch, base_url: str) -> None:
        self.stretch, self.id = stretch, ids.response(stretch.job.uid, stretch.seq)
        self.next_seq, self.status = stretch.seq, "in_progress"
        self.output: list[Json] = []
        self.ended_at: int | None = None
        self._base_url = base_url
        self._events: list[Json] = []
        self._sent = 0
        self._ending: Json = {}
        self._metadata: Json = {}
        self._usage = _Usage()
        self._called: set[int] = set()
        self._uncited: dict[str, None] = {}
        self._emit("created", response=self.response())
        self._emit("in_progress", response=self.response())

    @property
    def done(self) -> bool:
        return self.status != "in_progress"

    def take_events(self) -> list[Json]:
        taken, self._events = self._events, []
        return taken

    def response(self) -> Json:
        stretch, request = self.stretch, self.stretch.request
        previous = None if stretch.previous is None else ids.response(stretch.job.uid, stretch.previous)
        own = {
            "session_id": ids.session(stretch.conversation),
            "harness_id": ids.harness(stretch.agent),
            "job_id": stretch.job_id,
        }
        return {
            "id": self.id,
            "object": "response",
            "created_at": int(stretch.began_at.timestamp()),
            "status": self.status,
            "error": None,
            "incomplete_details": None,
            "previous_response_id": request.get("previous_response_id", previous),
            "model": stretch.agent,
            "output": list(self.output),
            "store": True,
            "usage": self._usage.view() if self.done else None,
            "metadata": request.get("metadata", {}) | own | self._metadata,
            # OpenAI's schema requires these.
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": False,
        } | self._ending

    def feed(self, link: Link) -> None:
        record, self.next_seq = link.record(), link.seq + 1
        if isinstance(record, r.Metered):
            self._usage.add(record)
        match record:
            case r.Judged():
                self._judged(record)
            case r.CallResult(outcome="ok"):
                self._call_output(record.step, record.excerpt)
                self._note_files(record.result)
            case r.CallResult(outcome="failed"):
                self._call_output(record.step, f"The call failed: {record.error}")
            case r.Delegated(event="progress"):
                self._reasoning(f"{record.tool}: {record.text}")
            case r.Progressed():
                self._reasoning(f"{record.tool}: {record.text}")
            case r.WaitBegun():
                self._reasoning(
                    f"The job waits for {f'the event {record.event}' if record.event else 'a set time'}."
                )
            case r.ChildrenBegun():
                self._reasoning("The job waits for its child jobs.")
            case r.Held():
                self._reasoning(f"The job is held: {record.reason.replace('_', ' ')}.")
            case r.Asked():
                request = input_request(record)
                self._message(request["prompt"])
                self._whole(request)
                self._end(link, "incomplete", incomplete_details={"reason": "input_required"})
            case r.Ended():
                self._ended(link, record)

    def _judged(self, record: r.Judged) -> None:
        """A call that waits for a person is shown as an input request, and a playbook as its calls."""
        step, blocked = record.step, record.outcome == "block"
        if step not in self._called and (blocked or (record.outcome == "allow" and not record.playbook)):
            self._called.add(step)
            arguments = dumps(record.args)
            item = {"id": self._item_id("fc"), "type": "function_call", "call_id": self._call_id(step)}
            item["name"] = record.tool or "unknown_tool"
            place = self._open(item | {"arguments": ""})
            self._emit("function_call_arguments.delta", **place, delta=arguments)
            self._emit("function_call_arguments.done", **place, name=item["name"], arguments=arguments)
            self._close(item | {"arguments": arguments})
        if blocked:
            self._call_output(step, f"Blocked ({record.reason}): {record.message}")

    def _call_output(self, step: int, text: str) -> None:
        item = {"id": self._item_id("fco"), "type": "function_call_output", "call_id": self._call_id(step)}
        self._whole(item | {"output": text})

    def _note_files(self, result: Any) -> None:
        paths = result.get(WRITTEN) if isinstance(result, dict) else None
        if isinstance(paths, list):
            self._uncited |= dict.fromkeys(path for path in paths if isinstance(path, str))

    def _ended(self, link: Link, record: r.Ended) -> None:
        reason = record.stop_reason or ""
        if record.result is not None and (record.output is None or self.stretch.is_typed):
            self._message(dumps(record.result, ensure_ascii=False))
        elif record.output is not None:
            self._message(record.output)
        if record.unresolved_step:
            self._metadata["unresolved_call_id"] = self._call_id(record.unresolved_step)
        if record.status == "stopped":
            self._end(link, "incomplete", incomplete_details={"reason": _REASONS.get(reason, reason)})
        elif record.status == "failed":
            # The job's own error may name hosts, which the protocol keeps out of messages.
            error = {
                "type": "harness_error",
                "code": "provider_error" if reason == "planner_error" else "harness_error",
                "message": f"The job failed ({reason}). `twogear show {self.stretch.job_id}` gives the cause.",
                "param": None,
                "detail": {"reason": reason},
            }
            self._end(link, "failed", error=error)
        else:
            self._end(link, record.status)

    def _end(self, link: Link, status: str, **ending: Json) -> None:
        self.status, self._ending, self.ended_at = status, ending, int(link.at.timestamp())
        self._emit(_TERMINAL_EVENTS[status], response=self.response())

    def _message(self, text: str) -> None:
        item = {"id": self._item_id("msg"), "type": "message", "role": "assistant"}
        place = self._open(item | {"content": []}) | {"content_index": 0}
        citations = [self._citation(path, text) for path in self._uncited]
        part = {"type": "output_text", "text": text, "annotations": citations}
        self._emit("content_part.added", **place, part=part | {"text": "", "annotations": []})
        self._emit("output_text.delta", **place, delta=text, logprobs=[])
        for index, citation in enumerate(citations):
            self._emit("output_text.annotation.added", **place, annotation_index=index, annotation=citation)
        self._emit("output_text.done", **place, text=text, logprobs=[])
        self._emit("content_part.done", **place, part=part)
        self._close(item | {"content": [part]})

    def _citation(self, path: str, text: str) -> Json:
        container, file = ids.container(self.stretch.conversation), ids.file(self.stretch.conversation, path)
        start = max(text.find(path), 0)
        return {
            "type": "container_file_citation",
            "container_id": container,
            "file_id": file,
            "filename": path,
            "download_url": f"{self._base_url}v1/containers/{container}/files/{file}/content",
            "start_index": start,
            "end_index": start + len(path) if path in text else len(text),
        }

    def _reasoning(self, text: str) -> None:
        item, part = {"id": self._item_id("rs"), "type": "reasoning"}, {"type": "summary_text", "text": text}
        place = self._open(item | {"summary": []}) | {"summary_index": 0}
        self._emit("reasoning_summary_part.added", **place, part=part | {"text": ""})
        self._emit("reasoning_summary_text.delta", **place, delta=text)
        self._emit("reasoning_summary_part.done", **place, part=part)
        self._close(item | {"summary": [part]})

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self.id.removeprefix('resp_')}_{len(self.output)}"

    def _call_id(self, step: int) -> str:
        return f"call_{self.stretch.job.uid.replace('-', '')}_{step}"

    def _whole(self, item: Json) -> None:
        self._open(item)
        self._close(item)

    def _open(self, item: Json) -> Json:
        """Returns what locates the item in its events."""
        self._emit("output_item.added", output_index=len(self.output), item=item | {"status": "in_progress"})
        return {"item_id": item["id"], "output_index": len(self.output)}

    def _close(self, item: Json) -> None:
        self.output.append(item | {"status": "completed"})
        self._emit("output_item.done", output_index=len(self.output) - 1, item=self.output[-1])

    def _emit(self, event: str, /, **fields: Any) -> None:
        self._events.append({"type": f"response.{event}", "sequence_number": self._sent, **fields})
        self._sent += 1
