"""The Chat Completions API."""

from typing import Any

from twogear.system2.dialect import (
    CUT_SHORT,
    DECLINED,
    CallFields,
    Item,
    Malformed,
    objects,
    text_of,
    without_nulls,
)


class Chat:
    name = "chat"
    path = "/chat/completions"
    cap_keys: tuple[str, ...] = ("max_completion_tokens", "max_tokens")
    usage_keys = ("prompt_tokens", "completion_tokens")

    def body(self, items: list[Item], functions: list[Item]) -> dict[str, Any]:
        tools = [{"type": "function", "function": function} for function in functions]
        return {"messages": items, "tools": tools}

    def calls(self, calls: list[tuple[str, str, str]]) -> list[Item]:
        tool_calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in calls
        ]
        return [{"role": "assistant", "content": None, "tool_calls": tool_calls}]

    def result(self, call_id: str, text: str) -> Item:
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    def read(self, body: dict[str, Any]) -> tuple[list[Item], str]:
        if not body.get("choices"):
            raise Malformed("It held no choices.")
        choice = objects(body["choices"], "`choices`")[0]
        if choice.get("finish_reason") == "length":
            raise Malformed(CUT_SHORT)
        if choice.get("finish_reason") == "error":
            raise Malformed("The server failed before it was complete.")
        if not isinstance(choice.get("message"), dict):
            raise Malformed("It held no message.")
        message = without_nulls(choice["message"])
        if message.get("refusal") or choice.get("finish_reason") == "content_filter":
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
