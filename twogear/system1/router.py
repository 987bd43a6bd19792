"""System 1's decision: one call that it is sure of, or an escalation that says why not."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from twogear.engine.arguments import Arguments, bind
from twogear.engine.catalog import Tool
from twogear.engine.contracts import AgentState, Candidate, Decision, DecisionOutput
from twogear.system1 import wording
from twogear.system1.bound import ASSURANCE
from twogear.system1.calibration import scores_of
from twogear.system1.encoder import Encoder
from twogear.system1.examples import Example
from twogear.system1.fitting import TrainingSet, fit_model
from twogear.system1.model import Model, names_a_tool
from twogear.system1.request import encoder_text, is_follow_up, request_of
from twogear.system1.skills import Skills

_CANDIDATES = 5
_CLOSE_RUNNER_UP = 0.5
"""The share of the best tool's probability from which the second is a rival."""
_MAX_CLAUSES = 12
_SURE_OF_CLAUSE = 0.8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Reading:
    """What the model makes of one text."""

    tool: str | None
    confidence: float
    ranking: list[Candidate]


class Router:
    """Holds no state between decisions, so threads may share it."""

    def __init__(
        self,
        encoder: Encoder,
        tools: Sequence[Tool],
        model: Model,
        skills: Skills,
        *,
        version: str,
        max_error: float,
        stale: str | None = None,
    ) -> None:
        """`stale` says why the bundle does not fit. Every decision then escalates with `stale_model`."""
        self._skills, self.stale = skills, stale
        self._encoder = encoder
        self._tools = {tool.name: tool for tool in tools}
        self._model = model
        self.version = version
        self.max_error = max_error
        self.certified = model.bound.certified
        self.threshold = model.bound.threshold
        self.device = encoder.device
        self.precision = encoder.precision

    @classmethod
    def fit(
        cls,
        encoder: Encoder,
        tools: Sequence[Tool],
        examples: Sequence[Example],
        *,
        max_error: float,
        cache: Path | None,
    ) -> Self:
        training = TrainingSet.of(tools, examples)
        version = training.version(encoder, max_error)
        path = cache / "heads" / f"{version}.npz" if cache else None
        model = Model.load(path) if path else None
        if model is None:
            model = fit_model(encoder, training, max_error)
            try:
                if path:
                    model.save(path)
            except OSError as error:
                log.warning("System 1 will be fitted again at the next start: %s", error)
        skills = Skills.fit(encoder, tools, examples, max_error)
        return cls(encoder, tools, model, skills, version=version, max_error=max_error)

    def explain(self) -> str:
        bound, limit = self._model.bound, f"{self.max_error * 100:g}%"
        if not self._tools:
            return "System 1 has no tools, so it escalates every request."
        if not self.certified:
            labels = "example is" if bound.labels_needed == 1 else "examples are"
            return (
                f"System 1 is uncertified and takes low-risk tools only: at least {bound.labels_needed} more "
                f"labelled {labels} needed to show an error of at most {limit}."
            )
        unmeasured = len(self._tools) - len(self._model.measured)
        return (
            f"System 1 acts from a confidence of {self.threshold:.2f}, where {bound.wrong} of {bound.routed} "
            f"held-out examples went wrong (an error of at most {limit}, with {ASSURANCE:.0%} confidence)"
            + (f"; tools without examples ({unmeasured}) are taken only if low-risk." if unmeasured else ".")
        )

    def decide(self, state: AgentState, *, audit_id: str, policy_version: str) -> Decision:
        if self.stale:
            stamp = {"audit_id": audit_id, "model_version": self.version, "policy_version": policy_version}
            why = {"decision": "escalate", "reason_code": "stale_model", "fallback": "system2"}
            return Decision(DecisionOutput.model_validate(stamp | why | {"confidence": 0, "candidates": []}))
        text = request_of(state)
        reading = self._read(text)
        offered = {entry.name for entry in state.tool_catalog} or set(self._tools)
        offered -= set(state.policy.forbidden_tools)
        arguments = Arguments()
        reason = self._doubt_about_tool(state, text, reading, offered)
        if reason is None and reading.tool is not None:
            tool = self._tools[reading.tool]
            arguments = bind(tool, text, state.context)
            reason = self._doubt_about_call(tool, text, arguments) or _limit_of_state(state, tool)
        output = DecisionOutput(
            decision="escalate" if reason else "route",
            tool=None if reason else reading.tool,
            args_template=None if reason else arguments.template,
            confidence=reading.confidence,
            reason_code=reason or "high_confidence_route",
            fallback="human" if reason == "needs_confirmation" else "system2" if reason else "none",
            audit_id=audit_id,
            model_version=self.version,
            policy_version=policy_version,
            issues=arguments.issues or None,
            candidates=[entry for entry in reading.ranking if entry.tool in offered][:_CANDIDATES],
        )
        certified = self._certified_for(reading.tool)
        if reason:
            return Decision(output, certified=certified)
        return Decision(output, arguments.values, arguments.origin, certified)

    def _certified_for(self, tool: str | None) -> bool:
        return self.certified and (tool is None or tool in self._model.measured)

    def _read(self, text: str) -> _Reading:
        names = self._model.tools
        if not names:
            return _Reading(None, 0.0, [])
        choices = self._model.head.choose(self._encoder.encode([encoder_text(text)]))
        probabilities = choices.probabilities[0, :-1]
        ranking = [
            Candidate(tool=names[label], probability=round(float(probabilities[label]), 6))
            for label in (-probabilities).argsort(kind="stable")
        ]
        if not names_a_tool(choices, len(names))[0]:
            return _Reading(None, 0.0, ranking)
        return _Reading(
            ranking[0].tool, float(self._model.calibration.confidence(scores_of(choices))[0]), ranking
        )

    def _doubt_about_tool(
        self, state: AgentState, text: str, reading: _Reading, offered: set[str]
    ) -> str | None:
        if is_follow_up(state):
            return "follow_up_step"
        if not (self._encoder.fits(text) and self._encoder.fits(encoder_text(text))):
            return "text_too_long"
        if reading.tool is None:
            return "no_matching_tool"
        # The runner-up is no stand-in for a tool that may not be used.
        if reading.tool not in offered:
            return "forbidden_tool" if reading.tool in state.policy.forbidden_tools else "no_matching_tool"
        if self._tools[reading.tool].rules.risk != "low" and not self._certified_for(reading.tool):
            return "uncertified"
        if reading.confidence < max(self.threshold, state.policy.confidence_floor or 0):
            best, *others = reading.ranking
            close = others and others[0].probability >= _CLOSE_RUNNER_UP * best.probability
            return "ambiguous_intent" if close else "low_confidence"
        return None

    def _doubt_about_call(self, tool: Tool, text: str, arguments: Arguments) -> str | None:
        writes = tool.rules.effect != "read"
        words = wording.without_values(text, arguments.values.values())
        if writes and not wording.is_plain_request(words):
            return "not_a_request"
        # A read with no reply does not end the job, so the planner still gets to the rest.
        if (writes or tool.rules.reply is not None) and self._asks_for_more(tool, words):
            return "ambiguous_intent"
        return arguments.issues[0].code if arguments.issues else None

    def _asks_for_more(self, tool: Tool, text: str) -> bool:
        """Whether the text has a second request, which this tool would leave undone."""
        parts = wording.clauses(text)
        if len(parts) < 2:
            return False
        if len(parts) > _MAX_CLAUSES:
            return True
        readings = [self._read(part) for part in parts]
        asked = [
            reading for part, reading in zip(parts, readings, strict=True) if wording.asks_for_something(part)
        ]
        # Beside a write, a request that only resembles it is taken for another one.
        same = 0.0 if tool.rules.effect == "read" else _SURE_OF_CLAUSE
        if len(asked) > 1 and any(entry.tool != tool.name or entry.confidence < same for entry in asked):
            return True
        # A clause that is not worded as a request is most often the reason for one. It counts only if
        # it is a sure sign of a write: "a refund would be nice".
        return any(
            entry in asked or self._tools[entry.tool].rules.effect != "read"
            for entry in readings
            if entry.tool and entry.tool != tool.name and entry.confidence >= _SURE_OF_CLAUSE
        )


def _limit_of_state(state: AgentState, tool: Tool) -> str | None:
    """The limits that a state brings along, which the gate does not see."""
    entries = [entry for entry in state.tool_catalog if entry.name == tool.name]
    cost = max([tool.rules.cost_usd, *(entry.cost_usd for entry in entries)])
    if state.policy.max_cost_usd is not None and cost > state.policy.max_cost_usd:
        return "over_cost_limit"
    held_back = tool.rules.effect != "read" and state.policy.destructive_action_mode in ("escalate", "block")
    if held_back or any(entry.requires_confirmation for entry in entries):
        return "needs_confirmation"
    return None
