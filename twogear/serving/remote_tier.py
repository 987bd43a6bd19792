"""When the remote model is asked, and what its vote is worth."""

import hashlib
import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from twogear.engine.canonical import version_of
from twogear.engine.spec.agent import Floors
from twogear.engine.spec.system1 import RemoteSpec
from twogear.faults import log
from twogear.schemas.system1 import AgentState, Decision
from twogear.serving.remote_client import UNAVAILABLE, RemoteClient, Reply, Vote
from twogear.system1.compiler import compile_state
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.heads.calibration import Doubles, fit_scale, scaled
from twogear.system1.heads.classifier import CLOSE_RUNNER_UP, Prediction
from twogear.system1.heads.threshold import Bound
from twogear.system1.questions.entailment import EntailmentFiles
from twogear.system1.questions.files import QuestionFolder
from twogear.system1.router import Router
from twogear.system1.train import Row, bound_for, first_steps, held_back, score_held_out

MAX_ROWS = 1000
"""The most examples that a calibration pays for."""

_RECIPE = 1
"""Raise this whenever the same votes would give another calibration."""
_SETTLED_HERE = ("instruction_text", "stale_model", "text_too_long", "nothing_to_call")
_FAILURES_TO_TRIP = 5
_TRIPPED_SECONDS = 30.0


@dataclass(frozen=True)
class RemoteCalibration:
    scale: list[float] = field(default_factory=lambda: [1.0, 0.0])
    bound: Bound = field(default_factory=lambda: Bound(0.5, False, 0, 0, 0))
    measured: list[str] = field(default_factory=list)
    """The tools that had rows. The bound says nothing of the others."""

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Self:
        return cls(facts["scale"], Bound(**facts["bound"]), facts["measured"])


@dataclass(frozen=True)
class Sample:
    rows: list[Row]
    asked: list[bool]
    """Whether the remote model would be asked about each."""

    @property
    def texts(self) -> list[str]:
        return list(
            dict.fromkeys(row.text for row, asked in zip(self.rows, self.asked, strict=True) if asked)
        )


