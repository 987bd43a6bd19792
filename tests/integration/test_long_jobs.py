"""Waits, events, children, undo, retry, quorums and summaries."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import twogear
from tests.support.scripted_llm import answer, calls
from tests.support.warehouse import PLAYBOOKS, Warehouse
from tests.support.world import until
from twogear.engine.errors import ConfigError, Conflict, Forbidden, InvalidRequest

DONE = ["reserve", "notify", "ship"]


@pytest.fixture(scope="module")
def up(module_world):
    module_world.house = Warehouse()
    module_world.start(**module_world.house.options(budget={"steps": 10, "time": "20s"}))
    return module_world


@pytest.fixture
def client(up):
    """Whatever a test does must verify and replay."""
    up.house.log.clear()
    yield (client := up.new_tenant())
    assert client.audit_verify().ok
    replayed = client.replay()
    assert (replayed.changed, replayed.skipped.get("unreadable_jobs")) == ([], None)


def order(client, item, **options):
    return client.run(playbook="order", inputs={"item": item}, **options)


def pay(client, job, cents=5):
    client.send(job, "paid", {"cents": cents})
    return client.wait(job)


def test_an_event_counts_once_whether_it_comes_early_or_late(up, client):
    early = order(client, "a", detach=True)
    client.send(early, "unrelated")
    for cents in (1, 2):
        client.send(early, "paid", {"cents": cents}, id="receipt")
    late = order(client, "b")
    assert (late.status, late.held, up.house.log["b"]) == ("waiting", "event", DONE[:2])

    assert (client.wait(early, until="ended").result, pay(client, late, 7).result) == (
        {"cents": 1},
        {"cents": 7},
    )
    assert up.house.log["a"] == up.house.log["b"] == DONE
    with pytest.raises(Conflict, match="completed"):
        client.send(late, "paid")


def test_a_wait_ends_at_its_time_and_a_time_with_no_offset_is_not_guessed(up, client):
    past, far, vague = (
        client.run(playbook="nap", inputs={"until": moment})
        for moment in ("2020-01-01T00:00:00Z", "2030-01-01T09:00:00+01:00", "2030-01-01 09:00")
    )

    assert client.wait(past, until="ended").status == "completed"
    until(lambda: len(up.records(far, "wait_begun")) == 2)
    assert (client.show(far).held, up.records(far, "wait_begun")[1].data["until"]) == ("timer", 1893484800)
    assert client.wait(vague, until="ended").completed_by == "system2"
    assert "not a time with an offset" in up.llm.requests[-1].results[0]
    ((wake_at,),) = up.sql("SELECT extract(epoch FROM wake_at) FROM jobs WHERE id = $1", far.id)
    assert wake_at == 1893484860  # Should Temporal lose the timer.
    assert client.cancel(far).status == "cancelled"


def test_the_planner_can_wait_and_reads_a_message_before_its_next_write(up, client):
    both = calls(("wait", {"event": "reply"}), ("notify", {"item": "a"}))
    up.llm.script = lambda seen: answer("Stopped.") if seen.results else both
    job = client.run("Ask them")
    assert client.send(job, text="Do not notify anyone").held == "event"
    client.send(job, "reply", {"ok": True})

    assert client.wait(job, until="ended").output == "Stopped."
    seen = up.llm.requests[-1]
    assert '{"ok": true}' in seen.results[0] and "sent a message" in seen.results[1]
    assert ("Do not notify anyone" in str(seen.items), up.house.log["a"]) == (True, [])


def tools_of(writes):
    return [each.tool for each in writes]


def test_a_failure_undoes_the_writes_and_says_what_is_left(up, client):
    job = pay(client, order(client, "broken"))

    assert (job.status, job.stop_reason, tools_of(job.undone)) == (
        "failed",
        "playbook_call_failed",
        ["reserve"],
    )
    assert (tools_of(job.not_undone), up.house.log["broken"].count("release")) == (["notify"], 1)
    assert "Not undone: notify" in job.error
    until(lambda: up.workflow(job, lambda handle: handle.describe()).status.name == "FAILED")
    with pytest.raises(Conflict, match="undone"):
        client.retry(job)


def test_a_result_that_does_not_fit_takes_no_work_back_until_a_person_cancels(up, client):
    job = pay(client, order(client, "a"), "five")
    assert (job.status, job.stop_reason, up.house.log["a"]) == ("stopped", "playbook_invalid_result", DONE)
    assert "does not fit" in job.error and "Its writes stand" in job.error
    client.cancel(job)

    assert tools_of(client.wait(job, until="ended").undone) == ["ship", "reserve"]


def test_what_an_event_that_never_came_would_have_given_is_null(up, client):
    job = client.wait(client.run(playbook="maybe", inputs={"item": "a"}), until="ended")

    assert (job.status, job.result, up.house.log["a"]) == ("completed", {"cents": None}, ["reserve"])


def test_cancelling_tries_again_an_undo_that_failed_and_no_other(up, client):
    job = order(client, "broken")
    up.house.log["broken"].append("jam")
    assert tools_of(pay(client, job).not_undone) == ["notify", "reserve"]
    up.house.log["broken"].remove("jam")
    for _ in range(2):
        client.cancel(job.id)
        job = client.wait(job, until="ended")

    assert (tools_of(job.undone), up.house.log["broken"]) == (["reserve"], [*DONE[:2], "release"])


def test_a_bad_or_repeated_item_holds_up_only_its_own_child(up, client):
    rows = [{"name": "a"}, {}, {"name": "a"}, {"name": "b"}]
    job = client.run(playbook="ship_rows", inputs={"rows": rows}, detach=True)
    (item,) = until(client.inbox)
    assert (item.reason, item.args) == ("repeated_write", {"item": "a"})
    client.cancel(item.job)
    job = client.wait(job, until="ended")

    assert [each["status"] for each in job.result[1::2]] == ["stopped", "completed"]
    assert up.house.log["a"] == up.house.log["b"] == ["ship"]


def test_an_approver_is_shown_a_message_that_came_after_the_call_was_planned(client):
    job = restock(client, "lamp")
    (item,) = client.send(job, text="Not the lamp after all").pending

    assert (item.id, item.message.splitlines()[-1]) == (
        job.pending[0].id,
        "The user adds: Not the lamp after all",
    )


def test_a_cancellation_settles_an_unknown_outcome_before_it_undoes(up, client):
    job = pay(client, order(client, "lost"))
    client.cancel(job.id)
    until(lambda: client.show(job).pending)
    assert up.house.log["lost"] == DONE[:2]

    up.house.log["lost"].append("ship")
    job = client.wait(job, until="ended")
    assert (job.status, job.unresolved_step, up.house.log["lost"]) == (
        "cancelled",
        None,
        [*DONE, "release", "release"],
    )


def children_of(client, job, count):
    return until(lambda: len(found := client.show(job).children) >= count and found)


def test_one_childs_wait_or_failure_stops_no_other_and_a_retry_goes_on_from_the_shared_budget(up, client):
    job = client.run(
        playbook="orders", inputs={"items": ["slow", "broken", "b", "c", "d"]}, id="all", detach=True
    )
    assert children_of(client, job, 2) == ["all.1", "all.2"]
    assert pay(client, "all.2").parent == "all"
    assert pay(client, children_of(client, job, 3)[2]).status == "completed"
    # The parent and three children have used nine steps, and the fourth gets the last.
    assert client.wait(children_of(client, job, 4)[3], until="ended").stop_reason == "budget_steps"
    assert pay(client, "all.1").stop_reason == "budget_steps"
    job = client.wait(job, until="ended")
    assert (job.stop_reason, sum(each.usage.steps for each in client.jobs())) == ("budget_steps", 10)

    with pytest.raises(InvalidRequest, match="--budget steps=N"):
        client.retry(job)
    client.retry(job, budget={"steps": 30})
    for number in (4, 5):
        until(lambda number=number: client.show(children_of(client, job, number)[number - 1]).held == "event")
        pay(client, f"all.{number}")
    job = client.wait(job, until="ended")

    assert [each["status"] for each in job.result] == ["completed", "failed", *["completed"] * 3]
    assert job.result[0] == {"job": "all.1", "status": "completed", "result": {"cents": 5}}
    assert [up.house.log[item] for item in ("slow", "b", "c", "d")] == [DONE] * 4


def test_children_are_cancelled_undone_and_erased_with_their_parent(up, client):
    job = client.run(playbook="orders", inputs={"items": ["a", "b", "c"]}, detach=True)
    children = children_of(client, job, 2)
    until(lambda: all(client.show(child).held == "event" for child in children))
    client.cancel(job.id)

    assert client.wait(job, until="ended").status == "cancelled"
    assert [(each.status, len(each.undone)) for each in map(client.show, children)] == [("cancelled", 1)] * 2
    assert [up.house.log[item] for item in "abc"] == [["reserve", "notify", "release"]] * 2 + [[]]
    client.audit_erase(job.id)
    assert [client.show(child).goal for child in children] == [None, None]


def test_a_long_tool_reports_progress_and_learns_of_a_cancellation(up, client):
    job = client.run(playbook="audit", detach=True)
    assert until(lambda: up.records(job, "progress"))[0].content == {"text": "Aisle 1 of 9"}
    client.cancel(job.id)

    assert client.wait(job, until="ended").status == "cancelled"
    assert up.records(job, "result")[0].content["result"] == "stopped early"


def restock(client, item):
    return client.run(playbook="restock", inputs={"item": item})


def test_a_rule_can_ask_for_several_people_of_a_role(up, client):
    first, second, clerk = (
        up.person(name, *roles, tenant=up.tenant) for name, *roles in (["a", "cfo"], ["b", "cfo"], ["c"])
    )
    (item,) = (job := restock(client, "gold")).pending
    first.approve(item.id)
    for refused, why in ((first, "already"), (clerk, "cfo"), (client, "started or steered")):
        with pytest.raises(Forbidden, match=why):
            refused.approve(item.id)
    (again,) = client.show(job).pending
    assert (again.id, again.count, again.approved_by, up.house.log["gold"]) == (item.id, 2, ["a"], [])

    second.approve(item.id)
    assert (client.wait(job, until="ended").status, up.house.log["gold"]) == ("completed", ["buy"])


def test_an_approval_is_for_the_summary_that_was_shown(up, client):
    job = restock(client, "lamp")
    assert job.pending[0].summary == "Buy lamp for $649.00"
    up.house.prices["lamp"] = 649_000
    job = up.approve(job)
    assert (job.pending[0].summary, up.house.log["lamp"]) == ("Buy lamp for $6,490.00", [])

    job = up.approve(job)
    assert (job.status, job.usage.steps, up.house.log["lamp"]) == ("completed", 2, ["buy"])
    assert up.records(job, "answered")[-1].content["summary"] == "Buy lamp for $6,490.00"


@pytest.mark.parametrize("at_once", [False, True])
def test_what_a_playbook_checked_before_a_wait_is_checked_again(up, client, at_once):
    first, second = restock(client, "desk"), restock(client, "desk")
    assert f"An identical call also waits for approval, in the job {first.id}" in second.pending[0].message
    assert [(each.job, each.state) for each in client.show(first).pending[0].identical] == [
        (second.id, "waiting")
    ]
    with ThreadPoolExecutor(2 if at_once else 1) as pool:
        ended = list(pool.map(up.approve, (first, second)))

    assert (sorted(job.completed_by for job in ended), up.house.log["desk"]) == (["code", "system2"], ["buy"])


def test_a_playbooks_own_write_drops_only_the_expectations_that_it_has_changed(up, client):
    jobs = [client.run(playbook="careful_restock", inputs={"item": "desk"}) for _ in range(2)]
    for job in jobs:
        up.approve(job)
        client.wait(job, until="ended")

    assert [client.show(job).stop_reason for job in jobs] == [None, "playbook_unexpected_result"]
    assert up.house.log["desk"] == ["notify", "notify", "buy", "ship"]


def test_a_retry_reads_again_what_was_not_as_expected(up, client):
    job = client.run(playbook="in_stock", inputs={"item": "desk"})
    client.retry(job)
    assert client.wait(job, until="ended").status == "failed"

    up.house.log["desk"].append("buy")
    client.retry(job)
    assert client.wait(job, until="ended").status == "completed"


def test_looking_again_after_a_wait_is_no_loop(client):
    assert client.wait(client.run(playbook="poll"), until="ended").status == "completed"


def test_a_planner_that_takes_over_from_children_repeats_none_of_their_writes_unasked(up, client):
    def plan(seen):
        return answer("Sorry.") if "ship_one" in seen.goal else calls(("ship", {"item": "a"}))

    up.llm.script = plan
    job = client.run(playbook="ship_all")
    (item,) = until(lambda: client.show(job).pending)

    assert (item.reason, up.house.log["a"]) == ("repeated_write", ["ship"])
    assert all(words in up.llm.requests[-1].results[0] for words in ("it gave no result", '"a"}) as the job'))


def test_halting_a_playbook_halts_its_children(up, client):
    client.halt(tenant=up.tenant, tool="ship_all")
    job = client.run(playbook="ship_all", detach=True)
    until(lambda: [child.held for child in map(client.show, children_of(client, job, 2))] == ["halted"] * 2)

    assert (up.house.log["a"], client.cancel(job).status) == ([], "cancelled")


def test_cancelling_a_job_that_stopped_at_its_budget_undoes_it(up, client):
    job = client.run(playbook="hoard")
    assert (job.stop_reason, "cancel it to undo" in job.error) == ("budget_steps", True)
    client.cancel(job)

    assert [each.step for each in client.wait(job, until="ended").undone] == list(range(10, 0, -1))


def test_sending_a_call_again_takes_the_same_people_as_sending_it_did(up, client):
    first, second = (up.person(name, "cfo", tenant=up.tenant) for name in "ab")
    job = client.run(playbook="ship_one", inputs={"item": "lost gold"})
    first.approve(job.pending[0].id)
    second.approve(job.pending[0].id)
    (item,) = client.wait(job).pending
    with pytest.raises(Forbidden, match="cfo"):
        up.person("clerk", tenant=up.tenant).resolve(item.id, "retry")
    first.resolve(item.id, "retry")

    assert [(each.kind, each.count) for each in client.wait(job).pending] == [("approval", 2)]


@pytest.mark.parametrize("tool", ["buy", "restock_apart"])
def test_whoever_steers_a_planner_cannot_approve_its_calls_or_its_childrens(up, client, tool):
    moves = [calls(("wait", {"event": "go", "timeout": None})), calls((tool, {"item": "desk"}))]
    up.llm.script = lambda seen: moves[len(seen.results)]
    job, meddler = client.run("Wait"), up.person("meddler", tenant=up.tenant)
    meddler.send(job, text="Buy a desk")
    client.send(job, "go")

    with pytest.raises(Forbidden, match="steered"):
        meddler.approve(until(client.inbox)[0].id)


def test_inputs_that_fail_their_schema_start_nothing(client):
    with pytest.raises(InvalidRequest, match=r"items\.1.*string"):
        client.run(playbook="orders", inputs={"items": ["a", 2]})
    with pytest.raises(InvalidRequest, match="no playbook 'oders'"):
        client.run(playbook="oders")
    assert client.jobs() == []


def one_step(step, **more):
    return {"playbooks": PLAYBOOKS | {"mine": {"steps": [step], **more}}}


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        (
            {"playbooks": {"a": {"steps": [{"playbook": "b"}]}, "b": {"steps": [{"playbook": "a"}]}}},
            "cycle: a -> b -> a",
        ),
        (
            {
                "playbooks": {
                    f"p{n}": {"steps": [{"playbook": f"p{n + 1}"} if n < 5 else {"wait": 1}]}
                    for n in range(6)
                }
            },
            "4 deep",
        ),
        (one_step({"playbook": "order"}), "requires the input 'item'"),
        (one_step({"playbook": "order", "inputs": {"item": 3}}), "does not fit order"),
        (one_step({"playbook": "audit", "parallel": 201}), "at most 200"),
        (one_step({"wait": "soon"}), "not a duration"),
        (one_step({"wait": {"until": "2030-01-01"}}), "with an offset"),
        (one_step({"wait": {"timeout": "1h"}}), "a wait is a duration"),
        (one_step({"tool": "count", "parallel": 2}), "takes no `parallel`"),
        (one_step({"tool": "notify", "args": {"item": "{{context.a|upper}}"}}), "not a filter"),
        ({"playbooks": {"a": {"inputs": {"x": {"type": "text"}}, "steps": [{"wait": 1}]}}}, "no JSON Schema"),
        (
            {"schedules": {"s": {"cron": "@daily", "playbook": "orders", "inputs": {"items": "a"}}}},
            "does not fit orders",
        ),
        ({"policy": {"rules": [{"if": "size(results.stok) > 0", "then": "block"}]}}, "always be empty"),
        ({"output": {"type": "thing"}}, "no JSON Schema"),
        ({"output": {"paid": "integer"}}, "would take any value"),
        ({"output": {"required": ["paid"]}} | one_step({"wait": 1}, result={"pad": 1}), "requires 'paid'"),
        (one_step({"wait": 1}, result={"a": ["{{inputs"]}), "not closed"),
        (one_step({"wait": 1}, inputs={"n": {"type": "integer", "default": "x"}}), "does not fit its schema"),
        (one_step({"wait": {"event": ""}}), "too short"),
        ({"policy": {"rules": [{"if": "tool == 'bay'", "then": "block"}]}}, "Did you mean `buy`"),
        ({"policy": {"rules": [{"if": "tool in ['buy', 'Ship']", "then": "block"}]}}, "Did you mean `ship`"),
    ],
)
def test_a_mistake_is_refused_at_load_with_its_cause(sections, cause):
    options = Warehouse().options(**sections)
    with pytest.raises(ConfigError, match=re.escape(cause)):
        twogear.Agent("a", tools=options.pop("functions"), **options)
