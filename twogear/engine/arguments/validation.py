"""Validating arguments against a tool's JSON Schema."""

import json
import re
from contextvars import ContextVar
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import Any

import jsonschema_rs

from twogear.engine import regexes
from twogear.engine.canonical import ExactNumber, dumps
from twogear.engine.limits import MAX_ARGUMENT_BYTES, MAX_DEPTH, too_deep
from twogear.engine.redaction import PLACEHOLDER

_EXACT_INTEGERS = 2**53
_MOST_BYTES_FULLY_EXPLAINED = 20_000
"""Larger arguments get their first fault only, since the library builds every fault before it gives one."""
_MAX_MATCHED_KEY = 256
"""The library alone runs `patternProperties`, and its look-arounds take time quadratic in a key's length."""

_KNOWN_DRAFT = re.compile(r"https?://json-schema\.org/(draft-0[467]|draft/20(19-09|20-12))/schema#?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\$", re.DOTALL)

_matcher: ContextVar[regexes.Matcher] = ContextVar("matcher")


class _Pattern:
    """The keyword `pattern`: on the library's linear engine if that can run it, else under a time limit."""

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        self._source, self._linear = value, None
        try:
            self._linear = jsonschema_rs.validator_for(
                {"pattern": value}, pattern_options=jsonschema_rs.RegexOptions(), offline=True
            )
        except ValueError:
            # As in ECMA-262, `$` matches only at the very end, and `\d` and `\w` are ASCII.
            strict = _PATTERN_TOKEN.sub(lambda token: r"\Z" if token[0] == "$" else token[0], value)
            self._backtracking = strict if r"\p{" in value.lower() else f"(?a){strict}"
            if fault := regexes.fault(self._backtracking):
                raise ValueError(f"{value!r} is not a regular expression ({fault})") from None

    def validate(self, instance: Any) -> None:
        if not isinstance(instance, str):
            return
        if self._linear:
            matches = self._linear.is_valid(instance)
        else:
            matches = _matcher.get().search(self._backtracking, instance)
        if not matches:
            raise ValueError(
                f"{json.dumps(instance[:300], ensure_ascii=False)} does not match {self._source}"
            )


@lru_cache(maxsize=2048)
def _validator(schema_json: str) -> jsonschema_rs.Validator:
    schema = _readable(json.loads(schema_json, parse_float=Decimal))
    if not _KNOWN_DRAFT.fullmatch(str(schema.get("$schema"))):
        schema.pop("$schema", None)
    return jsonschema_rs.validator_for(
        schema,
        offline=True,  # A `$ref` to an address or a file fails instead of being fetched.
        validate_formats=False,
        keywords={"pattern": _Pattern},
        pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=10_000),
    )


def _readable(value: Any, longest_key: int | None = None) -> Any:
    """The value in the types that the library takes."""
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        if longest_key and any(len(key) > longest_key for key in value):
            raise ValueError(f"a key is longer than {longest_key} characters")
        readable = {_readable(key): _readable(part, longest_key) for key, part in value.items()}
        if len(readable) != len(value):
            raise ValueError("two keys differ only in invalid Unicode")
        return readable
    if isinstance(value, list):
        return [_readable(part, longest_key) for part in value]
    return Decimal(value.text) if isinstance(value, ExactNumber) else value


def schema_fault(schema: dict[str, Any]) -> str | None:
    """Why no arguments can be checked against this schema, if there is a reason."""
    try:
        _validator(dumps(schema))
    except (ValueError, TypeError, RecursionError, jsonschema_rs.ReferencingError) as error:
        return _describe(error, "the schema")
    return None


def normalize(value: Any) -> Any:
    """Give each value one form. JSON does not tell 5.0 from 5, so a digest must not either."""
    if isinstance(value, dict):
        return {key: normalize(part) for key, part in value.items()}
    if isinstance(value, list):
        return [normalize(part) for part in value]
    if isinstance(value, float) and abs(value) < _EXACT_INTEGERS and value == int(value):
        return int(value)
    return value


def argument_fault(args: Any, schema: dict[str, Any]) -> str | None:
    """Why these arguments may not be passed to a tool with this schema, if there is a reason."""
    if too_deep(args):
        return f"the arguments are nested more than {MAX_DEPTH} levels deep"
    try:
        if (size := len(dumps(args, allow_nan=False))) > MAX_ARGUMENT_BYTES:
            return f"the arguments are larger than {MAX_ARGUMENT_BYTES // 2**20} MiB"
        validator = _validator(schema_json := dumps(schema))
        instance = _readable(args, _MAX_MATCHED_KEY if '"patternProperties"' in schema_json else None)
        _matcher.set(matcher := regexes.Matcher(size))
        errors = _errors(validator, instance, 5 if size <= _MOST_BYTES_FULLY_EXPLAINED else 1)
        # Under `not` or `if`, a pattern that gave up would otherwise pass for one that did not match.
        matcher.require_time_left()
    except Exception as error:  # Fails closed on NaN, a dangling `$ref` or a pattern that takes too long.
        return f"the arguments could not be checked ({_describe(error, 'the schema')})"
    return "; ".join(_describe(error, "arguments") for error in errors) or None


def _errors(
    validator: jsonschema_rs.Validator, instance: Any, most: int
) -> list[jsonschema_rs.ValidationError]:
    try:
        validator.validate(instance)
    except jsonschema_rs.ValidationError as first:
        errors = [first] if most == 1 and not _is_deferred(first) else validator.iter_errors(instance)
        return list(islice((error for error in errors if not _is_deferred(error)), most))
    return []


def _is_deferred(error: jsonschema_rs.ValidationError) -> bool:
    """A placeholder need not have its credential's form. The toolbox checks the credential itself."""
    if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.AnyOf):
        return any(all(map(_is_deferred, branch)) for branch in error.kind.context)
    is_about_form = error.kind.name in ("pattern", "minLength", "maxLength", "enum")
    return is_about_form and isinstance(error.instance, str) and bool(PLACEHOLDER.search(error.instance))


def _describe(error: Exception, whole: str) -> str:
    if not isinstance(error, jsonschema_rs.ValidationError):
        return str(error)
    text = error.message
    # The value comes first and the reason last.
    text = text if len(text) <= 300 else f"{text[:100]} ... {text[-200:]}"
    return f"{'.'.join(map(str, error.instance_path)) or whole}: {text}"
