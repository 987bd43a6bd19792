"""Giving each question to its head, to the agent's router, or to its own descriptions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from twogear.api.service import Service
from twogear.api.systemone.models import Models, Panel
from twogear.api.systemone.request import Inquiry, invalid
from twogear.engine.policy.roles import Principal
from twogear.serving.batcher import CAPACITY, InferenceRequest, QueueFull, shared_by
from twogear.system1.encoder.model import Encoder
from twogear.system1.questions.described import Describer, Passages
from twogear.system1.questions.forms import (
    TOOL_QUESTION,
    TextQuestion,
    no_tool_option,
)
from twogear.system1.questions.trained import QuestionHead
from twogear.system1.router import Router

MAX_DESCRIBED_OPTIONS = 255
MAX_DESCRIBED_OPTIONS_IN_ALL = 1024

# A request has one question in the batcher at a time, so jobs always find room there.
_MAX_REQUESTS = CAPACITY // 2


@dataclass(frozen=True)
class _Finding:
    probabilities: list[float]
    """In the order of the question's options."""
    source: str
    calibrated: bool = False
    version: str | None = None


class Answerer:
    def __init__(self, service: Service) -> None:
        self._models, self._describer = Models(service), Describer()
        self._batcher = shared_by(service.database).batcher
        self._requests = 0

    async def answer(self, who: Principal, inquiry: Inquiry) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The response, and what the audit keeps of each answer."""
        if self._requests >= _MAX_REQUESTS:
            raise QueueFull(f"System 1 is working on {_MAX_REQUESTS} requests. Try again, or add a server.")
        self._requests += 1
        try:
            panel = await self._models.panel(who.tenant, inquiry.model, inquiry.questions)
            read = cache(partial(Passages, text=inquiry.text))
            work, outcomes = self._work(who, inquiry, panel, read), []
            answers: dict[str, Any] = {}
            for name, question in inquiry.questions.items():
                state, find = work[name]
                texts = partial(getattr, state, "masked") if not answers else tuple
                finding, tokens = await self._batcher.ask(
                    InferenceRequest(state.encoder, partial(_counted, find, state), texts)
                )
                marks = {"source": finding.source, "calibrated": finding.calibrated}
                answers[name] = question.answer(finding.probabilities) | marks
                outcomes.append(_outcome(name, question, finding) | marks)
        finally:
            self._requests -= 1
        usage = {"input_tokens": tokens, "output_tokens": 0}
        return {"model": panel.name, "answers": answers, "usage": usage}, outcomes

    def _work(
        self, who: Principal, inquiry: Inquiry, panel: Panel, read: Callable[[Encoder], Passages]
    ) -> dict[str, tuple[Passages, Callable[[], _Finding]]]:
        """Refuses the whole request before any of it is answered."""
        work: dict[str, tuple[Passages, Callable[[], _Finding]]] = {}
        described = 0
        for name, question in inquiry.questions.items():
            state, param = read(panel.encoder), f"questions.{name}"
            if name in panel.heads:
                head, encoder = panel.heads[name]
                if difference := head.difference_from(question):
                    raise invalid(
                        param,
                        f"The question {name!r} has a trained head, but {difference}. "
                        "Ask it as it was trained, train it again, or give this question another name.",
                    )
                work[name] = read(encoder), partial(_by_head, head, question, read(encoder))
            elif name == TOOL_QUESTION and panel.router and _offers_its_tools(panel.router, question):
                work[name] = state, partial(_by_router, panel.router, question, state)
            else:
                described += (count := len(question.options))
                if count > MAX_DESCRIBED_OPTIONS or described > MAX_DESCRIBED_OPTIONS_IN_ALL:
                    raise invalid(
                        param,
                        f"Untrained questions may have {MAX_DESCRIBED_OPTIONS} options each, and "
                        f"{MAX_DESCRIBED_OPTIONS_IN_ALL:,} together. Ask in groups, or train a head.",
                    )
                work[name] = state, partial(self._by_description, who, panel, question, state)
        return work

    def _by_description(
        self, who: Principal, panel: Panel, question: TextQuestion, state: Passages
    ) -> _Finding:
        shares = self._describer.probabilities(question, state, panel.entailment, owner=who.tenant)
        return _Finding(shares, "entailment" if panel.entailment else "descriptions")


def _counted(find: Callable[[], _Finding], state: Passages) -> tuple[_Finding, int]:
    return find(), state.tokens


def _by_head(head: QuestionHead, question: TextQuestion, state: Passages) -> _Finding:
    shares = head.probabilities(state)
    return _Finding([shares[name] for name in question.options], "trained", head.calibrated, head.version)


def _offers_its_tools(router: Router, question: TextQuestion) -> bool:
    tools = router.model.tools
    return (
        bool(tools)
        and question.type == "choice"
        and question.options.keys() == {*tools, no_tool_option(tools)}
    )


def _by_router(router: Router, question: TextQuestion, state: Passages) -> _Finding:
    """Jobs take no decision on a text of several passages, so the calibration says nothing of one."""
    model, whole = router.model, len(state.masked) == 1
    shares = dict(model.read(state.whole[None])[0].ranking)
    shares[no_tool_option(model.tools)] = max(0.0, 1 - sum(shares.values()))
    calibrated = whole and router.certificate is not None
    return _Finding([shares[name] for name in question.options], "router", calibrated, router.version)


def _outcome(name: str, question: TextQuestion, finding: _Finding) -> dict[str, Any]:
    """Names are the caller's own text, unless they are a trained model's."""
    shares = finding.probabilities
    best = max(range(len(shares)), key=shares.__getitem__)
    outcome: dict[str, Any] = {"type": question.type, "option": best, "probability": round(shares[best], 6)}
    if question.type == "score":
        outcome["score"] = question.answer(shares)["score"]
    if finding.version:
        outcome |= {
            "question": name,
            "answer": list(question.options)[best],
            "model_version": finding.version,
        }
    return outcome
