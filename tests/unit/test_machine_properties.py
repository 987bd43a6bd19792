"""No order of events runs a blocked, rejected or unapproved call, or starts work past a budget.

The model below knows nothing of the gate. It keeps its own notes on what people and tools have said, and
checks each claim against them.
"""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import astuple

import pytest

from twogear.engine.errors import Forbidden, InvalidRequest
from twogear.engine.job import answers, checks, decisions, effects, machine
from twogear.engine.job.gate import Tenant, gate
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import JobChange, apply
from twogear.engine.policy.roles import Principal
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.agent import Budget, PolicySpec, ToolRules
from twogear.engine.spec.catalog import Definition, Descriptor, Tool
from twogear.schemas.system1 import Decision, DecisionOutput

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
CHECK = {"tool": "look", "args": {"n": "{{args.n}}"}, "done_if": "result"}
RULES = {
    "look": {"risk": "low", "effect": "read"},
    "note": {"effect": "idempotent", "cost_usd": 0.01},
    "send": {"check": CHECK, "cost_usd": 0.01},
    "pay": {"risk": "high", "approval": {"role": "finance", "expires": 100}},
    "wire": {"risk": "critical", "approval": {"four_eyes": True}},
    "secret": {"scope": "elsewhere"},
}
# Each policy, with what it blocks and what it holds for a person, said again in Python.
POLICIES = [
    (Policy(PolicySpec(rules=rules)), blocks, holds)
    for rules, blocks, holds in [
        ([], lambda n: False, lambda n: False),
        ([{"if": "args.n > 1", "then": "block"}], lambda n: n > 1, lambda n: False),
        ([{"if": "args.n == 1", "then": "escalate_human"}], lambda n: False, lambda n: n == 1),
        ([{"if": "2 / args.n == 9", "then": "escalate_human"}], lambda n: n == 0, lambda n: False),
    ]
]
PEOPLE = [
    Principal("t", "starter", frozenset({"finance"})),
    Principal("t", "clerk"),
    Principal("t", "cfo", frozenset({"finance"})),
]
TENANT = Tenant("t")


