"""Finding an argument among trusted values: the caller's context, and the listed fields of results."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from twogear.engine.arguments.forms import Unfit
from twogear.engine.arguments.parameters import Parameter
from twogear.engine.arguments.words import NEGATION, stem, words_of
from twogear.engine.paths import flatten
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import Event

Fields = dict[str, Any]
"""Trusted values by reference, such as `results.get_order.id`."""


def result_fields(events: Sequence[Event]) -> Fields:
    """A tool that ran several times and gave different values gives a list of them, to choose from."""
    given: dict[str, list[Any]] = {}
    for event in events:
        if event.type == "tool_result" and event.status in (None, "ok"):
            for path, value in flatten(event.trusted or {}, f"results.{event.name}"):
                if value not in given.setdefault(path, []):
                    given[path].append(value)
    return {
        path: values[0]
        if len(values) == 1
        else [x for v in values for x in (v if isinstance(v, list) else [v])]
        for path, values in given.items()
    }


def _stems(name: str) -> list[str]:
    return [stem(word) for word in words_of(name)]


def context_source(tool: Tool, name: str, context: Mapping[str, Any]) -> tuple[str | None, bool]:
    """The context's reference for this parameter, and whether it is sure or only a suggestion.

    `crm_record_id` is the `record_id` of `crm_update`. For any other tool it is a suggestion.
    """
    wanted, own = words_of(name), set(words_of(f"{tool.name} {tool.server or ''}"))
    keys = {path: words_of(path)[1:] for path, _ in flatten(context, "context")}
    ending = [path for path, words in keys.items() if wanted and words[-len(wanted) :] == wanted]
    sure = [path for path in ending if keys[path] == wanted] or [
        path for path in ending if own.issuperset(keys[path][: -len(wanted)])
    ]
    if len(sure) == 1:
        return sure[0], True
    return (ending[0] if len(ending) == 1 else None), False


def result_sources(name: str, fields: Fields) -> list[str]:
    """`order_id` is any result's `order_id` or `order.id`, or the `id` from a tool with `order` in its name."""
    wanted, found = _stems(name), []
    for path in fields:
        _, tool, field = path.split(".", 2)
        own, last = _stems(field), _stems(field.rpartition(".")[2])
        by_tool = own == wanted[-len(own) :] and set(wanted[: -len(own)]) <= set(_stems(tool))
        if wanted in (own, last) or by_tool:
            found.append(path)
    return found


def choose(parameter: Parameter, sources: Sequence[str], fields: Fields, text: str) -> tuple[Any, str]:
    """The one value that these fields offer, or the one that the request singles out. Gives its source too."""
    offers: list[tuple[Any, str, list[Any]]] = []
    for path in sources:
        value = fields.get(path)
        if isinstance(value, list) and not parameter.is_list:
            parent = path.rpartition(".")[0]
            columns = [
                column
                for other, column in fields.items()
                if other == path or (other.rpartition(".")[0] == parent and parent.count(".") > 1)
                if isinstance(column, list) and len(column) == len(value)
            ]
            offers += [(item, path, [column[row] for column in columns]) for row, item in enumerate(value)]
        elif value is not None:
            offers.append((value, path, [value]))
    if not offers:
        raise Unfit("missing_argument")
    if any(value != offers[0][0] for value, _, _ in offers) and not NEGATION.search(text):
        offers = [offer for offer in offers if any(_is_named(cell, text) for cell in offer[2])] or offers
    if any(value != offers[0][0] for value, _, _ in offers):
        raise Unfit("ambiguous_argument")
    return offers[0][:2]


def _is_named(value: Any, text: str) -> bool:
    if type(value) not in (str, int) or len(str(value)) < 3:
        return False
    return bool(re.search(rf"(?i)(?<![\w-]){re.escape(str(value))}(?![\w-])", text))
