"""A job's first step, taken by the real System 1 and gate, in memory. No tool is called."""

import asyncio
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, get_args

from twogear.agent import Agent
from twogear.agentfile.document import suggestion
from twogear.engine.errors import InvalidRequest
from twogear.engine.job import decisions, gate, machine
from twogear.engine.job.records import Ended, Judged, ProposedCall, Source, Started
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import JobChange
from twogear.engine.policy.gate import Tenant
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.catalog import Definition
from twogear.engine.spec.fields import DEFAULT_TENANT
from twogear.schemas.system1 import Origin
from twogear.settings import read_settings
from twogear.tools.toolbox import Offer, Toolbox

if TYPE_CHECKING:
    from twogear.system1.router import Router


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["allow", "approval", "block", "escalate", "quarantine"]
    reason: str
    """The code that the audit would hold, such as `policy_rule` or `low_confidence`."""
    message: str = ""
    tool: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    origin: dict[str, Origin] = field(default_factory=dict)
    rule: int | None = None
    """The position in the policy of the rule that decided, from 0."""
    role: str | None = None
    """The role that may approve."""
    confidence: float = 1.0


class Rehearsal:
    """Asks an agent's gate and System 1, with no Postgres, Temporal or LLM. MCP servers are only listed, once."""

    def __init__(self, agent: "Agent | str | os.PathLike[str]" = ".") -> None:
        self._agent = agent if isinstance(agent, Agent) else Agent.load(agent)
        self._policy = Policy(self._agent.spec.policy)

    def gate(
        self,
        tool: str,
        args: Mapping[str, Any] | None = None,
        *,
        request: str = "",
        context: Mapping[str, Any] | None = None,
        origin: Mapping[str, Origin] | None = None,
        source: Source = "system2",
        confidence: float = 1.0,
        tenant: str = DEFAULT_TENANT,
        scope: str = "default",
    ) -> Verdict:
        """What the gate says of a call. An argument with no `origin` is traced to the request and context."""
        args, origin = dict(args or {}), dict(origin or {})
        _require("source", source, get_args(Source))
        for name, trust in origin.items():
            _require("argument", name, tuple(args))
            _require("origin", trust, get_args(Origin))
        job = self._job(request, context, tenant)
        call = ProposedCall(id="call", tool=tool, args=args, origin=origin)
        record = replace(
            decisions.draft(job.state, source, self._policy.version), output="calls", calls=[call]
        )
        job.add(replace(record, certified=True, confidence=confidence))
        return self._judge(job, scope)

    def decide(
        self,
        request: str,
        *,
        context: Mapping[str, Any] | None = None,
        tenant: str = DEFAULT_TENANT,
        scope: str = "default",
    ) -> Verdict:
        """What System 1 does with a request: the gate's verdict on its call, or why it makes none."""
        router, shadow = self._system1
        if router is None:
            return Verdict("escalate", "system1_off", confidence=0.0)
        job = self._job(request, context, tenant)
        given = decisions.agent_state(job.state)
        decision = router.decide(given, audit_id="decision", policy_version=self._policy.version)
        decisions.add_system1_decision(
            job, decision, decisions.draft(job.state, "system1", self._policy.version), shadow=shadow
        )
        if not (escalation := job.state.escalation):
            return self._judge(job, scope)
        return Verdict(
            "quarantine" if escalation.to == "quarantine" else "escalate",
            escalation.reason,
            escalation.detail or "",
            confidence=decision.output.confidence,
        )

    @cached_property
    def _definition(self) -> Definition:
        async def offered() -> list[Offer]:
            async with Toolbox(self._agent.functions, self._agent.spec.mcp, self._agent.folder) as toolbox:
                return toolbox.offered()

        with ThreadPoolExecutor(1) as thread:  # The test may have an event loop of its own.
            return self._agent.define(thread.submit(asyncio.run, offered()).result())

    @cached_property
    def _system1(self) -> "tuple[Router | None, bool]":
        from twogear.serving.loading import load_system1

        return load_system1(self._agent, self._definition, read_settings())[:2]

    def _job(self, request: str, context: Mapping[str, Any] | None, tenant: str) -> JobChange:
        job = JobChange(JobState(tenant, "rehearsal"), now=0.0)
        values = dict(context or {})
        job.add(
            Started(
                job="rehearsal", agent=self._agent.name, by="tester", goal=request, context=values, salt="00"
            )
        )
        machine.pin(job, self._definition)
        return job

    def _judge(self, job: JobChange, scope: str) -> Verdict:
        call = job.state.calls[0]
        name, confidence = call.exchange.tool, call.route.confidence if call.route else 1.0
        gate.judge_call(job, gate.Terms(self._definition, self._policy, Tenant(job.state.tenant, scope)))
        record = next(each for each in job.new_records if isinstance(each, Judged | Ended))
        if isinstance(record, Ended):
            why = "the job would stop at its budget"
            return Verdict(
                "block", record.stop_reason or "", why, name, call.exchange.args, confidence=confidence
            )
        role = next((each.role for each in record.terms.quorums if each.role), None) if record.terms else None
        return Verdict(
            record.outcome,
            record.reason,
            record.message,
            name,
            record.args,
            record.origin,
            record.rule,
            role,
            confidence,
        )


def _require(what: str, given: str, choices: tuple[str, ...]) -> None:
    if given not in choices:
        raise InvalidRequest(f"There is no {what} {given!r}. {suggestion(given, choices)}.")
