"""The kinds of value that the agent file's sections are made of."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator

from twogear.engine import regexes
from twogear.engine.canonical import ExactNumber

DEFAULT_TENANT = "default"
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?) *(ms|s|m|h|d) *"


def seconds_in(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(r"\d+(\.\d+)?", value.strip()):
        return value
    text = value.strip().lower()
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise ValueError(f"{value!r} is not a duration. Write one like 500ms, 30s, 10m, 48h or 7d")
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_DURATION_PART, text))


def _regex(value: str) -> str:
    if fault := regexes.fault(value):
        raise ValueError(f"{value!r} is not a regular expression ({fault}). Correct the pattern")
    return value


Seconds = Annotated[float, BeforeValidator(seconds_in), Field(gt=0, le=3650 * 86400)]
Number = Annotated[
    float, WrapValidator(lambda value, check: value if isinstance(value, ExactNumber) else check(value))
]
"""A float that keeps every digit."""
Regex = Annotated[str, AfterValidator(_regex)]
Share = Annotated[float, Field(ge=0, le=1)]
Usd = Annotated[float, Field(ge=0, le=1e9)]
Name = Annotated[str, Field(pattern=NAME_PATTERN)]


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, populate_by_name=True)


class Pattern(Spec):
    """Extracts an argument from the user's text: the first group if there is one, else the match."""

    pattern: Regex


Binding = Pattern | str | bool | int | Number
"""Where System 1 gets an argument: a pattern, a `{{template}}` over `context` or `results`, or a constant."""
