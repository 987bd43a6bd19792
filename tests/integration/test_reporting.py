"""The auditor's question, the inbox's list, the search for jobs and `retention`."""

import asyncio
import csv
import io
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.support import snapshots
from tests.support.browsing import Browser
from tests.support.commands import Shell
from tests.support.post_room import PARCEL, calling, post_room
from tests.support.shortcuts import quick_chores
from tests.support.world import KEY, until
from twogear.api.console import calls as calls_page
from twogear.api.console import inbox as inbox_page
from twogear.api.native import audit
from twogear.engine.errors import InvalidRequest
from twogear.store.database import Database
from twogear.store.reporting import retention


@pytest.fixture(scope="module")
def room(module_world):
    rules = [{"if": "tool == 'get_order' && args.order_id == 'A-666'", "then": "block"}]
    return post_room(module_world, policy={"rules": rules})


def join(room, name, *roles, tenant):
    key = room.client.keys_create(name, roles=roles, tenant=tenant)
    return room.client_with(key), Browser(room.stack.url, key)


@pytest.fixture(scope="module")
def ledger(room):
    """One call with each outcome, oldest first."""
    desk = room.person("desk", "admin", tenant="ledger")
    (ann, browser), bob = join(room, "ann", "finance", tenant="ledger"), room.person("bob", tenant="ledger")

    def decided(name, goal, decide):
        decide(desk.run(goal, id=name).pending[0].id)
        desk.wait(name)

    refund = calling("refund", order_id="=A-1", cents=1900)
    decided("paid", refund, ann.approve)
    decided("edited", calling("ship", **PARCEL), lambda item: bob.approve(item, args={"boxes": 9}))
    decided("rejected", calling("refund", order_id="A-2", cents=5), ann.reject)
    for name, order in (("read", "A-3"), ("failed", "A-404"), ("blocked", "A-666")):
        desk.run(calling("get_order", order_id=order), id=name)
    desk.run(calling("refund", order_id="A-4", cents=5), id="waiting")
    desk.cancel(desk.run(calling("refund", order_id="A-5", cents=5), id="cancelled").id)
    room.bank.after = lambda: 1 / 0
    decided("unknown", calling("refund", order_id="A-6", cents=5), ann.approve)
    room.bank.after = lambda: None
    desk.audit_erase("read")
    return desk, browser


def test_each_call_is_listed_with_its_approvers_and_outcome_and_leads_to_its_record(
    room, ledger, monkeypatch
):
    desk, browser = ledger
    monkeypatch.setattr(audit, "_CALLS_AT_ONCE", 2)
    found = desk.audit_calls()

    assert [(call.job, call.tool, call.approved_by, call.outcome) for call in reversed(found)] == [
        ("paid", "refund", ["ann"], "ok"),
        ("edited", "ship", ["bob"], "ok"),
        ("rejected", "refund", [], "rejected"),
        ("read", "get_order", [], "ok"),
        ("failed", "get_order", [], "failed"),
        ("blocked", "get_order", [], "blocked"),
        ("waiting", "refund", [], "waiting"),
        ("cancelled", "refund", [], "cancelled"),
        ("unknown", "refund", ["ann"], "unknown"),
    ]
    by_job = {call.job: call for call in found}
    assert (by_job["edited"].args, by_job["edited"].source) == (PARCEL | {"boxes": 9}, "human")
    assert by_job["read"].args is None
    for call in found:
        record = list(desk.audit_show(call.job))[call.seq]
        assert (record.kind, record.at, record.data["tool"]) == ("verdict", call.at, call.tool)
    assert room.person("rita", tenant="rival").audit_calls() == []

    monkeypatch.setattr(calls_page, "_PAGE", 5)
    newest, older = browser.listed("/calls")
    assert [*newest, *browser.listed(older)[0]] == list(by_job)
    page = browser.get("/jobs/paid", params={"record": by_job["paid"].seq}).text
    assert ">Verified<" in page and f'id="record-{by_job["paid"].seq}" class="cited"' in page


