"""A client's side of replay."""

import os
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from twogear.engine.insights import Change, Replay, ReplayPage
from twogear.local.transport import Transport

if TYPE_CHECKING:
    from twogear.agent import Agent


def replay(
    api: Transport,
    agent: str | None,
    under: "Agent | str | os.PathLike[str] | None",
    job: str | None,
    on_progress: Callable[[int, int, int], None] | None,
) -> Replay:
    changed: list[Change] = []
    skipped: Counter[str] = Counter()
    decisions = jobs = 0
    after: int | None = 0
    while after is not None:
        page = ReplayPage(**api.send("GET", "/replay", agent=agent, job=job, after=after, patient=True))
        decisions, jobs, after = decisions + page.decisions, jobs + page.jobs, page.after
        changed += page.changed
        skipped.update(page.skipped)
        if on_progress:
            on_progress(decisions, jobs, jobs + page.remaining)
    return Replay(decisions=decisions, changed=changed, jobs=jobs, skipped=dict(skipped))
