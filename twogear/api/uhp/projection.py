"""A stretch of a job's records as a response, and as its events.

It reads only what is stored, so every API process gives the same events the same numbers, now and later.
"""

import json
from dataclasses import dataclass
from typing import Any

from twogear.api.uhp import ids
from twogear.api.uhp.inputs import input_request
from twogear.engine.audit.chain import Link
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
_SHOWN_KINDS = ("verdict", "result", "delegated", "asked", "ended")


@dataclass
class _Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cost_usd: float = 0.0
    estimated: bool = False

    def add(self, kind: str, data: Json) -> None:
        if kind != "llm_failed":  # Its tokens are a reservation that the budget is charged, not a count.
            self.total_tokens += data.get("tokens", 0)
        self.input_tokens += data.get("input_tokens", 0)
        self.output_tokens += data.get("output_tokens", 0)
        self.cost_usd += data.get("cost_usd", 0)
        self.estimated |= data.get("usage_estimated", False)

    def view(self) -> Json | None:
        if self.estimated:
            return None
        return {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "total_tokens": self.total_tokens,
            "cost_usd": round(self.cost_usd, 9),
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
        kind, data = link.kind, link.data
        content = json.loads(link.content or "{}") if kind in _SHOWN_KINDS else {}
        self.next_seq = link.seq + 1
        self._usage.add(kind, data)
        if kind == "verdict":
            self._judged(data, content)
        elif kind == "result" and data["outcome"] == "ok":
            self._call_output(data["step"], content["excerpt"])
            self._note_files(content["result"])
        elif kind == "result" and data["outcome"] == "failed":
            self._call_output(data["step"], f"The call failed: {content['error']}")
        elif kind == "delegated" and data["event"] == "progress":
            self._reasoning(f"{data['tool']}: {content['text']}")
        elif kind == "held":
            self._reasoning(f"The job is held: {data['reason'].replace('_', ' ')}.")
        elif kind == "asked":
            request = input_request(data, content)
            self._message(request["prompt"])
            self._whole(request)
            self._end(link, "incomplete", incomplete_details={"reason": "input_required"})
        elif kind == "ended":
            self._ended(link, content)

    def _judged(self, data: Json, content: Json) -> None:
        """A call that waits for a person is shown as an input request, and a playbook as its calls."""
        step, blocked = data["step"], data["outcome"] == "block"
        if step not in self._called and (
            blocked or (data["outcome"] == "allow" and not data.get("playbook"))
        ):
            self._called.add(step)
            arguments = json.dumps(content["args"])
            item = {"id": self._item_id("fc"), "type": "function_call", "call_id": self._call_id(step)}
            item["name"] = data["tool"] or "unknown_tool"
            place = self._open(item | {"arguments": ""})
            self._emit("function_call_arguments.delta", **place, delta=arguments)
            self._emit("function_call_arguments.done", **place, name=item["name"], arguments=arguments)
            self._close(item | {"arguments": arguments})
        if blocked:
            self._call_output(step, f"Blocked ({data['reason']}): {content['message']}")

    def _call_output(self, step: int, text: str) -> None:
        item = {"id": self._item_id("fco"), "type": "function_call_output", "call_id": self._call_id(step)}
        self._whole(item | {"output": text})

    def _note_files(self, result: Any) -> None:
        paths = result.get(WRITTEN) if isinstance(result, dict) else None
        if isinstance(paths, list):
            self._uncited |= dict.fromkeys(path for path in paths if isinstance(path, str))

    def _ended(self, link: Link, content: Json) -> None:
        data, reason = link.data, link.data["stop_reason"]
        if content["output"] is not None:
            self._message(content["output"])
        if data["unresolved_step"]:
            self._metadata["unresolved_call_id"] = self._call_id(data["unresolved_step"])
        if data["status"] == "stopped":
            self._end(link, "incomplete", incomplete_details={"reason": _REASONS.get(reason, reason)})
        elif data["status"] == "failed":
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
            self._end(link, data["status"])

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