def test_calls_are_filtered_alike_in_the_api_the_page_the_csv_and_the_command(room, ledger):
    desk, browser = ledger
    for wanted, jobs in [
        ({"approved_by": "ann"}, ["unknown", "paid"]),
        ({"approved_by": "ann", "outcome": "ok"}, ["paid"]),
        ({"approved_by": "an"}, []),
        ({"tool": "get_order", "outcome": "blocked"}, ["blocked"]),
        ({"source": "human"}, ["edited"]),
    ]:
        assert (
            [call.job for call in desk.audit_calls(**wanted)] == jobs == browser.listed("/calls", **wanted)[0]
        )
    times = [call.at for call in desk.audit_calls()]
    assert [call.job for call in desk.audit_calls(since=times[-2], until=times[-3])] == ["edited"]
    with pytest.raises(InvalidRequest, match="outcome"):
        desk.audit_calls(outcome="fine")

    (row,) = browser.table("/calls.csv?approved_by=ann&outcome=ok")
    assert (row["args"], row["approved_by"]) == ('{"order_id": "=A-1", "cents": 1900}', "ann")
    key = room.client.keys_create("auditor", tenant="ledger", only="read")
    shell, today = Shell(room.folder, TWOGEAR_URL=room.stack.url, TWOGEAR_API_KEY=key), datetime.now().date()
    ask = ("audit", "calls", "--tool", "refund", "--approved-by", "ann", "--since", "1h", "--until")
    assert [call["job"] for call in shell.json(*ask, str(today))] == ["unknown", "paid"]
    assert shell.json(*ask, str(today - timedelta(days=1))) == []
    assert "ann" in shell.run(*ask, str(today))[0]
    table = csv.DictReader(io.StringIO(shell.run(*ask, str(today), "--csv")[0].lstrip("\ufeff")))
    assert list(table)[1] == row
    assert "Write it like" in shell.run(*ask, "soon", code=2)[1]
    day = {"since": str(times[0].date()), "until": str(times[0].date())}
    assert browser.get("/api/audit/calls", params=day, headers={"Authorization": f"Bearer {key}"}).json()


def test_jobs_are_found_by_their_calls_and_their_approvers(ledger):
    _, browser = ledger
    for words, jobs in {
        "bob": ["edited"],
        "ann": ["unknown", "rejected", "paid"],
        "A-3": [],
        "origin": [],
    }.items():
        assert browser.listed(q=words)[0] == jobs, words


def test_an_order_that_only_a_calls_arguments_name_is_found(room):
    desk, browser = join(room, "desk", tenant="arguments")
    job = desk.run(calling("ship", **PARCEL), id="parcel")
    room.person("bob", tenant="arguments").approve(job.pending[0].id, args={"order_id": "Ø-77"})
    desk.wait(job.id)
    assert browser.listed(q="ø-77")[0] == ["parcel"]


def test_dates_are_the_viewers_days(room):
    desk, browser = join(room, "desk", tenant="pacific")
    desk.run(calling("get_order", order_id="A-1"), id="evening")
    late = datetime(2030, 3, 2, 3, tzinfo=UTC)  # The evening of 1 March in Los Angeles.
    room.sql("UPDATE jobs SET created_at = $1 WHERE tenant = 'pacific'", late)
    room.sql("UPDATE calls SET at = $1 WHERE tenant = 'pacific'", late)

    for zone, day in (("America%2FLos_Angeles", 1), ("Europe%2FOslo", 2), ("..%2Fnowhere", 2)):
        browser.cookies.set("twogear-zone", zone)
        for path in ("/jobs", "/calls"):
            days = [
                n for n in (1, 2, 3) if browser.listed(path, since=f"2030-03-0{n}", until=f"2030-03-0{n}")[0]
            ]
            assert days == [day], (zone, path)


def test_the_inbox_lists_mine_and_is_filtered_searched_sorted_and_paged(room, monkeypatch):
    desk = room.person("desk", tenant="many")
    (fay, finance), (_, clerk) = join(room, "fay", "finance", tenant="many"), join(room, "cy", tenant="many")
    goals = [
        calling("ship", **PARCEL, note="Éclairs, 50% \0\ud800"),
        "Ask Which colour?",
        *(calling("refund", order_id=f"A-{n}", cents=5) for n in range(3)),
    ]
    ship, question, *refunds = (
        desk.run(goal, context={"email": "x@example.com"}).pending[0].id for goal in goals
    )

    assert finance.listed("/")[0] == clerk.listed("/", show="all")[0] == [ship, question, *refunds]
    assert clerk.listed("/")[0] == [ship, question]
    assert 'data-count="2"' in clerk.get("/jobs").text and 'data-count="5"' in finance.get("/live").text
    for wanted, items in [
        ({"kind": "question"}, [question]),
        ({"tool": "refund"}, refunds),
        ({"q": "a-1 REFUND"}, refunds[1:2]),
        ({"q": "éCLAIRS 50%"}, [ship]),
        ({"q": "x@example.com", "tool": "ship"}, [ship]),
        ({"q": "goal"}, []),
        ({"order": "expiry"}, [*refunds, ship, question]),
    ]:
        assert finance.listed("/", **wanted)[0] == items, wanted

    monkeypatch.setattr(inbox_page, "_PAGE", 2)
    first, onward = finance.listed("/", order="expiry")
    fay.reject(first[-1])
    second, onward = finance.listed(onward)
    assert (first, second, finance.listed(onward)) == (refunds[:2], [refunds[2], ship], ([question], None))
    assert not room.sql("SELECT * FROM waiting_items WHERE id = $1", first[-1])


