"""The ways in which a playbook could have come by a value that a past call was given."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from twogear.engine.arguments.words import TOKEN
from twogear.engine.spec.catalog import Definition
from twogear.engine.templates import as_text
from twogear.learning.drafts.traces import Path, Trace

_EMAIL = r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+"
_QUOTED = r'"([^"]+)"'
_WORDS_OF_PROSE = 4


class Way(IntEnum):
    """Where several explain the same jobs, the first wins."""

    FLAG = 0
    """A constant such as `true` or 1, which a result would equal only by chance."""
    CONTEXT = 1
    TRUSTED_RESULT = 2
    INPUT = 3
    RESULT = 4
    PICK = 5
    CONSTANT = 6
    GENERATED = 7


@dataclass(frozen=True, order=True)
class Binding:
    way: Way
    rank: int = 0
    """Among bindings of one way, the lowest wins."""
    source: str = ""
    """A reference, a pattern, or a constant as JSON."""
    field: str = ""
    """What a pick passes on."""


def is_literal(text: str) -> bool:
    """Whether the agent file would take this as it stands, and not as a template or a variable."""
    return "{{" not in text and not re.search(r"\$\{", text)


def dotted(root: str, path: Path) -> str:
    return ".".join([root, *map(str, path)])


def bindings_of(
    name: str, trace: Trace, position: int, ids: Sequence[str], definition: Definition
) -> set[Binding]:
    """Every binding that gives this argument of the call at `position`. `ids` name the steps."""
    value = trace.calls[position].args[name]
    found = {Binding(Way.INPUT, rank, pattern) for rank, pattern in _patterns(value, trace.goal)}
    for path, part in trace.context.items():
        if _same(part, value):
            found.add(Binding(Way.CONTEXT, path[-1] != name, dotted("context", path)))
    for step, call in zip(ids, trace.calls[:position], strict=False):
        trusted = definition.tools[call.tool].rules.trusted
        for path, part in call.fields.items():
            if _same(part, value):
                found.update(_from_result(name, step, path, trusted))
    # An object would be read as a form such as `pick` if it had that key.
    if is_literal(text := json.dumps(value, sort_keys=True)) and not (
        isinstance(value, dict) and value.keys() & {"pick", "pattern", "generate"}
    ):
        flag = value in (None, True, False, "", [], {})
        found.add(Binding(Way.FLAG if flag else Way.CONSTANT, 0, text))
    if isinstance(value, str) and len(value.split()) >= _WORDS_OF_PROSE:
        found.add(Binding(Way.GENERATED))
    return found


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _from_result(name: str, step: str, path: Path, trusted: list[str]) -> Iterator[Binding]:
    indexes = [at for at, key in enumerate(path) if isinstance(key, int)]
    unlike = not (path and name.endswith(str(path[-1])))
    if not indexes:
        field = ".".join(map(str, path))
        listed = any(field == each or field.startswith(f"{each}.") for each in trusted)
        yield Binding(Way.TRUSTED_RESULT if listed else Way.RESULT, unlike, dotted(step, path))
    elif len(indexes) == 1:
        # Never "the first": that it always was in these jobs says nothing of the next.
        (at,) = indexes
        yield Binding(Way.PICK, unlike, dotted(step, path[:at]), ".".join(map(str, path[at + 1 :])))


def _patterns(value: Any, goal: str) -> Iterator[tuple[int, str]]:
    """Those that find this value in the goal and no other, narrowest first."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return
    text = as_text(value)
    tokens = [token[0] for token in TOKEN.finditer(goal)]
    if re.fullmatch(_EMAIL, text):
        guesses = [_EMAIL]
    elif re.fullmatch(r"\d+(?:\.\d+)?", text):
        number = r"\d+" if text.isdecimal() else r"\d+(?:\.\d+)?"
        after = re.search(rf"\b{re.escape(text)} ([A-Za-z]+)", goal)
        before = re.search(rf"([A-Za-z]+) {re.escape(text)}\b", goal)
        guesses = [
            rf"({number}) {after[1]}\b" if after else "",
            rf"\b{before[1]} ({number})" if before else "",
        ]
        guesses.append(number if text in tokens else "")
    elif re.fullmatch(r"[\w#./-]*\d[\w#./-]*", text):
        runs = re.findall(r"\d+|[A-Za-z]+|.", text)
        guesses = [
            "".join(r"\d+" if run.isdecimal() else run.replace(".", r"\.") for run in runs),
            "".join(
                r"\d+" if run.isdecimal() else "[A-Za-z]+" if run.isalpha() else run.replace(".", r"\.")
                for run in runs
            ),
        ]
    else:
        guesses = []
    for rank, pattern in enumerate([_QUOTED, *guesses]):
        if pattern and set(re.findall(pattern, goal)) == {text}:
            yield rank, pattern
