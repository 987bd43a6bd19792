"""Validating arguments against a tool's JSON Schema."""

import json
from functools import lru_cache
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry

from twogear.engine.limits import MAX_ARGUMENT_BYTES, MAX_DEPTH, too_deep

_EXACT_INTEGERS = 2**53


def schema_fault(schema: dict[str, Any]) -> str | None:
    try:
        validator_for(schema, default=Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        return error.message
    return None


@lru_cache(maxsize=2048)
def _validator(schema_json: str) -> Validator:
    schema = json.loads(schema_json)
    # With an empty registry, a `$ref` to an address fails instead of being fetched.
    return validator_for(schema, default=Draft202012Validator)(schema, registry=Registry())


def normalize(value: Any) -> Any:
    """Give each value one form. JSON does not tell 5.0 from 5, so a digest must not either."""
    if isinstance(value, dict):
        return {key: normalize(part) for key, part in value.items()}
    if isinstance(value, list):
        return [normalize(part) for part in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_INTEGERS:
        return int(value)
    return value


def argument_fault(args: dict[str, Any], schema: dict[str, Any]) -> str | None:
    """Why these arguments may not be passed to a tool with this schema, if there is a reason."""
    if too_deep(args):
        return f"the arguments are nested more than {MAX_DEPTH} levels deep"
    try:
        if len(json.dumps(args, allow_nan=False)) > MAX_ARGUMENT_BYTES:
            return f"the arguments are larger than {MAX_ARGUMENT_BYTES // 2**20} MiB"
        errors = list(islice(_validator(json.dumps(schema)).iter_errors(args), 5))
    except Exception as error:  # Fails closed on NaN, a dangling `$ref` or a pattern that Python lacks.
        return f"the arguments could not be checked ({error})"
    faults = (f"{'.'.join(map(str, e.absolute_path)) or 'arguments'}: {e.message[:300]}" for e in errors)
    return "; ".join(faults) or None
