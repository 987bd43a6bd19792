"""Whether a challenger may be promoted, from labels that it was not trained on."""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from twogear.learning.live_error import chance_of_at_least
from twogear.learning.train.evaluation import Outcome, outcomes_of
from twogear.schemas.learning import Judgement
from twogear.schemas.system1 import AgentState
from twogear.store.labels import StoredLabel
from twogear.system1.compiler import MAX_CHARACTERS
from twogear.system1.data.examples import Example, example_from
from twogear.system1.data.masking import encoder_text
from twogear.system1.data.rows import BadRow
from twogear.system1.router import Router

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


FEWEST_ROUTES = 10
_WORSE_BELOW = 0.05
_NAMED = 5


def unseen(labels: Sequence[Labelled], trained_on: Iterable[str]) -> list[Labelled]:
    """The regression suite, and labels given since the training. A request with other values is no new row."""
    seen = set(map(wording_of, trained_on))
    distinct = {}
    for each in labels:
        events = each.example.state.recent_events if each.example.state else []
        if each.wording not in seen:
            distinct[each.wording, each.example.tool, *(event.name for event in events)] = each
    return list(distinct.values())


def _right(outcome: Outcome) -> bool:
    return outcome.routed is not None and outcome.routed == outcome.label


def _wrong(outcome: Outcome) -> bool:
    return outcome.routed not in (None, outcome.label)


def judge(challenger: Router, champion: Router | None, rows: Sequence[Labelled]) -> Judgement:
    examples = [each.example for each in rows]
    new, old = outcomes_of(challenger, examples), outcomes_of(champion, examples) if champion else []
    routed, wrong = sum(each.routed is not None for each in new), sum(map(_wrong, new))
    pairs = list(zip(old, new, rows, strict=False))
    regressions = [row.label.decision for was, now, row in pairs if _right(was) and _wrong(now)]
    lost = sum(_right(was) and not _right(now) for was, now, _ in pairs)
    # Giving up a wrong route is a gain too, or a careful model could never follow a rash one.
    gained = sum(
        (_right(now) and not _right(was)) or (_wrong(was) and not _wrong(now)) for was, now, _ in pairs
    )

    refusals = []
    if wrong > challenger.max_error * routed:
        mistakes = [row.label.decision for now, row in zip(new, rows, strict=True) if _wrong(now)]
        refusals.append(
            f"It breaks the error bound of {challenger.max_error * 100:g}%: {wrong} of its {routed} routes on "
            f"unseen labels are wrong ({_some(mistakes)}). Check those labels and their like, and retrain."
        )
    elif routed < FEWEST_ROUTES:
        refusals.append(
            f"There is too little to judge it by: it routes {routed} of {len(rows)} unseen labels, and "
            f"{FEWEST_ROUTES} are needed. Label more decisions with `twogear review`."
        )
    if regressions:
        refusals.append(
            f"It breaks the regression suite: it routes to a wrong tool {len(regressions)} that the champion "
            f"gets right ({_some(regressions)}). Check those labels and their like, and retrain."
        )
    elif chance_of_at_least(lost, lost + gained, 0.5) < _WORSE_BELOW:
        refusals.append(
            f"It breaks the regression suite: it gives up {lost} routes that the champion gets right, and does "
            f"better on {gained}. Look for labels that contradict each other, and retrain."
        )
    return Judgement(
        challenger=challenger.version,
        champion=champion.version if champion else None,
        rows=len(rows),
        routed=routed,
        wrong=wrong,
        champion_routed=sum(each.routed is not None for each in old),
        champion_wrong=sum(map(_wrong, old)),
        certified=challenger.certified,
        regressions=regressions,
        refusals=refusals,
    )


def _some(decisions: list[str]) -> str:
    return ", ".join(decisions[:_NAMED]) + (", ..." if len(decisions) > _NAMED else "")
