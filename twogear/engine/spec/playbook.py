"""Playbooks, as the agent file writes them."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from twogear.engine.spec.fields import Pattern, Spec

Wordings = str | Annotated[list[str], Field(min_length=1)]
"""A description of an option, or several ways of putting it."""


class Pick(Spec):
    """System 1 chooses the element of a list that the user means."""

    pick: str
    value: str | None = None
    """The field to pass on, if the elements are objects. Unset: `id`."""
    describe: str | None = None
    """A template over `item`: how System 1 reads a candidate. Unset: all of its values."""


class Generate(Spec):
    """System 2 writes this one value."""

    generate: str


class Ask(Spec):
    """A typed question about the user's text. With the options `true` and `false`, the answer is a boolean."""

    question: str = ""
    options: dict[str, Wordings] = Field(min_length=2, max_length=255)


class Step(Spec):
    id: str | None = Field(default=None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    tool: str | None = None
    args: dict[str, Any] = {}
    ask: Ask | None = None
    condition: str | None = Field(default=None, alias="if")
    expect: str | None = None
    """A condition on `result`. Any other result is a surprise, and hands the job over."""
    for_each: str | None = None
    max_items: int = Field(default=100, ge=1, le=10_000)

    @model_validator(mode="after")
    def _one_job(self) -> Self:
        if (self.tool is None) == (self.ask is None):
            raise ValueError("a step needs exactly one of `tool` and `ask`")
        if self.ask and (self.id is None or self.args or self.for_each or self.expect):
            raise ValueError("a step that asks needs an `id`, and takes no `args`, `for_each` or `expect`")
        return self


class Playbook(Spec):
    description: str
    inputs: dict[str, Pattern | str | bool | int | float] = {}
    steps: list[Step] = Field(min_length=1)
    verify: str | None = None
    reply: str | None = None


_FORMS: dict[str, type[Pattern | Pick | Generate]] = {"pattern": Pattern, "pick": Pick, "generate": Generate}


def form_of(argument: Any) -> Pattern | Pick | Generate | None:
    """None for a constant or a template."""
    keys = [key for key in _FORMS if key in argument] if isinstance(argument, dict) else []
    return _FORMS[keys[0]].model_validate(argument) if keys else None
