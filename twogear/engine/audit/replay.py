"""Deciding and judging a past job again.

Each record is made anew from the state that the records before it give, and compared. The recorded one is
then applied, whatever came out: no tool has answered any other call.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Protocol

from twogear.engine.job import decisions, interpreter, machine
from twogear.engine.job.gate import Tenant, gate
from twogear.engine.job.records import Kind, Record
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import JobChange, apply
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.catalog import Definition
from twogear.schemas.insights import Change, ChangeKind, Replay
from twogear.schemas.system1 import AgentState, Choice, Decision

Summary = dict[str, Any]

_PROGRESS_OF_PLAYBOOK = ("loop_begun", "step_skipped", "value_needed", "playbook_ended")
_SIGNS_OF_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, AssertionError)


@dataclass(frozen=True)
class PastRecord:
    tenant: str
    job: str
    uid: str
    seq: int
    at: float
    kind: Kind
    data: dict[str, Any]
    content: dict[str, Any] | None
    """None once it is erased."""


class System1(Protocol):
    def decide(
        self, state: AgentState, *, audit_id: str, policy_version: str, remote: dict[str, Any] | None
    ) -> Decision | None:
        """`remote` is what a remote model was recorded to say. None: one would have to be asked."""

    def choose(self, text: str, options: list[list[str]], *, pick: bool) -> Choice: ...


class Terms(Protocol):
    """What to replay under. Each method is given what the record names, and may answer with something else."""

    as_recorded: bool
    shadow: bool
    promoted: Collection[str]
    """Versions of the tenant's own models, which would go on deciding under another agent file."""

    def definition(self, version: str) -> Definition: ...

    def policy(self, version: str) -> Policy: ...

    def system1(self, agent: str, version: str, definition: str) -> System1 | None: ...


def asked_a_model(kind: str, data: dict[str, Any]) -> bool:
    """Not so when System 1 was off, halted or down."""
    return kind == "decision" and data.get("source") == "system1" and "certified" in data


class _Rehearsal(JobChange):
    """Collects what would be recorded, and leaves the state as it is."""

    def add(self, kind: Kind, data: dict[str, Any], content: dict[str, Any] | None = None) -> None:
        self.new_records.append(Record(kind, data, content or {}))


