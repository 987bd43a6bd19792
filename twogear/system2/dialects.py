"""The Chat Completions API, and the Responses API used statelessly."""

from dataclasses import dataclass
from typing import Any, Protocol

Item = dict[str, Any]
"""A message of Chat Completions, or an item of Responses."""

CUT_SHORT = "It was cut off at the limit on output tokens. Be briefer, or make fewer calls at once."
DECLINED = "It was a refusal, or was withheld by a content filter."


class Malformed(Exception):
    """A reply that cannot be used. The message is for the planner."""


@dataclass(frozen=True)
class CallFields:
    """A call within a list of items. Providers nest the id and the function differently."""

    holder: Item
    id_key: str
    function: Item
    """Has `name` and `arguments`."""

    @property
    def id(self) -> Any:
        return self.holder.get(self.id_key)


class Dialect(Protocol):
    name: str
    path: str
    model: str

    def body(self, items: list[Item], functions: list[Item]) -> dict[str, Any]: ...

    def result(self, call_id: str, text: str) -> Item: ...

    def read(self, body: dict[str, Any]) -> tuple[list[Item], str]:
        """A reply's items, as they must be sent back, and its text. Raises Malformed."""

    def calls_in(self, items: list[Item]) -> list[CallFields]: ...


def objects(value: Any, what: str) -> list[Item]:
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise Malformed(f"Its {what} was not a list of objects.")
    return value


def text_of(content: Any) -> str:
    """The text of a message, without any parts that hold reasoning."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = objects(content, "content")
    if any(part.get("type") == "refusal" for part in parts):
        raise Malformed(DECLINED)
    texts = [part.get("text") for part in parts if part.get("type") in ("text", "output_text")]
    if not all(isinstance(text, str) for text in texts):
        raise Malformed("Its text was not a string.")
    return "".join(map(str, texts))


def without_nulls(item: Item) -> Item:
    """Servers write unset fields as null, and then refuse them as input."""
    return {key: value for key, value in item.items() if value is not None}


@dataclass
class Chat:
    model: str
    name = "chat"
    path = "/chat/completions"

    def body(self, items: list[Item], functions: list[Item]) -> dict[str, Any]:
        tools = [{"type": "function", "function": function} for function in functions]
        return {"messages": items, "tools": tools or None}

    def result(self, call_id: str, text: str) -> Item:
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    def read(self, body: dict[str, Any]) -> tuple[list[Item], str]:
        if not body.get("choices"):
            raise Malformed("It held no choices.")
        choice = objects(body["choices"], "`choices`")[0]
        if choice.get("finish_reason") in ("length", "model_length", "max_tokens"):
            raise Malformed(CUT_SHORT)
        if not isinstance(choice.get("message"), dict):
            raise Malformed("It held no message.")
        message = without_nulls(choice["message"])
        if message.get("refusal") or choice.get("finish_reason") in ("content_filter", "refusal"):
            raise Malformed(DECLINED)
        message.pop("annotations", None)  # Output only.
        message |= {"role": "assistant", "content": message.get("content")}
        calls = objects(message.pop("tool_calls", []), "`tool_calls`")
        if not all(isinstance(call.get("function"), dict) for call in calls):
            raise Malformed("A tool call named no function.")
        if calls:
            message["tool_calls"] = [without_nulls(call) | {"type": "function"} for call in calls]
        elif choice.get("finish_reason") == "tool_calls" or message.get("function_call"):
            # Its text is "I'll refund that now", which must not end the job as its answer.
            raise Malformed("It announced a tool call, but held none that could be read.")
        return [message], text_of(message["content"])

    def calls_in(self, items: list[Item]) -> list[CallFields]:
        calls = [call for message in items for call in message.get("tool_calls", ())]
        return [CallFields(call, "id", call["function"]) for call in calls]


@dataclass
class Responses:
    model: str
    name = "responses"
    path = "/responses"

    def body(self, items: list[Item], functions: list[Item]) -> dict[str, Any]:
        # Strict is the default here, and would make every optional argument a required one.
        tools = [{"type": "function", **function, "strict": False} for function in functions]
        stateless = {"store": False, "include": ["reasoning.encrypted_content"]}
        return {"input": items, "tools": tools or None} | stateless

    def result(self, call_id: str, text: str) -> Item:
        return {"type": "function_call_output", "call_id": call_id, "output": text}

    def read(self, body: dict[str, Any]) -> tuple[list[Item], str]:
        if body.get("status") == "incomplete":
            details = body.get("incomplete_details")
            filtered = isinstance(details, dict) and details.get("reason") == "content_filter"
            raise Malformed(DECLINED if filtered else CUT_SHORT)
        if body.get("status") not in ("completed", None):
            raise Malformed("The server did not complete it.")
        items = [without_nulls(item) for item in objects(body.get("output"), "`output`")]
        if any(item.get("status") == "incomplete" for item in items):
            raise Malformed(CUT_SHORT)
        messages = [item for item in items if item.get("type") == "message"]
        final = [message for message in messages if message.get("phase") != "commentary"]
        return items, "\n".join(text_of(message.get("content")) for message in final)

    def calls_in(self, items: list[Item]) -> list[CallFields]:
        return [CallFields(item, "call_id", item) for item in items if item.get("type") == "function_call"]
