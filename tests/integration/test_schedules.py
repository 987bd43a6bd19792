"""Schedules, on Temporal's own."""

import asyncio
import itertools
import threading
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleBackfill,
    ScheduleOverlapPolicy,
    ScheduleState,
)
from temporalio.service import RPCError

import twogear
from tests.support.shortcuts import quick_chores, set_constants
from tests.support.world import KEY, refund, until
from twogear.engine.errors import Conflict
from twogear.engine.spec import schedules
from twogear.launch.stack import LocalStack
from twogear.worker import calendars
from twogear.worker import schedules as scheduling
from twogear.worker.schedules import Scheduler

NEW_YEAR = datetime(datetime.now(UTC).year + 2, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("cron", "zone"),
    [
        ("30 2 * * *", "Europe/Oslo"),  # The clocks skip it in spring, and repeat it in autumn.
        ("30 1,2 * * *", "America/New_York"),
        ("0 9 13 * FRI", "America/New_York"),
        ("0 18 L * *", "Asia/Kolkata"),
        ("15 0 * 3-9 7#2", "America/Santiago"),
    ],
)
async def test_a_year_of_temporals_ticks_is_a_year_of_crons(services, cron, zone):
    wanted = schedules.Schedule(cron=cron, timezone=zone, goal="Pay")
    client, end = await Client.connect(services.temporal_address), NEW_YEAR + timedelta(days=365)
    action = ScheduleActionStartWorkflow("none", id="none", task_queue="none")
    spec = calendars.temporal_spec(wanted, datetime.now(UTC))
    handle = await client.create_schedule(
        str(uuid.uuid4()), Schedule(action, spec, state=ScheduleState(paused=True))
    )
    request = ListScheduleMatchingTimesRequest(
        namespace=client.namespace, schedule_id=handle.id, start_time=NEW_YEAR, end_time=end
    )
    try:
        matching = await client.workflow_service.list_schedule_matching_times(request)
    finally:
        await handle.delete()

    ticks = [time.ToDatetime(UTC) for time in matching.start_time]
    crons = itertools.takewhile(lambda time: time < end, wanted.ticks_from(NEW_YEAR))
    assert sorted({calendars.cron_time(wanted, tick) for tick in ticks} - {None}) == [
        time.astimezone(UTC) for time in crons
    ]


def on_schedule(world, use):
    async def run():
        client = await Client.connect(world.settings.temporal_address)
        return await use(client.get_schedule_handle(f"twogear-schedule/{world.name}/yearly"))

    return asyncio.run(run())


def zone_of(world):
    try:
        return on_schedule(world, lambda handle: handle.describe()).schedule.spec.time_zone_name
    except RPCError:
        return None


def tick(world, *years):
    """Has Temporal act as if these New Years had come.

    They go in one request: of several that reach a schedule at once, Temporal keeps only the last.
    """
    days, around = [datetime(year, 1, 1, tzinfo=UTC) for year in years], timedelta(hours=12)
    periods = [ScheduleBackfill(at - around, at + around, ScheduleOverlapPolicy.BUFFER_ALL) for at in days]
    on_schedule(world, lambda handle: handle.backfill(*periods))


