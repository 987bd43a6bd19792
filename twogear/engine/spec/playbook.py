"""Playbooks, as the agent file writes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from twogear.engine.limits import MAX_CHILDREN, MAX_PARALLEL
from twogear.engine.spec.fields import Name, Number, Pattern, Seconds, Spec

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


class WaitFor(Spec):
    until: str | None = Field(default=None, min_length=1)
    """A moment with its offset, such as 2027-01-31T09:00:00+01:00, or a template that gives one."""
    event: str | None = Field(default=None, min_length=1)
    timeout: Seconds | None = None

    @model_validator(mode="after")
    def _has_one_end(self) -> Self:
        if (self.until is None and self.event is None) or (self.timeout and (self.until or not self.event)):
            raise ValueError(
                "a wait is a duration, `{until: TIME}` or `{event: NAME, timeout: 3d}`. Write one"
            )
        return self


_KEYS_OF_STEP = {
    "tool": {"args", "expect", "for_each", "max_items"},
    "ask": set(),
    "wait": {"expect"},
    "playbook": {"inputs", "expect", "for_each", "max_items", "parallel", "on_error"},
}


class Step(Spec):
    id: str | None = Field(default=None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    tool: str | None = None
    args: dict[str, Any] = {}
    ask: Ask | None = None
    wait: Seconds | WaitFor | None = None
    playbook: Name | None = None
    """Is run as a child job, or with `for_each` as one for each item."""
    inputs: dict[str, Any] = {}
    parallel: int = Field(default=10, ge=1, le=MAX_PARALLEL)
    on_error: Literal["fail", "continue"] = "fail"
    """What follows, once all children have ended, if one did not complete."""
    condition: str | None = Field(default=None, alias="if")
    expect: str | None = None
    """A condition on `result`. Any other result is a surprise, and hands the job over."""
    for_each: str | None = None
    max_items: int | None = Field(default=None, ge=1, le=MAX_CHILDREN)
    """Unset: 100 calls, or 10,000 children."""

    @model_validator(mode="after")
    def _one_job(self) -> Self:
        kinds = [kind for kind in _KEYS_OF_STEP if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError("a step needs exactly one of `tool`, `ask`, `wait` and `playbook`")
        if self.ask and self.id is None:
            raise ValueError("a step that asks needs an `id`. Add one")
        given = self.model_dump(exclude_defaults=True).keys() - {"id", "condition", kinds[0]}
        if spare := sorted(given - _KEYS_OF_STEP[kinds[0]]):
            raise ValueError(f"a step with `{kinds[0]}` takes no `{spare[0]}`. Remove it")
        return self

    @property
    def most_items(self) -> int:
        return self.max_items or (MAX_CHILDREN if self.playbook else 100)


class Playbook(Spec):
    description: str = ""
    inputs: dict[str, dict[str, Any] | str | bool | int | Number] = {}
    """Each is a JSON Schema, `{pattern: REGEX}` over the request, a template over `context`, or a constant."""
    on_failure: Literal["hand_over", "undo"] = "hand_over"
    steps: list[Step] = Field(min_length=1)
    verify: str | None = None
    reply: str | None = None
    result: Any = None
    """A template for the job's result. Unset: the last step's, if that runs child jobs."""
    output: dict[str, Any] | None = None
    """The JSON Schema of `result`. Unset: the agent's `output`, where the playbook ends a job that is no child."""

    @property
    def patterns(self) -> dict[str, Pattern]:
        given = self.inputs.items()
        return {
            name: Pattern(**each) for name, each in given if isinstance(each, dict) and [*each] == ["pattern"]
        }

    @property
    def schemas(self) -> dict[str, dict[str, Any]]:
        return {
            name: each
            for name, each in self.inputs.items()
            if isinstance(each, dict) and [*each] != ["pattern"]
        }

    @property
    def fixed(self) -> dict[str, Any]:
        """The inputs that are not the proposer's to choose."""
        return {name: each for name, each in self.inputs.items() if not isinstance(each, dict)}

    @property
    def reads_the_request(self) -> bool:
        forms = (form_of(part) for step in self.steps for part in step.args.values())
        return any(step.ask or step.playbook for step in self.steps) or any(forms)


_FORMS: dict[str, type[Pattern | Pick | Generate]] = {"pattern": Pattern, "pick": Pick, "generate": Generate}


def form_of(argument: Any) -> Pattern | Pick | Generate | None:
    """None for a constant or a template."""
    keys = [key for key in _FORMS if key in argument] if isinstance(argument, dict) else []
    return _FORMS[keys[0]].model_validate(argument) if keys else None
