"""When the remote model is asked, and what its vote is worth."""

import hashlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import compress
from typing import Any, Self

import numpy as np

from twogear.engine.canonical import dumps, loads, version_of
from twogear.engine.spec.agent import Floors
from twogear.engine.spec.system1 import RemoteSpec
from twogear.faults import log
from twogear.schemas.system1 import AgentState, Decision, Prediction
from twogear.serving.remote_client import UNAVAILABLE, RemoteClient, Reply, Vote
from twogear.system1.compiler import compile_example, compile_state, state_of
from twogear.system1.data.examples import Example
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.heads.calibration import Doubles, fit_scale, scaled
from twogear.system1.heads.classifier import CLOSE_RUNNER_UP, Opinion
from twogear.system1.heads.threshold import Certificate
from twogear.system1.questions.entailment import EntailmentFiles
from twogear.system1.questions.files import QuestionFolder
from twogear.system1.router import Query, Router
from twogear.system1.train import certify_calls, first_steps, unseen_calibration

MAX_ROWS = 1000
"""The most rows that a calibration pays for."""
_MOST_EXAMPLES = 300

_RECIPE = 2
"""Raise this whenever the same votes would give another calibration."""
_SETTLED_HERE = ("instruction_text", "stale_model", "text_too_long", "nothing_to_call")
_DOUBTS_ABOUT_THE_TOOL = ("no_matching_tool", "ambiguous_intent", "low_confidence")
_FAILURES_TO_TRIP = 5
_TRIPPED_SECONDS = 30.0


@dataclass(frozen=True)
class RemoteCalibration:
    scale: list[float] = field(default_factory=lambda: [1.0, 0.0])
    certificate: Certificate | None = None

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Self:
        return cls(facts["scale"], _certificate_in(facts))


@dataclass(frozen=True)
class Sample:
    examples: list[Example]
    """They set the scale of its confidence."""
    calibration: list[Example]
    asked: list[bool]
    """Whether the remote model would be asked about each calibration row."""

    @property
    def texts(self) -> list[str]:
        rows = [*self.examples, *compress(self.calibration, self.asked)]
        return list(dict.fromkeys(map(_text_of, rows)))


