"""Which models decide for one tenant, on what assurance, and which of their decisions are checked."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from twogear.engine.canonical import digest, version_of
from twogear.engine.errors import Conflict
from twogear.engine.spec.catalog import Tool

IN_FORCE_SECONDS = 1.0
"""No decision begins on a view of the rollouts that is older than this."""
WARM_UP_RATE = 0.35

Draw = Literal["random", "check"]
"""Why a decision is checked: it is in the random sample, or its tool is in doubt."""

_SKETCHED, _MOST_REPEATED = 256, 0.25

_LEARNED_FROM = {"descriptor": True, "rules": {"risk", "effect", "args", "trusted"}}


def basis_of(tools: Iterable[Tool], max_error: float) -> str:
    """What a model's bound holds for. A model with another basis than the agent's decides nothing."""
    learned = (tool.model_dump(mode="json", include=_LEARNED_FROM) for tool in tools)  # type: ignore[arg-type]
    return version_of([sorted(map(version_of, learned)), max_error])


def sample_rate(sample: float, *, warming_up: bool) -> float:
    return max(sample, WARM_UP_RATE) if warming_up and sample else sample


def sketch_of(requests: Iterable[str]) -> str:
    """Their smallest hashes (a bottom-k sketch), which tell how far two samples overlap."""
    return " ".join(sorted({digest(request)[:6] for request in requests})[:_SKETCHED])


def repeats_sample(new: str, old: str) -> bool:
    """Takes sketches. Whether so many of the new sample's requests are the old one's that it was not drawn anew."""
    hashes, known = new.split(), set(old.split())
    if len(known) == _SKETCHED:  # Of larger hashes it knows nothing.
        last = max(known)
        hashes = [each for each in hashes if each <= last]
    return len(known.intersection(hashes)) > _MOST_REPEATED * len(hashes)


def _falls_in(seed: str, share: float) -> bool:
    return share > 0 and int(digest(seed)[:8], 16) < share * 16**8


@dataclass(frozen=True)
class Assurance:
    """What the evidence says of one model today. Positions in the evidence are label numbers."""

    certificate: dict[str, Any] | None = None
    withdrawn: list[str] = field(default_factory=list)
    """Tools that it was wrong about too often. It no longer calls them."""
    suspect: list[str] = field(default_factory=list)
    """Tools that it has just been wrong about. Their next calls are all checked."""
    start: int = 0
    """Its evidence comes after this position."""
    changed_at: int = 0
    """Where it last lost its certificate. Only later rows can earn it another."""
    tests: list[list[int]] = field(default_factory=list)
    """For each test so far, where its rows begin (exclusive) and end, and how many calls they held."""
    probation: dict[str, int] = field(default_factory=dict)
    """Tools that its predecessor lost, or was losing. Each is suspect from this position on, until checks clear it."""
    shifted_at: int = 0
    """Where new topics were last seen to appear. That voids a certificate, whatever the sample says."""
    failing: list[str] = field(default_factory=list)
    """Those of the suspect tools that it has been wrong about more than once."""
    new_tools: list[str] = field(default_factory=list)
    """Those that the planner did not yet have in part of the sample."""
    as_of: int = 0
    """The number of the last assessment for which it was scored on every label."""

    @property
    def since(self) -> int:
        return max(self.start, self.changed_at)

    @property
    def revoked(self) -> bool:
        return bool(self.changed_at and not self.certificate)

    @property
    def revoked_for_new_topics(self) -> bool:
        return self.revoked and self.changed_at == self.shifted_at

    def for_successor(self, certificate: dict[str, Any] | None, trained_through: int) -> Self:
        """A challenger is trained on the checks that spoke against a tool, so they cannot speak against it."""
        lost = sorted({*self.withdrawn, *self.failing, *self.probation.keys() & self.suspect})
        return type(self)(
            None if self.since else certificate,
            suspect=lost,
            start=self.since,
            probation=dict.fromkeys(lost, trained_through),
        )

    def shifted(self, at: int) -> Self:
        return replace(self, certificate=None, changed_at=at, shifted_at=at)


class Sampler:
    """Draws one of each 1 / rate calls of a tool, at a random place among them (Chromy, 1979).

    Every decision has the same chance, so the sample suits any model. Independent draws would have it too,
    but would leave some tools unchecked for a hundred calls.
    """

    def __init__(self) -> None:
        self._blocks: dict[str | None, tuple[float, bool]] = {}
        """By tool, how much of its present block has passed, and whether that has had its draw."""

    def draw(self, seed: str, rate: float, tool: str | None, assurance: Assurance) -> Draw | None:
        """`tool` is the one that the model would call."""
        passed, had = self._blocks.get(tool, (0.0, False))
        if (beyond := passed + rate - 1) < 0:
            drawn = not had and _falls_in(seed, rate / (1 - passed))
            self._blocks[tool] = passed + rate, had or drawn
        else:  # The decision ends one block and begins the next.
            drawn = not had or _falls_in(seed, beyond / passed)
            self._blocks[tool] = beyond, had and drawn
        if drawn:
            return "random"
        return "check" if tool in assurance.suspect or tool in assurance.withdrawn else None


@dataclass(frozen=True)
class Rollout:
    champion: str | None = None
    """None: the agent file's model."""
    challenger: str | None = None
    canary: float = 0.0
    """The share of jobs that the challenger decides."""
    assurances: Mapping[str, Assurance] = field(default_factory=dict)
    """By version. A model without one has no live evidence yet."""
    warming_up: bool | None = None
    """Whether the sample is still small, and so drawn faster. None: nothing is known of it yet."""
    assessed: int = 0
    """The number of the last assessment that has ended. A model whose `as_of` is lower has labels to meet."""
    earlier: list[str] = field(default_factory=list)
    """Former champions, oldest first."""
    vetoed: str | None = None
    """The model that was last rolled back. Only a person promotes it again."""
    voids: Mapping[str, int] = field(default_factory=dict)
    """Where a champion last lost its certificate, by the number of the newest calibration file at that time."""

    def is_canary(self, job_uid: str) -> bool:
        """The same at every step of a job, and on every worker."""
        return _falls_in(job_uid, self.canary)

    def among(self, usable: Collection[str]) -> Self:
        champion, challenger = (each if each in usable else None for each in (self.champion, self.challenger))
        return replace(
            self, champion=champion, challenger=challenger, canary=self.canary if challenger else 0.0
        )

    def assuring(self, version: str, assurance: Assurance) -> Self:
        return replace(self, assurances={**self.assurances, version: assurance})

    def promoted(self) -> Self:
        earlier = [*self.earlier, *filter(None, [self.champion])]
        return replace(self, champion=self.challenger, challenger=None, canary=0.0, earlier=earlier)

    def rolled_back(self) -> Self:
        """Ends a canary if there is one. Otherwise the champion goes back to shadowing."""
        if self.canary:
            return replace(self, canary=0.0, vetoed=self.challenger)
        if self.champion is None:
            raise Conflict(
                "There is nothing to roll back: the agent file's model decides. Halt System 1 to stop that one."
            )
        return replace(
            self,
            champion=self.earlier[-1] if self.earlier else None,
            challenger=self.champion,
            earlier=self.earlier[:-1],
            vetoed=self.champion,
        )
