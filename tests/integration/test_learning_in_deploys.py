"""Learning while workers with different agent files run side by side, or follow each other."""

import asyncio
import json
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest

import twogear
from tests.support.card_desk import REQUESTS, TRUTH, Desk, examples, functions
from tests.support.scripted_llm import answer, calls
from tests.support.shortcuts import quick_chores, set_constants
from tests.support.world import KEY, until
from twogear.launch.stack import LocalStack
from twogear.learning import retraining, rows, vetting
from twogear.learning.learner import Learner
from twogear.serving.model_sets import ModelSets
from twogear.worker.announcing import Announcer

CARD, RATE, TOP_UP = REQUESTS[:3]
RIGHT = examples(REQUESTS[:30])
SWAPPED = {"card_arrival": "exchange_rate", "exchange_rate": "card_arrival"}
WRONG = [row | {"tool": SWAPPED.get(row["tool"], row["tool"])} for row in RIGHT]


@pytest.fixture
def desk(world, monkeypatch):
    quick_chores(monkeypatch)
    set_constants(monkeypatch, retraining, _REPORT_SECONDS=0.1)
    return Desk(world)


@contextmanager
def deployed(desk, tools=None, **system1):
    """A client of a second stack. A stack's own worker gets most of the jobs that are started through it."""
    options = {"functions": tools or desk.options["functions"], "system1": system1}
    with closing(LocalStack(desk.world.settings, KEY)) as stack:
        stack.serve(agent=desk.world.agent(**options))
        with twogear.Client(stack.url, KEY) as client:
            yield client


def withdrawn(world):
    """By version."""
    stored = "SELECT key, value->>'withdrawn' FROM rollouts, jsonb_each(assurances)"
    return {version: json.loads(tools) for version, tools in world.sql(stored)}


@pytest.mark.parametrize("abandoned", [True, False])
def test_a_worker_with_an_older_agent_file_gives_up_a_tool_that_fails(world, desk, abandoned):
    client = desk.start(examples=RIGHT, sample=0.5)
    older = client.learning().champion.version
    world.llm.script = lambda seen: answer("There.") if seen.results else calls(("top_up_limits", {}))

    def decisions_of_the_older():
        found = map(desk.first_decision, desk.run([CARD] * 6))
        return [each for each in found if each["model_version"] == older]

    with ExitStack() as deploy:
        deploy.enter_context(deployed(desk, examples=examples(REQUESTS[:33]), sample=0.5))
        assert client.learning().champion.version != older
        if abandoned:
            deploy.close()
            until(lambda: client.learning().champion.version == older)

        until(lambda: desk.run([CARD] * 4) and desk.caught_up().champion.shadowed_tools)
        until(lambda: any(each.get("shadow") for each in decisions_of_the_older()))
        assert (client.learning().champion.version == older) == abandoned


@pytest.mark.parametrize("mistaken", ["older", "newer"])
def test_each_files_model_loses_a_tool_by_its_own_mistakes_only(world, desk, mistaken):
    first, second = (WRONG, RIGHT) if mistaken == "older" else (RIGHT, WRONG)
    client = desk.start(examples=first, sample=0.5)
    versions = {"older": client.learning().champion.version}

    def is_in_shadow():
        found = [desk.first_decision(through.run(CARD)) for through in (client, other) * 3]
        return any(each.get("shadow") for each in found if each["model_version"] == versions[mistaken])

    with deployed(desk, examples=second, sample=0.5) as other:
        versions["newer"], labelled = client.learning().champion.version, client.run(CARD)
        expected = {version: [] for version in versions.values()} | {versions[mistaken]: ["exchange_rate"]}
        until(lambda: is_in_shadow() and withdrawn(world) == expected)
        changes = [(each["model_version"], each["withdrawn"]) for each in desk.register("assurance_changed")]
        assert changes == [(versions[mistaken], ["exchange_rate"])]

        # A training clears away what is known of the models that no worker has.
        client.label(labelled.id, "card_arrival")
        assert client.retrain().challenger
        assert withdrawn(world).items() >= expected.items()


def takes(desk, request):
    return desk.run([request])[0].completed_by == "code"


def test_a_new_model_meets_the_stored_labels_before_its_first_call(desk, monkeypatch):
    desk.start(examples=RIGHT, sample=1)
    desk.run([CARD] * 8)
    assert desk.caught_up().champion.shadowed_tools == []

    monkeypatch.setattr(Learner, "keep_up", AsyncMock())  # As for a worker that ends before its first chore.
    desk.start(examples=WRONG, sample=0)
    assert [job.completed_by == "code" for job in desk.run([CARD] * 5 + [TOP_UP])] == [False] * 5 + [True]
    assert "exchange_rate" not in desk.called
    desk.start(examples=RIGHT[:-1], sample=0)
    assert takes(desk, RATE)


