"""Each write once and a whole audit, wherever a job is interrupted."""

import copy
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import twogear
from tests.support import faults
from tests.support.forks import PROCESSES
from tests.support.scripted_llm import answer, calls
from tests.support.warehouse import Warehouse
from tests.support.world import KEY, until
from twogear.engine.errors import Conflict, Unavailable


def plan(seen):
    moves = [
        calls(("buy", {"item": seen.goal})),
        calls(("ship", {"item": f"lost-{seen.goal}"})),
        answer("Done."),
    ]
    return moves[len(seen.results)]


class Story:
    """A person who sees one job through, and tells the truth about what the warehouse did."""

    def __init__(self, client, house, name):
        self.client, self.log, self.name, self.approvals = client, house.log, name, 0

    def decide_for(self, job):
        for item in job.pending:
            did = item.tool in self.log[next(iter(item.args.values()))]
            with suppress(Conflict):  # Its check was quicker.
                if item.kind == "approval":
                    self.approvals += 1
                    self.client.approve(item.id)
                elif item.tool == "ship" and "lost" in item.args["item"]:
                    self.log[item.args["item"]].append(
                        "ship"
                    )  # The carrier commits late, and the check finds it.
                else:
                    result = {"ticket": next(iter(item.args.values()))}
                    self.client.resolve(
                        item.id, "done" if did else "retry", **{"result": result} if did else {}
                    )

    def planned(self):
        """The planner buys with approval, then ships and gets a 504."""

        def advance():
            self.decide_for(job := self.client.show(self.name))
            return job.ended_at and job

        self.client.run(self.name, id=self.name, detach=True)
        job = until(advance, seconds=120, pause=0.3)
        return (
            job.status,
            self.log[self.name],
            self.approvals,
            [each.data["attempt"] for each in self.claims("ship")],
        )

    def claims(self, tool):
        return [
            each
            for each in self.client.audit_show(self.name)
            if each.kind == "claimed" and each.data["tool"] == tool
        ]

    def family(self):
        """One child fails and is undone. The other runs out of budget, and is retried with its parent."""
        items = [f"broken-{self.name}", self.name]

        def advance():
            job = self.client.show(self.name)
            for child in map(self.client.show, job.children):
                self.decide_for(child)
                if child.held == "event":
                    self.client.send(child, "paid", {"cents": 5}, id="receipt")
            if job.status == "stopped":
                self.client.retry(job, budget={"steps": 20})
            return job.status == "completed" and job

        self.client.run(playbook="orders", inputs={"items": items}, id=self.name, detach=True)
        job = until(advance, seconds=120, pause=0.5)
        return [each["status"] for each in job.result], len(job.children), [self.log[item] for item in items]


EXPECTED = {
    "planned": ("completed", ["buy"], 1, [1]),
    "family": (["failed", "completed"], 2, [["reserve", "notify", "release"], ["reserve", "notify", "ship"]]),
}
KINDS = {
    "planned": {"decision", "llm_reserved", "asked", "claimed", "result", "checking", "checked", "ended"},
    "family": {"child_started", "wait_begun", "undo_begun", "children_ended", "claimed", "result", "ended"},
}


