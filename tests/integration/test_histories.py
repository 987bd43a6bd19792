"""Workflows that are running during an upgrade must replay on the new code.

The files in fixtures/histories are never rewritten. After changing the workflow, add this code's own with
`RECORD_HISTORIES=NAME pytest tests/integration/test_histories.py`.
"""

import asyncio
import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.client import WorkflowFailureError, WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from tests.support.scripted_llm import ask, calls, failure
from tests.support.world import in_turn, refund
from twogear.engine.job.commands import WORKFLOW, JobRef
from twogear.workflows.job import JobWorkflow

FOLDER = Path(__file__).parents[1] / "fixtures" / "histories"
RECORDED = sorted(FOLDER.glob("*.json"))


def replay(history, definition=JobWorkflow, **options):
    result = asyncio.run(
        Replayer(workflows=[definition], **options).replay_workflow(history, raise_on_replay_failure=False)
    )
    return result.replay_failure


def recorded(path):
    return WorkflowHistory.from_json(path.stem, path.read_text())


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_a_recorded_history_replays_with_no_server_tool_or_database(path):
    assert replay(recorded(path)) is None


@workflow.defn(name=WORKFLOW)
class Reordered:
    @workflow.run
    async def run(self, job: JobRef) -> None:
        await workflow.sleep(1)


def test_replay_notices_a_changed_workflow():
    failed = replay(recorded(RECORDED[0]), Reordered, workflow_runner=UnsandboxedWorkflowRunner())

    assert isinstance(failed, workflow.NondeterminismError)


def without_machine_details(value):
    if isinstance(value, list):
        return [without_machine_details(part) for part in value]
    if not isinstance(value, dict):
        return value
    if value.get("kind") == "TASK_QUEUE_KIND_STICKY":
        return value | {"name": "sticky"}
    return {key: without_machine_details(part) for key, part in value.items() if key != "identity"}


async def closed_history(handle):
    with suppress(WorkflowFailureError):
        await handle.result()
    return await handle.fetch_history()


def test_todays_histories_replay(world):
    client = world.start(
        ask("Which order?"),
        calls(("get_order", {"order_id": "A-1"})),
        refund(),
        refund={"approval": {"expires": "1h"}},
    )
    approved = client.run("Refund")
    client.answer(approved.pending[0].id, "A-1")
    world.approve(client.wait(approved.id))
    cancelled = client.cancel(client.run("Refund").id)
    moves = [failure(429), refund()]
    client = world.start(refund={"approval": {"expires": "200ms"}})
    world.llm.script = lambda seen: moves.pop(0) if moves else in_turn()(seen)
    expired = client.run("Refund")

    world.workflow(cancelled, closed_history)
    shown = world.workflow(cancelled, lambda handle: handle.describe())
    assert shown.status.name == "CANCELED"
    assert asyncio.run(shown.static_summary()) == f"{world.name}: job `{cancelled.id}`"
    for name, job in {"approved": approved, "cancelled": cancelled, "retried_and_expired": expired}.items():
        history = world.workflow(job, closed_history)
        assert replay(history) is None
        if prefix := os.environ.get("RECORD_HISTORIES"):
            text = json.dumps(without_machine_details(history.to_json_dict()), separators=(",", ":"))
            (FOLDER / f"{prefix}_{name}.json").write_text(text + "\n")
