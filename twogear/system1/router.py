"""System 1's prediction for a state: one whole call and the assurance behind it, or why there is none.

Whether the call may run is for the gate to say.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from twogear.engine.arguments.filling import Arguments
from twogear.engine.arguments.validation import normalize
from twogear.engine.policy.risk import higher
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import AgentState, Assurance, Decision, DecisionOutput, Prediction
from twogear.system1.compiler import MAX_CHARACTERS, Compiled, compile_state
from twogear.system1.courtesy import is_farewell, message_in
from twogear.system1.data.masking import encoder_text
from twogear.system1.encoder.model import Encoded, Encoder, TokenVectors
from twogear.system1.heads.classifier import Opinion, Reading, ToolClassifier
from twogear.system1.heads.familiarity import NEAR_AN_EXAMPLE, NameDetector, without_values
from twogear.system1.heads.injection import holds_instructions
from twogear.system1.heads.regression import ONE_THREAD
from twogear.system1.heads.threshold import Certificate
from twogear.system1.heads.training import Heads

MORE_LIKELY_THAN_NOT = 0.5
_CANDIDATES = 5
_ACTIONS = {"instruction_text": ("block", "human"), "nothing_to_call": ("noop", "system2")}
_UNREAD = ("text_too_long", "follow_up_step", *_ACTIONS)

Given = Certificate | Literal["own"] | None
"""`own`: the certificate from the calibration file, if the model has one."""


@dataclass(frozen=True)
class Query:
    state: AgentState
    audit_id: str = ""
    policy_version: str = ""
    opinion: Opinion | None = None
    """It stands in for the tool head at a first step. Everything else is the same."""
    certificate: Given = "own"
    offered: Mapping[str, Tool] | None = None
    """The tools to choose among, if not the router's."""


@dataclass(slots=True)
class _Case:
    """One decision in the making."""

    query: Query
    compiled: Compiled
    reading: Reading
    doubt: str | None = None
    """Why there is no call, whatever the assurance."""
    arguments: Arguments | None = None
    confidence: float = 0.0
    """That the tool and every argument are right."""
    certificate: Certificate | None = None
    certified: bool = False
    familiar: bool | None = False


