"""The agent file's MCP servers and remote harnesses."""

import re
from collections.abc import Callable
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from twogear.engine.spec.fields import Seconds, Spec
from twogear.engine.spec.providers import Price


class OAuthSpec(Spec):
    """OAuth's client credentials grant: the worker signs in as itself, and renews its token."""

    issuer: str = Field(pattern="^https?://")
    """The authorization server. The secret is sent nowhere else."""
    client_id: str = Field(min_length=1)
    client_secret: str = Field(min_length=1, repr=False)
    scopes: list[str] = []

    model_config = ConfigDict(coerce_numbers_to_str=True)


class McpSpec(Spec):
    command: list[str] | None = Field(default=None, min_length=1)
    env: dict[str, str] = Field(default={}, repr=False)
    url: str | None = Field(default=None, repr=False)
    headers: dict[str, str] = Field(default={}, repr=False)
    oauth: OAuthSpec | None = None
    auth: str | SkipJsonSchema[Callable[[Any], Any]] | None = None
    """`FILE.py:FUNCTION`, or in Python the function itself: from a call's Context to its HTTP headers."""
    prefix: str = Field(default="", pattern=r"^[A-Za-z0-9_.-]{0,32}$")
    """Goes before the name of each of this server's tools."""
    timeout: Seconds = 30.0
    signed_by: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    """An Ed25519 public key. This server's tools are held until their descriptors are signed with it."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("an MCP server needs exactly one of `command` and `url`")
        if self.command and (self.auth or self.oauth):
            raise ValueError("`auth` and `oauth` need a `url`. Give a `command` its credentials in `env`")
        if isinstance(self.auth, str) and not re.fullmatch(r".+\.py:\w+", self.auth):
            raise ValueError("`auth` names no function. Write it like auth.py:headers_for")
        return self


class HarnessSpec(Spec):
    """An agent behind a server of the Unified Harness Protocol."""

    url: str = Field(pattern="^https?://", repr=False)
    api_key: str | None = Field(default=None, repr=False)
    description: str = "Hand a task to another agent, and get its answer."
    harness: str | None = None
    """Its id on that server. Unset: the server's default."""
    model: str | None = None
    price: Price | None = None
    """Unset: the cost of its tasks is unknown."""
