"""One job's state machine, in a world that draws what happens next and keeps its own notes.

The world knows nothing of the gate. It has a bank that knows when each write really commits, and it checks
each claim against what people, tools and the bank have said.
"""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import twogear
from twogear.engine.errors import Conflict, Forbidden, InvalidRequest
from twogear.engine.job import answers, checks, decisions, effects, machine, requests, steps
from twogear.engine.job import records as r
from twogear.engine.job.gate import Terms
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import JobChange
from twogear.engine.policy.gate import Tenant
from twogear.engine.policy.roles import Principal
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.agent import Budget, PolicySpec
from twogear.engine.spec.catalog import Descriptor
from twogear.schemas.system1 import Decision, DecisionOutput
from twogear.tools.toolbox import Offer

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SAME = {"n": "{{args.n}}"}
CHECK = {"tool": "look", "args": SAME, "done_if": "result"}
LATEST_COMMIT = 60
RULES = {
    "look": {"risk": "low", "effect": "read"},
    "note": {"effect": "idempotent", "cost_usd": 0.01, "undo": {"tool": "unsend", "args": SAME}},
    "send": {"check": CHECK, "cost_usd": 0.01, "undo": {"tool": "unsend", "args": SAME}},
    "post": {"check": CHECK | {"resend_after": LATEST_COMMIT + 1}},
    "unsend": {},
    "pay": {
        "risk": "high",
        "approval": {"role": "finance", "expires": 100},
        "summary": "Pay {{args.n}} if {{preview}}",
        "preview": {"tool": "look", "args": SAME},
    },
    "wire": {"risk": "critical", "approval": {"four_eyes": True, "count": 2}},
    "secret": {"scope": "elsewhere"},
}
STEPS = [
    {"tool": "send", "args": {"n": 10}},
    {"tool": "note", "args": {"n": 11}},
    {"tool": "look", "args": {"n": 12}, "expect": "result"},
    {"wait": {"event": "go", "timeout": 50}},
    {"tool": "pay", "args": {"n": 13}},
    {"playbook": "child", "for_each": "[1, 2, 3]", "parallel": 2},
    {"tool": "post", "args": {"n": 14}},
]
PLAYBOOKS = {
    "child": {"steps": [{"wait": 1}]},
    "plain": {"steps": STEPS},
    "careful": {"steps": STEPS, "on_failure": "undo"},
}
# Each policy, with what it blocks and what it holds for a person, said again in Python.
POLICIES = [
    (Policy(PolicySpec(rules=rules)), blocks, holds)
    for rules, blocks, holds in [
        ([], lambda n: False, lambda n: False),
        ([{"if": "has(args.n) && args.n == 2", "then": "block"}], lambda n: n == 2, lambda n: False),
        ([{"if": "has(args.n) && args.n == 1", "then": "escalate_human"}], lambda n: False, lambda n: n == 1),
        (
            [{"if": "has(args.n) && 2 / args.n == 9", "then": "escalate_human"}],
            lambda n: n == 0,
            lambda n: False,
        ),
    ]
]
PEOPLE = [
    Principal("t", "starter", frozenset({"finance"})),
    Principal("t", "clerk"),
    Principal("t", "cfo", frozenset({"finance"})),
    Principal("t", "treasurer", frozenset({"finance"})),
]


@cache
def definition_of(strict):
    """The strict one is a later deploy, in which `note` needs approval and may not be repeated."""
    rules = RULES | ({"note": RULES["note"] | {"effect": "once", "risk": "high"}} if strict else {})
    servers = {"bank": {"url": "http://127.0.0.1:1/mcp"}}
    agent = twogear.Agent("a", tools=rules | {"wait": {}}, mcp=servers, playbooks=PLAYBOOKS)
    return agent.define([Offer(Descriptor(name=name, input_schema=SCHEMA), "bank") for name in RULES])


@dataclass
class Attempt:
    step: int
    number: int
    tool: str
    once: bool
    commits_at: float | None
    answered: bool = False