def test_each_tick_starts_one_job_never_two_at_once_and_the_file_is_followed(world, caplog):
    yearly = {"cron": "@yearly", "goal": "Refund", "context": {"desk": "night"}}
    world.start(refund(), schedules={"yearly": yearly})
    until(lambda: zone_of(world) == "UTC")
    world.stop()

    tick(world, 2001, 2001, 2002)  # While no worker runs, and one of them twice.
    client = world.start(schedules={"yearly": yearly})
    (first,) = until(client.inbox)
    assert [job.id for job in client.jobs()] == [f"{world.name}:yearly:20010101T000000Z"]
    client.approve(first.id)
    (second,) = until(lambda: [item for item in client.inbox() if item.id != first.id])
    earlier, later = client.show(first.job), client.show(second.job)
    assert later.id.endswith("20020101T000000Z") and later.created_at >= earlier.ended_at
    assert world.records(later, "started")[0].content["context"] == {"desk": "night"}

    # A tick's time is in whole seconds, so an earlier one would count as due before that job began.
    until(lambda: datetime.now(UTC).replace(microsecond=0) > later.created_at)
    on_schedule(world, lambda handle: handle.trigger())
    until(lambda: "its last job was still open" in caplog.text)
    assert (len(client.jobs()), len(world.bank.payments)) == (2, 1)

    client.cancel(later.id)
    step = {"tool": "get_order", "args": {"order_id": "{{inputs.order}}"}}
    look = {"description": "Look.", "inputs": {"order": {"type": "string"}}, "steps": [step]}
    changed = {"cron": "@yearly", "timezone": "Europe/Oslo", "playbook": "look", "inputs": {"order": "A-9"}}
    world.start(schedules={"yearly": changed}, playbooks={"look": look})
    until(lambda: zone_of(world) == "Europe/Oslo")
    tick(world, 2003)
    until(lambda: world.bank.lookups == ["A-9"])
    assert world.client.jobs()[0].id.endswith("20021231T230000Z")

    world.start()
    until(lambda: zone_of(world) is None and not world.sql("SELECT FROM schedules"))


def test_no_tick_starts_a_job_beside_an_open_one_whose_child_has_ended_or_whose_tick_was_later(world, caplog):
    child = {"description": "Look.", "steps": [{"tool": "get_order", "args": {"order_id": "A-1"}}]}
    steps = [{"playbook": "look"}, {"wait": {"event": "go", "timeout": "1h"}}]
    client = world.start(
        schedules={"yearly": {"cron": "@yearly", "playbook": "run"}},
        playbooks={"look": child, "run": {"description": "Look, and wait.", "steps": steps}},
    )

    def runs():
        return [job for job in client.jobs() if not job.parent]

    until(lambda: zone_of(world))
    tick(world, 2005)
    until(lambda: any(job.parent and job.ended_at for job in client.jobs()))
    (first,) = runs()
    until(lambda: datetime.now(UTC).replace(microsecond=0) > client.show(f"{first.id}.1").ended_at)
    on_schedule(world, lambda handle: handle.trigger())
    until(lambda: "its last job was still open" in caplog.text or len(runs()) > 1)
    assert len(runs()) == 1

    tick(world, 2004)
    client.send(first.id, "go", {})
    second = until(lambda: next((job for job in runs() if job.id != first.id), None))
    assert second.id.endswith("20040101T000000Z") and second.created_at >= client.show(first.id).ended_at


WAITS = {"description": "Wait.", "steps": [{"wait": {"event": "go", "timeout": "1h"}}]}


def open_jobs(world):
    return [row[0] for row in world.sql("SELECT id FROM jobs WHERE ended_at IS NULL ORDER BY id")]


def test_ticks_that_come_at_once_or_for_another_tenant_start_one_job(world, monkeypatch):
    yearly, outcomes, handle = {"cron": "@yearly", "playbook": "waits"}, {}, Scheduler._handle

    async def noted(self, name, at):
        outcomes[at.year] = await handle(self, name, at)
        return outcomes[at.year]

    monkeypatch.setattr(Scheduler, "_handle", noted)
    client = world.start(schedules={"yearly": yearly}, playbooks={"waits": WAITS})
    client.run(playbook="waits", id=f"{world.name}:yearly:by-hand", detach=True)
    client.keys_create("sam", tenant="other")
    until(lambda: zone_of(world))
    years = (datetime(year, 6, 1, tzinfo=UTC) for year in (2000, 2008))
    period = ScheduleBackfill(*years, ScheduleOverlapPolicy.ALLOW_ALL)
    on_schedule(world, lambda handle: handle.backfill(period))
    until(lambda: len(outcomes) == 8)
    assert len(before := open_jobs(world)) == 2

    outcomes.clear()
    world.start(schedules={"yearly": yearly | {"tenant": "other"}}, playbooks={"waits": WAITS})
    until(lambda: outcomes)
    assert (set(outcomes.values()), open_jobs(world)) == ({"later"}, before)


