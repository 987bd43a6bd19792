"""The MCP side of the gateway, on the SDK's server.

It keeps nothing between requests, so any API process can answer any of them, also after a restart.
"""

import asyncio
import secrets
import time
from base64 import b64encode
from functools import cache
from importlib.metadata import version
from typing import Any

import mcp_types as types
from fastapi import Request, Response
from mcp import MCPError
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS
from starlette.background import BackgroundTask
from starlette.types import Message

from twogear.api.guards import parsed_body
from twogear.api.mcp.calls import Caller, Names
from twogear.engine.canonical import dumps
from twogear.engine.errors import TwogearError, Unavailable
from twogear.engine.limits import MAX_REQUEST_BYTES
from twogear.engine.spec.catalog import Tool
from twogear.faults import log, log_fault
from twogear.schemas.calls import CallState

ASK_AGAIN = "twogear_wait"
_CALLER = "twogear.mcp_caller"
_SESSION_HEADER = "mcp-session-id"
_CALL_IDS = ("callId", "claudecode/toolUseId")
"""Where Codex and Claude Code name a call, in `_meta`."""
_PATIENCE_SECONDS = 4.5
_INSTRUCTIONS = (
    "Calls to these tools are checked against a policy, and some wait for a person's approval. "
    f'A call that answers "waiting" has no result yet: ask for it with {ASK_AGAIN}.'
)
_ASK_AGAIN = types.Tool(
    name=ASK_AGAIN,
    description='Get the outcome of a call that answered "waiting". It waits a little, and starts nothing.',
    input_schema={
        "type": "object",
        "properties": {"handle": {"type": "string", "description": "The handle that the call gave."}},
        "required": ["handle"],
        "additionalProperties": False,
    },
    annotations=types.ToolAnnotations(read_only_hint=True, idempotent_hint=True, open_world_hint=False),
)

Context = ServerRequestContext[Any, Request]


def _request(context: Context) -> tuple[Request, Caller]:
    assert context.request
    return context.request, context.request.scope[_CALLER]


def _described(tool: Tool) -> types.Tool:
    """The hints come from the agent file, never from what the tool's own server claims."""
    effect, description = tool.rules.effect, tool.descriptor.description
    if tool.rules.needs_approval:
        description = f"{description}\n\nA person must approve each call before it runs.".lstrip()
    return types.Tool(
        name=tool.name,
        description=description,
        input_schema={"properties": {}} | tool.offered.input_schema | {"type": "object"},
        annotations=types.ToolAnnotations(
            read_only_hint=effect == "read",
            destructive_hint=effect != "read",
            idempotent_hint=effect != "once",
        ),
    )


async def _list_tools(context: Context, params: object) -> types.ListToolsResult:
    try:
        tools = await _request(context)[1].tools()
    except TwogearError as error:
        raise MCPError(types.INTERNAL_ERROR, _explained(error)) from None
    return types.ListToolsResult(tools=[*map(_described, tools), _ASK_AGAIN])


async def _discover(context: Context, params: object) -> types.DiscoverResult:
    """Rules over results need a session, and the protocol has had none since 2026-07-28.

    So a client that names no session itself is steered to the handshake, which gives it one.
    """
    named = _request(context)[1].session is not None
    return types.DiscoverResult(
        supported_versions=list(MODERN_PROTOCOL_VERSIONS if named else HANDSHAKE_PROTOCOL_VERSIONS),
        capabilities=_server().get_capabilities(protocol_version=context.protocol_version),
        instructions=_INSTRUCTIONS,
    )


def _names(request: Request, body: dict[str, Any]) -> Names:
    meta, connection = body["params"].get("_meta") or {}, request.headers.get(_SESSION_HEADER)
    call = next((meta[key] for key in _CALL_IDS if meta.get(key)), connection and [connection, body["id"]])
    thread = meta.get("threadId")
    return Names(call, thread if thread and isinstance(thread, str) else connection)


def _result(text: str, *, is_error: bool, state: CallState | None = None) -> types.CallToolResult:
    # Only text: the SDK would round long numbers in structured content.
    content = types.TextContent(text=text.encode(errors="backslashreplace").decode())
    meta = state and {"twogear/job": state.job, "twogear/status": state.status}
    return types.CallToolResult(content=[content], is_error=is_error, _meta=meta)


