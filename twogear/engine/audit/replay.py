"""Deciding and judging a past job again.

Each record is made anew from the state that the records before it give, and compared. The recorded one is
then applied, whatever came out: no tool has answered any other call.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from twogear.engine.job import decisions, inbox, interpreter, machine, requests
from twogear.engine.job import records as r
from twogear.engine.job.encoding import Record, Unreadable, decode
from twogear.engine.job.gate import Terms, judge_call
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import IllegalRecord, JobChange, apply
from twogear.engine.job.transitions.life import set_budget
from twogear.engine.policy.gate import Tenant
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.catalog import Definition
from twogear.schemas.insights import Change, ChangeKind, Replay
from twogear.schemas.system1 import AgentState, Choice, Decision

Summary = dict[str, Any]

_SIGNS_OF_DAMAGE = (Unreadable, IllegalRecord, LookupError, AssertionError)


@dataclass(frozen=True)
class PastRecord:
    tenant: str
    job: str
    uid: str
    seq: int
    at: float
    kind: str
    data: dict[str, Any]
    content: dict[str, Any] | None
    """None once it is erased."""
    memories: list[dict[str, Any]] = field(default_factory=list)
    """On a job's first record: what its conversation or session held."""

    def record(self) -> Record:
        return decode(self.kind, self.data, self.content)


class System1(Protocol):
    def decide(self, state: AgentState, recorded: r.Decided) -> Decision | None:
        """None if a remote model would have to be asked, because `recorded` does not hold its answer."""

    def choose(self, text: str, options: list[list[str]], *, pick: bool) -> Choice: ...


class ReplayTerms(Protocol):
    """What to replay under. Each method is given what the record names, and may answer with something else."""

    as_recorded: bool
    shadow: bool
    promoted: Collection[str]
    """Versions of the tenant's own models, which would go on deciding under another agent file."""

    def definition(self, version: str) -> Definition: ...

    def policy(self, version: str) -> Policy: ...

    def system1(self, agent: str, version: str, definition: str) -> System1 | None: ...


class _Rehearsal(JobChange):
    """Collects what would be recorded, and leaves the state as it is."""

    def add(self, record: Record) -> None:
        self.new_records.append(record)


class Replayer:
    """Holds one job's state at a time."""

    def __init__(self, terms: ReplayTerms) -> None:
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
                changed += self._job.feed(past, past.record(), counts)
            except _SIGNS_OF_DAMAGE:
                self._job, counts["unreadable_jobs"] = None, counts["unreadable_jobs"] + 1
        replayed, jobs = counts.pop("decisions", 0), counts.pop("jobs", 0)
        return Replay(decisions=replayed, changed=changed, jobs=jobs, skipped=dict(counts))


class _Skipped(Exception):
    """One record is not replayed. The message is the cause."""