def test_retention_erases_what_ended_long_ago_and_chains_still_verify(world, monkeypatch):
    quick_chores(monkeypatch)
    client = post_room(world, retention="30d").client
    browser, signed = Browser(world.stack.url), {"Authorization": f"Bearer {KEY}"}
    other = world.person("rita", tenant="other")
    for each in (client, other):
        each.run(calling("get_order", order_id="PERSONAL"), id="old")
    client.run("Young", id="young")
    client.run(calling("refund", order_id="A-1", cents=5), id="open")
    first = browser.post("/v1/responses", json={"input": "Old turn"}, headers=signed).json()
    browser.post(
        "/v1/responses", json={"input": "New turn", "previous_response_id": first["id"]}, headers=signed
    )

    def age(*goals):
        ids = [job.id for job in client.jobs() if job.goal in goals or job.id == "old"]
        world.sql(
            """WITH aged AS (UPDATE jobs SET ended_at = now() - interval '31 days' WHERE id = ANY ($1) RETURNING uid)
               UPDATE job_figures SET unerased_since = now() - interval '31 days' WHERE job IN (TABLE aged)""",
            ids,
        )

    age("Old turn")
    until(lambda: client.show("old").goal is None and other.show("old").goal is None)
    assert [job.goal is None for job in client.jobs()] == [False, False, False, False, True]
    age("New turn")
    until(lambda: [job.goal is None for job in client.jobs()] == [True, True, False, False, True])

    assert client.audit_verify().ok
    assert {each.data["by"] for each in client.audit_show() if each.kind == "job_erased"} == {"retention"}
    for (table,) in world.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'twogear'"):
        assert "personal" not in str(world.sql(f"SELECT * FROM {table}")).lower(), table


def test_retention_waits_for_a_jobs_descendants(world):
    def parent_of(child):
        return {"description": "Start a child", "steps": [{"playbook": child}]}

    leaf = {"description": "Look", "steps": [{"tool": "get_order", "args": {"order_id": "A-1"}}]}
    client = world.start(playbooks={"top": parent_of("middle"), "middle": parent_of("leaf"), "leaf": leaf})
    client.wait(client.run(playbook="top").id, until="ended")
    grandchild = client.jobs()[0].id

    async def erase():
        async with Database(world.settings.database_url) as database:
            await retention.erase_old(database, world.name, 30 * 86_400)

    world.sql("UPDATE jobs SET ended_at = now() - interval '31 days'")
    world.sql("UPDATE job_figures SET unerased_since = now() - interval '31 days'")
    for days, erased in ((None, False), (29, False), (31, True)):
        world.sql("UPDATE jobs SET ended_at = now() - $2 * interval '1 day' WHERE id = $1", grandchild, days)
        asyncio.run(erase())
        assert [job.goal is None for job in client.jobs()] == [erased] * 3


def test_what_release_0_1_stored_is_listed_searched_and_counted(world):
    release = Path(__file__).parents[1] / "fixtures" / "releases" / "0.1"

    snapshots.restore(release / "database.zip", world.settings.database_url)
    client, browser = world.start(worker=False), Browser(world.stack.url, KEY)

    assert {(call.job, call.tool, *call.approved_by, call.outcome) for call in client.audit_calls()} >= {
        ("routed", "get_order", "ok"),
        ("approval", "refund", "waiting"),
        ("playbook", "refund", "waiting"),
        ("unknown", "refund", "treasurer", "unknown"),
        ("blocked", "refund", "blocked"),
    }
    assert [call.job for call in client.audit_calls(approved_by="treasurer")] == ["unknown"]
    assert browser.listed("/", show="all")[0] == [item.id for item in client.inbox()]
    assert browser.listed("/", q="a-7")[0] == [client.show("approval").pending[0].id]
    for job in client.jobs():
        page = browser.get(f"/jobs/{job.id}").text
        assert ">Verified<" in page and "damaged" not in page, job.id
        assert all(browser.get(f"/inbox/{item.id}").status_code == 200 for item in job.pending)
    report = client.report()
    assert report.llm_calls == sum(
        each.kind == "llm_reserved" for job in client.jobs() for each in client.audit_show(job.id)
    )