class RemoteTier:
    def __init__(self, spec: RemoteSpec, router: Router, lessons: TrainingSet, floors: Floors) -> None:
        """`router` is the agent file's, fitted from `lessons`, and `floors` are that file's too."""
        self.client = RemoteClient(spec, lessons.tools)
        self.max_error = lessons.max_error
        self.has_rows = bool(lessons.tools and (lessons.examples or lessons.calibration))
        """Whether there is anything to calibrate on. With no tool there is no question to ask."""
        self._router, self._lessons, self._floors, self._second = (
            router,
            lessons,
            floors,
            spec.tier == "second",
        )
        self._tools = {tool.name: tool for tool in lessons.tools}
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
        fits = output.reason_code != "no_matching_tool"
        return self._is_unsure(router, output.candidates[0].tool, output.confidence, fits=fits)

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

    def opinion(self, router: Router, vote: Vote, served_by: str) -> Prediction:
        calibration = self.calibrations.get(served_by) or RemoteCalibration()
        (best, share), *others = vote.ranking
        confidence = round(float(scaled(_log_odds([share]), calibration.scale)[0]), 6)
        # The others share what doubt is left, but never overtake the best.
        left = min((1 - confidence) / max(1 - share, 1e-9), confidence / max(share, 1e-9))
        ranking = [
            (best, confidence),
            *((name, round(min(p * left, 1 - confidence), 6)) for name, p in others),
        ]
        # A promoted model leaves other requests over than those that the bound was measured on.
        measured = best in calibration.measured and router.version == self._router.version
        return Prediction(
            best if share > vote.none else None,
            confidence,
            ranking,
            close=_is_close(vote),
            threshold=calibration.bound.threshold,
            certified=calibration.bound.certified and measured,
        )

    def facts(self, vote: Vote, served_by: str, opinion: Prediction) -> dict[str, Any]:
        """For the audit. Replay reads `basis` and `opinion`."""
        facts = {"basis": self.basis, "model": served_by, "calibrated": served_by in self.calibrations}
        ranking = [list(entry) for entry in opinion.ranking]
        return facts | {"probability": vote.ranking[0][1], "opinion": asdict(opinion) | {"ranking": ranking}}

    def sample(self) -> Sample:
        """Labelled rows like the requests that it will get. As a second tier it gets only the hard ones."""
        lessons, router = self._lessons, self._router
        if self._second:
            model, rows = router.model, []
            for held_out, choices in score_held_out(router.encoder, lessons, model.head):
                labels = choices.label.tolist()
                sureness = model.calibration.confidence(
                    choices.evidence, [model.risks[each] for each in labels]
                )
                for row, label, confidence, fits in zip(
                    held_out, labels, sureness, choices.fits, strict=True
                ):
                    rows.append((row, self._is_unsure(router, model.tools[label], confidence, fits=fits)))
        else:
            rows = [
                (row, True) for row in first_steps(lessons.tools, [*lessons.examples, *lessons.calibration])
            ]
        # Rows that differ only in their values are one request to the remote model, and one piece of evidence.
        distinct = {
            (row.label, row.words): (row, asked) for row, asked in rows if router.encoder.fits(row.text)
        }
        rows = [
            distinct[key]
            for key in sorted(distinct, key=lambda key: hashlib.sha256(ascii(key[1]).encode()).digest())
        ]
        end = int(np.searchsorted(np.cumsum([asked for _, asked in rows]), MAX_ROWS, side="right"))
        return Sample([row for row, _ in rows[:end]], [asked for _, asked in rows[:end]])

    def calibrate(self, sample: Sample, votes: Mapping[str, Vote]) -> RemoteCalibration:
        """A row with no vote would have escalated."""
        shares, right, used, fits = (np.zeros(len(sample.rows), kind) for kind in (float, bool, bool, bool))
        measured = set()
        for index, (row, asked) in enumerate(zip(sample.rows, sample.asked, strict=True)):
            if asked and (vote := votes.get(row.text)):
                best, shares[index] = vote.ranking[0]
                right[index], used[index] = (
                    best == row.example.tool,
                    not held_back(row.example, self._tools[best]),
                )
                fits[index] = shares[index] > vote.none and not _is_close(vote)
                measured.add(row.example.tool)
        log_odds = _log_odds(shares.tolist())
        scale = fit_scale(log_odds[used], right[used])
        in_scope = np.array([row.example.tool is not None for row in sample.rows], dtype=bool)
        confidence = np.array([round(float(each), 6) for each in scaled(log_odds, scale)])
        bound = bound_for(self._lessons, confidence, right, in_scope, used & fits)
        return RemoteCalibration(scale, bound, sorted(name for name in measured if name))

    def _is_unsure(self, router: Router, tool: str, confidence: float, *, fits: bool) -> bool:
        """Whether the local head's choice would not be taken, whatever its arguments."""
        risk = self._tools[tool].rules.risk
        measured: Collection[str] = router.measured
        if not fits or (risk != "low" and not (router.certified and tool in measured)):
            return True
        return bool(confidence < max(router.threshold, self._floors.for_risk(risk)))


def opinion_in(facts: Mapping[str, Any]) -> Prediction:
    """The one that `RemoteTier.facts` recorded."""
    recorded = facts["opinion"]
    return Prediction(**recorded | {"ranking": [(name, share) for name, share in recorded["ranking"]]})


def _is_close(vote: Vote) -> bool:
    return len(vote.ranking) > 1 and vote.ranking[1][1] >= CLOSE_RUNNER_UP * vote.ranking[0][1]


def _log_odds(shares: Sequence[float]) -> Doubles:
    # A server that rounds says 1 where it means "over 0.995".
    clipped = (min(max(share, 1e-3), 1 - 1e-3) for share in shares)
    return np.array([math.log(share / (1 - share)) for share in clipped])


class EquippedRouter(Router):
    def __init__(
        self,
        router: Router,
        remote: RemoteTier | None,
        questions: Mapping[str, QuestionFolder],
        entailment: EntailmentFiles | None,
    ) -> None:
        vars(self).update(vars(router))
        self.remote, self.questions, self.entailment = remote, questions, entailment
