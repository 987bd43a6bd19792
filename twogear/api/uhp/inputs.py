"""The body of POST /v1/responses."""

import base64
import mimetypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal
from urllib.parse import unquote_to_bytes

from pydantic import BaseModel, ConfigDict, Field

from twogear.api.refusals import Refused, too_large
from twogear.api.uhp import ids
from twogear.engine.arguments.validation import schema_fault
from twogear.engine.canonical import dumps
from twogear.engine.errors import InvalidRequest
from twogear.engine.job.answers import Answer
from twogear.engine.job.conversation import with_attachments
from twogear.engine.job.records import Action, Asked, ItemKind
from twogear.engine.job.transcript import Message
from twogear.engine.limits import MAX_FILE_BYTES, confined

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


def _prompt(asked: Asked) -> str:
    # As ASCII, so that no character in an argument can hide or reorder what is being approved.
    call, message = f"{asked.tool}({dumps(asked.args)})", asked.message or ""
    match asked.kind:
        case "approval":
            summary = f" In short: {dumps(asked.summary)}." if asked.summary else ""
            role = f" It takes the role {asked.role}." if asked.role else ""
            count = f" It has {len(asked.approved_by)} of {asked.count} approvals." if asked.count > 1 else ""
            return f"Approve {call}?{summary} It waits because {message}.{role}{count}"
        case "unknown_outcome":
            return f"Did {call} take effect? {message}"
        case "quarantine":
            return f"Release this task from quarantine?\n{message}"
        case "escalation":
            return f"A person must take this task over ({asked.reason}). What is its final answer? {message}".strip()
    return message


def input_request(asked: Asked) -> dict[str, Any]:
    options = _OPTIONS.get(asked.kind, {})
    about = ("item", "kind", "role", "tool", "args", "summary")
    item: dict[str, Any] = {
        "id": ids.input_request(asked.item),
        "type": "input_request",
        "kind": "confirm" if "yes" in options else "choice" if options else "free_text",
        "prompt": _prompt(asked),
        "twogear": {name: getattr(asked, name) for name in about},
    }
    if options:
        item["options"] = [{"id": option, "label": label} for option, (_, label) in options.items()]
    return item if asked.expires_at is None else item | {"expires_at": int(asked.expires_at)}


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


MAX_ATTACHMENTS = 100

Limit = Annotated[int, Field(ge=1, lt=2**31)]

# A client that keeps its own history sends a response's output back. Only its messages are of use.
_REPORTS = ("function_call", "function_call_output", "reasoning", "input_request")


