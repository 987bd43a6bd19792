"""The Responses API, used statelessly: the provider stores nothing, and is sent everything."""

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


class Responses:
    name = "responses"
    path = "/responses"
    cap_keys: tuple[str, ...] = ("max_output_tokens",)
    usage_keys = ("input_tokens", "output_tokens")

    def body(self, items: list[Item], functions: list[Item]) -> dict[str, Any]:
        # Strict is the default here, and would make every optional argument a required one.
        tools = [{"type": "function", **function, "strict": False} for function in functions]
        return {"input": items, "tools": tools, "store": False, "include": ["reasoning.encrypted_content"]}

    def calls(self, calls: list[tuple[str, str, str]]) -> list[Item]:
        return [
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}
            for call_id, name, arguments in calls
        ]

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
