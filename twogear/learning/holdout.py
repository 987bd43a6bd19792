"""Labels as examples, and which of them are kept from training."""

import hashlib
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from twogear.engine.contracts import AgentState
from twogear.store.labels import StoredLabel
from twogear.system1.compiler import MAX_CHARACTERS
from twogear.system1.examples import Example, example_from
from twogear.system1.masking import encoder_text
from twogear.system1.rows import BadRow

_HELD_OUT_ONE_IN = 4


@dataclass(frozen=True)
class Labelled:
    label: StoredLabel
    example: Example
    wording: str

    @property
    def held_out(self) -> bool:
        return is_held_out(self.wording)


def wording_of(text: str) -> str:
    """The same for requests that differ only in their values, letter case or punctuation."""
    return " ".join(re.findall(r"\w+", encoder_text(text[:MAX_CHARACTERS]).casefold()))


def is_held_out(wording: str) -> bool:
    """By wording and for good, so that neither a repeated request nor a later training leaks a row."""
    return hashlib.sha256(wording.encode(errors="replace")).digest()[0] % _HELD_OUT_ONE_IN == 0


def row_for(state: AgentState, tool: str | None, args: dict[str, Any] | None) -> dict[str, Any]:
    """A row of an examples file. It leaves out the text of results, which no head reads."""
    events = [
        event.model_copy(update={"text": None}) if event.type == "tool_result" else event
        for event in state.recent_events
    ]
    kept = AgentState(objective=state.objective, recent_events=events, context=state.context)
    return Example(state.objective, tool, args, kept if events or state.context else None).row()


def usable(labels: Iterable[StoredLabel], tools: Collection[str]) -> list[Labelled]:
    """The newest label of each request at each point of a job. Those for a tool that has gone are left out."""
    newest: dict[tuple[str, str], Labelled] = {}
    for label in labels:
        with suppress(BadRow):
            example = example_from(label.row, tools)
            events = example.state.recent_events if example.state else []
            point = [(event.name, event.status, event.text, event.trusted) for event in events]
            newest[example.text, repr(point)] = Labelled(label, example, wording_of(example.text))
    return list(newest.values())