class Model:
    def __init__(self, seed, seen):
        draw = self.draw = random.Random(seed)
        self.seen, self.strict = seen, False
        playbook = draw.choice([None, None, "plain", "careful"])
        self.budget = Budget(
            steps=draw.choice([3, 15]) if playbook else draw.randint(1, 15),
            cost_usd=draw.choice([0.015, 1, 1]),
            tokens=draw.choice([250, 9999]),
        )
        base = definition_of(False)
        self.definition = type(base)(
            **dict(base) | {"budget": self.budget, "has_planner": draw.random() < 0.8}
        )
        self.policy, self.blocks, self.holds = POLICIES[0]
        self.job, self.times = JobChange(JobState("t", "uid"), 0.0), []
        self.state = self.job.state
        self.job.add(r.Started(job="j", agent="a", by="starter", goal="Go", context={}, salt="s"))
        if playbook:
            call = requests.call_of_playbook(self.definition, playbook, {})
            requests.begin_with(self.job, self.definition, "code", call, "")
        else:
            machine.pin(self.job, self.definition)
        self.attempts, self.approved, self.rejected, self.authors = [], {}, set(), {}
        self.spent, self.tokens, self.events, self.in_stock, self.saw_stock = 0, 0, set(), True, False

    @property
    def terms(self):
        return Terms(self.definition, self.policy, Tenant("t"))

    def of_kind(self, kind):
        return [record for record in self.job.new_records if isinstance(record, kind)]

    def commits(self, step, *, yet=False):
        """How often the bank makes this write, by now or ever."""
        times = [
            each.commits_at for each in self.attempts if each.step == step and each.commits_at is not None
        ]
        return sum(not yet or at <= self.job.now for at in times)

    def run(self):
        events = {
            self.work: 40,
            self.answer: 14,
            self.answer_late: 3,
            self.end_child: 6,
            self.send_event: 2,
            self.steer: 0.3,
            self.publish: 1,
            self.change_tool: 0.5,
            self.deploy: 0.3,
            self.sell_out: 0.4,
            self.cancel: 0.3,
        }
        for _ in range(160):
            self.times += [self.job.now] * (len(self.job.new_records) - len(self.times))
            self.job.now += self.draw.choice([0, 0, 0, 1, 3, 20])
            self.job.pause, before = None, len(self.job.new_records)
            if not self.state.ended:
                machine.settle(self.job)
            if not self.state.ended:
                self.draw.choices(list(events), events.values())[0]()
                machine.settle(self.job)
            elif not self.draw.choice([self.answer_late, self.retry])() and self.draw.random() < 0.5:
                break
            if any(
                isinstance(each, r.WaitEnded) or getattr(each, "kind", "") == "approval"
                for each in self.job.new_records[before:]
            ):
                self.saw_stock = False
        self.times += [self.job.now] * (len(self.job.new_records) - len(self.times))

    def args(self):
        return self.draw.choice(
            [{"n": 0}, {"n": 1}, {"n": 1.0}, {"n": 2}, {"n": 3}, {"n": 3}, {"n": "1"}, {}]
        )

    def publish(self):
        self.policy, self.blocks, self.holds = self.draw.choice(POLICIES)

    def change_tool(self):
        if (call := self.state.call) and call.phase == "allowed" and call.exchange.tool in RULES:
            changed = Descriptor(
                name=call.exchange.tool, description=str(self.draw.random()), input_schema=SCHEMA
            )
            self.definition = self.definition.describing(changed)
            machine.pin(self.job, self.definition)

    def deploy(self):
        self.definition, self.strict = self.definition.tightened_by(definition_of(True)), True
        machine.pin(self.job, self.definition)

    def sell_out(self):
        self.in_stock = not self.in_stock

    def cancel(self):
        machine.request_cancel(self.job, "cancelled", by="starter")

    def retry(self):
        more = {
            "steps": self.budget.steps + 5,
            "cost_usd": self.budget.cost_usd + 0.02,
            "tokens": self.budget.tokens + 300,
        }
        with suppress(Conflict, InvalidRequest):
            requests.retry(self.job, more, by="starter")
            self.budget, self.rejected = self.budget.model_copy(update=more), set()
            return True

    def send_event(self):
        with suppress(Conflict):
            requests.send_event(self.job, "go", None, key := self.draw.choice("abc"), by="clerk")
            self.events.add(key)

    def steer(self):
        with suppress(Conflict):
            requests.steer(self.job, "Hurry", None, by="starter")

    def end_child(self):
        if (children := self.state.children) and children.open:
            status, reason = self.draw.choices(
                [("completed", None), ("failed", "playbook_call_failed"), ("stopped", "budget_steps")],
                [12, 1, 1],
            )[0]
            uid = self.draw.choice(sorted(children.open))
            self.job.add(r.ChildEnded(uid=uid, job="c", status=status, stop_reason=reason))

    def work(self):
        match machine.due(self.state, self.job.now):
            case "decide":
                self.decide()
            case "plan":
                self.plan()
            case "gate":
                while steps.take(self.job, self.terms) and self.draw.random() < 0.8:
                    pass
            case "execute":
                self.execute()

    def decide(self):
        self.unsure = confidence, certified = self.draw.choice([0.5, 0.9, 0.99]), self.draw.random() < 0.7
        output = DecisionOutput(
            decision=self.draw.choice(["route", "escalate"]),
            tool=self.draw.choice(list(RULES)),
            confidence=confidence,
            **dict.fromkeys(("reason_code", "audit_id", "model_version", "policy_version"), "x"),
        )
        decision = Decision(output, self.args(), {}, certified)
        decisions.add_system1_decision(
            self.job, decision, decisions.draft(self.state, "system1", ""), shadow=False
        )

    def plan(self):
        assert (
            not self.state.ending
            and self.tokens <= self.budget.tokens
            and self.state.usage.steps < self.budget.steps
        )
        self.tokens += 100
        self.job.add(r.LlmReserved(model="m", reserved=r.Charge(tokens=100, cost_usd=0)))
        names = self.draw.choices([*RULES, "pay", "unlisted", "ask_user", "wait"], k=self.draw.randint(1, 3))
        calls = [
            r.ProposedCall(id="c", tool=name, args={"duration": "5s"} if name == "wait" else self.args())
            for name in names
        ]
        self.job.add(
            replace(decisions.draft(self.state, "system2", ""), output="calls", tokens=100, calls=calls)
        )

    def answer(self):
        if (item := self.state.item) is None:
            return
        who, call = self.draw.choice(PEOPLE), self.state.call
        given = answers.Answer(self.draw.choices(["approve", "reject", "answer"], [12, 1, 3])[0])
        if item.kind == "unknown_outcome":
            # People tell the truth, and wait while they cannot know it.
            if self.commits(call.id) > self.commits(call.id, yet=True) or self.draw.random() < 0.5:
                return
            given = answers.Answer("done" if self.commits(call.id) else self.draw.choice(["retry", "failed"]))
        elif given.action == "approve" and not self.state.frame and self.draw.random() < 0.3:
            given = answers.Answer("approve", args=self.args())
        elif given.action == "answer":
            by_hand = answers.Answer("answer", tool=self.draw.choice(list(RULES)), args=self.args())
            given = by_hand if item.kind == "escalation" else answers.Answer("answer", text="Yes")
        shown, records = call and dict(call.exchange.args), self.state.records
        with suppress(Forbidden, InvalidRequest):
            answers.answer(self.job, self.definition, self.policy.version, who, given)
        if self.state.records > records and item.kind == "approval":
            self.note(call, shown, who, given)

    def note(self, call, shown, who, given):
        name, n = call.exchange.tool, (shown | (given.args or {}))["n"]
        if given.action == "reject":
            self.rejected.add((name, shown["n"]))
            return
        authors = self.authors.setdefault(call.id, {"starter"})
        authors.update([who.name] * (n != shown["n"]))
        barred = who.name in authors if name == "wire" else who.name == "starter"
        if not barred and not (name == "pay" and "finance" not in who.roles):
            self.approved.setdefault((call.id, self.definition.tools[name].version, n), set()).add(who.name)

    def execute(self):
        call = self.state.calls[0]
        tool = self.definition.tools[call.exchange.tool]
        if call.phase == "allowed":
            if effects.claim(self.job, tool, self.terms):
                self.check_claim(call, tool)
        elif call.phase != "claimed":
            self.check(call, tool)
        elif tool.name == "look":
            status = self.draw.choices(["ok", "error", "interrupted"], [8, 1, 1])[0]
            self.saw_stock |= status == "ok" and call.exchange.args["n"] == 12 and self.in_stock
            effects.record_answer(
                self.job, tool, call.id, call.attempts, status, self.in_stock if status == "ok" else "oops", 0
            )
        else:
            self.hear(self.attempts[-1], tool)

    def hear(self, attempt, tool):
        if attempt.commits_at is None:
            status = self.draw.choice(["refused", "unsent", "error", "timeout", "interrupted"])
        else:
            has_committed = attempt.commits_at <= self.job.now
            status = self.draw.choices(
                ["ok", "error", "timeout", "interrupted"], [8 * has_committed, 1, 1, 1]
            )[0]
        attempt.answered = status not in ("timeout", "interrupted")
        if status == "interrupted":
            effects.record_failed_attempt(self.job, tool, status, "oops")
        else:
            effects.record_answer(self.job, tool, attempt.step, attempt.number, status, "text", 0)

    def answer_late(self):
        call = self.state.call
        awaited = (call.id, call.attempts) if call and call.phase == "claimed" else None
        for attempt in self.attempts:
            if (
                attempt.answered
                or (attempt.step, attempt.number) == awaited
                or (attempt.commits_at or 0) > self.job.now
            ):
                continue
            attempt.answered, records = True, self.state.records
            status, tool = (
                self.draw.choice(["refused", "unsent"]) if attempt.commits_at is None else "ok",
                self.definition.tools[attempt.tool],
            )
            effects.record_answer(self.job, tool, attempt.step, attempt.number, status, "text", 0)
            assert self.state.records > records, "a late answer was dropped"
            self.seen["late"] += 1
            record = self.job.new_records[-1]
            if status == "unsent" and tool.rules.retries and not self.state.ending:
                assert record.outcome != "failed", "a call that was never sent fails with retries left"
                self.seen["unsent after all"] += record.outcome == "retry"
            return True
        return False

    def check(self, call, tool):
        if probe := checks.begin(self.job, self.terms):
            assert not self.blocks(probe.args["n"]) and not self.holds(probe.args["n"])
            if self.draw.random() < 0.1:
                checks.record_failed_check(self.job, probe.tool, "oops", 0, transient=True)
            elif self.draw.random() < 0.9:  # Else its worker dies.
                self.seen["check beside an item"] += bool(self.state.item and self.commits(call.id, yet=True))
                checks.conclude(self.job, tool, probe, self.commits(call.id, yet=True) > 0, 0)

    def check_claim(self, call, tool):
        n, name, state = call.exchange.args["n"], tool.name, self.state
        self.seen[name] += 1
        assert type(n) is int and name != "secret" and not self.blocks(n)
        assert not state.ending or call.purpose == "undo"
        assert call.source == "human" or call.purpose or (name, n) not in self.rejected
        if name in ("pay", "wire") or self.holds(n) or (name == "note" and self.strict):
            assert len(self.approved[call.id, tool.version, n]) >= (2 if name == "wire" else 1)
        if call.source == "system1":
            confidence, certified = self.unsure
            assert confidence >= 0.82 if name == "look" else certified and confidence >= 0.95
        if n == 13 and name == "pay":
            assert self.saw_stock, "it pays on what it read before a wait"
            self.seen["paid after a wait"] += 1
        self.spent += round(tool.rules.cost_usd * 1000)
        assert self.spent <= round(self.budget.cost_usd * 1000) and state.usage.steps <= self.budget.steps
        assert state.ending or (self.tokens <= self.budget.tokens and state.usage.seconds < self.budget.time)
        if name == "look":
            return
        if once := tool.rules.effect == "once":
            assert not self.commits(call.id), "a write that commits is sent again"
            self.seen["again"] += call.attempts > 1
        if call.purpose == "undo":
            assert self.commits(call.serves, yet=True)
        delay = self.draw.choice([None, 0, 0, 0, 0, 0, 12, LATEST_COMMIT])
        self.attempts.append(
            Attempt(call.id, call.attempts, name, once, None if delay is None else self.job.now + delay)
        )

    def check_whole_run(self):
        state, seen = self.state, self.seen
        outcomes = {each.step: each.outcome for each in self.of_kind(r.CallResult) if each.effect != "read"}
        for step, outcome in outcomes.items():
            assert outcome not in ("ok", "failed") or (outcome == "ok") == bool(self.commits(step)), (
                "the record is untrue"
            )
        if state.ended:
            unresolved = self.of_kind(r.Ended)[-1].unresolved_step
            assert all(
                outcomes.get(step) == "ok" or step == unresolved for step in outcomes if self.commits(step)
            )
            assert not (state.children and state.children.open)
        claims = {each.step: each for each in self.of_kind(r.Judged) if self.commits(each.step)}
        made = Counter((each.tool, each.args["n"]) for each in claims.values() if each.args.get("n", 0) >= 10)
        assert set(made.values()) <= {1}, "a playbook's write or undo was repeated"
        undone = [each.serves for each in self.of_kind(r.Decided) if each.purpose == "undo"]
        assert self.of_kind(r.Retried) or undone == sorted(set(undone), reverse=True)
        started = [each.index for each in self.of_kind(r.ChildStarted) if not each.again]
        assert started == list(range(len(started)))
        taken = sum(each.outcome == "event" for each in self.of_kind(r.WaitEnded))
        assert taken + len(state.mailbox) == len(self.events), "an event was lost or counted twice"
        seen.update(type(each).__name__ for each in self.job.new_records)
        seen.update(each.stop_reason for each in self.of_kind(r.Ended))
        seen["undone"] += any(each.undone for each in self.of_kind(r.Ended))
