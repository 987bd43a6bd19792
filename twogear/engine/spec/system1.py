"""The agent file's `system1` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from twogear.engine.spec.fields import Name, Seconds, Spec
from twogear.engine.spec.providers import Price


class RemoteSpec(Spec):
    """A server of the System One API that chooses first tools."""

    url: str = Field(pattern=r"^https?://[^\s/]\S*$", repr=False)
    api_key: str | None = Field(default=None, pattern=r"^\s*[!-~]*\s*$", repr=False)
    model: str = Field(default="jev-latest", min_length=1)
    tier: Literal["first", "second"] = "first"
    """`first`: in place of the local tool head. `second`: only where that one is unsure."""
    price: Price | None = None
    """Unset: what its decisions cost is shown as unknown."""
    timeout: Annotated[Seconds, Field(le=60)] = 5.0
    """For one decision, with its retry."""


class System1Spec(Spec):
    examples: str | None = None
    calibration: str | None = None
    """Labelled rows drawn at random from real traffic. They can certify a model, and never train one."""
    columns: dict[str, str] = {}
    """What the files of examples and of calibration rows call these columns."""
    encoding: str | None = None
    """The encoding of those files, if it is not one of Unicode's."""
    max_error: float = Field(default=0.05, gt=0, le=1)
    """1: a best guess, with no assurance."""
    sample: float = Field(default=0.05, ge=0, le=1)
    """The share of decisions that keeps going to the planner, or with none to review, as a check."""
    promote: Literal["manual", "auto"] = "manual"
    """`auto`: a challenger that is certified takes over by itself."""
    mode: Literal["active", "shadow", "off"] | None = None
    """Unset: active with examples or a promoted model, shadow without."""
    encoder: str | None = None
    model: str | None = None
    """A bundle from `twogear train`."""
    latency_budget_ms: float | None = Field(default=None, gt=0)
    """A decision that takes longer escalates."""
    out_of_scope: float | None = Field(default=None, ge=0, lt=1)
    """The expected share of requests that no tool fits. Unset: as among the examples."""
    retrain: Annotated[Seconds, Field(ge=60)] | None = None
    """How often a challenger is trained for each tenant whose labels have changed, besides as they gather."""
    remote: RemoteSpec | None = None
    questions: dict[Name, str] = {}
    """For /v1/systemone: each question's name, and its folder from `twogear train --question`."""
    entailment: str | None = None
    """For /v1/systemone: the name or folder of a model that answers untrained questions."""

    @model_validator(mode="after")
    def _off_serves_no_questions(self) -> Self:
        if self.mode == "off" and (self.questions or self.entailment):
            raise ValueError(
                "`mode: off` loads no model, so `questions` and `entailment` would not be served. "
                "Remove them, or write `mode: shadow`, which takes no call in jobs"
            )
        return self
