"""The agent file's LLM, and its prices."""

from typing import Any, Literal

from pydantic import Field

from twogear.engine.spec.fields import Seconds, Spec, Usd


class Price(Spec):
    """USD per million tokens."""

    input: Usd = 0.0
    cached_input: Usd | None = None
    """Unset: as `input`."""
    output: Usd = 0.0

    def of(self, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> float:
        """`cached_tokens` are among the `input_tokens`."""
        cached = self.input if self.cached_input is None else self.cached_input
        read = (input_tokens - cached_tokens) * self.input + cached_tokens * cached
        return round((read + output_tokens * self.output) / 1e6, 9)


class System2Spec(Spec):
    model: str
    base_url: str | None = Field(default=None, repr=False)
    api_key: str | None = Field(default=None, repr=False)
    headers: dict[str, str] = Field(default={}, repr=False)
    api: Literal["chat", "responses"] | None = None
    """Unset: Chat Completions, unless the provider says that the model needs Responses."""
    price: Price | None = None
    """Unset: the model's list price, if it is known."""
    timeout: Seconds = 120.0
    max_output_tokens: int | None = Field(default=None, ge=16)
    """Unset: 4,096, and more in a job whose replies were cut off."""
    context_tokens: int = Field(default=64_000, ge=1000)
    """How much of a job the planner is shown; older turns are left out."""
    outage_cap: int = Field(default=100, ge=0)
    """How many decisions an hour go to the LLM only because System 1 is failing. The rest go to people."""
    params: dict[str, Any] = {}
    """Added to each request. `null` removes a parameter that the provider refuses."""
