"""The routes that are open to confined keys. Whatever is not named here is closed to them."""

from starlette.types import Scope

from twogear.engine.errors import Forbidden
from twogear.engine.policy.roles import Only, Principal

_PURPOSES: dict[Only, str] = {"read": "read", "calls": "make calls, at /api/calls and /mcp/AGENT"}


def _is_open(only: Only, method: str, path: str) -> bool:
    gateway = path == "/api/calls" or path.startswith("/mcp/")
    if only == "calls":
        return gateway
    return not gateway and (method in ("GET", "HEAD") or path in ("/sign-in", "/sign-out"))


def require_access(who: Principal, request: Scope | None) -> None:
    """A caller that does not say which request it serves gets no confined key."""
    if who.only and not (request and _is_open(who.only, request["method"], request["path"])):
        raise Forbidden(
            f"The key {who.name!r} can only {_PURPOSES[who.only]}. Use a key that was made without --only."
        )
