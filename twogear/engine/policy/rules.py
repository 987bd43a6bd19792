"""Policies: confidence floors and CEL rules."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from twogear.engine.arguments.amounts import StandIns
from twogear.engine.canonical import version_of
from twogear.engine.errors import ConfigError, SpecError
from twogear.engine.spec.agent import PolicySpec

RULE_VARIABLES = (
    "tool",
    "args",
    "origin",
    "risk",
    "source",
    "confidence",
    "estimated_cost_usd",
    "mcp_scope",
    "tenant",
    "context",
    "results",
)

# The CEL library ends a string at its first NUL, which would hide the rest of a value from a rule,
# and it cannot take a lone surrogate at all.
_UNREADABLE = re.compile("[\0\ud800-\udfff]")


class ConditionError(Exception):
    """A condition gave neither true nor false."""


def _readable(value: Any) -> Any:
    if isinstance(value, str):
        return _UNREADABLE.sub("\ufffd", value)
    if isinstance(value, Mapping):
        readable = {_readable(key): _readable(part) for key, part in value.items()}
        if len(readable) != len(value):
            raise ConditionError("two keys differ only in characters that rules cannot read")
        return readable
    return [_readable(part) for part in value] if isinstance(value, list) else value


@lru_cache(maxsize=32)
def _environment(variables: tuple[str, ...]) -> cel.Env:
    return cel.NewEnv(variables=dict.fromkeys(variables, cel.Type.DYN), extensions=[ext_strings.ExtStrings()])


class Condition:
    def __init__(self, source: str, variables: Sequence[str], returns: str = "BOOL") -> None:
        self.source = source
        self._named = set(re.findall(r"\w+", source))
        try:
            self._expression = _environment(tuple(variables)).compile(source)
        except RuntimeError as error:
            cause = re.sub(r"^.*?<input>:-?\d+:-?\d+: | \(in container ''\)", "", str(error).splitlines()[0])
            raise ConfigError(
                f"{source!r} is not valid CEL: {cause}. Write a condition over {', '.join(variables)}"
            ) from None
        if not self._expression.return_type().name().startswith((returns, "DYN")):
            wanted = (
                "neither true nor false. Write a comparison" if returns == "BOOL" else "not a list. Name one"
            )
            raise ConfigError(f"{source!r} is {wanted}")

    def value(self, values: Mapping[str, Any]) -> Any:
        try:
            named = {name: values[name] for name in self._named & values.keys()}
            exact = StandIns(named)
            result = self._expression.eval(data=_readable(exact.put(named)))
            # An error comes back as a value, and that value is truthy.
            if result.type() == cel.Type.ERROR:
                raise ConditionError(str(result.value()))
            return json.loads(json.dumps(result.plain_value(), allow_nan=False), parse_float=exact.number_for)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ConditionError(str(error)) from None

    def holds(self, values: Mapping[str, Any]) -> bool:
        if not isinstance(found := self.value(values), bool):
            raise ConditionError("it is neither true nor false")
        return found


compiled = lru_cache(maxsize=2048)(Condition)


class Policy:
    def __init__(self, spec: PolicySpec) -> None:
        self.spec = spec
        # Defaults are left out, so that a release that adds a key changes no stored policy's version.
        self.body = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        content = version_of(self.body)
        self.version = f"{spec.policy_id}@{content}" if spec.policy_id else content
        self.conditions: list[Condition] = []
        for index, rule in enumerate(spec.rules):
            try:
                self.conditions.append(Condition(rule.condition, RULE_VARIABLES))
            except ConfigError as error:
                raise SpecError(("rules", index, "if"), str(error)) from None
