"""Each agent's tools and playbooks as a streamable HTTP MCP server, behind the gate."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response

from twogear.api.mcp.calls import Caller as McpCaller
from twogear.api.native.calls import Label
from twogear.api.native.jobs import MAX_WAIT_SECONDS
from twogear.api.service import Caller, Shared
from twogear.engine.canonical import dumps, loads
from twogear.engine.errors import InvalidRequest
from twogear.engine.limits import too_deep

router = APIRouter(tags=["Model Context Protocol"])

WAIT_SECONDS = 3.0
"""The least patient client, the OpenAI Agents SDK, gives up after 5."""


@cache
def preload() -> Future[ModuleType]:
    """The SDK takes a second to import, which a short command should not pay, nor a client wait for."""
    importer = ThreadPoolExecutor(1)
    try:
        return importer.submit(import_module, "twogear.api.mcp.server")
    finally:
        importer.shutdown(wait=False)


def _context(header: str | None) -> dict[str, object]:
    try:
        # Headers arrive as Latin-1, whatever was sent.
        context = loads((header or "{}").encode("latin-1"))
        dumps(context, allow_nan=False)
    except (ValueError, RecursionError):
        context = None
    if not isinstance(context, dict) or too_deep(context):
        raise InvalidRequest("""Twogear-Context is not a JSON object. Write it like {"customer": "c-17"}.""")
    return context


@router.post("/mcp/{agent}")
async def serve_mcp(
    agent: str,
    request: Request,
    who: Caller,
    service: Shared,
    wait: Annotated[float | None, Query(ge=0, le=MAX_WAIT_SECONDS)] = None,
    twogear_session: Annotated[Label | None, Header()] = None,
    twogear_context: Annotated[str | None, Header()] = None,
) -> Response:
    """One JSON-RPC message. A call that has not ended within `wait` seconds answers with a handle."""
    caller = McpCaller(
        service,
        who,
        await service.agent(agent),
        twogear_session,
        _context(twogear_context),
        WAIT_SECONDS if wait is None else wait,
    )
    await asyncio.shield(asyncio.wrap_future(preload()))
    from twogear.api.mcp.server import answer

    return await answer(request, caller)