class RemoteTier:
    def __init__(self, spec: RemoteSpec, router: Router, data: TrainingSet, floors: Floors) -> None:
        """`router` is the agent file's, fitted from `data`, and `floors` are that file's too."""
        self.client = RemoteClient(spec, data.tools)
        self.max_error = data.max_error
        self.has_rows = bool(data.tools and (data.examples or data.calibration))
        """Whether there is anything to calibrate on. With no tool there is no question to ask."""
        self._router, self._data, self._floors, self._second = (
            router,
            data,
            floors,
            spec.tier == "second",
        )
        self._tools = {tool.name: tool for tool in data.tools}
        reach = floors.model_dump() if self._second else None
        self.basis = version_of([_RECIPE, self.client.question, router.version, reach])
        """All that a calibration holds for, but the model that answers."""
        self.calibrations: dict[str, RemoteCalibration] = {}
        """By the model that answered. An alias such as jev-latest moves to others."""
        self.last_served_by: str | None = None
        self._failures, self._tripped_until = 0, 0.0

    def is_wanted(self, router: Router, state: AgentState, local: Decision) -> bool:
        """Takes what `router` has made of the state. A tenant's promoted model is always asked first."""
        output = local.output
        if output.reason_code in _SETTLED_HERE or not output.candidates or compile_state(state).is_follow_up:
            return False
        if not self._second and router.version == self._router.version:
            return True
        # Only the choice of tool is the remote model's, so it cannot help where an argument is missing.
        floor = self._floors.for_risk(self._tools[output.candidates[0].tool].rules.risk)
        if local.assurance:
            return not local.certified and output.confidence < floor
        return output.reason_code in _DOUBTS_ABOUT_THE_TOOL or output.confidence < floor

    async def ask(self, text: str) -> Reply:
        if time.monotonic() < self._tripped_until:
            return Reply(fault=UNAVAILABLE)
        reply = await self.client.ask(text)
        if reply.fault:
            log.warning("The remote System 1 decides nothing: %s. Check `system1.remote`.", reply.cause)
            self._failures += 1
            if self._failures >= _FAILURES_TO_TRIP:
                self._tripped_until = time.monotonic() + _TRIPPED_SECONDS
        else:
            self._failures, self.last_served_by = 0, reply.served_by
        return reply

    def opinion(self, router: Router, vote: Vote, served_by: str) -> Opinion:
        calibration = self.calibrations.get(served_by) or RemoteCalibration()
        # A promoted model leaves other requests over than those that the certificate was measured on.
        same = router.version == self._router.version
        return self._opinion(vote, calibration.scale, calibration.certificate if same else None)

    def _opinion(self, vote: Vote, scale: list[float], certificate: Certificate | None = None) -> Opinion:
        (best, share), *others = vote.ranking
        confidence = round(float(scaled(_log_odds([share]), scale)[0]), 6)
        # The others share what doubt is left, but never overtake the best.
        left = min((1 - confidence) / max(1 - share, 1e-9), confidence / max(share, 1e-9))
        ranking = [
            (best, confidence),
            *((name, round(min(p * left, 1 - confidence), 6)) for name, p in others),
        ]
        return Opinion(best if share > vote.none else None, confidence, ranking, _is_close(vote), certificate)

    def facts(self, vote: Vote, served_by: str, opinion: Opinion) -> dict[str, Any]:
        """For the audit. Replay reads `basis` and `opinion`."""
        facts = {"basis": self.basis, "model": served_by, "calibrated": served_by in self.calibrations}
        return facts | {"probability": vote.ranking[0][1], "opinion": loads(dumps(asdict(opinion)))}

    def sample(self) -> Sample:
        data, router = self._data.masked, self._router
        # Rows that differ only in their values are one request to the remote model.
        distinct = {(row.label, row.words): row.example for row in first_steps(data.tools, data.examples)}
        examples, rows = (
            sorted((row for row in own if router.encoder.fits(_text_of(row))), key=_shuffled)
            for own in (distinct.values(), unseen_calibration(data))
        )
        examples, states = examples[:_MOST_EXAMPLES], [state_of(row) for row in rows]
        local = router.decide_many([Query(state) for state in states])
        asked = [self.is_wanted(router, *pair) for pair in zip(states, local, strict=True)]
        end = int(np.searchsorted(np.cumsum(asked), MAX_ROWS - len(examples), side="right"))
        return Sample(examples, rows[:end], asked[:end])

    def calibrate(self, sample: Sample, votes: Mapping[str, Vote]) -> RemoteCalibration:
        """A row with no vote would have escalated."""
        best = [(vote.ranking[0], row.tool) for row in sample.examples if (vote := votes.get(_text_of(row)))]
        right = np.array([name == label for (name, _), label in best], dtype=bool)
        scale = fit_scale(_log_odds([share for (_, share), _ in best]), right)
        predictions: list[Prediction | None] = []
        for row, asked in zip(sample.calibration, sample.asked, strict=True):
            if asked and (vote := votes.get(_text_of(row))):
                query = Query(state_of(row), opinion=self._opinion(vote, scale))
                predictions.append(self._router.decide_many([query])[0].prediction)
            else:
                predictions.append(None)
        return RemoteCalibration(scale, certify_calls(self._data, sample.calibration, predictions)[0])


def opinion_in(facts: Mapping[str, Any]) -> Opinion:
    """The one that `RemoteTier.facts` recorded."""
    own = facts["opinion"]
    ranking = [(name, share) for name, share in own["ranking"]]
    return Opinion(own["tool"], own["confidence"], ranking, own["close"], _certificate_in(own))


def _certificate_in(facts: Mapping[str, Any]) -> Certificate | None:
    return Certificate.from_facts(facts["certificate"]) if facts.get("certificate") else None


def _text_of(row: Example) -> str:
    return compile_example(row).text


def _shuffled(row: Example) -> bytes:
    return hashlib.sha256(ascii(row.text).encode()).digest()


def _is_close(vote: Vote) -> bool:
    return len(vote.ranking) > 1 and vote.ranking[1][1] >= CLOSE_RUNNER_UP * vote.ranking[0][1]


def _log_odds(shares: Sequence[float]) -> Doubles:
    # A server that rounds says 1 where it means "over 0.995".
    clipped = (min(max(share, 1e-3), 1 - 1e-3) for share in shares)
    return np.array([math.log(share / (1 - share)) for share in clipped])


class AgentRouter(Router):
    """The agent file's router, with the other models that its `system1` section names."""

    def __init__(
        self,
        router: Router,
        remote: RemoteTier | None,
        questions: Mapping[str, QuestionFolder],
        entailment: EntailmentFiles | None,
        calibration_sketch: str,
    ) -> None:
        vars(self).update(vars(router))
        self.calibration_sketch = calibration_sketch
        self.remote, self.questions, self.entailment = remote, questions, entailment
