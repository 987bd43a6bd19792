"""Durable, audited agent jobs. The names in `__all__` are the public API; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from twogear.agent import Agent
    from twogear.client.activities import temporal_activities
    from twogear.client.api import Client
    from twogear.client.async_api import AsyncClient
    from twogear.engine.errors import ToolError, TwogearError
    from twogear.schemas.system1 import AgentState, DecisionOutput
    from twogear.standalone import System1
    from twogear.tools.python.declaration import Context, tool

__all__ = [
    "Agent",
    "AgentState",
    "AsyncClient",
    "Client",
    "Context",
    "DecisionOutput",
    "System1",
    "ToolError",
    "TwogearError",
    "temporal_activities",
    "tool",
]

# Loaded on first use: the command line and the workflow sandbox both import this package.
_HOMES = {
    "Agent": "twogear.agent",
    "AgentState": "twogear.schemas.system1",
    "AsyncClient": "twogear.client.async_api",
    "Client": "twogear.client.api",
    "Context": "twogear.tools.python.declaration",
    "DecisionOutput": "twogear.schemas.system1",
    "System1": "twogear.standalone",
    "ToolError": "twogear.engine.errors",
    "TwogearError": "twogear.engine.errors",
    "temporal_activities": "twogear.client.activities",
    "tool": "twogear.tools.python.declaration",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'twogear' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
