"""The agent file's LLM, and its prices."""

from typing import Any, Literal

from pydantic import Field

from twogear.engine.spec.fields import Seconds, Spec, Usd


class Price(Spec):
    """USD per million tokens."""

    input: Usd = 0.0
    output: Usd = 0.0


class System2Spec(Spec):
    model: str
    base_url: str | None = None
    api_key: str | None = Field(default=None, repr=False)
    api: Literal["chat", "responses"] = "chat"
    price: Price = Price()
    timeout: Seconds = 120.0
    max_output_tokens: int = Field(default=4096, ge=16)
    context_tokens: int = Field(default=64_000, ge=1000)
    """How much of a job the planner is shown; older turns are left out."""
    outage_cap: int = Field(default=100, ge=0)
    """How many decisions an hour go to the LLM only because System 1 is failing. The rest go to people."""
    params: dict[str, Any] = {}
    """Added to each request. `null` removes a parameter that the provider refuses."""