class _JobReplay:
    def __init__(self, state: JobState, terms: ReplayTerms) -> None:
        self._state, self._terms = state, terms
        self._off_script = False
        """Whether the playbook under way has gone another way. Its later steps then have no counterpart."""
        self._need: r.ValueNeeded | None = None
        """The pick or question as the playbook would put it now."""
        self._route: r.Decided | None = None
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
        if past.memories:
            requests.recall(state, map(requests.memory, past.memories))
        if self._route:
            state.calls[0].route, state.calls[0].origin, self._route = (
                self._route,
                self._route.calls[0].origin,
                None,
            )
        if isinstance(record, r.Pinned):
            set_budget(state, self._definition().budget)
        self._off_script &= state.frame is not None
        return changes

    def _gist(self, summary: Summary) -> Summary:
        """The recorded versions must give the same reasons too. Another agent need only do the same."""
        if self._terms.as_recorded:
            return {key: value for key, value in summary.items() if key != "confidence"}
        acts = summary["outcome"] in ("call", "value", "wait", "children")
        return {key: summary.get(key) for key in ("outcome", *(("tool", "args", "value") if acts else ()))}

    def _definition(self) -> Definition:
        return self._terms.definition(self._state.agent_version)

    def _again(self, job: _Rehearsal, record: Record) -> tuple[ChangeKind, Summary, Summary] | None:
        match record:
            case r.Judged():
                return "verdict", _of_verdict(record), _of_verdict(self._judge(job, record))
            case r.InPlaybook() | r.WaitBegun(step=None) | r.Decided(output="step", purpose=None | "recheck"):
                made = self._play(job, record)
                return ("step", _of_step(record), _of_step(made)) if made else None
            case r.Decided(source="system1"):
                switched_on = record.escalation_reason == "system1_off" and not self._terms.as_recorded
                if record.certified is None and not switched_on:
                    return None
                if self._state.need:
                    return self._choose(record, self._state.need)
                if record.model_version in self._terms.promoted:
                    raise _Skipped("decisions_of_promoted_models")
                made = self._decide(job, record)
                if record.familiar is None and record.assurance is None and self._terms.as_recorded:
                    # Release 0.1 vetoed by word lists, which are gone. What its model ranked first is still known.
                    return "decision", _of_ranking(record), _of_ranking(made)
                return "decision", _of_decision(record), _of_decision(made)
        return None

    def _system1(self, record: r.Decided) -> System1 | None:
        state = self._state
        found = self._terms.system1(
            state.agent, record.model_version or "", record.router_definition or state.agent_version
        )
        # A stale bundle reports the version that it no longer is.
        stale = record.escalation_reason == "stale_model" and not record.candidates
        if self._terms.as_recorded and (found is None or stale):
            raise _Skipped("decisions_without_model")
        return found

    def _shadows(self, record: r.Decided) -> bool:
        same_model = self._terms.as_recorded or record.model_version in self._terms.promoted
        return bool(record.shadow) if same_model else self._terms.shadow

    def _decide(self, job: _Rehearsal, record: r.Decided) -> r.Decided:
        draft = replace(
            decisions.draft(self._state, "system1", record.policy_version), sampled=record.sampled
        )
        if (system1 := self._system1(record)) is None:
            decisions.add_escalation(job, draft, "system1_off")
        elif decision := system1.decide(decisions.agent_state(self._state), record):
            decisions.add_system1_decision(job, decision, draft, shadow=self._shadows(record))
        else:
            raise _Skipped("decisions_without_model")
        made = job.new_records[0]
        assert isinstance(made, r.Decided)
        same = self._gist(_of_decision(record)) == self._gist(_of_decision(made))
        if record.calls and same and not self._terms.as_recorded:
            self._route = made
        return made

    def _choose(self, record: r.Decided, asked: r.ValueNeeded) -> tuple[ChangeKind, Summary, Summary]:
        need, choice = self._need or asked, Choice(None, 0.0, [])
        recorded = _of_choice(
            asked, Choice(record.choice, record.confidence, []), acts=record.output == "value"
        )
        if system1 := self._system1(record):
            choice = system1.choose(self._state.goal, need.options, pick=need.kind == "pick")
        return "choice", recorded, _of_choice(need, choice, acts=not self._shadows(record))

    def _judge(self, job: _Rehearsal, record: r.Judged) -> r.Judged | r.Ended:
        state, call, definition = self._state, self._state.calls[0], self._definition()
        approvals, tool = call.approvals, definition.tools.get(call.exchange.tool)
        if tool and record.reason == "approved" and not self._terms.as_recorded:
            # An approval is bound to the tool's rules. Under other rules it would have been bound to those.
            digest, summary = (
                state.call_digest(call.id, tool, record.args),
                inbox.summary_of(state, call, tool, record.args),
            )
            given = [each for each in approvals if each.digest == record.digest]
            call.approvals = [replace(each, digest=digest, summary=summary) for each in given]
        policy, tenant = self._terms.policy(record.policy_version), Tenant(state.tenant, record.tenant_scope)
        machine.settle(job)
        judge_call(job, Terms(definition, policy, tenant, self._terms.as_recorded and not record.risk))
        call.approvals = approvals
        return next(made for made in job.new_records if isinstance(made, r.Judged | r.Ended))

    def _play(self, job: _Rehearsal, record: Record) -> Record | None:
        definition, frame, self._need = self._definition(), self._state.frame, None
        if self._off_script or frame is None or frame.name not in definition.playbooks:
            return None
        if not interpreter.advance(job, definition, ""):
            return None
        made = job.new_records[-1]
        if isinstance(made, r.ValueNeeded) and isinstance(record, r.ValueNeeded) and made.kind == record.kind:
            self._need = made
        return made


def _of_decision(record: r.Decided) -> Summary:
    said, calls = record.decision_output or {}, record.calls
    return {
        "outcome": "call" if calls else "quarantine" if record.to == "quarantine" else "escalate",
        "tool": record.tool,
        "args": calls[0].args if calls else said.get("args_template"),
        "reason": said.get("reason_code", record.escalation_reason),
        "confidence": record.confidence,
    }


def _of_ranking(record: r.Decided) -> Summary:
    return {"outcome": "rank", "tool": record.candidates[0].tool if record.candidates else None}


def _of_choice(need: r.ValueNeeded, choice: Choice, *, acts: bool) -> Summary:
    return {
        "outcome": "value" if acts and choice.index is not None else "escalate",
        "value": None if choice.index is None else need.values[choice.index],
        "confidence": choice.confidence,
    }


def _of_verdict(record: r.Judged | r.Ended) -> Summary:
    if isinstance(record, r.Ended):
        return {"outcome": "stop", "reason": record.stop_reason}
    return {key: getattr(record, key) for key in ("outcome", "tool", "args", "reason", "rule")}


def _of_step(record: Record) -> Summary:
    match record:
        case r.Decided():
            return {"outcome": "call", "tool": record.tool, "args": record.calls[0].args}
        case r.LoopBegun():
            return {"outcome": "loop", "items": len(record.items)}
        case r.ValueNeeded():
            return {"outcome": record.kind, "argument": record.argument}
        case r.WaitBegun():
            return {"outcome": "wait", "value": record.event}
        case r.ChildrenBegun():
            return {"outcome": "children", "args": [[call.tool, call.args] for call in record.calls]}
        case r.ChildrenEnded():
            return {"outcome": "children_ended"}
        case r.PlaybookEnded():
            return {"outcome": record.outcome, "reason": record.reason}
        case r.Ended():
            return {"outcome": "stop", "reason": record.stop_reason}
    return {"outcome": "skip"}
