"""The workflow that Temporal starts at each tick of an agent's schedule. It ends once the tick is dealt with."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from temporalio import workflow
from temporalio.common import RetryPolicy, SearchAttributeKey

TICK_WORKFLOW = "twogear.tick"

TickOutcome = Literal["started", "skipped", "later", "elsewhere"]

_SCHEDULED_FOR = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")
_LONGEST_PAUSE = 30


@dataclass(frozen=True)
class Tick:
    schedule: str
    at: float | None = None
    """Seconds since 1970. Temporal's schedule leaves it unset, and says it in a search attribute."""


@workflow.defn(name=TICK_WORKFLOW)
class TickWorkflow:
    @workflow.run
    async def run(self, tick: Tick) -> str:
        info = workflow.info()
        scheduled = info.typed_search_attributes.get(_SCHEDULED_FOR) or info.workflow_start_time
        tick, pause = Tick(tick.schedule, tick.at or scheduled.timestamp()), 0.5
        while (outcome := await _try(tick)) in ("later", "elsewhere"):
            await workflow.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            # A run stays with its worker, and a new run may go to any.
            if outcome == "elsewhere" or workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(tick)
        return outcome


async def _try(tick: Tick) -> str:
    outcome: str = await workflow.execute_local_activity(
        "tick",
        tick,
        result_type=str,
        start_to_close_timeout=timedelta(minutes=2),
        retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=_LONGEST_PAUSE)),
    )
    return outcome
