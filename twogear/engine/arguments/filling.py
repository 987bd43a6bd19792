"""Filling a tool's arguments. A value is found or it is missing; none is made up."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from twogear.engine.arguments import trusted
from twogear.engine.arguments.dates import today_of
from twogear.engine.arguments.forms import Unfit, convert, items_of
from twogear.engine.arguments.mentions import Mention, mentions_in
from twogear.engine.arguments.parameters import Parameter, parameter_of, parameters_of
from twogear.engine.arguments.patterns import extract
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.arguments.words import NEGATION, Span, overlaps, points_back, stems_of, words_of
from twogear.engine.paths import MissingValue, flatten, look_up
from twogear.engine.spec.catalog import Tool
from twogear.engine.spec.fields import Pattern
from twogear.engine.templates import as_text, references, render
from twogear.schemas.system1 import Event, Issue, Origin


@dataclass
class Arguments:
    """Fit to propose only when there are no issues."""

    values: dict[str, Any] = field(default_factory=dict)
    template: dict[str, Any] = field(default_factory=dict)
    """`values`, with references to the context left as references."""
    origin: dict[str, Origin] = field(default_factory=dict)
    issues: list[Issue] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    """Where the text gives the values."""
    inferred: bool = False
    """Whether a learned span gave one of them."""


@dataclass(frozen=True)
class Learned:
    """What labelled examples add to a tool's bindings."""

    spans: Mapping[str, list[Span]] = field(default_factory=dict)
    """For each parameter that is tagged, where this text gives it. An empty list: it does not."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """The result field that a parameter is taken from."""


def bind(
    tool: Tool,
    text: str,
    context: Mapping[str, Any],
    *,
    events: Sequence[Event] = (),
    earlier: Sequence[str] = (),
    learned: Learned | None = None,
) -> Arguments:
    """`events` offer their trusted fields, and `earlier` messages (latest first) what "it" stands for.

    Issues have the codes `missing_argument`, `ambiguous_argument`, `invalid_argument` and `unbound_value`.
    """
    schema = tool.descriptor.input_schema
    has_parameters = tool.rules.args or schema.get("properties") or schema.get("required")
    if tool.rules.effect == "read" and not has_parameters:
        return Arguments()
    return _Binder(tool, text, context, events, learned or Learned()).bind(earlier)


class _Binder:
    def __init__(
        self, tool: Tool, text: str, context: Mapping[str, Any], events: Sequence[Event], learned: Learned
    ) -> None:
        self._tool, self._text, self._context = tool, text, context
        self._fields, self._learned, self._today = trusted.result_fields(events), learned, today_of(context)
        self._used = [value for event in events for value in (event.args or {}).values()]
        schema = tool.descriptor.input_schema
        self._parameters = {name: parameter_of(name, schema) for name in tool.rules.args} | parameters_of(
            schema
        )
        # "Body Mass Index" is what the tool is about, not a value for it.
        topic = stems_of(f"{tool.name} {tool.descriptor.description}")
        found = mentions_in(text)
        self._mentions = [m for m in found if m.kind != "name" or not topic >= (stems_of(m.text) or {""})]
        self._bound = Arguments()
        self._faults: dict[str, Unfit] = {}
        self._taken: list[Span] = []

    def bind(self, earlier: Sequence[str]) -> Arguments:
        bound, bindings = self._bound, self._tool.rules.args
        for parameter in self._parameters.values():
            self._attempt(parameter, self._from_binding if parameter.name in bindings else self._from_spans)
        for parameter in self._unbound():
            self._attempt(parameter, self._from_schema)
        for parameter in self._parameters.values():
            self._attempt(parameter, self._from_trusted)
        if earlier and points_back(self._text):
            self._from_message(earlier[0])
        for name, parameter in self._parameters.items():
            if name in self._faults or (parameter.required and name not in bound.values):
                bound.issues.append(self._issue(name, self._faults.get(name, Unfit("missing_argument"))))
        if not bound.issues and (fault := argument_fault(bound.values, self._tool.descriptor.input_schema)):
            at_fault = (name for name in bound.values if fault.startswith((f"{name}:", f"{name}.")))
            bound.issues.append(Issue(field=next(at_fault, "arguments"), code="invalid_argument"))
        if not bound.issues and (dropped := self._dropped()):
            bound.issues.append(Issue(field=dropped, code="unbound_value"))
        return bound

    def _attempt(self, parameter: Parameter, source: Callable[[Parameter], None]) -> None:
        try:
            if parameter.name not in self._faults:
                source(parameter)
        except Unfit as unfit:
            if unfit.code != "missing_argument":
                self._faults[parameter.name] = unfit

    def _set(self, name: str, value: Any, origin: Origin, template: Any = None) -> None:
        self._bound.values[name], self._bound.origin[name] = value, origin
        self._bound.template[name] = value if template is None else template

    def _take(self, parameter: Parameter, spans: list[Span]) -> None:
        self._taken += spans
        for mention in self._mentions:
            is_amount = parameter.kind == "number" or (mention.unit and mention.unit[0] == "money")
            unreadable = mention.kind == "number" and mention.number is None
            if unreadable and is_amount and overlaps(mention.span, spans):
                raise Unfit("ambiguous_argument")

    def _from_binding(self, parameter: Parameter) -> None:
        binding = self._tool.rules.args[parameter.name]
        if isinstance(binding, Pattern):
            value, matches, spans = extract(binding.pattern, self._text, parameter.forms, self._today)
            self._take(parameter, matches)
            # The rest of a match is wording like any other: `refund .*?(\d+)` would else hide a "not".
            self._bound.spans += spans
            self._set(parameter.name, value, "user")
            return
        paths = references(binding)
        scope: dict[str, Any] = {"context": self._context}
        for path in paths:
            if path.startswith("results."):
                *parents, last = path.split(".")
                level = scope
                for key in parents:
                    level = level.setdefault(key, {})
                level[last], _ = trusted.choose(parameter, [path], self._fields, self._text)
        try:
            if any(look_up(path, scope) is None for path in paths):
                return
        except MissingValue:
            return
        value = convert(render(binding, scope), parameter.forms, self._today)
        if "results" in scope:
            self._set(parameter.name, value, "trusted")
        else:
            self._set(parameter.name, value, "context", binding if paths else None)

    def _from_spans(self, parameter: Parameter) -> None:
        if not (spans := self._learned.spans.get(parameter.name)):
            return
        self._take(parameter, spans)
        self._bound.spans += spans
        self._bound.inferred = True
        forms = parameter.item_forms if len(spans) == 1 else items_of(parameter.forms)
        if not forms:
            raise Unfit("ambiguous_argument")
        values = []
        for span in spans:
            typed = [m for m in self._mentions if m.kind in ("number", "date") and overlaps(m.span, [span])]
            whole = len(typed) == 1 and typed[0].span[0] <= span[0] and span[1] <= typed[0].span[1]
            if whole and typed[0].kind == parameter.kind and parameter.is_typed:
                value = parameter.value_of(typed[0], self._today)
                values.append(value[0] if parameter.is_list else value)
            else:
                values.append(convert(self._text[slice(*span)], forms, self._today))
        self._set(parameter.name, values if len(spans) > 1 or parameter.is_list else values[0], "user")

    def _unbound(self) -> list[Parameter]:
        known = {*self._tool.rules.args, *self._learned.spans}
        return [parameter for name, parameter in self._parameters.items() if name not in known]

    def _from_schema(self, parameter: Parameter) -> None:
        """Only what the schema spells out: an option of an `enum`, or a match of a `pattern`."""
        named = self._named(parameter)
        if not named:
            return
        spans = sorted(named)
        values = [named[span] for span in spans]
        rivals = [span for p in self._unbound() if p.name != parameter.name for span in self._named(p)]
        shared = any(overlaps(span, rivals) for span in spans)
        several = not parameter.is_list and any(value != values[0] for value in values)
        denied = any(NEGATION.search(self._text, max(start - 16, 0), start) for start, _ in spans)
        if shared or several or denied:
            raise Unfit("ambiguous_argument", parameter.options or None)
        self._take(parameter, spans)
        self._bound.spans += spans
        self._set(parameter.name, values if parameter.is_list else values[0], "user")

    def _named(self, parameter: Parameter) -> dict[Span, Any]:
        found: dict[Span, Any] = {}
        if parameter.pattern:
            fitting = (
                m for m in self._mentions if m.kind not in ("name", "quoted") and parameter.could_take(m)
            )
            found = {mention.span: mention.text for mention in fitting}
        quoted = [(m.span[0] + 1, m.span[1] - 1) for m in self._mentions if m.kind == "quoted"]
        for option in sorted(parameter.options, key=lambda option: -len(str(option))):
            for match in _spelling_of(str(option)).finditer(self._text):
                if not overlaps(match.span(), [*found, *(span for span in quoted if span != match.span())]):
                    found[match.span()] = option
        return {span: value for span, value in found.items() if not overlaps(span, self._taken)}

    def _from_trusted(self, parameter: Parameter) -> None:
        name, binding = parameter.name, self._tool.rules.args.get(parameter.name)
        path, sure = trusted.context_source(self._tool, name, self._context)
        given = dict(flatten(self._context, "context"))[path] if path and sure and binding is None else None
        if name in self._bound.values:
            # The request may not quietly replace what the caller has set.
            if given is not None and convert(given, parameter.forms) != self._bound.values[name]:
                raise Unfit("ambiguous_argument")
            return
        if binding is not None and not isinstance(binding, Pattern):
            return
        sources = [self._learned.sources[name]] if name in self._learned.sources else []
        if not sources and parameter.required:
            sources = trusted.result_sources(name, self._fields)
        if any(source in self._fields for source in sources):
            value, _ = trusted.choose(parameter, sources, self._fields, self._text)
            self._set(name, convert(value, parameter.forms), "trusted")
        elif given is not None and parameter.required:
            self._set(name, convert(given, parameter.forms), "context", f"{{{{{path}}}}}")

    def _from_message(self, message: str) -> None:
        missing = [
            name for name, p in self._parameters.items() if p.required and name not in self._bound.values
        ]
        if missing:
            before = bind(self._tool, message, self._context)
            for name in missing:
                if self._parameters[name].is_identifier and before.origin.get(name) == "user":
                    self._set(name, before.values[name], "user")

    def _issue(self, name: str, unfit: Unfit) -> Issue:
        binding = self._tool.rules.args.get(name)
        source = "user" if isinstance(binding, Pattern) else next(iter(references(binding)), None)
        source = source or trusted.context_source(self._tool, name, self._context)[0]
        allowed = unfit.allowed or self._parameters[name].options or None
        return Issue(field=name, code=unfit.code, suggested_source=source, allowed=allowed)

    def _dropped(self) -> str | None:
        """The parameter, or "arguments", for a value that the request gives and the call would lack."""
        values, writes = self._bound.values, self._tool.rules.effect != "read"
        empty = [p for p in self._parameters.values() if p.name not in values]
        unread = [p for p in self._unbound() if p.name not in values]
        only_schema = not self._tool.rules.args and not self._learned.spans and not self._fields
        origins = self._bound.origin
        preset = [
            p for p in self._parameters.values() if p.is_identifier and origins.get(p.name) == "context"
        ]
        for mention in self._mentions:
            if overlaps(mention.span, self._taken) or self._is_known(mention):
                continue
            if mention.kind == "name":
                takers = unread if only_schema else []
            else:
                takers = empty if writes else [p for p in unread if only_schema or p.kind != "text"]
            # "The account of Bob" must not be answered with the caller's own.
            if mention.kind == "code" or (mention.kind == "name" and writes):
                takers = [*takers, *preset]
            taker = next((parameter.name for parameter in takers if _may_be_for(parameter, mention)), None)
            if taker or (writes and mention.kind != "name"):
                return taker or "arguments"
        if writes or only_schema:
            said = stems_of(self._text) - stems_of(self._tool.name)
            said -= {key for name in values for key in stems_of(name)}
            return next((p.name for p in unread if (keys := stems_of(p.name)) and keys <= said), None)
        return None

    def _is_known(self, mention: Mention) -> bool:
        """A repeat of a value, or what an earlier call was about. An amount is never taken for one."""
        if mention.unit or mention.kind == "part":
            return False
        known = [*self._bound.values.values(), *self._used]
        return mention.text.casefold() in {as_text(value).casefold() for value in known}


def _may_be_for(parameter: Parameter, mention: Mention) -> bool:
    return parameter.could_take(mention) or (parameter.is_identifier and mention.kind == "name")


def _spelling_of(option: str) -> re.Pattern[str]:
    # "IN" and "US" are codes only in capitals.
    exact = (len(option) <= 2 and option.isupper()) or not re.fullmatch(r"[^\W_][\w -]*", option)
    spelled = re.escape(option) if exact else f"(?i:{'[ _-]?'.join(map(re.escape, words_of(option)))}s?)"
    return re.compile(rf"(?<![\w'’./@-])(?=\S){spelled or '(?!)'}(?![\w@+#]|[-./]\w)")
