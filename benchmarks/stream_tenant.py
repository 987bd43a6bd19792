"""One tenant's learning, with lists in place of Postgres. Every rule and model is the product's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from twogear.engine.rollout import Assurance, Draw, Sampler, sample_rate
from twogear.engine.spec.agent import Floors
from twogear.engine.spec.catalog import Tool
from twogear.engine.spec.system1 import System1Spec
from twogear.learning import evidence, topics
from twogear.learning.evidence import Scored
from twogear.learning.rows import score
from twogear.schemas.system1 import AgentState, Prediction
from twogear.system1.data.examples import Example
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import RememberingEncoder
from twogear.system1.heads.threshold import Trial
from twogear.system1.router import Query, Router
from twogear.system1.train import is_right
from twogear.system1.trained import TrainedModel


@dataclass
class _Model:
    router: Router
    assurance: Assurance
    trained_through: int
    scored: list[Scored] = field(default_factory=list)
    scored_through: int = 0


def in_blocks(unmatched: Sequence[bool]) -> list[tuple[int, int, int]]:
    ends = range(len(unmatched), topics.BLOCK - 1, -topics.BLOCK)[: topics.BLOCKS]
    return [(sum(unmatched[end - topics.BLOCK : end]), 0, 0) for end in reversed(ends)]


class Tenant:
    """It starts with no examples, has `promote: auto`, and never hears from a person."""

    def __init__(
        self, encoder: RememberingEncoder, tools: Sequence[Tool], spec: System1Spec, seed: int
    ) -> None:
        self._encoder, self._spec, self._seed = encoder, spec, seed
        self._tools = {tool.name: tool for tool in tools}
        self._labels: list[tuple[Example, Draw | None]] = []
        """A label's number is its place here, from 1."""
        self._champion: _Model | None = None
        self._challenger: _Model | None = None
        self._requests = self._trained_through = 0
        self._sampler, self._warming_up = Sampler(), True
        self._unmatched: list[bool] = []
        self.trainings = self.promotions = 0
        self.shifts: list[int] = []
        """The requests at which new topics were noticed."""

    @property
    def assurance(self) -> Assurance:
        return self._champion.assurance if self._champion else Assurance()

    def serve(self, planned: Sequence[Example]) -> list[Prediction | None]:
        """Takes requests with the planner's call for each, and gives System 1's calls. Then a worker looks."""
        assurance, routes = self.assurance, self._routes(planned)
        rate = sample_rate(self._spec.sample, warming_up=self._warming_up)
        calls: list[Prediction | None] = []
        for example, route in zip(planned, routes, strict=True):
            self._requests += 1
            seed, tool = f"{self._seed}:{self._requests}", route.tool if route else None
            draw = self._sampler.draw(seed, rate, tool, assurance)
            calls.append(None if draw else route)
            if calls[-1] is None:
                self._labels.append((replace(example, by_planner=True), draw))
        self._unmatched += (not call and not each.tool for call, each in zip(calls, planned, strict=True))
        if topics.have_appeared(in_blocks(self._unmatched), self._spec.max_error):
            self._unmatched.clear()
            self.shifts.append(self._requests)
            for model in filter(None, (self._champion, self._challenger)):
                model.assurance = model.assurance.shifted(len(self._labels))
        self._reassess()
        if self._train_if_due():
            self._reassess()
        return calls

    def is_right(self, call: Prediction, label: Example) -> bool:
        return bool(is_right(call.tool, call.args, call.inferred, label, self._tools[call.tool]))

    def _routes(self, planned: Sequence[Example]) -> list[Prediction | None]:
        if self._champion is None:
            return [None] * len(planned)
        certificate = evidence.certificate_of(self.assurance)
        queries = [
            Query(AgentState(objective=each.text), "", "", certificate=certificate) for each in planned
        ]
        decisions = self._champion.router.decide_many(queries)
        return [each.prediction if each.output.decision == "route" else None for each in decisions]

    def _reassess(self) -> None:
        for model in (self._champion, self._challenger):
            if model and self._score(model):
                model.assurance = evidence.assess(model.scored, model.assurance, self._spec.max_error)
        new, scored = self._challenger, self._champion.scored if self._champion else []
        if new and evidence.may_take_over(new.scored, new.assurance, scored, self.assurance):
            self._champion, self._challenger, self.promotions = new, None, self.promotions + 1
        size = sum(draw == "random" for _, draw in self._labels[self.assurance.since :])
        self._warming_up = evidence.is_warming_up(size, [], self.assurance, acts_from_file=False)

    def _score(self, model: _Model) -> bool:
        unseen = [
            (number, example, draw)
            for number, (example, draw) in enumerate(
                self._labels[model.scored_through :], model.scored_through + 1
            )
            if draw == "random" or (draw and number > model.trained_through)
        ]
        model.scored_through = len(self._labels)
        results = score(model.router, [example for _, example, _ in unseen], Floors()) if unseen else []
        for (number, _, draw), (call, right) in zip(unseen, results, strict=True):
            trial = Trial(call.tool, call.confidence, bool(right), call.inferred) if call else None
            model.scored.append(Scored(number, draw, trial, bool(call and call.familiar)))
        return bool(unseen)

    def _train_if_due(self) -> bool:
        rows = [example for example, draw in self._labels if draw != "random"]
        new = sum(draw != "random" for _, draw in self._labels[self._trained_through :])
        if evidence.rows_until_training(len(rows), new, self.assurance):
            return False
        training_set = TrainingSet(
            list(self._tools.values()), rows[-evidence.MOST_TRAINING_ROWS :], self._spec.max_error
        )
        router = TrainedModel.fit(self._encoder, training_set).router(self._encoder, training_set)
        self._trained_through, self.trainings = len(self._labels), self.trainings + 1
        assurance = self.assurance.for_successor(None, self._trained_through)
        self._challenger = _Model(router, assurance, self._trained_through)
        return True