class Router:
    """Holds no state between decisions, so threads may share it."""

    def __init__(
        self,
        encoder: Encoder,
        tools: Sequence[Tool],
        model: ToolClassifier,
        heads: Heads,
        *,
        version: str,
        max_error: float,
        certificate: Certificate | None = None,
        calls_needed: int | None = None,
        stale: str | None = None,
    ) -> None:
        """`stale` says why the bundle does not fit. Every decision then escalates with `stale_model`."""
        self.encoder, self.model, self.heads = encoder, model, heads
        self.tools = {tool.name: tool for tool in tools}
        self.version, self.max_error, self.stale = version, max_error, stale
        self.certificate, self.calls_needed = certificate, calls_needed
        self.device, self.precision = encoder.device, encoder.precision
        self._names = NameDetector(encoder)
        if not stale:  # What is computed or imported at first use should not delay a job.
            self.predict([AgentState(objective="Hello")])

    @property
    def certified(self) -> bool:
        return self.certificate is not None

    def explain(self) -> str:
        """What it will do, and on what assurance."""
        if self.stale:
            return f"System 1 escalates every request: {self.stale}"
        if not self.model.tools:
            return "System 1 has no tools, so it escalates every request."
        if self.max_error >= 1:
            return "System 1 takes its best guess, with no assurance: `max_error` is 1."
        if self.certificate:
            said = f"System 1 {self.certificate.explain(self.max_error)} A write must also be familiar."
        else:
            said = (
                "System 1 is uncertified, so it takes only familiar requests: those worded like its examples."
            )
            if self.calls_needed is not None:
                lack = f"about {self.calls_needed} more rows that it gets right"
                said += (
                    f" The calibration file does not show an error of at most {self.max_error * 100:g}%: "
                    f"that takes {lack if self.calls_needed else 'more rows with no tool, for `out_of_scope`'}."
                )
        if self.heads.spans.chains and not self.certificate:
            said += " Arguments that are learned from `args` wait for a certificate. A `pattern` needs none."
        if unfilled := self.heads.unfilled:
            names = ", ".join(unfilled[:3]) + (f" and {len(unfilled) - 3} more" if unfilled[3:] else "")
            said += (
                f" It cannot find {names} in a request: unless the context has the value, "
                "give the parameter a `pattern` under its tool's `args`."
            )
        return said

    def decide(
        self,
        state: AgentState,
        *,
        audit_id: str,
        policy_version: str,
        opinion: Opinion | None = None,
        certificate: Given = "own",
    ) -> Decision:
        return self.decide_many([Query(state, audit_id, policy_version, opinion, certificate)])[0]

    def predict(self, states: Sequence[AgentState]) -> list[Prediction | None]:
        return [decision.prediction for decision in self.decide_many([Query(state) for state in states])]

    def decide_many(self, queries: Sequence[Query]) -> list[Decision]:
        """One call of the encoder and of the tool head. A decision does not depend on the others."""
        if self.stale:  # Its heads may not even fit this encoder.
            reasons = ("instruction_text" if self._is_suspect(each) else "stale_model" for each in queries)
            return [
                Decision(self._output(each, why, 0.0, [])) for each, why in zip(queries, reasons, strict=True)
            ]
        compiled = [compile_state(query.state) for query in queries]
        # A model of release 0.1 has no familiarity. It is loaded for replay, and reads what it read then.
        texts = [each.text if self.heads.familiarity else each.text_with_courtesy for each in compiled]
        encoded = self.encoder.read(texts)
        # The candidates are the best of the tools on offer, so a narrower offer needs the whole ranking.
        narrowed = any(query.offered is not None for query in queries)
        with ONE_THREAD:
            readings = self.model.read(encoded.layers, None if narrowed else _CANDIDATES)
            cases = [self._open(_Case(*row)) for row in zip(queries, compiled, readings, strict=True)]
            self._mark_familiar(cases, encoded)
        return [self._decision(case) for case in cases]

    def _open(self, case: _Case) -> _Case:
        """Chooses the tool, and fills its arguments."""
        query, compiled, steps = case.query, case.compiled, self.heads.steps
        known_step = compiled.is_follow_up and steps is not None and steps.knows(compiled)
        if steps and known_step:
            case.reading = steps.read(compiled, case.reading.vector)
        elif query.opinion and not compiled.is_follow_up:
            case.reading = query.opinion.reading(case.reading.vector)
        case.doubt = self._doubt_about_tool(case, known_step=known_step)
        if case.doubt is None:
            tool = self._tool(case)
            case.arguments, sureness = self.heads.fill(tool, compiled, query.state.context)
            case.confidence = round(case.reading.confidence * sureness, 4)
            case.certificate = given = self._certificate_for(case)
            case.certified = given is not None and given.covers(
                tool.name, case.confidence, inferred=case.arguments.inferred, follow_up=compiled.is_follow_up
            )
            if case.arguments.issues:
                case.doubt = case.arguments.issues[0].code
            elif _repeats(tool, case.arguments.values, compiled):
                case.doubt = "repeated_call"
        elif not case.reading.tool and case.doubt != "instruction_text" and _is_farewell(compiled):
            case.doubt = "nothing_to_call"
        return case

    def _mark_familiar(self, cases: list[_Case], encoded: Encoded) -> None:
        if (known := self.heads.familiarity) is None:
            return
        reads: list[tuple[_Case, TokenVectors, float | None]] = []
        again: list[tuple[_Case, str]] = []
        for index, case in enumerate(cases):
            if case.doubt or not case.arguments:
                continue
            tool, compiled, spans = self._tool(case), case.compiled, case.arguments.spans
            if tool.rules.effect != "read":
                case.familiar = known.knows_write(
                    tool.name, without_values(compiled.words, spans, write=True)
                )
            elif case.certified and not tool.rules.needs_approval:
                case.familiar = None  # It would change nothing, and can cost a second pass of the encoder.
            elif tool.name in known.tokens:
                text = compiled.text
                if spans or compiled.answers:
                    text = encoder_text(without_values(compiled.words, spans, write=False))
                if text != compiled.text:  # Values that are words would colour the tokens around them.
                    if self.encoder.fits(text):
                        again.append((case, text))
                elif (nearest := case.reading.nearest) is None or nearest >= NEAR_AN_EXAMPLE:
                    reads.append((case, encoded.tokens(index), nearest))
        if again:
            vectors = self.encoder.token_vectors([text for _, text in again])
            reads += ((case, each, None) for (case, _), each in zip(again, vectors, strict=True))
        if reads:
            asking, tokens, cosines = zip(*reads, strict=True)
            found = known.know_reads([case.reading.tool or "" for case in asking], tokens, cosines)
            for case, familiar in zip(asking, found, strict=True):
                case.familiar = familiar
        for case in cases:
            if signature := case.familiar and message_in(case.compiled.words).signature:
                case.familiar = self._names.is_name(signature)

    def _decision(self, case: _Case) -> Decision:
        query, reading, arguments, offered = case.query, case.reading, case.arguments, case.query.offered
        ranking = reading.ranking if offered is None else [r for r in reading.ranking if r[0] in offered]
        doubt = case.doubt
        if not (doubt or case.familiar) and self.max_error < 1:
            rules = self._tool(case).rules
            doubt = "unfamiliar" if rules.effect != "read" and not rules.needs_approval else None
        if doubt or not arguments:
            issues = arguments.issues if arguments else None
            output = self._output(query, doubt, reading.confidence, ranking, issues=issues or None)
            return Decision(output, likeliest=None if doubt in _UNREAD else reading.tool)
        tool = self._tool(case)
        prediction = Prediction(
            tool.name,
            arguments.values,
            case.confidence,
            case.familiar,
            arguments.inferred,
            case.compiled.is_follow_up,
        )
        risk = self.heads.precedents.risk_of(tool.name, reading.vector)
        raised = risk if risk and higher(risk, tool.rules.risk) != tool.rules.risk else None
        assurance, doubt = self._assurance(case, prediction)
        if assurance is None:
            output = self._output(query, doubt, prediction.confidence, ranking)
            return Decision(output, risk=raised, prediction=prediction, likeliest=tool.name)
        call = {"tool": tool.name, "args_template": arguments.template, "assurance": assurance}
        reason = "risk_raised" if raised else "high_confidence_route"
        output = self._output(query, reason, prediction.confidence, ranking, **call)
        certified = assurance == "certified"
        return Decision(output, arguments.values, arguments.origin, certified, raised, prediction, tool.name)

    def _doubt_about_tool(self, case: _Case, *, known_step: bool) -> str | None:
        compiled, reading, offered = case.compiled, case.reading, case.query.offered
        if self._is_suspect(case.query):
            return "instruction_text"
        if len(compiled.words) > MAX_CHARACTERS or not self.encoder.fits(compiled.text):
            return "text_too_long"
        if compiled.answers and _is_farewell(compiled):
            return "nothing_to_call"
        if compiled.is_follow_up and not known_step:
            return "follow_up_step"
        if reading.tool is None:
            ends = known_step and reading.confidence >= MORE_LIKELY_THAN_NOT
            return "nothing_to_call" if ends else "no_matching_tool"
        # The runner-up is no stand-in for a tool that is not on offer.
        if reading.tool not in (self.tools if offered is None else offered):
            return "no_matching_tool"
        return "ambiguous_intent" if reading.close and self.max_error < 1 else None

    def _certificate_for(self, case: _Case) -> Certificate | None:
        given, opinion = case.query.certificate, None if case.compiled.is_follow_up else case.query.opinion
        # What the calibration file showed of the local tool head says nothing of another.
        if given == "own" or (given and given == self.certificate):
            return opinion.certificate if opinion else self.certificate
        return given

    def _assurance(self, case: _Case, call: Prediction) -> tuple[Assurance | None, str | None]:
        """The assurance that applies, or the reason why none does."""
        given = case.certificate
        if case.certified:
            return "certified", None
        if call.familiar and not call.inferred and call.confidence >= MORE_LIKELY_THAN_NOT:
            return "familiar", None
        if self.max_error >= 1:
            return "best_guess", None
        if call.confidence < (given.threshold if given else MORE_LIKELY_THAN_NOT):
            return None, "low_confidence"
        return None, "uncertified" if given or call.inferred else "unfamiliar"

    def _tool(self, case: _Case) -> Tool:
        return (case.query.offered or self.tools)[case.reading.tool or ""]

    def _is_suspect(self, query: Query) -> bool:
        state = query.state
        return holds_instructions(state, self.tools, query.offered or (), state.policy.forbidden_tools)

    def _output(
        self,
        query: Query,
        reason: str | None,
        confidence: float,
        ranking: list[tuple[str, float]],
        **fields: Any,
    ) -> DecisionOutput:
        action, fallback = _ACTIONS.get(reason or "", ("escalate", "system2"))
        return DecisionOutput.model_validate(
            {
                "decision": "route" if "tool" in fields else action,
                "fallback": "none" if "tool" in fields else fallback,
                "reason_code": reason,
                "confidence": confidence,
                "candidates": [{"tool": name, "probability": p} for name, p in ranking[:_CANDIDATES]],
                "audit_id": query.audit_id,
                "model_version": self.version,
                "policy_version": query.policy_version,
                **fields,
            }
        )


def _is_farewell(compiled: Compiled) -> bool:
    return is_farewell([compiled.request, *compiled.answers][-1])


def _repeats(tool: Tool, args: dict[str, Any], compiled: Compiled) -> bool:
    """A new message may ask for a fresh read. Whoever asks for a write again is heard by the planner."""
    events = compiled.since if tool.rules.effect == "read" else [*compiled.before, *compiled.since]
    if not (own := [event for event in events if event.name == tool.name and event.type.startswith("tool_")]):
        return False
    known = [normalize(event.args) for event in own if event.args is not None]
    return normalize(args) in known or not known