class Replayer:
    """Holds one job's state at a time."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._job: _JobReplay | None = None

    def feed(self, batch: list[PastRecord]) -> Replay:
        """What this batch adds. A job may go on in the next one."""
        changed: list[Change] = []
        counts: Counter[str] = Counter()
        for past in batch:
            if past.seq == 0:
                self._job = _JobReplay(JobState(past.tenant, past.uid), self._terms)
                counts["jobs"] += 1
            if self._job is None:
                continue
            if past.content is None:
                self._job, counts["erased_jobs"] = None, counts["erased_jobs"] + 1
                continue
            try:
                changed += self._job.feed(past, Record(past.kind, past.data, past.content), counts)
            except _SIGNS_OF_DAMAGE:
                self._job, counts["unreadable_jobs"] = None, counts["unreadable_jobs"] + 1
        replayed, jobs = counts.pop("decisions", 0), counts.pop("jobs", 0)
        return Replay(decisions=replayed, changed=changed, jobs=jobs, skipped=dict(counts))


class _Skipped(Exception):
    """One record is not replayed. The message is the cause."""


class _JobReplay:
    def __init__(self, state: JobState, terms: Terms) -> None:
        self._state, self._terms = state, terms
        self._off_script = False
        """Whether the playbook under way has gone another way. Its later steps then have no counterpart."""
        self._need: Record | None = None
        """The pick or question as the playbook would put it now."""
        self._ratings: dict[str, Any] = {}
        """What System 1 would now say of the very call that it proposed."""

    def feed(self, past: PastRecord, record: Record, counts: Counter[str]) -> list[Change]:
        state, changes = self._state, []
        try:
            found = self._again(_Rehearsal(state, past.at), record)
        except _Skipped as cause:
            found = None
            counts[str(cause)] += 1
        if found:
            kind, recorded, replayed = found
            counts["decisions"] += 1
            if self._gist(recorded) != self._gist(replayed):
                changes = [
                    Change(job=past.job, seq=past.seq, kind=kind, recorded=recorded, replayed=replayed)
                ]
                self._off_script |= kind == "step"
        apply(state, record, past.at)
        if self._ratings:
            state.calls[0], self._ratings = replace(state.calls[0], **self._ratings), {}
        if record.kind == "pinned":
            state.budget = state.task.tighten(self._definition().budget)
        self._off_script &= state.run is not None
        return changes

    def _gist(self, summary: Summary) -> Summary:
        """The recorded versions must give the same reasons too. Another agent need only do the same."""
        if self._terms.as_recorded:
            return {key: value for key, value in summary.items() if key != "confidence"}
        acts = summary["outcome"] in ("call", "value")
        return {key: summary.get(key) for key in ("outcome", *(("tool", "args", "value") if acts else ()))}

    def _definition(self) -> Definition:
        return self._terms.definition(self._state.agent_version)

    def _again(self, job: _Rehearsal, record: Record) -> tuple[ChangeKind, Summary, Summary] | None:
        data = record.data
        if record.kind == "verdict":
            return "verdict", _of_verdict(record), _of_verdict(self._judge(job, record))
        if record.kind in _PROGRESS_OF_PLAYBOOK or (record.kind == "decision" and data["output"] == "step"):
            made = self._play(job, record)
            return ("step", _of_step(record), _of_step(made)) if made else None
        was_off = record.kind == "decision" and data["escalation_reason"] == "system1_off"
        switched_on = was_off and data["source"] == "system1" and not self._terms.as_recorded
        if not (asked_a_model(record.kind, data) or switched_on):
            return None
        if self._state.need:
            return self._choose(record, self._state.need)
        if data["model_version"] in self._terms.promoted:
            raise _Skipped("decisions_of_promoted_models")
        return "decision", _of_decision(record), _of_decision(self._decide(job, record))

    def _system1(self, record: Record) -> System1 | None:
        data, state = record.data, self._state
        found = self._terms.system1(
            state.agent, data["model_version"], data.get("router_definition") or state.agent_version
        )
        # A stale bundle reports the version that it no longer is.
        stale = data["escalation_reason"] == "stale_model" and not data.get("candidates")
        if self._terms.as_recorded and (found is None or stale):
            raise _Skipped("decisions_without_model")
        return found

    def _shadows(self, record: Record) -> bool:
        same_model = self._terms.as_recorded or record.data["model_version"] in self._terms.promoted
        return bool(record.data["shadow"]) if same_model else self._terms.shadow

    def _decide(self, job: _Rehearsal, record: Record) -> Record:
        state, recorded = self._state, _of_decision(record)
        if (system1 := self._system1(record)) is None:
            decisions.add_escalation(job, "system1", "system1_off", {})
            return job.new_records[0]
        given, policy_version = decisions.agent_state(state), record.data["policy_version"]
        decision = system1.decide(
            given, audit_id=record.data["id"], policy_version=policy_version, remote=record.data.get("remote")
        )
        if decision is None:
            raise _Skipped("decisions_without_model")
        decisions.add_system1_decision(job, decision, {}, shadow=self._shadows(record))
        made = job.new_records[0]
        same_call = recorded["outcome"] == "call" and self._gist(recorded) == self._gist(_of_decision(made))
        if same_call and not self._terms.as_recorded:
            self._ratings = {
                "confidence": decision.output.confidence,
                "certified": decision.certified,
                "raised_risk": decision.risk,
                "origin": decision.origin,
            }
        return made

    def _choose(self, record: Record, asked: Record) -> tuple[ChangeKind, Summary, Summary]:
        data, need = record.data, self._need or asked
        acted = data["output"] == "value"
        recorded = _of_choice(asked, Choice(data.get("choice"), data["confidence"], []), acts=acted)
        choice = Choice(None, 0.0, [])
        if system1 := self._system1(record):
            choice = system1.choose(
                self._state.goal, need.content["options"], pick=need.data["kind"] == "pick"
            )
        return "choice", recorded, _of_choice(need, choice, acts=not self._shadows(record))

    def _judge(self, job: _Rehearsal, record: Record) -> Record:
        state, data, definition = self._state, record.data, self._definition()
        call = state.calls[0]
        policy = self._terms.policy(data["policy_version"])
        approved, tool = call.approved_digest, definition.tools.get(call.exchange.tool)
        if tool and data["reason"] == "approved" and not self._terms.as_recorded:
            # An approval is bound to the tool's rules. Under other rules it would have been bound to those.
            call.approved_digest = state.call_digest(call.step, tool, record.content["args"])
        machine.settle(job)
        gate(job, definition, policy, Tenant(state.tenant, data.get("tenant_scope", "default")))
        call.approved_digest = approved
        return next(made for made in job.new_records if made.kind in ("verdict", "ended"))

    def _play(self, job: _Rehearsal, record: Record) -> Record | None:
        definition, self._need = self._definition(), None
        if self._off_script or record.data["playbook"] not in definition.playbooks:
            return None
        interpreter.advance(job, definition, "")
        made = job.new_records[-1]
        if made.kind == record.kind == "value_needed" and made.data["kind"] == record.data["kind"]:
            self._need = made
        return made


def _of_decision(record: Record) -> Summary:
    data, content = record.data, record.content
    said, calls = content.get("decision_output", {}), content.get("calls")
    return {
        "outcome": "call" if calls else "quarantine" if data["to"] == "quarantine" else "escalate",
        "tool": data.get("tool"),
        "args": calls[0]["args"] if calls else said.get("args_template"),
        "reason": said.get("reason_code", data["escalation_reason"]),
        "confidence": data["confidence"],
    }


def _of_choice(need: Record, choice: Choice, *, acts: bool) -> Summary:
    return {
        "outcome": "value" if acts and choice.index is not None else "escalate",
        "value": None if choice.index is None else need.content["values"][choice.index],
        "confidence": choice.confidence,
    }


def _of_verdict(record: Record) -> Summary:
    data = record.data
    if record.kind == "ended":
        return {"outcome": "stop", "reason": data["stop_reason"]}
    return {
        "outcome": data["outcome"],
        "tool": data["tool"],
        "args": record.content["args"],
        "reason": data["reason"],
        "rule": data.get("rule"),
    }


def _of_step(record: Record) -> Summary:
    data, content = record.data, record.content
    match record.kind:
        case "decision":
            return {"outcome": "call", "tool": data["tool"], "args": content["calls"][0]["args"]}
        case "loop_begun":
            return {"outcome": "loop", "items": len(content["items"])}
        case "value_needed":
            return {"outcome": data["kind"], "argument": data["argument"]}
        case "playbook_ended":
            return {"outcome": data["outcome"], "reason": data.get("reason")}
        case "ended":
            return {"outcome": "stop", "reason": data["stop_reason"]}
    return {"outcome": "skip"}
