"""System 1's decision: one call that it is sure of, or the reason why there is none."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from twogear.engine.arguments.filling import Arguments, Learned, bind
from twogear.engine.arguments.validation import normalize
from twogear.engine.arguments.words import points_back
from twogear.engine.policy.risk import higher, raised_risk
from twogear.engine.spec.agent import Risk
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import AgentState, Candidate, Decision
from twogear.system1 import limits, wording
from twogear.system1.compiler import MAX_CHARACTERS, Compiled, compile_state
from twogear.system1.data.masking import encoder_text
from twogear.system1.encoder.model import Encoder
from twogear.system1.explanation import explain
from twogear.system1.heads.classifier import Prediction, Reading, ToolClassifier
from twogear.system1.heads.injection import holds_instructions
from twogear.system1.heads.threshold import Bound
from twogear.system1.heads.training import Heads
from twogear.system1.limits import Refusal, output_of, proposed_call, refused, validate
from twogear.system1.wording import asks_for_more

_CANDIDATES = 5
_NOTHING_TO_CALL = Refusal("nothing_to_call", "noop")


@dataclass
class _Case:
    """One decision in the making."""

    state: AgentState
    compiled: Compiled
    text: str
    """What the encoder read."""
    offered: Set[str]
    reading: Reading
    bound: Bound
    """That of the head which gave the reading."""
    certified: bool
    known_step: bool = False
    arguments: Arguments = field(default_factory=Arguments)
    risk: Risk | None = None


class Router:
    """Holds no state between decisions, so threads may share it."""

    def __init__(
        self,
        encoder: Encoder,
        tools: Sequence[Tool],
        model: ToolClassifier,
        skills: Heads,
        *,
        version: str,
        max_error: float,
        stale: str | None = None,
    ) -> None:
        """`stale` says why the bundle does not fit. Every decision then escalates with `stale_model`."""
        self.encoder, self.model, self.skills = encoder, model, skills
        self._tools = {tool.name: tool for tool in tools}
        self._names, self.measured = frozenset(self._tools), frozenset(model.measured)
        self.version = version
        self.max_error = max_error
        self.stale = stale
        self.certified = model.bound.certified
        self.threshold = model.bound.threshold
        self.device = encoder.device
        self.precision = encoder.precision
        if not stale:
            self._read("Hello")  # What is computed or imported at first use should not delay a job.

    def explain(self) -> str:
        if self.stale:
            return f"System 1 escalates every request: {self.stale}"
        return explain(self.model, self.skills, self.max_error)

    def decide(
        self, state: AgentState, *, audit_id: str, policy_version: str, opinion: Prediction | None = None
    ) -> Decision:
        """An `opinion` stands in for the tool head at a first step. Every other check is the same."""
        stamp = {"audit_id": audit_id, "model_version": self.version, "policy_version": policy_version}
        suspect = Refusal("instruction_text", "block", "human") if self._is_suspect(state) else None
        if self.stale:  # Its heads may not even fit this encoder.
            return Decision(refused(state, suspect or Refusal("stale_model"), 0.0, candidates=[], **stamp))
        if not suspect and (call := proposed_call(state)):
            return validate(state, call, self._tools, stamp)
        case = self._open(state, opinion)
        refusal = suspect or self._doubt_about_tool(case) or self._doubt_about_call(case)
        reading, arguments = case.reading, case.arguments
        ranked = [entry for entry in reading.ranking if entry[0] in case.offered][:_CANDIDATES]
        candidates = [Candidate(tool=name, probability=round(share, 6)) for name, share in ranked]
        if refusal:
            if refusal.action == "escalate" and not reading.tool and _is_closing(case.compiled):
                refusal = _NOTHING_TO_CALL
            issues = arguments.issues or None
            output = refused(
                state, refusal, reading.confidence, issues=issues, candidates=candidates, **stamp
            )
            return Decision(output, certified=case.certified, risk=case.risk)
        output = output_of(
            "route",
            "risk_raised" if case.risk else "high_confidence_route",
            tool=reading.tool,
            args_template=arguments.template,
            confidence=reading.confidence,
            candidates=candidates,
            **stamp,
        )
        return Decision(output, arguments.values, arguments.origin, case.certified, case.risk)

    def _is_suspect(self, state: AgentState) -> bool:
        named = [*self._tools, *(entry.name for entry in state.tool_catalog), *state.policy.forbidden_tools]
        return holds_instructions(state, named)

    def _open(self, state: AgentState, opinion: Prediction | None) -> _Case:
        compiled, steps, bound = compile_state(state), self.skills.steps, self.model.bound
        narrowed = state.tool_catalog or state.policy.forbidden_tools
        text, offered = compiled.text, limits.offered(state, self._names) if narrowed else self._names
        # The candidates are the best of the tools on offer, so a narrower offer needs the whole ranking.
        reading = self.model.read(self.encoder, text, None if narrowed else _CANDIDATES)
        case = partial(_Case, state, compiled, text, offered)
        if opinion and not compiled.is_follow_up:
            bound = replace(bound, threshold=opinion.threshold)
            return case(opinion.reading(reading.vector), bound, opinion.certified)
        if not compiled.is_follow_up:
            measured = reading.tool is None or reading.tool in self.measured
            return case(reading, bound, bound.certified and measured)
        if steps and steps.knows(compiled):
            reading = steps.read(compiled, reading.vector)
            return case(reading, steps.bound, steps.bound.certified, known_step=True)
        return case(reading, bound, certified=False)

    def _doubt_about_tool(self, case: _Case) -> Refusal | None:
        state, compiled, reading = case.state, case.compiled, case.reading
        if len(compiled.words) > MAX_CHARACTERS or not self.encoder.fits(case.text):
            return Refusal("text_too_long")
        if compiled.answers and _is_closing(compiled):
            return _NOTHING_TO_CALL
        if compiled.is_follow_up and not case.known_step:
            return Refusal("follow_up_step")
        sure = reading.confidence >= max(case.bound.threshold, state.policy.confidence_floor or 0)
        if reading.tool is None:
            return _NOTHING_TO_CALL if case.known_step and sure else Refusal("no_matching_tool")
        tool, offered = self._tools[reading.tool], case.offered
        # The runner-up is no stand-in for a tool that may not be used.
        if refusal := limits.prohibition(state, tool, limits.declared_risk(state, tool)):
            return refusal if sure else Refusal(refusal.reason)
        if tool.name not in offered:
            return Refusal("no_matching_tool")
        # The request may be for the tool that the model lacks.
        if state.tool_catalog and not offered <= self._names:
            return Refusal("stale_model")
        if limits.declared_risk(state, tool) != "low" and not case.certified:
            return Refusal("uncertified")
        if not sure or reading.close:
            return Refusal("ambiguous_intent" if reading.close else "low_confidence")
        return None

    def _doubt_about_call(self, case: _Case) -> Refusal | None:
        state, compiled = case.state, case.compiled
        tool = limits.as_offered(state, self._tools[case.reading.tool or ""])
        sure, arguments = self._fill(case, tool), case.arguments
        if reason := self._doubt_about_wording(tool, compiled, arguments):
            return Refusal(reason)
        if arguments.issues or not sure:
            return Refusal(arguments.issues[0].code if arguments.issues else "ambiguous_argument")
        if refusal := limits.schema_refusal(state, tool, arguments.values):
            return refusal
        if _repeats(tool, arguments.values, compiled):
            return Refusal("repeated_call")
        precedent = self.skills.precedents.risk_of(tool.name, case.reading.vector)
        rated = raised_risk(tool, arguments.values, state.context, compiled.words)
        risk = higher(tool.rules.risk, rated, precedent)
        case.risk = risk if risk != tool.rules.risk else None
        if refusal := limits.prohibition(state, tool, risk) or limits.need_of_person(state, tool, risk):
            return refusal
        return Refusal("uncertified") if risk != "low" and not case.certified else None

    def _fill(self, case: _Case, tool: Tool) -> bool:
        """Sets the case's arguments, and says whether the tagger is sure enough of its part in them."""
        compiled, tagger = case.compiled, self.skills.spans
        sources = self.skills.sources.get(tool.name, {})
        # Results from before a change of intent are about something else, unless the request points at them.
        events = [*(compiled.before if points_back(compiled.request) else ()), *compiled.since]
        read = partial(
            bind, tool, compiled.words, case.state.context, events=events, earlier=compiled.earlier
        )
        spans, confidence = tagger.find(tool.name, compiled.words)
        case.arguments = read(learned=Learned(spans, sources))
        sure = confidence >= tagger.bound.threshold
        if not spans or (sure and tagger.bound.certified):
            return True
        # Labelling `args` must not hold back a call that the schema alone would have filled the same way.
        if any(spans.values()) and read(learned=Learned({}, sources)) == case.arguments:
            return True
        case.certified &= tagger.bound.certified
        return sure

    def _doubt_about_wording(self, tool: Tool, compiled: Compiled, arguments: Arguments) -> str | None:
        writes = tool.rules.effect != "read"
        # A read with no reply does not end the job, so the next step still gets to the rest.
        if not writes and tool.rules.reply is None:
            return None
        words = compiled.words
        for start, end in reversed(arguments.dates):  # "Tomorrow" as a value puts nothing off.
            words = f"{words[:start]}#{words[end:]}"
        words = wording.without_values(words, arguments.values.values())
        if compiled.earlier:
            words = wording.without_retraction(words)
        if writes and not wording.is_plain_request(words):
            return "not_a_request"
        done = [event.name or "" for event in compiled.since if event.type == "tool_result"]
        return "ambiguous_intent" if asks_for_more(words, tool, done, self._tools, self._read) else None

    def _read(self, clause: str) -> Reading:
        return self.model.read(self.encoder, encoder_text(clause), _CANDIDATES)


def _is_closing(compiled: Compiled) -> bool:
    return wording.is_closing([compiled.request, *compiled.answers][-1])


def _repeats(tool: Tool, args: dict[str, Any], compiled: Compiled) -> bool:
    """A new message may ask for a fresh read. Whoever asks for a write again is heard by the planner."""
    events = compiled.since if tool.rules.effect == "read" else [*compiled.before, *compiled.since]
    own = [event for event in events if event.name == tool.name and event.type.startswith("tool_")]
    known = [normalize(event.args) for event in own if event.args is not None]
    return normalize(args) in known or bool(own and not known)