def test_a_model_that_comes_back_meets_the_labels_that_it_has_missed(world, desk, monkeypatch):
    client = desk.start(examples=WRONG, sample=0)
    client.label(client.run(TOP_UP).id, "top_up_limits")
    older, in_force = desk.caught_up().champion.version, ModelSets.of
    assert takes(desk, TOP_UP)

    async def in_shadow(self, ref):
        return replace(await in_force(self, ref), shadow=True)

    async def up_to_date(self, ref):
        await self.refresh()
        return await in_force(self, ref)

    set_constants(monkeypatch, vetting, LOOK_SECONDS=0)
    with deployed(desk, examples=RIGHT, sample=1) as other:
        monkeypatch.setattr(ModelSets, "of", in_shadow)
        until(lambda: other.run(CARD) and len(world.sql("SELECT FROM labels WHERE draw IS NOT NULL")) >= 8)
        assert desk.caught_up().champion.version != older
        assert withdrawn(world)[older] == []
        monkeypatch.setattr(ModelSets, "of", up_to_date)
        until(lambda: desk.first_decision(client.run(CARD))["model_version"] == older)
    assert "exchange_rate" not in desk.called


def test_labels_that_came_while_no_worker_ran_count_from_the_first_call(world, desk, monkeypatch):
    client = desk.start(examples=WRONG, sample=0)
    client.label(client.run(TOP_UP).id, "top_up_limits")
    desk.run([CARD] * 8)
    desk.caught_up()
    client = world.start(worker=False)
    for item in client.review(useful=0, sample=8):
        client.label(item.id, "card_arrival")

    monkeypatch.setattr(Learner, "keep_up", AsyncMock())
    desk.start(examples=WRONG, sample=0)
    assert (takes(desk, CARD), takes(desk, TOP_UP)) == (False, True)


def test_a_model_that_cannot_be_scored_leaves_its_jobs_to_the_planner(desk, monkeypatch):
    client = desk.start(examples=RIGHT, sample=0)
    client.label(client.run(TOP_UP).id, "top_up_limits")
    set_constants(monkeypatch, vetting, _SHADOW_SECONDS=1)
    with monkeypatch.context() as faulty:
        faulty.setattr(rows, "score", Mock(side_effect=MemoryError))
        desk.start(examples=RIGHT[:-1], sample=0)
        (job,) = desk.run([CARD])
        assert (job.status, desk.first_decision(job)["shadow"]) == ("completed", True)
    until(lambda: takes(desk, CARD))


def test_checks_from_a_worker_that_ended_before_its_first_chore_count_from_the_next_call(desk, monkeypatch):
    monkeypatch.setattr(Learner, "keep_up", AsyncMock())
    desk.start(examples=WRONG, sample=1)
    desk.run([CARD] * 8)
    desk.start(examples=WRONG, sample=0)
    assert (takes(desk, CARD), takes(desk, TOP_UP)) == (False, True)


@pytest.fixture
def endless(monkeypatch):
    """The tenants and versions whose scoring does not come to an end, for as long as they are in this set."""
    stuck, score_some = set(), Learner._score_some

    async def scoring(self, tenant, router):
        if (tenant, router.version) not in stuck:
            return await score_some(self, tenant, router)
        await asyncio.sleep(0.05)
        return True

    monkeypatch.setattr(Learner, "_score_some", scoring)
    return stuck


def test_one_tenants_scoring_holds_up_neither_anothers_jobs_nor_its_checks(world, desk, endless):
    client = desk.start(examples=WRONG, sample=0.5)
    client.label(client.run(TOP_UP).id, "top_up_limits")
    endless.add(("default", desk.caught_up().champion.version))
    client = desk.start(examples=WRONG, sample=0.5)
    waiting = [client.run(TOP_UP, detach=True) for _ in range(40)]  # More than a worker takes at once.

    other = world.person("sam", "*", tenant="other")
    until(lambda: other.run(CARD) and other.learning().champion.shadowed_tools)
    assert {client.show(job.id).status for job in waiting} == {"running"}
    endless.clear()
    assert {client.wait(job.id).status for job in waiting} == {"completed"}


def test_a_job_waits_for_the_scoring_no_longer_than_its_latency_budget(desk, endless):
    client = desk.start(examples=RIGHT, sample=0)
    client.label(client.run(TOP_UP).id, "top_up_limits")
    endless.add(("default", desk.caught_up().champion.version))
    job = desk.start(examples=RIGHT, sample=0, latency_budget_ms=1500).run(TOP_UP)
    assert (job.status, desk.first_decision(job)["escalation_reason"]) == ("completed", "latency_budget")


