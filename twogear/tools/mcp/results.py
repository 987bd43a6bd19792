"""Reads what an MCP server says: its tools, their results and their errors."""

import json
from collections.abc import Iterator
from typing import Any

import httpx2
import mcp_types
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from twogear.engine.canonical import dumps, holds_exact_number, loads
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.tools.mcp.attachments import Attachments
from twogear.tools.outcome import Outcome, Status, failed, is_harmless
from twogear.tools.schemas import input_schema
from twogear.tools.values import plain_json

CONTENT = "_content"
"""Beside a structured result's own keys: the text and files that say something else."""

_RESERVED_CODES = range(-32768, -31999)


def descriptor_of(listed: mcp_types.Tool, prefix: str) -> Descriptor:
    schema = input_schema(listed.input_schema)
    return Descriptor(name=prefix + listed.name, description=listed.description or "", input_schema=schema)


def hints_of(listed: mcp_types.Tool) -> dict[str, Any]:
    """The annotations that the server gave, under their names in the protocol."""
    annotations = listed.annotations
    return annotations.model_dump(mode="json", by_alias=True, exclude_none=True) if annotations else {}


async def outcome_of_result(
    tool: Tool, listed: mcp_types.Tool, result: Any, attachments: Attachments
) -> Outcome:
    if not isinstance(result, mcp_types.CallToolResult):
        # Answering would mean sending the call again, and part of it may have run.
        status: Status = "refused" if tool.rules.effect == "read" else "error"
        return failed(status, f"{tool.name} asked for more input in mid-call, which is not supported")
    if not result.is_error:
        return Outcome("ok", await _value(listed, result, attachments))
    text = "\n".join(block.text for block in result.content if isinstance(block, mcp_types.TextContent))
    text = text or (dumps(result.structured_content) if result.structured_content else "")
    return _own_error(tool, listed, text or f"{tool.name} reported an error without a message")


def outcome_of_error(tool: Tool, listed: mcp_types.Tool, error: Exception, *, over_http: bool) -> Outcome:
    server = f"MCP server {tool.server}"
    if isinstance(error, OAuthError):
        return failed(
            "unsent", f"{server} did not accept the credentials. Check `headers`, `oauth` or `auth`"
        )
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
        return _own_error(tool, listed, error.message)
    return failed("error", f"{server}: {error.message}")


def _own_error(tool: Tool, listed: mcp_types.Tool, text: str) -> Outcome:
    unprefixed = text.removeprefix(f"Error executing tool {listed.name}: ")
    nothing_happened = tool.rules.effect == "read" or is_harmless(tool, text) or is_harmless(tool, unprefixed)
    return failed("refused" if nothing_happened else "error", text)


async def _value(listed: mcp_types.Tool, result: mcp_types.CallToolResult, attachments: Attachments) -> Any:
    blocks = [
        _parsed(block.text)
        if isinstance(block, mcp_types.TextContent)
        else block.model_dump(mode="json", by_alias=True, exclude_none=True)
        for block in result.content
    ]
    parts = await attachments.take_from(plain_json(blocks))
    if (structured := result.structured_content) is None:
        if len(parts) <= 1:
            return parts[0] if parts else None
        return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts
    if isinstance(structured, dict) and list(structured) == ["result"] and _is_wrapper(listed.output_schema):
        structured = structured["result"]
    structured = await attachments.take_from(plain_json(structured))
    # The client has rounded the structured numbers. The copy that servers send as text still has every digit.
    for copy in (*parts[:1], parts):
        if holds_exact_number(copy) and json.loads(json.dumps(copy)) == structured:
            return copy
    said = set(_leaves(structured))
    others = [part for part in parts if part != "" and not _repeats(part, said)]
    if not others:
        return structured
    return (structured if isinstance(structured, dict) else {"result": structured}) | {CONTENT: others}


def _repeats(part: Any, said: set[Any]) -> bool:
    """Whether a block says nothing that the structured result does not, as the protocol's copy of it does."""
    if isinstance(part, str) and part not in said:
        try:
            part = loads(part)
        except (ValueError, RecursionError):
            return False
    return said.issuperset(_leaves(part))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, str) and (parsed := _parsed(value)) is not value:
        value = plain_json(parsed)
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    elif value is not None:
        yield float(value) if isinstance(value, float) else value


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
        return loads(text)
    except (ValueError, RecursionError):
        return text