class Metadata(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    harness_id: str | None = None
    context: dict[str, Any] | None = None
    """The job's context. Unset: that of the session's last job."""


class Format(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")


class Text(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    format: Format | None = None


class NewTask(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    input: Annotated[Any, Field(json_schema_extra={"type": ["string", "array"], "items": {"type": "object"}})]
    model: str | None = None
    metadata: Metadata | None = None
    stream: bool | None = None
    background: bool | None = None
    previous_response_id: str | None = None
    instructions: str | None = None
    text: Text | None = None
    store: bool | None = None
    max_output_tokens: Limit | None = None
    max_step: Limit | None = None
    timeout_seconds: Limit | None = None


@dataclass(frozen=True)
class Attachment:
    name: str | None
    """None for an upload that keeps its own."""
    body: bytes | None = None
    upload: str | None = None


@dataclass
class Input:
    messages: list[Message] = field(default_factory=list)
    instructions: list[str] = field(default_factory=list)
    attachments: list[Attachment] = field(default_factory=list)
    answer: tuple[str, str] | None = None
    """An input request's id, and the answer to it."""
    items: list[dict[str, Any]] = field(default_factory=list)
    """What was sent, less the bytes of files, which the workspace keeps."""

    @property
    def earlier(self) -> list[Message]:
        """Up to the last message of the assistant's."""
        ends = [index + 1 for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        return self.messages[: max(ends, default=0)]

    @property
    def text(self) -> str:
        return "\n\n".join(message["text"] for message in self.messages[len(self.earlier) :])


def invalid(param: str, problem: str) -> Refused:
    return Refused(400, "invalid_input", f"{param} {problem}", param=param)


def output_schema(text: Text | None) -> dict[str, Any] | None:
    """What `text.format` asks the answer to fit."""
    if not (text and text.format) or text.format.type == "text":
        return None
    if text.format.type == "json_object":
        return {"type": "object"}
    if (schema := text.format.json_schema) is None:
        raise invalid("text.format.schema", "is missing. Send the JSON Schema that the answer must fit.")
    if fault := schema_fault(schema):
        raise invalid("text.format.schema", f"is no usable JSON Schema: {fault}. Correct it.")
    return schema


def file_name(name: str, param: str) -> str:
    try:
        return confined(name)
    except InvalidRequest as error:
        raise Refused(400, "invalid_input", str(error), param=param) from None


def within_limit(body: bytes) -> bytes:
    if len(body) > MAX_FILE_BYTES:
        raise too_large(
            f"A file is over {MAX_FILE_BYTES // 2**20} MiB. Split it into smaller files.", MAX_FILE_BYTES
        )
    return body


def read_input(given: Any) -> Input:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        raise invalid("input", "is neither text nor a list. Send text, or a list of messages.")
    read = Input()
    for index, item in enumerate(items):
        place = f"input[{index}]"
        if not isinstance(item, dict):
            raise invalid(place, 'is not an object. Write it like {"role": "user", "content": "Hello"}.')
        kind = item.get("type") or "message"
        if kind == "message":
            _read_message(read, item, place)
        elif kind == "input_response":
            if read.answer:
                raise invalid(place, "is a second answer. A response has one input request: send one answer.")
            read.answer = (_text(item, "input_request_id", place), _text(item, "answer", place))
            read.items.append(item)
        elif kind in _REPORTS:
            read.items.append(item)
        else:
            part = _read_part(read, "user", item, place)
            read.items.append({"type": "message", "role": "user", "content": [part]})
    return read


def _text(holder: dict[str, Any], key: str, place: str) -> str:
    if not isinstance(value := holder.get(key), str):
        raise invalid(f"{place}.{key}", "is missing, or is not text. Send a string.")
    return value


def _read_message(read: Input, item: dict[str, Any], place: str) -> None:
    role, content = item.get("role", "user"), item.get("content")
    if role not in ("user", "assistant", "system", "developer"):
        raise invalid(f"{place}.role", "is unknown. Use user, assistant, system or developer.")
    if isinstance(content, str):
        content = [{"type": "output_text" if role == "assistant" else "input_text", "text": content}]
    if not isinstance(content, list):
        raise invalid(f"{place}.content", "is neither text nor a list. Send text, or a list of parts.")
    parts = [_read_part(read, role, part, f"{place}.content[{index}]") for index, part in enumerate(content)]
    read.items.append({"type": "message", "role": role, "content": parts})


def _read_part(read: Input, role: str, part: Any, place: str) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("input_file", "input_image"):
        if len(read.attachments) == MAX_ATTACHMENTS:
            raise invalid(place, f"is one file too many. Attach up to {MAX_ATTACHMENTS} to a task.")
        read.attachments.append(attachment := _attachment(part, place, len(read.attachments) + 1))
        named = {"type": kind, "filename": attachment.name, "file_id": attachment.upload}
        return {key: value for key, value in named.items() if value}
    if kind not in ("input_text", "output_text", "text"):
        raise invalid(place, "has a type that is not served. Use input_text, input_file or input_image.")
    text = _text(part, "text", place)
    if text.strip() and role in ("system", "developer"):
        read.instructions.append(text)
    elif text.strip():
        read.messages.append(Message(role="user" if role == "user" else "assistant", text=text))
    return {"type": kind, "text": text}


def _attachment(part: dict[str, Any], place: str, number: int) -> Attachment:
    name = file_name(_text(part, "filename", place), f"{place}.filename") if part.get("filename") else None
    if part.get("file_id"):
        return Attachment(name, upload=_text(part, "file_id", place))
    key = next((key for key in ("image_url", "file_url") if part.get(key)), "file_data")
    data = _text(part, key, place)
    header, _, payload = data.partition(",") if data.startswith("data:") else (";base64", "", data)
    try:
        body = unquote_to_bytes(payload)
        if header.endswith(";base64"):
            body = base64.b64decode(b"".join(body.split()), validate=True)
    except ValueError:
        raise invalid(
            f"{place}.{key}",
            "is no data URL, and addresses are not fetched. Send data:TYPE;base64,... or a file_id.",
        ) from None
    extension = mimetypes.guess_extension(header.removeprefix("data:").partition(";")[0]) or ""
    return Attachment(name or f"attachment-{number}{extension}", within_limit(body))