def test_an_older_files_model_loses_a_tool_while_the_newer_ones_is_still_being_scored(world, desk, endless):
    client = desk.start(examples=WRONG, sample=0.5)
    older = client.learning().champion.version
    with deployed(desk, examples=RIGHT, mode="shadow"):
        endless.add(("default", client.learning().champion.version))
        until(lambda: client.run(CARD) and withdrawn(world).get(older))


def test_a_planner_that_lacked_a_tool_has_said_nothing_against_it(world, desk, monkeypatch):
    *tools, rules = functions([])
    fewer = [*tools[:2], {name: rule for name, rule in rules.items() if name != "top_up_limits"}]
    client = desk.start(fewer, examples=[row for row in RIGHT if row["tool"] != "top_up_limits"], sample=0.5)
    world.llm.script = lambda seen: (
        calls((TRUTH[seen.goal], {}))
        if TRUTH[seen.goal] in seen.tools and not seen.results
        else answer("So.")
    )
    old_jobs = desk.run(REQUESTS[2:30:3])
    desk.caught_up()

    with deployed(desk, functions([]), examples=RIGHT, sample=0.5) as other:
        jobs = [through.run(request) for request in REQUESTS[32:62:3] for through in (client, other)]
        desk.caught_up()
        labelled = dict(
            map(tuple, world.sql("SELECT id, tool FROM labels JOIN jobs ON uid = job WHERE first"))
        )
        called = [
            job for job in jobs if any(each.data["outcome"] == "ok" for each in world.records(job, "result"))
        ]
        assert {labelled[job.id] for job in called} == {"top_up_limits"}
        assert {labelled[job.id] for job in old_jobs} == {None}
        champion = client.learning().champion
        ((new_tools,),) = world.sql(
            "SELECT assurances->$1::text->>'new_tools' FROM rollouts", champion.version
        )
        assert (champion.shadowed_tools, json.loads(new_tools)) == ([], ["top_up_limits"])

        fit, taught = retraining.Trainer._fit, []

        async def noted(self, tenant, stored, unless):
            taught.append(
                (
                    self._models.file_router.version,
                    {each.row["tool"] for each in stored if "state" not in each.row},
                )
            )
            return await fit(self, tenant, stored, unless)

        monkeypatch.setattr(retraining.Trainer, "_fit", noted)
        newer = client.learning().champion.version
        for through in (client, other, client):
            assert through.retrain().challenger
        assert taught == [(newer, {"top_up_limits"})] * 3


def test_an_older_worker_reports_what_came_of_the_newer_ones_training(desk, monkeypatch):
    client = desk.start(examples=RIGHT)
    client.label(client.run(REQUESTS[33]).id, "card_arrival")
    train, trainers = retraining.Trainer.train, []

    async def always_on_the_first(self, tenant, by):
        trainers.append((self, asyncio.get_running_loop()))
        first, loop = trainers[0]
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(train(first, tenant, by), loop))

    monkeypatch.setattr(retraining.Trainer, "train", always_on_the_first)
    older = client.retrain().challenger.version
    with deployed(desk, examples=RIGHT[:-1]):
        assert client.retrain().challenger.version != older
        monkeypatch.setattr(retraining.Trainer, "_fit", AsyncMock(side_effect=MemoryError))
        with pytest.raises(twogear.TwogearError, match="log"):
            client.retrain()


def test_a_newer_worker_without_system1_leaves_the_others_models_under_test(world, desk):
    client = desk.start(examples=RIGHT, sample=0.5)
    world.llm.script = lambda seen: answer("There.") if seen.results else calls(("top_up_limits", {}))

    with deployed(desk, mode="off"):
        assert client.learning().champion
        until(lambda: desk.run([CARD] * 4) and desk.caught_up().champion.shadowed_tools)


def test_an_older_worker_that_was_the_newest_a_moment_ago_announces_nothing(world, desk, monkeypatch):
    client = desk.start(examples=RIGHT)
    older, announce = client.learning().champion.version, Announcer.announce
    ranked, is_deployed, seen = threading.Event(), threading.Event(), []

    async def late(self, *given, **how):
        if self.own.version == older:
            ranked.set()
            await asyncio.to_thread(is_deployed.wait, 60)
        elif not how["is_starting"]:
            return  # It would put right what the older worker did.
        await announce(self, *given, **how)
        seen.append(self.own.version)

    monkeypatch.setattr(Announcer, "announce", late)
    assert ranked.wait(60)
    with deployed(desk, examples=WRONG):
        is_deployed.set()
        until(lambda: older in seen)
        assert client.learning().champion.version != older