def _shown(state: CallState, files: list[tuple[str, str, bytes]], *, repeated: bool) -> types.CallToolResult:
    if not state.ended:
        message = (
            f"{state.message} It has no result yet. Do not make the call again: ask {ASK_AGAIN} with this handle, "
            "now or later."
        )
        waiting = {"status": "waiting", "handle": state.job, "message": message}
        return _result(dumps(waiting), is_error=False, state=state)
    told = state.result if state.status == "ok" else state.message
    text = told if isinstance(told, str) else dumps(told, ensure_ascii=False)
    result = _result(text, is_error=state.status != "ok", state=state)
    result.content += [_file(*file) for file in files]
    if state.status == "ok" and state.message:
        result.content.append(
            types.TextContent(text=state.message.encode(errors="backslashreplace").decode())
        )
    if repeated:
        note = "This is the outcome of your earlier identical call. Nothing was done a second time."
        result.content.append(types.TextContent(text=note))
    return result


def _file(path: str, media_type: str, body: bytes) -> types.ContentBlock:
    data = b64encode(body).decode()
    if media_type.startswith("image/"):
        return types.ImageContent(data=data, mime_type=media_type)
    if media_type.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=media_type)
    blob = types.BlobResourceContents(uri=f"twogear:{path}", blob=data, mime_type=media_type)
    return types.EmbeddedResource(resource=blob)


def _explained(error: Exception) -> str:
    if isinstance(error, Unavailable):
        log.warning(
            "An MCP request was refused: %s", error
        )  # Its text names hosts, which a model need not know.
    elif isinstance(error, TwogearError):
        return str(error)
    else:
        log_fault("An MCP request", error)  # The SDK would log its text, which may quote the call.
    return "Twogear cannot answer just now. Send exactly the same request again; it will not be done twice."


async def _call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
    request, caller = _request(context)
    body = parsed_body(request.scope)
    args = body["params"].get("arguments") or {}  # As they were sent. The SDK's copy has rounded numbers.
    try:
        if params.name == ASK_AGAIN:
            state, repeated = await caller.ask_again(args.get("handle")), False
        else:
            state, repeated = await caller.call(params.name, args, _names(request, body))
        return await asyncio.to_thread(_shown, state, await caller.files_in(state), repeated=repeated)
    except Exception as error:
        caller.outcome_of = None
        return _result(_explained(error), is_error=True)


@cache
def _server() -> Server[Any]:
    server: Server[Any] = Server(
        "twogear",
        version=version("twogear"),
        instructions=_INSTRUCTIONS,
        on_list_tools=_list_tools,
        on_call_tool=_call_tool,
        get_tool_input_schema=lambda name: (
            None
        ),  # Or each call would list the tools. The gate checks arguments.
    )
    server.add_request_handler("server/discover", types.RequestParams, _discover)
    server.middleware.clear()  # Its spans would go to whichever provider a tool has set up.
    return server


async def answer(request: Request, caller: Caller) -> Response:
    # No check of Origin: without the key, which a browser never adds by itself, another site gets nothing.
    manager = StreamableHTTPSessionManager(
        _server(), json_response=True, stateless=True, max_request_body_size=MAX_REQUEST_BYTES
    )
    began, sent = time.monotonic(), list[Message]()

    async def keep(message: Message) -> None:
        sent.append(message)

    async with manager.run():
        await manager.handle_request({**request.scope, _CALLER: caller}, request.receive, keep)
    response = Response(b"".join(part.get("body", b"") for part in sent[1:]), sent[0]["status"])
    response.raw_headers = list(sent[0].get("headers", ()))
    body = parsed_body(request.scope)
    if isinstance(body, dict) and body.get("method") == "initialize":
        response.headers[_SESSION_HEADER] = secrets.token_hex(16)
    # A client that has left, or may have given up, has not learned the outcome. Its repeat must still join.
    in_time = time.monotonic() - began < max(_PATIENCE_SECONDS, caller.wait + 1)
    if caller.outcome_of and in_time and not await request.is_disconnected():
        response.background = BackgroundTask(caller.telling(caller.outcome_of))
    return response
