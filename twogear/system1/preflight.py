"""A decision outside a job: the router's, checked against the state's catalog and the gate's rules."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twogear.engine.canonical import version_of
from twogear.engine.job.gate import Proposal, Tenant, judge, unsure
from twogear.engine.policy.risk import higher
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.schemas.system1 import AgentState, CatalogEntry, Decision, DecisionOutput
from twogear.system1 import limits
from twogear.system1.data.toolsfile import tools_from
from twogear.system1.encoder.model import RememberingEncoder, load_encoder
from twogear.system1.router import Router
from twogear.system1.trained import fit_router

_VERDICTS: dict[str, dict[str, Any]] = {
    "block": {"decision": "block", "fallback": "none"},
    "approval": {"decision": "escalate", "fallback": "human"},
    "escalate": {"decision": "escalate", "fallback": "system2"},
}


class Preflight:
    def __init__(self, router: Router, tools: Sequence[Tool], policy: Policy | None) -> None:
        self.router, self._policy = router, policy
        self._tools = {tool.name: tool for tool in tools}

    def decide(self, state: AgentState) -> DecisionOutput:
        policy_version = self._policy.version if self._policy else "none"
        inputs = [repr(state), self.router.version, policy_version]
        decision = self.router.decide(
            state, audit_id=f"dec_{version_of(inputs)}", policy_version=policy_version
        )
        output = decision.output
        if output.decision == "route" and any(map(self._redescribed, state.tool_catalog)):
            return _overruled(output, "escalate", "stale_model")
        if self._policy is None or output.fallback != "none" or output.decision not in ("route", "validate"):
            return output
        proposal = Proposal(
            self._as_offered(output.tool or "", state, decision),
            decision.args,
            {name: decision.origin.get(name, "generated") for name in decision.args},
            "system1" if output.decision == "route" else "system2",
            output.confidence,
            decision.certified,
        )
        verdict = unsure(proposal, self._policy) or judge(
            proposal, self._policy, Tenant("default"), state.context
        )
        if verdict.outcome == "allow":
            return output
        return _overruled(output, verdict.outcome, verdict.reason)

    def _redescribed(self, entry: CatalogEntry) -> bool:
        tool = self._tools.get(entry.name)
        return bool(tool and entry.description and entry.description != tool.descriptor.description)

    def _as_offered(self, name: str, state: AgentState, decision: Decision) -> Tool:
        """With the highest risk and cost that anyone gave it."""
        tool = limits.as_offered(state, self._tools.get(name) or Tool(descriptor=Descriptor(name=name)))
        costs = (entry.cost_usd for entry in state.tool_catalog if entry.name == name)
        raised: dict[str, Any] = {"risk": higher(tool.rules.risk, decision.risk)}
        raised["cost_usd"] = max([tool.rules.cost_usd, *costs])
        if tool.rules.approval == "none" and (decision.risk or raised["risk"] == "critical"):
            raised["approval"] = None  # The waiver was for a lower class.
        return Tool(
            descriptor=tool.descriptor, rules=tool.rules.model_copy(update=raised), server=tool.server
        )


def _overruled(output: DecisionOutput, outcome: str, reason: str) -> DecisionOutput:
    """Like any refusal it names no tool, so that a loop which only looks at `tool` runs nothing."""
    return output.model_copy(
        update=_VERDICTS[outcome] | {"reason_code": reason, "tool": None, "args_template": None}
    )


class OwnCatalogs:
    """Decides each state among the tools that it lists, from their names and descriptions alone."""

    def __init__(self, cache: Path, policy: Policy | None) -> None:
        self._encoder, self._policy = RememberingEncoder(load_encoder(None, cache)), policy
        self._fitted: dict[str, Preflight] = {}

    def decide(self, state: AgentState) -> DecisionOutput:
        entries = [entry.model_dump() for entry in state.tool_catalog]
        if (key := repr(entries)) not in self._fitted:
            tools = tools_from(entries, "tool_catalog")
            self._fitted[key] = Preflight(fit_router(self._encoder, tools, []), tools, self._policy)
        return self._fitted[key].decide(state)