@pytest.mark.parametrize("story", EXPECTED)
def test_a_worker_interrupted_on_either_side_of_any_commit_makes_each_write_once(world, monkeypatch, story):
    house, commits, met = Warehouse(), Counter(), {}

    def at_point(side, kinds, edit, by_workflow):
        name = edit.ref.id.partition(".")[0]
        commits[name] += by_workflow and side == "before"
        fault, _, point = name.partition("-")
        if by_workflow and point == f"{side}-{commits[name]}" and name not in met:
            met[name] = kinds
            getattr(faults, fault)(edit)

    faults.watch_commits(monkeypatch.setattr, at_point)
    options = house.options(budget={"steps": 6})
    options["playbooks"] = copy.deepcopy(options["playbooks"])
    options["playbooks"]["orders"]["steps"][0]["parallel"] = 1
    client, world.llm.script = world.start(**options), plan

    def tell(name):
        return getattr(Story(client, house, name), story)()

    assert tell("whole") == EXPECTED[story]
    ways = list(
        itertools.product(["forget", "disconnect"] if story == "planned" else ["forget"], ["before", "after"])
    )
    names = [
        f"{fault}-{side}-{n}" for (fault, side), n in itertools.product(ways, range(1, commits["whole"] + 1))
    ]
    with ThreadPoolExecutor(8) as pool:
        assert {
            name: outcome
            for name, outcome in zip(names, pool.map(tell, names), strict=True)
            if outcome != EXPECTED[story]
        } == {}
    # Steps share commits as their timing allows, so a run may have a few fewer than the first.
    assert len(met) > 0.7 * len(names) and KINDS[story] <= {kind for kinds in met.values() for kind in kinds}
    assert client.audit_verify().ok


def test_a_process_that_dies_beside_a_write_never_repeats_it(world):
    world.start(worker=False)

    def crash_at(point):
        name, workers = "-".join([world.name, *point]), []
        ledger, client = world.folder / name, twogear.Client(world.stack.url, KEY, agent=name)

        def start(at):
            workers.append(
                PROCESSES.Process(target=faults.pay_and_crash, args=(world.settings, name, ledger, at))
            )
            workers[-1].start()

        start(point)
        try:
            until(lambda: world.sql("SELECT FROM agents WHERE name = $1", name) != [], pause=0.3)
            job = client.run(playbook="run", detach=True)
            workers[0].join(60)
            assert workers[0].exitcode == faults.CRASHED
            start(None)
            job = client.wait(job)
        finally:
            workers[-1].kill()
        return [item.kind for item in job.pending], len(ledger.read_text().split()) if ledger.exists() else 0

    # The same call in another job would wait for an unknown outcome, so these go one by one.
    assert crash_at(("after", "result")) == ([], 1)
    assert crash_at(("before", "claimed")) == ([], 1)
    assert crash_at(("before", "result")) == (["unknown_outcome"], 1)


def test_a_request_interrupted_on_either_side_of_its_commit_can_be_sent_again(world, monkeypatch):
    house, met = Warehouse(), set()

    def at_point(side, kinds, edit, by_workflow):
        if not by_workflow and edit.ref.id.startswith(side) and (point := (edit.ref.id, kinds[0])) not in met:
            met.add(point)
            faults.disconnect(edit)

    def twice(request, *args, **options):
        with suppress(Unavailable):
            return request(*args, **options)
        with suppress(Conflict):
            return request(*args, **options)

    client = world.start(**house.options(budget={"steps": 2}))
    faults.watch_commits(monkeypatch.setattr, at_point)
    for side in ("before", "after"):
        bought, ordered, cancelled = (f"{side}-{what}" for what in ("bought", "ordered", "cancelled"))
        twice(
            client.approve,
            twice(client.run, playbook="restock", inputs={"item": bought}, id=bought).pending[0].id,
        )
        for name in (ordered, cancelled):
            twice(client.run, playbook="order", inputs={"item": name}, id=name)
        twice(client.send, ordered, "paid", {"cents": 5}, id="receipt")
        assert client.wait(ordered, until="ended").stop_reason == "budget_steps"
        twice(client.retry, ordered, budget={"steps": 3})
        twice(client.cancel, cancelled)

        ended = [client.wait(name, until="ended") for name in (bought, ordered, cancelled)]
        assert [job.status for job in ended] == ["completed", "completed", "cancelled"]
        assert [[house.log[job.id][-1], len(house.log[job.id])] for job in ended] == [
            ["buy", 1],
            ["ship", 3],
            ["release", 3],
        ]
        assert len(world.records(ended[1], "event")) == 1
    assert {kind for _, kind in met} == {"started", "answered", "event", "retried", "cancel_requested"}
    assert client.audit_verify().ok
