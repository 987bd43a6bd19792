"""A function's parameters: the schema that a planner sees, and the values that the function gets."""

import inspect
import json
import threading
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from twogear.engine.arguments.amounts import as_digits
from twogear.engine.arguments.validation import schema_fault
from twogear.engine.canonical import holds_exact_number
from twogear.engine.errors import ConfigError, ToolError
from twogear.tools.schemas import IDEMPOTENCY_KEY, input_schema, takes_key

MAX_PROGRESS_CHARACTERS = 500


@dataclass(frozen=True)
class Context:
    """What a tool is told about the job. Ask for it with a parameter of this type."""

    job_id: str
    tenant: str
    idempotency_key: str
    """The same for every attempt at one call, and different for every other call."""
    context: dict[str, Any] = field(default_factory=dict, repr=False)
    """The values that the authenticated caller gave the job."""
    on_progress: Callable[[str], None] = field(default=lambda text: None, repr=False, compare=False)
    """Whoever makes the call sets this. A tool may call it from a thread of its own."""
    cancellation: threading.Event = field(default_factory=threading.Event, repr=False, compare=False)
    """Whoever makes the call sets this event. A tool that is not async may wait on it."""

    def progress(self, text: str) -> None:
        """Says how far the call has come. Each report also starts the call's time-out afresh, up to a cap."""
        self.on_progress(str(text)[:MAX_PROGRESS_CHARACTERS])

    @property
    def cancelled(self) -> bool:
        """Whether the job was cancelled, or the call has run out of time. The tool should then stop."""
        return self.cancellation.is_set()


class _UntitledSchema(GenerateJsonSchema):
    """Titles that repeat a parameter's name cost the planner tokens and tell it nothing."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Parameters:
    def __init__(
        self, function: Callable[..., Any], tool_name: str, given: dict[str, Any] | None = None
    ) -> None:
        """`given` is a JSON Schema to show in place of the one that the type hints make."""
        written = list(inspect.signature(function).parameters.values())
        self._all = [each for each in written if given is None or each.kind is not each.VAR_KEYWORD]
        self._takes_rest = len(self._all) < len(written)
        self._rest_takes_key = self._takes_rest and takes_key(given or {})
        self._for_context: set[str] = set()
        self._floats: set[str] = set()
        fields: dict[str, Any] = {}
        for parameter in self._all:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise ConfigError(f"tool {tool_name}: `{parameter}` has no schema. Name each parameter")
            hint = _hint(function, parameter, tool_name)
            if hint in (float, float | None):
                self._floats.add(parameter.name)
            if hint in (Context, Context | None):
                self._for_context.add(parameter.name)
            elif parameter.name != IDEMPOTENCY_KEY:
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[_field_name(parameter)] = (Annotated[hint, Field(alias=parameter.name)], default)
        try:
            config = ConfigDict(extra="forbid", allow_inf_nan=False)
            self._model: type[BaseModel] = create_model(tool_name, __config__=config, **fields)
            self.schema = self._model.model_json_schema(schema_generator=_UntitledSchema)
        except PydanticUserError as error:
            cause = error.message.split(". ")[0].splitlines()[0]
            raise ConfigError(
                f"tool {tool_name}: a parameter's type has no JSON form ({cause}). "
                "Use JSON types, dates, enums, dataclasses or pydantic models"
            ) from None
        self.schema.pop("title", None)
        # Pydantic would drop a nested key that it does not know, and run less than was approved.
        nested = [part for part in self.schema.get("$defs", {}).values() if "properties" in part]
        for part in nested:
            part.setdefault("additionalProperties", False)
        some_are_open = any(part["additionalProperties"] for part in nested)
        self._extra: Literal["forbid"] | None = None if some_are_open else "forbid"
        self._hinted_schema = self.schema
        if given is not None:
            self.schema = self._checked(input_schema(given), tool_name)

    def _checked(self, schema: dict[str, Any], tool_name: str) -> dict[str, Any]:
        if fault := schema_fault(schema):
            raise ConfigError(f"tool {tool_name}: `parameters` is unusable: {fault}. Correct the schema")
        if schema.setdefault("type", "object") != "object":
            raise ConfigError(
                f"tool {tool_name}: `parameters` must describe an object. Set its type to object"
            )
        for name in () if self._takes_rest else schema.get("properties", ()):
            if name not in self._hinted_schema["properties"]:
                raise ConfigError(
                    f"tool {tool_name}: `parameters` has `{name}`, which the function does not take. "
                    "Add that parameter, or **arguments"
                )
        for name in self._hinted_schema.get("required", ()):
            if name not in schema.get("required", ()):
                raise ConfigError(
                    f"tool {tool_name}: the function needs `{name}`, which `parameters` does not require. "
                    "Require it, or give it a default"
                )
        return schema

    def bind(self, args: dict[str, Any], context: Context) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments. Raises ToolError if the function's types refuse `args`."""
        positional, keywords = [], {}
        if self._takes_rest:
            named = {parameter.name for parameter in self._all}
            keywords = {name: value for name, value in args.items() if name not in named}
            args = {name: value for name, value in args.items() if name in named}
        if self._rest_takes_key:
            keywords[IDEMPOTENCY_KEY] = context.idempotency_key
        checked = self._validate(as_digits(args, self._hinted_schema))
        for parameter in self._all:
            value: Any
            if parameter.name in self._for_context:
                value = context
            elif parameter.name == IDEMPOTENCY_KEY:
                value = context.idempotency_key
            elif parameter.name in args or parameter.default is parameter.empty:
                value = getattr(checked, _field_name(parameter))
                if parameter.name not in self._floats:
                    value = _unrounded(value, args.get(parameter.name))
            else:
                declared = isinstance(parameter.default, FieldInfo)
                value = getattr(checked, _field_name(parameter)) if declared else parameter.default
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[parameter.name] = value
        return positional, keywords

    def _validate(self, args: dict[str, Any]) -> BaseModel:
        # Strict: a rule that judged the text "900" or the flag `true` has not judged a number.
        try:
            return self._model.model_validate_json(json.dumps(args), strict=True, extra=self._extra)
        except ValidationError:
            # To JSON Schema 5.0 is an integer, and it is the same number.
            whole = json.dumps(json.loads(json.dumps(args), parse_float=_whole_if_equal))
        try:
            return self._model.model_validate_json(whole, strict=True, extra=self._extra)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, part['loc']))}: {part['msg']}" for part in error.errors())
            raise ToolError(f"Invalid arguments. {'; '.join(problems)}") from None


def _unrounded(checked: Any, given: Any) -> Any:
    """Pydantic reads each number as a float. What it left as plain JSON is passed with all its digits."""
    if holds_exact_number(given) and repr(checked) == repr(json.loads(json.dumps(given))):
        return given
    return checked


def _whole_if_equal(text: str) -> float | int:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) <= 2**53 else number


def _field_name(parameter: inspect.Parameter) -> str:
    # The real name is the alias, so that `json`, `model_config` and `_private` are all allowed.
    return f"argument_{parameter.name}"


def _hint(function: Callable[..., Any], parameter: inspect.Parameter, tool_name: str) -> Any:
    """Resolved one by one, so that a return type imported only for type checkers does no harm."""
    if parameter.annotation is parameter.empty:
        return Any
    written = inspect.unwrap(getattr(function, "func", function))
    namespace = getattr(written, "__globals__", None) or vars(inspect.getmodule(written))
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["hint"]
    except Exception as error:
        raise ConfigError(
            f"tool {tool_name}: the type of `{parameter.name}` cannot be resolved ({error}). "
            "Import or define it at the top level of the module"
        ) from None
