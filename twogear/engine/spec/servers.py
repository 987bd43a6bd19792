"""The agent file's MCP servers and remote harnesses."""

from typing import Self

from pydantic import ConfigDict, Field, model_validator

from twogear.engine.spec.fields import Seconds, Spec
from twogear.engine.spec.providers import Price


class McpSpec(Spec):
    command: list[str] | None = Field(default=None, min_length=1)
    env: dict[str, str] = Field(default={}, repr=False)
    url: str | None = None
    headers: dict[str, str] = Field(default={}, repr=False)
    timeout: Seconds = 30.0
    signed_by: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    """An Ed25519 public key. This server's tools are held until their descriptors are signed with it."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("an MCP server needs exactly one of `command` and `url`")
        return self


class HarnessSpec(Spec):
    """An agent behind a server of the Unified Harness Protocol."""

    url: str = Field(pattern="^https?://", repr=False)
    api_key: str | None = Field(default=None, repr=False)
    description: str = "Hand a task to another agent, and get its answer."
    harness: str | None = None
    """Its id on that server. Unset: the server's default."""
    model: str | None = None
    price: Price = Price()
