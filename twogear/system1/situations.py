"""Where a job stands, as the step head sees it: names and statuses of events, and no untrusted text."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from twogear.engine.contracts import Event
from twogear.engine.values.trusted import flatten
from twogear.engine.values.words import words_of
from twogear.system1.compiler import Compiled
from twogear.system1.masking import mask

Situation = tuple[str, str, str, str]
"""The last event; the last two; the calls since the request; the last result's telling fields."""
Outcomes = dict[str, dict[str, list[str]]]
"""For each tool, the trusted fields that tell cases apart, and the values that the examples show."""

_TELLING = {"status", "state", "outcome"}


def situation_of(compiled: Compiled, outcomes: Outcomes) -> Situation:
    # A call with a result adds nothing to it, and a row need not list both.
    events = [e for e in (*compiled.before, *compiled.since) if e.type in ("tool_result", "user_message")]
    last = compiled.since[-1]
    earlier = [event for event in events if event is not last and event.type == "tool_result"]
    called = sorted({event.name or "" for event in compiled.since if event.type == "tool_result"})
    facts = _facts(last)
    telling = [f"{path}={facts.get(path)}" for path in outcomes.get(last.name or "", ())]
    return _name(last), " ".join(map(_name, earlier[-1:])), " ".join(called), " ".join(telling)


def outcomes_of(examples: Sequence[Compiled]) -> Outcomes:
    seen: dict[tuple[str, str], list[str]] = defaultdict(list)
    for compiled in examples:
        for path, value in _facts(compiled.since[-1]).items():
            seen[compiled.since[-1].name or "", path].append(value)
    outcomes: Outcomes = {}
    for (tool, path), values in sorted(seen.items()):
        distinct = sorted(set(values))
        named = _TELLING.intersection(words_of(path)[-1:]) or set(distinct) <= {"true", "false"}
        if named or 2 <= len(distinct) <= len(values) // 4:
            outcomes.setdefault(tool, {})[path] = distinct
    return outcomes


def is_familiar(compiled: Compiled, outcomes: Outcomes) -> bool:
    """Examples of delivered orders say nothing of a lost one."""
    facts, known = _facts(compiled.since[-1]), outcomes.get(compiled.since[-1].name or "", {})
    return all(facts.get(path) in values for path, values in known.items())


def _name(event: Event) -> str:
    return f"{event.type}:{event.name or ''}:{event.status or 'ok'}"


def _facts(event: Event) -> dict[str, str]:
    fields = flatten(event.trusted or {}, "result")
    return {path: str(value).casefold() for path, value in fields if _is_category(path, value)}


def _is_category(path: str, value: Any) -> bool:
    line = f"{path}: {value}"
    short_word = isinstance(value, str) and re.fullmatch(r"[^\W\d][^\d\n]{0,29}", value)
    return isinstance(value, bool) or bool(short_word and mask(line) == line)
