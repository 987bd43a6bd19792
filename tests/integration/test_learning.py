"""From the planner's jobs, or people's labels, to a model that acts, and back."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from temporalio.client import Client as Temporal
from temporalio.service import RPCError

from tests.support.card_desk import KITCHEN, REQUESTS, TRUTH, Desk, examples, functions, planner
from tests.support.scripted_llm import answer, ask, calls, failure
from tests.support.shortcuts import set_constants
from tests.support.world import until
from twogear.engine.errors import Conflict, Unavailable
from twogear.engine.rollout import IN_FORCE_SECONDS
from twogear.learning import evidence, retraining, topics
from twogear.learning.learner import Learner
from twogear.store.learning import labels, rollouts
from twogear.system1.trained import TrainedModel
from twogear.worker import learning as learning_worker

CARD, RATE = REQUESTS[:2]


@pytest.fixture
def desk(world, monkeypatch):
    set_constants(monkeypatch, learning_worker, LOOK_SECONDS=0.2)
    set_constants(monkeypatch, retraining, _REPORT_SECONDS=0.1)
    return Desk(world)


def on_temporal(world, use):
    async def run():
        return await use(await Temporal.connect(world.settings.temporal_address))

    return asyncio.run(run())


def states(model):
    return {each.tool: each.state for each in model.tools}


def test_an_agent_with_no_examples_and_no_person_hands_over_by_itself_and_hands_back(
    world, desk, monkeypatch
):
    # A loose bound and a large sample, so that a few dozen jobs are evidence enough.
    set_constants(monkeypatch, evidence, FIRST_TRAINING_ROWS=36)
    client = desk.start(promote="auto", max_error=0.25, sample=0.5)
    stranger = world.person("sam", "admin", tenant="other")
    assert set(states(client.learning().champion).values()) == {"shadow"}

    def hands_over():
        desk.run(REQUESTS[:18])
        return desk.caught_up().champion.promoted

    until(hands_over)
    found = client.learning()
    assert (found.labels, found.champion.certificate.against) == (0, "planner")
    assert "against the planner" in found.champion.assurance
    assert set(states(found.champion).values()) == {"certified"}
    assert desk.register("promoted")[0]["by"] == "automatic"
    assert (
        world.sql("SELECT number FROM labels, trainings WHERE draw = 'random' AND number = ANY(labels)") == []
    )

    time.sleep(IN_FORCE_SECONDS)  # Nobody waits for an automatic promotion to reach the worker.
    world.llm.requests.clear()
    jobs = desk.run([CARD] * 16)
    desk.caught_up()
    decided = {job.id: desk.first_decision(job) for job in jobs}
    assert {(job.completed_by, decided[job.id].get("sampled")) for job in jobs} == {
        ("code", None),
        ("system2", "random"),
    }
    taken = [job.id for job in jobs if job.completed_by == "code"]
    assert (decided[taken[0]]["assurance"], decided[taken[0]]["certificate"]["against"]) == (
        "certified",
        "planner",
    )
    assert world.sql("SELECT id FROM labels JOIN jobs ON uid = job WHERE id = ANY($1)", taken) == []
    assert all(client.replay(job=job.id).changed == [] for job in jobs[:6])
    assert desk.first_decision(stranger.run(CARD), stranger)["shadow"]

    # The desk now answers questions about cards with another tool. No further model may hide the withdrawal.
    set_constants(monkeypatch, evidence, FIRST_TRAINING_ROWS=10_000)
    until(lambda: not client.learning().training)
    world.llm.script = lambda seen: (
        calls(("top_up_limits", {})) if seen.goal == CARD and not seen.results else planner(seen)
    )

    def hands_back():
        desk.run([CARD] * 4)
        return desk.caught_up().champion.shadowed_tools

    assert until(hands_back) == ["card_arrival"]
    found = client.learning()
    assert states(found.champion) == {
        "card_arrival": "withdrawn",
        "exchange_rate": "certified",
        "top_up_limits": "certified",
    }
    assert [alert.kind for alert in found.alerts] == ["error_bound"]
    until(lambda: desk.first_decision(client.run(CARD))["shadow"])
    assert {job.completed_by for job in desk.run([CARD] * 6)} == {"system2"}
    until(lambda: client.run(RATE).completed_by == "code")

    rolled_back = client.rollback(model=found.champion.version)
    assert rolled_back.challenger.version == found.champion.version
    desk.run([RATE])
    assert desk.caught_up().champion.version == rolled_back.champion.version
    assert client.audit_verify().ok


@pytest.fixture
def calibrated(desk, monkeypatch, tmp_path):
    """The client of a certified desk that counts topics in blocks of eight jobs."""
    set_constants(monkeypatch, topics, BLOCK=8, _MOST_OF_A_BLOCK=1, _ALARM=3)
    (sample := tmp_path / "sample.jsonl").write_text("\n".join(map(json.dumps, examples(REQUESTS[45:90]))))
    return desk.start(examples=examples(REQUESTS[:45]), calibration=str(sample), max_error=0.25, sample=0)


def test_new_topics_void_a_certificate_that_the_sample_has_not_refuted(world, desk, calibrated):
    client, unfamiliar = calibrated, REQUESTS[90:98]
    desk.run(unfamiliar * 3)
    assert desk.caught_up().champion.certificate.against == "calibration"
    assert "certified" in {desk.first_decision(job).get("assurance") for job in desk.run(unfamiliar)}

    desk.run(KITCHEN[:8])
    assert desk.caught_up().champion.certificate
    desk.run(KITCHEN[8:16] * 2)
    found = desk.caught_up()
    assert found.champion.certificate is None
    (alert,) = (each for each in found.alerts if each.kind == "error_bound")
    assert "no tool fits" in alert.message and "no tool fits" in found.champion.assurance
    assert desk.register("assurance_changed")[-1].get("threshold") is None
    until(
        lambda: "certified" not in {desk.first_decision(job).get("assurance") for job in desk.run(unfamiliar)}
    )
    assert client.retrain().challenger.certificate is None

    client.promote()
    assert desk.caught_up().alerts == world.sql("SELECT kind FROM alerts WHERE agent = $1", world.name) == []


@pytest.mark.parametrize("cancelled", [False, True])
def test_new_topics_count_where_nobody_answers_the_planners_question(world, desk, calibrated, cancelled):
    world.llm.script = lambda seen: planner(seen) if seen.goal in TRUTH else ask("What do you mean?")
    desk.run(REQUESTS[90:98] * 3)
    for job in desk.run(KITCHEN[:16] * 2):
        if cancelled and job.pending:
            calibrated.cancel(job.id)
    if not cancelled:
        calibrated.learning(check=True)

    assert desk.caught_up().champion.certificate is None


def test_a_backlog_at_the_planner_is_no_new_topic(world, desk, calibrated):
    mix, may_answer = [*REQUESTS[:6], *KITCHEN[:2]], threading.Event()
    desk.run(mix * 2)
    world.llm.script = lambda seen: may_answer.wait(60) and planner(seen)
    started = [calibrated.run(request, detach=True) for request in mix * 12]
    ended = "SELECT FROM jobs WHERE agent = $1 AND NOT unlearned"
    until(lambda: len(world.sql(ended, world.name)) >= 16 + 6 * 12)
    may_answer.set()

    assert {calibrated.wait(job.id).status for job in started} == {"completed"}
    assert desk.caught_up().champion.certificate
    assert len(world.sql(f"{ended} AND fit = 'no_tool'", world.name)) == 2 * 14


def test_jobs_that_fail_at_the_planner_do_not_lower_the_usual_share(world, desk, calibrated):
    mix = [*REQUESTS[:4], *KITCHEN[:4]]
    desk.run(mix)
    world.llm.script = lambda _: failure(400)
    assert {job.status for job in desk.run(mix * 10)} == {"completed", "failed"}
    world.llm.script = planner
    desk.run(mix * 4)

    assert desk.caught_up().champion.certificate


def test_after_new_topics_only_another_calibration_file_certifies_a_deploy(world, desk, calibrated, tmp_path):
    def deploy(taught, sample, edit=str):
        rows = [row | {"text": edit(row["text"])} for row in examples(sample)]
        (path := tmp_path / "sample.jsonl").write_text("\n".join(map(json.dumps, rows)))
        world.stop()
        desk.start(examples=examples(taught), calibration=str(path), max_error=0.25, sample=0)
        at_once = {desk.first_decision(job).get("assurance") for job in desk.run(REQUESTS[90:98])}
        return "certified" in at_once, desk.caught_up().champion.certificate is not None

    assert deploy(REQUESTS[:45], REQUESTS[45:90], lambda text: f"Tell me: {text}")[1]
    desk.run(REQUESTS[90:98] * 2 + KITCHEN[:12] * 2)
    assert desk.caught_up().champion.certificate is None

    # This was the file before the one in force.
    assert deploy(REQUESTS[:44], REQUESTS[89:44:-1]) == (False, False)
    assert "traffic has changed" in desk.client.learning().champion.assurance
    assert deploy(REQUESTS[:45], REQUESTS[46:91], lambda text: f"{text.lower()}.") == (False, False)
    assert deploy(REQUESTS[45:90], REQUESTS[:45])[1]


def test_no_rollback_brings_back_a_certificate_that_new_topics_have_voided(desk, calibrated):
    for request in KITCHEN[:4]:
        desk.run([request, *REQUESTS[90:98]])
        assert calibrated.retrain().challenger.certificate
        calibrated.promote()
    desk.run(KITCHEN[:16] * 2)
    assert desk.caught_up().champion.certificate is None

    for _ in range(4):
        assert calibrated.rollback().champion.certificate is None
        assert desk.caught_up().champion.certificate is None


def test_a_challenger_is_tested_before_the_next_is_trained_however_slow_scoring_is(world, desk, monkeypatch):
    set_constants(monkeypatch, evidence, FIRST_TRAINING_ROWS=6)
    may_fit, may_score, scoring = threading.Event(), threading.Semaphore(0), []
    fit, score = TrainedModel.fit, Learner._score

    async def score_in_turn(self, tenant, router, seconds):
        scoring.append(router.version)
        await asyncio.to_thread(may_score.acquire, timeout=60)
        return await score(self, tenant, router, seconds)

    client = desk.start(sample=0)
    monkeypatch.setattr(TrainedModel, "fit", lambda *given: may_fit.wait(60) and fit(*given))
    desk.run(REQUESTS[:6])
    until(lambda: (training := client.learning().training) and "labels" in training.step)
    desk.run(REQUESTS[6:18])
    until(lambda: client.learning().planner_labels >= 36)

    # The training ends while the worker is still busy with the models that were there before.
    monkeypatch.setattr(Learner, "_score", score_in_turn)
    desk.run([CARD])
    until(lambda: scoring)
    may_fit.set()
    first = until(lambda: not (found := client.learning()).training and found.challenger)
    may_score.release()
    until(lambda: len(scoring) == 2)
    meanwhile = client.learning()
    may_score.release(1000)

    assert (meanwhile.training, meanwhile.challenger.version) == (None, first.version)
    assert desk.caught_up().challenger.version != first.version


def test_an_outage_during_scoring_delays_the_training_that_is_due_and_does_not_drop_it(desk, monkeypatch):
    set_constants(monkeypatch, evidence, FIRST_TRAINING_ROWS=1)
    client = desk.start(sample=0)
    outages, score = [Unavailable("Postgres is restarting.")], Learner._score

    async def score_after_an_outage(*given):
        if outages:
            raise outages.pop()
        return await score(*given)

    set_constants(monkeypatch, rollouts, LEASE_SECONDS=2)
    monkeypatch.setattr(Learner, "_score", score_after_an_outage)
    client.run(CARD)

    assert desk.caught_up().challenger and not outages


def test_a_person_may_label_a_job_while_the_worker_learns_from_it(world, desk, monkeypatch):
    saved, may_go_on, save = threading.Event(), threading.Event(), labels.save_planners

    async def save_and_wait(*given):
        await save(*given)
        saved.set()
        await asyncio.to_thread(may_go_on.wait, 30)

    monkeypatch.setattr(labels, "save_planners", save_and_wait)
    job = desk.start(sample=0).run(CARD)
    assert saved.wait(30)
    with ThreadPoolExecutor() as threads:
        labelled = threads.submit(desk.post, "/labels", id=job.id, tool="exchange_rate")
        waiting = (
            "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'"
        )
        until(lambda: world.sql(waiting) or labelled.done(), pause=0.02)
        may_go_on.set()
        labelled.result()
    stored = world.sql("SELECT tool, by_planner FROM labels WHERE agent = $1 AND first", world.name)
    assert [tuple(row) for row in stored] == [("exchange_rate", False)]


@pytest.mark.parametrize("system1", [{"sample": 1}, {"mode": "shadow", "sample": 0}])
def test_in_the_sample_and_in_shadow_the_planner_sees_no_guess(world, desk, system1):
    client = desk.start(examples=examples(REQUESTS[:60]), **system1)
    first, second = (client.run(request) for request in (CARD, RATE))
    assert [desk.first_decision(job)["tool"] for job in (first, second)] == ["card_arrival", "exchange_rate"]
    about_card, about_rate = (json.dumps(seen.body) for seen in world.llm.requests if not seen.results)
    assert about_card.replace(CARD, RATE) == about_rate


def test_what_the_planner_did_becomes_a_row_only_as_far_as_it_went_well(world, desk):
    tools = functions(desk.called)
    tools[-1]["top_up_limits"]["approval"] = {}
    client = desk.start(tools, sample=0)
    scripts = {
        "plain": [calls(("card_arrival", {}))],
        "goes on": [calls(("card_arrival", {})), calls(("exchange_rate", {}))],
        "no tool": [],
        "unknown tool": [calls(("teleport", {}))],
        "rejected": [calls(("top_up_limits", {}))],
        "cancelled": [calls(("top_up_limits", {}))],
    }
    world.llm.script = lambda seen: (*scripts[seen.goal], answer("Done."))[len(seen.results)]
    jobs = {goal: client.run(goal) for goal in scripts}
    client.reject(jobs["rejected"].pending[0].id)
    client.cancel(jobs["cancelled"].id)
    for job in jobs.values():
        client.wait(job.id, until="ended")
    desk.caught_up()

    def first_steps():
        return {
            row["text"]: (row["tool"], row["labelled_by"])
            for row in client.labels().examples
            if "state" not in row
        }

    # A reply would have ended "goes on" too early, so System 1 must learn to leave that request alone.
    taught = {"plain": "card_arrival", "goes on": None, "no tool": None}
    assert first_steps() == {goal: (tool, "the planner") for goal, tool in taught.items()}

    world.person("rita", "reviewer").label(jobs["no tool"].id, "exchange_rate")
    assert first_steps()["no tool"] == ("exchange_rate", "rita")
    before = client.retrain().challenger
    ((rows,),) = world.sql("SELECT cardinality(labels) FROM trainings")
    client.audit_erase(jobs["plain"].id)
    after = client.retrain().challenger
    assert "plain" not in first_steps() and after.version != before.version
    kept = world.sql(
        "SELECT version, cardinality(labels) FROM models LEFT JOIN trainings USING (tenant, version) WHERE tenant <> ''"
    )
    assert [tuple(row) for row in kept] == [(after.version, rows - 2)]


def test_a_person_promotes_the_model_that_they_saw_on_todays_labels(world, desk, monkeypatch):
    client = desk.start(sample=0)
    other_admin = world.person("ann", "admin")
    with pytest.raises(Conflict, match="no labels"):
        client.retrain()
    for job in desk.run(REQUESTS[:9]):
        client.label(job.id, TRUTH[job.goal])
    stale = client.retrain().challenger.version
    client.label(client.run(REQUESTS[9]).id, TRUTH[REQUESTS[9]])

    may_end, fit = threading.Event(), TrainedModel.fit
    monkeypatch.setattr(TrainedModel, "fit", lambda *given: may_end.wait(60) and fit(*given))
    assert desk.post("/learning/retrain", wait=False)["training"]["step"] == "Waiting for a worker"
    until(lambda: other_admin.learning().training.step.startswith("Training on"))
    may_end.set()
    version = desk.caught_up().challenger.version
    with pytest.raises(Conflict, match=f"now {version}, not {stale}"):
        client.promote(model=stale)

    again = client.run(CARD)
    client.label(again.id, "exchange_rate")
    with pytest.raises(Conflict, match=rf"breaks the error bound.*{again.id}"):
        client.promote()
    client.label(again.id, "card_arrival")
    judged = client.learning().judgement
    assert (judged.routed, judged.wrong, judged.refusals) == (1, 0, [])

    assert client.promote(canary=0.5, model=version).challenger.share == 0.5
    with pytest.raises(Conflict, match="canary"):
        client.retrain()
    assert {job.completed_by for job in desk.run([CARD] * 16)} == {"code", "system2"}
    promoted = client.promote(model=version).champion
    assert (promoted.version, promoted.certificate, set(states(promoted).values())) == (
        version,
        None,
        {"familiar"},
    )
    assert client.run(CARD).completed_by == "code"

    assert client.rollback(model=version).champion.share == 0
    with pytest.raises(Conflict, match="not the one to roll back"):
        other_admin.rollback(model=version)
    client.promote()

    # As release 0.1 left it: the same labels, fitted under other rules.
    world.stop()
    world.sql("UPDATE trainings SET learned_live = NULL, version = $2 WHERE version = $1", version, "0" * 16)
    world.sql("UPDATE models SET version = $2 WHERE version = $1", version, "0" * 16)
    world.sql("UPDATE rollouts SET champion = $1, trained_from = NULL, assurances = '{}'", "0" * 16)
    client = desk.start(sample=0)
    until(lambda: client.learning().champion.version != "0" * 16)
    until(lambda: client.run(RATE).completed_by == "code")

    changed = functions(desk.called)
    changed[-1]["card_arrival"]["risk"] = "medium"
    client = desk.start(changed, sample=0)
    assert client.run(RATE).completed_by == "system2"
    assert [alert.kind for alert in client.learning().alerts] == ["outdated"]
    until(lambda: client.learning().challenger)


def test_drift_to_another_domain_raises_alerts_and_steady_traffic_does_not(desk):
    client = desk.start(examples=examples(REQUESTS[:36]), sample=0, has_planner=False)
    desk.run(REQUESTS[:36] + REQUESTS[:24])
    assert client.learning(check=True).alerts == []

    desk.run(KITCHEN[:30])
    assert {alert.kind for alert in client.learning(check=True).alerts} == {
        "inputs",
        "confidence",
        "escalations",
    }
    client.learning(check=True)
    assert len(desk.register("alert_raised")) == 3


def test_the_schedule_trains_each_tenant_its_own_challenger_and_temporal_holds_no_content(
    world, desk, caplog
):
    client, name = desk.start(retrain="1d", sample=0), f"twogear-learning/{world.name}"
    other = world.person("sam", "admin", tenant="other")
    for tenant, request in ((client, CARD), (other, RATE)):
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
    assert not [text for text in (CARD, RATE, "ticket-of-ada") if text in stored + caplog.text]

    desk.start()
    until(lambda: on_temporal(world, scheduled) is None)
