"""Reads what an MCP server says: its tools, their results and their errors."""

import json
from typing import Any

import httpx2
import mcp_types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.tools.outcome import Outcome, Status, failed, is_harmless
from twogear.tools.python.call import plain_json
from twogear.tools.python.parameters import IDEMPOTENCY_KEY

_RESERVED_CODES = range(-32768, -31999)


def takes_key(listed: mcp_types.Tool) -> bool:
    properties = listed.input_schema.get("properties")
    return isinstance(properties, dict) and IDEMPOTENCY_KEY in properties


def descriptor_of(listed: mcp_types.Tool) -> Descriptor:
    schema = dict(listed.input_schema)
    if takes_key(listed):
        schema["properties"] = {
            name: part for name, part in schema["properties"].items() if name != IDEMPOTENCY_KEY
        }
        if isinstance(schema.get("required"), list):
            schema["required"] = [name for name in schema["required"] if name != IDEMPOTENCY_KEY]
    return Descriptor(name=listed.name, description=listed.description or "", input_schema=schema)


def hints_of(listed: mcp_types.Tool) -> dict[str, Any]:
    """The annotations that the server gave, under their names in the protocol."""
    annotations = listed.annotations
    return annotations.model_dump(mode="json", by_alias=True, exclude_none=True) if annotations else {}


def outcome_of_result(tool: Tool, listed: mcp_types.Tool, result: Any) -> Outcome:
    if not isinstance(result, mcp_types.CallToolResult):
        # Answering would mean sending the call again, and part of it may have run.
        status: Status = "refused" if tool.rules.effect == "read" else "error"
        return failed(status, f"{tool.name} asked for more input in mid-call, which is not supported")
    if not result.is_error:
        return Outcome("ok", plain_json(_value(listed, result)))
    text = "\n".join(block.text for block in result.content if isinstance(block, mcp_types.TextContent))
    return _own_error(tool, text or f"{tool.name} reported an error without a message")


def outcome_of_error(tool: Tool, error: Exception, *, over_http: bool) -> Outcome:
    server = f"MCP server {tool.server}"
    if isinstance(error, SessionNotFoundError):
        return failed("unsent", f"{server} had forgotten the connection, and turned the call away")
    if isinstance(error, ConnectionClosedError):
        # The same causes also end attempts to resume a reply, when the call has long been sent.
        posting = error.message.startswith("HTTP request failed")
        if posting and isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            return failed("unsent", f"{server} accepts no connection. Start it, or correct its `url`")
        return failed("error", f"The connection to {server} ended before {tool.name} answered")
    if not isinstance(error, MCPError):
        return failed("error", f"{server} gave an answer that cannot be read ({type(error).__name__})")
    # The client makes up errors with reserved codes for HTTP faults; those are not the tool's words.
    from_tool = error.code not in _RESERVED_CODES or error.code == mcp_types.INVALID_PARAMS
    if from_tool or (error.code == mcp_types.INTERNAL_ERROR and not over_http):
        return _own_error(tool, error.message)
    return failed("error", f"{server}: {error.message}")


def _own_error(tool: Tool, text: str) -> Outcome:
    unprefixed = text.removeprefix(f"Error executing tool {tool.name}: ")
    nothing_happened = tool.rules.effect == "read" or is_harmless(tool, text) or is_harmless(tool, unprefixed)
    return failed("refused" if nothing_happened else "error", text)


def _value(listed: mcp_types.Tool, result: mcp_types.CallToolResult) -> Any:
    structured = result.structured_content
    if structured is not None:
        wrapped = isinstance(structured, dict) and list(structured) == ["result"]
        return structured["result"] if wrapped and _is_wrapper(listed.output_schema) else structured
    parts: list[Any] = [
        _parsed(block.text)
        if isinstance(block, mcp_types.TextContent)
        else block.model_dump(mode="json", by_alias=True, exclude_none=True)
        for block in result.content
    ]
    if len(parts) <= 1:
        return parts[0] if parts else None
    return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts


def _is_wrapper(schema: dict[str, Any] | None) -> bool:
    """A tool's own type that has just a `result` field is told apart by its title."""
    if not schema or list(schema.get("properties") or ()) != ["result"]:
        return False
    title = str(schema.get("title", "Output"))
    return bool(schema.get("x-fastmcp-wrap-result")) or title.endswith("Output")


def _parsed(text: str) -> Any:
    if not text.lstrip().startswith(("{", "[")):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