@pytest.mark.parametrize("suffix", ["", ".1"], ids=["parent", "child"])
def test_a_retry_and_a_tick_wait_for_each_other(world, caplog, suffix):
    look = {"tool": "get_order", "args": {"order_id": "A-404"}}
    playbooks = {
        "look": {"description": "Look, and wait.", "steps": [look, *WAITS["steps"]]},
        "run": {"description": "Have it looked up.", "steps": [{"playbook": "look"}]},
    }
    is_there = threading.Event()

    def get_order(order_id: str) -> str:
        """Look up where an order is."""
        if not is_there.is_set():
            raise twogear.ToolError("not found")
        return "delivered"

    client = world.start(
        functions=[get_order, {"get_order": {"risk": "low", "effect": "read"}}],
        planner=False,
        schedules={"yearly": {"cron": "@yearly", "playbook": "run"}},
        playbooks={name: each | {"on_failure": "undo"} for name, each in playbooks.items()},
    )
    first, second = (f"{world.name}:yearly:{year}0101T000000Z" for year in (2001, 2002))
    until(lambda: zone_of(world))
    tick(world, 2001)
    until(lambda: client.jobs() and not open_jobs(world))
    is_there.set()
    tick(world, 2002)
    until(lambda: open_jobs(world))
    with pytest.raises(Conflict, match="Another job of its schedule is open"):
        client.retry(first + suffix)

    client.cancel(second)
    until(lambda: not open_jobs(world))
    client.retry(first + suffix)
    until(lambda: datetime.now(UTC).replace(microsecond=0) > client.show(second).ended_at)
    on_schedule(world, lambda handle: handle.trigger())
    until(lambda: "its last job was still open" in caplog.text)
    assert all(job.startswith(first) for job in open_jobs(world))


@pytest.mark.parametrize(
    "newer", [{}, {"yearly": {"cron": "@yearly", "timezone": "Asia/Tokyo", "goal": "Pay"}}]
)
def test_the_schedules_of_an_abandoned_deploy_give_way_to_the_remaining_workers(world, monkeypatch, newer):
    quick_chores(monkeypatch)
    set_constants(monkeypatch, scheduling, TAKE_BACK_SECONDS=1)
    world.start(schedules={"yearly": {"cron": "@yearly", "goal": "Pay"}})
    until(lambda: zone_of(world) == "UTC")
    with closing(LocalStack(world.settings, KEY)) as deployed:
        deployed.serve(agent=world.agent(schedules=newer))
        until(lambda: zone_of(world) == ("Asia/Tokyo" if newer else None))
    until(lambda: zone_of(world) == "UTC")


def test_a_newer_workers_schedule_runs_beside_an_older_worker_and_outlasts_a_restart(world, monkeypatch):
    quick_chores(monkeypatch)
    looks, take_back = [], Scheduler.take_back

    async def noted(self, *, is_newest):
        await take_back(self, is_newest=is_newest)
        looks.append(is_newest)

    client = world.start()
    with closing(LocalStack(world.settings, KEY)) as deployed:
        deployed.serve(agent=world.agent(schedules={"yearly": {"cron": "@yearly", "goal": "Pay"}}))
        until(lambda: zone_of(world))
        tick(world, *range(2001, 2007))
        until(lambda: len(client.jobs()) == 6, seconds=120)
    monkeypatch.setattr(Scheduler, "take_back", noted)
    until(lambda: looks.count(True) >= 5)
    assert zone_of(world) == "UTC"


def test_a_pause_outlasts_a_deploy_without_its_schedule(world):
    yearly = {"yearly": {"cron": "@yearly", "goal": "Pay"}}
    world.start(schedules=yearly)
    until(lambda: zone_of(world))
    on_schedule(world, lambda handle: handle.pause())
    world.start()
    until(lambda: not world.sql("SELECT FROM schedules"))
    world.start(schedules={"yearly": yearly["yearly"] | {"timezone": "Europe/Oslo"}})
    until(lambda: zone_of(world) == "Europe/Oslo")
    assert on_schedule(world, lambda handle: handle.describe()).schedule.state.paused