class Model:
    def __init__(self, seed, seen):
        self.draw, self.seen = random.Random(seed), seen
        self.budget = Budget(
            steps=self.draw.randint(1, 15),
            cost_usd=self.draw.choice([0.015, 1]),
            tokens=self.draw.choice([250, 9999]),
        )
        tools = {
            name: Tool(descriptor=Descriptor(name=name, input_schema=SCHEMA), rules=ToolRules(**rules))
            for name, rules in RULES.items()
        }
        self.definition = Definition(
            name="a", tools=tools, budget=self.budget, has_planner=self.draw.random() < 0.8
        )
        self.policy, self.blocks, self.holds = POLICIES[0]
        self.job, self.times = JobChange(JobState("t", "uid"), 0.0), []
        self.state = self.job.state
        self.job.add(
            "started", {"job": "j", "agent": "a", "by": "starter"}, {"goal": "Go", "context": {}, "salt": "s"}
        )
        machine.pin(self.job, self.definition)
        self.approved, self.rejected, self.in_doubt, self.done = set(), set(), set(), set()
        self.authors, self.spent, self.tokens, self.cancelled = {}, 0, 0, False

    def run(self):
        for _ in range(150):
            self.times += [self.job.now] * (len(self.job.new_records) - len(self.times))
            if self.state.ended:
                break
            self.job.now += self.draw.choice([0, 0, 1, 3, 40])
            machine.settle(self.job)
            if not self.state.ended:
                events = {
                    self.work: 20,
                    self.answer: 12,
                    self.publish: 2,
                    self.change_tool: 1,
                    self.cancel: 0.1,
                }
                self.draw.choices(list(events), events.values())[0]()
                machine.settle(self.job)
        self.times += [self.job.now] * (len(self.job.new_records) - len(self.times))

    def args(self):
        return self.draw.choice([{"n": 0}, {"n": 1}, {"n": 1.0}, {"n": 2}, {"n": 3}, {"n": "1"}, {}])

    def publish(self):
        self.policy, self.blocks, self.holds = self.draw.choice(POLICIES)

    def change_tool(self):
        if (call := self.state.call) and call.phase == "allowed":
            changed = Descriptor(
                name=call.exchange.tool, description=str(self.draw.random()), input_schema=SCHEMA
            )
            self.definition = self.definition.describing(changed)
            machine.pin(self.job, self.definition)

    def cancel(self):
        machine.request_cancel(self.job, "cancelled", by="starter")
        self.cancelled = True

    def work(self):
        match machine.due(self.state, self.job.now):
            case "decide":
                self.decide()
            case "plan":
                self.plan()
            case "gate":
                gate(self.job, self.definition, self.policy, TENANT)
            case "execute":
                self.execute()

    def decide(self):
        self.unsure = (
            (confidence := self.draw.choice([0.5, 0.9, 0.99])),
            (certified := self.draw.random() < 0.7),
        )
        output = DecisionOutput(
            decision=self.draw.choice(["route", "escalate"]),
            tool=self.draw.choice(list(RULES)),
            confidence=confidence,
            **dict.fromkeys(("reason_code", "audit_id", "model_version", "policy_version"), "x"),
        )
        decisions.add_system1_decision(
            self.job, Decision(output, self.args(), {}, certified), {}, shadow=False
        )

    def plan(self):
        assert (
            not self.cancelled
            and self.tokens <= self.budget.tokens
            and self.state.usage.steps < self.budget.steps
        )
        self.tokens += 100
        names = self.draw.choices([*RULES, "pay", "unlisted", "ask_user"], k=self.draw.randint(1, 3))
        calls = [{"id": "c", "tool": name, "args": self.args()} for name in names]
        decisions.add_decision(self.job, "system2", {"output": "calls", "tokens": 100}, {"calls": calls})

    def answer(self):
        if (item := self.state.item) is None:
            return
        who, call = self.draw.choice(PEOPLE), self.state.call
        action = self.draw.choice(
            ["approve", "approve", "approve", "reject", "answer", "done", "retry", "failed"]
        )
        given = answers.Answer(action)
        if action == "approve" and self.draw.random() < 0.3:
            given = answers.Answer(action, args=self.args())
        elif action == "answer":
            by_hand = answers.Answer(action, tool=self.draw.choice(list(RULES)), args=self.args())
            given = by_hand if item.kind == "escalation" else answers.Answer(action, text="Yes")
        shown, records = call and dict(call.exchange.args), self.state.records
        with suppress(Forbidden, InvalidRequest):
            answers.answer(self.job, self.definition, self.policy.version, who, given)
        if self.state.records > records:
            self.note(item.kind, call, shown, who, given)

    def note(self, kind, call, shown, who, given):
        if kind == "unknown_outcome":
            self.in_doubt.discard(call.step)
        elif kind == "approval" and given.action == "reject":
            self.rejected.add((call.exchange.tool, shown["n"]))
        elif kind == "approval":
            name, n = call.exchange.tool, (shown | (given.args or {}))["n"]
            authors = self.authors.setdefault(call.step, {"starter"})
            authors.update([who.name] * (n != shown["n"]))
            if not (name == "pay" and "finance" not in who.roles) and not (
                name == "wire" and who.name in authors
            ):
                self.approved.add((call.step, self.definition.tools[name].version, n))

    def execute(self):
        call = self.state.calls[0]
        tool = self.definition.tools[call.exchange.tool]
        if call.phase == "allowed":
            if effects.claim(self.job, tool, self.policy.version, TENANT):
                self.check_claim(call, tool)
        elif call.phase == "unknown":
            if probe := checks.begin(self.job, self.definition, self.policy, TENANT):
                assert not self.blocks(probe.args["n"]) and not self.holds(probe.args["n"])
                checks.conclude(self.job, tool, probe, found := self.draw.random() < 0.3, {"latency_ms": 0})
                self.in_doubt.discard(call.step)
                self.done.update([call.step] * found)
        elif (
            cause := self.draw.choice(["ok", "ok", "refused", "unsent", "error", "timeout", "interrupted"])
        ) == "ok":
            effects.succeed(self.job, tool, "fine", {})
            self.done.add(call.step)
        else:
            effects.record_failed_attempt(self.job, tool, cause, "oops", {})
            if cause in ("refused", "unsent"):
                self.in_doubt.discard(call.step)

    def check_claim(self, call, tool):
        n = call.exchange.args["n"]
        self.seen[tool.name] += 1
        self.seen["again"] += call.attempts > 1 and tool.rules.effect == "once"
        assert type(n) is int and tool.name != "secret" and not self.blocks(n) and not self.cancelled
        assert call.source == "human" or (tool.name, n) not in self.rejected
        if tool.name in ("pay", "wire") or self.holds(n):
            assert (call.step, tool.version, n) in self.approved
        if call.source == "system1":
            confidence, certified = self.unsure
            assert confidence >= 0.82 if tool.name == "look" else certified and confidence >= 0.95
        assert call.step not in self.done
        if tool.rules.effect == "once":
            assert call.step not in self.in_doubt
            self.in_doubt.add(call.step)
        self.spent += round(tool.rules.cost_usd * 1000)
        assert call.step <= self.budget.steps and self.spent <= self.budget.cost_usd * 1000
        assert self.tokens <= self.budget.tokens and self.state.usage.seconds < self.budget.time


@pytest.mark.parametrize("seeds", [range(start, start + 500) for start in range(0, 2000, 500)], ids=str)
def test_no_order_of_events_breaks_a_promise(seeds):
    seen = Counter()
    for seed in seeds:
        model = Model(seed, seen)
        try:
            model.run()
        except AssertionError as failure:
            failure.add_note(f"seed {seed}: {model.job.new_records}")
            raise
        unresolved = model.job.new_records[-1].data.get("unresolved_step")
        assert not model.state.ended or model.in_doubt - model.done <= {unresolved}
        assert model.state.usage.steps <= model.budget.steps
        assert "ended" not in [record.kind for record in model.job.new_records[:-1]]
        seen[model.state.ending and model.state.ending.stop_reason] += 1

    # The runs must have gone where the promises are at stake.
    reached = (
        "pay",
        "wire",
        "send",
        "note",
        "again",
        "budget_steps",
        "budget_cost",
        "budget_tokens",
        "cancelled",
    )
    assert all(seen[what] >= 5 for what in reached), seen


def test_the_records_alone_rebuild_the_state():
    for seed in range(200):
        model, rebuilt = Model(seed, Counter()), JobState("t", "uid")
        model.run()
        for record, at in zip(model.job.new_records, model.times, strict=True):
            apply(rebuilt, record, at)

        rebuilt.provenance = model.state.provenance = None
        assert astuple(rebuilt) == astuple(model.state)
