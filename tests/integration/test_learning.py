"""From reviewed decisions to a promoted model, and back."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
from temporalio.client import Client as Temporal
from temporalio.service import RPCError

from tests.support.card_desk import KITCHEN, REQUESTS, TRUTH, Desk, examples, functions
from tests.support.world import until
from twogear.activities.decide import Decider
from twogear.engine.errors import Conflict
from twogear.learning.judging import is_held_out, wording_of
from twogear.store.database import Database
from twogear.worker.decisions import decision_worker

HELD_OUT = [request for request in REQUESTS if is_held_out(wording_of(request))]
TRAINABLE = [request for request in REQUESTS if request not in HELD_OUT]
NEW_REQUEST = "When is my card going to be delivered?"


@pytest.fixture
def desk(world):
    return Desk(world)


def on_temporal(world, use):
    async def run():
        return await use(await Temporal.connect(world.settings.temporal_address))

    return asyncio.run(run())


def decided_on_a_decision_worker(desk, monkeypatch):
    world, dedicated, infer = desk.world, [], Decider._infer
    monkeypatch.setattr(
        Decider, "_infer", lambda self, q: dedicated.append(self._dedicated) or infer(self, q)
    )

    def probe():
        dedicated.clear()
        job = desk.client.run(NEW_REQUEST)
        return dedicated and all(dedicated) and job

    async def beside_the_job_worker(temporal):
        async with AsyncExitStack() as stack:
            database = await stack.enter_async_context(Database(world.settings.database_url))
            agent = world.agent(**desk.options)
            await stack.enter_async_context(decision_worker(agent, world.settings, database, temporal))
            return await asyncio.to_thread(until, probe)

    return on_temporal(world, beside_the_job_worker)


def test_an_agent_without_examples_earns_system1_from_its_reviewed_jobs(world, desk, monkeypatch):
    client = desk.start()
    reviewer, stranger = world.person("rita", "reviewer"), world.person("sam", "admin", tenant="other")
    jobs = desk.run(REQUESTS[:84])
    assert {(job.completed_by, job.usage.decided_by["system1"]) for job in jobs} == {("system2", 0)}
    with pytest.raises(Conflict, match="no labels"):
        client.retrain()  # Neither the LLM's choices nor System 1's own are labels.

    items = [item for item in reviewer.review(useful=84) if not item.events]
    assert [item.suggested for item in items] == [TRUTH[item.goal] for item in items]
    for item in items:
        reviewer.label(item.id, item.suggested)
    trained = client.retrain()
    version = trained.challenger.version
    assert (trained.labels, trained.champion.share, trained.challenger.share) == (84, 0, 0)
    assert trained.judgement.rows == len(set(HELD_OUT) & set(REQUESTS[:84]))

    desk.called.clear()
    shadowed = client.run(NEW_REQUEST)
    beside = desk.first_decision(shadowed)["beside"]
    assert (beside["model_version"], beside["tool"]) == (version, "card_arrival")
    assert (shadowed.completed_by, desk.called) == ("system2", [])

    assert client.promote(canary=0.5).challenger.share == 0.5
    with pytest.raises(Conflict, match="canary"):
        client.retrain()
    outcomes = {
        (desk.first_decision(job)["model_version"], job.completed_by) for job in desk.run([NEW_REQUEST] * 20)
    }
    assert outcomes == {(version, "code"), (trained.champion.version, "system2")}

    promoted = client.promote()
    assert (promoted.champion.version, promoted.champion.share, promoted.challenger) == (version, 1, None)
    world.llm.requests.clear()
    job = client.run(NEW_REQUEST)
    assert (job.output, job.usage.decided_by["system1"], world.llm.requests) == ("It comes on Friday.", 1, [])
    assert decided_on_a_decision_worker(desk, monkeypatch).usage.decided_by["system1"] == 1

    theirs = desk.first_decision(stranger.run(NEW_REQUEST), stranger)
    assert (theirs["model_version"], theirs["shadow"]) == (trained.champion.version, True)
    assert [row[0] for row in world.sql("SELECT tenant FROM models WHERE version = $1", version)] == [
        "default"
    ]
    assert client.replay(job=job.id).changed == []

    assert client.rollback().champion.share == 0
    assert client.run(NEW_REQUEST).completed_by == "system2"
    with pytest.raises(Conflict, match="nothing to roll back"):
        client.rollback()
    client.promote()

    client = desk.start(mode="shadow")
    held_back = desk.first_decision(client.run(NEW_REQUEST))
    assert (held_back["model_version"], held_back["escalation_reason"]) == (version, "shadow_mode")

    changed = functions(desk.called)
    changed[-1]["card_arrival"]["risk"] = "medium"
    client = desk.start(changed)
    assert desk.first_decision(client.run(NEW_REQUEST))["model_version"] != version
    assert [alert.kind for alert in client.learning().alerts] == ["outdated"]
    assert client.audit_verify().ok


def test_a_worse_challenger_is_refused_until_its_labels_are_put_right(world, desk):
    client = desk.start(examples=examples(TRAINABLE[:15]))
    swapped = {"card_arrival": "exchange_rate", "exchange_rate": "card_arrival"}
    taught = desk.run(TRAINABLE[:57])
    for job in taught:
        client.label(job.id, swapped.get(TRUTH[job.goal], TRUTH[job.goal]))
    champion = client.retrain().champion.version
    client.label(client.run(TRAINABLE[50]).id, None)
    with pytest.raises(Conflict, match="0 of 0 unseen labels"):
        client.promote()  # It was trained on every request that has a label, even the newest label.

    for job in desk.run(HELD_OUT):
        client.label(job.id, TRUTH[job.goal])
    for canary in (None, 0.1):
        with pytest.raises(Conflict, match=r"breaks the error bound.*breaks the regression suite"):
            client.promote(canary=canary)
    job = client.run(NEW_REQUEST)
    decision = desk.first_decision(job)
    assert (decision["model_version"], decision["beside"]["tool"]) == (champion, "exchange_rate")
    assert (len(desk.register("promotion_refused")), desk.register("promoted")) == (3, [])

    for job in taught:
        client.label(job.id, TRUTH[job.goal])
    client.retrain()
    assert client.promote().champion.version != champion


def test_drift_to_another_domain_raises_alerts_and_steady_traffic_does_not(desk):
    client = desk.start(examples=examples(REQUESTS[:36]))
    desk.run(REQUESTS[36:])
    assert client.learning(check=True).alerts == []

    desk.run(KITCHEN)
    assert {alert.kind for alert in client.learning(check=True).alerts} == {
        "inputs",
        "confidence",
        "escalations",
    }
    client.learning(check=True)
    assert len(desk.register("alert_raised")) == 3


def test_a_bound_that_the_random_sample_shows_broken_returns_those_tools_to_shadow(world, desk):
    client = desk.start(examples=examples(REQUESTS[:60]))
    stranger = world.person("sam", tenant="other")
    jobs = desk.run(REQUESTS[:30])
    for job in jobs:
        if TRUTH[job.goal] == "card_arrival":
            client.label(job.id, None)
    chosen_by_hand = client.learning()
    assert (chosen_by_hand.champion.live_error, chosen_by_hand.alerts) == (None, [])

    for item in client.review(useful=0, sample=30):
        client.label(item.id, item.suggested)
    found, taken = client.learning(), [job for job in jobs if job.completed_by == "code"]
    wrong = sum(TRUTH[job.goal] == "card_arrival" for job in taken)
    assert (found.champion.live_error.labelled, found.champion.live_error.wrong) == (len(taken), wrong)
    assert (found.champion.shadowed_tools, found.alerts[0].kind) == (["card_arrival"], "error_bound")

    card, rate = desk.run(REQUESTS[:2])
    assert (card.completed_by, desk.first_decision(card)["shadow"]) == ("system2", True)
    assert (rate.completed_by, stranger.run(REQUESTS[0]).completed_by) == ("code", "code")


def test_the_schedule_trains_each_tenant_its_own_challenger_and_temporal_holds_no_content(
    world, desk, caplog
):
    client, name = desk.start(retrain="1d"), f"twogear-learning/{world.name}"
    other = world.person("sam", "admin", tenant="other")
    for tenant, request in ((client, TRAINABLE[0]), (other, TRAINABLE[1])):
        tenant.label(tenant.run(request, id="ticket-of-ada").id, TRUTH[request])

    async def scheduled(temporal):
        try:
            return await temporal.get_schedule_handle(name).describe()
        except RPCError:
            return None

    async def history(temporal):
        (action,) = (await scheduled(temporal)).info.recent_actions
        handle = temporal.get_workflow_handle(action.action.workflow_id)
        await handle.result()
        return b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events)

    assert until(lambda: on_temporal(world, scheduled)).schedule.spec.intervals[0].every.days == 1
    on_temporal(world, lambda temporal: temporal.get_schedule_handle(name).trigger())
    until(lambda: on_temporal(world, scheduled).info.recent_actions)
    stored = on_temporal(world, history).decode(errors="replace")

    ours, theirs = client.learning(), other.learning()
    assert ours.challenger.version != theirs.challenger.version
    assert (ours.champion.promoted, theirs.champion.promoted) == (False, False)
    assert json.dumps("trained") in stored
    assert not [text for text in (*TRAINABLE[:2], "ticket-of-ada") if text in stored + caplog.text]

    desk.start()
    until(lambda: on_temporal(world, scheduled) is None)
