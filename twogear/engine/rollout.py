"""Which models decide for one tenant, and how that changes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from twogear.engine.canonical import digest, version_of
from twogear.engine.errors import Conflict
from twogear.engine.spec.catalog import Tool

IN_FORCE_SECONDS = 1.0
"""No decision begins on a view of the rollouts that is older than this."""

_LEARNED_FROM = {"descriptor": True, "rules": {"risk", "effect", "args", "trusted"}}


def basis_of(tools: Iterable[Tool], max_error: float) -> str:
    """What a model's bound holds for. A model with another basis than the agent's decides nothing."""
    learned = (tool.model_dump(mode="json", include=_LEARNED_FROM) for tool in tools)  # type: ignore[arg-type]
    return version_of([sorted(map(version_of, learned)), max_error])


@dataclass(frozen=True)
class Rollout:
    champion: str | None = None
    """None: the agent file's model."""
    challenger: str | None = None
    canary: float = 0.0
    """The share of jobs that the challenger decides."""
    shadowed: dict[str, list[str]] = field(default_factory=dict)
    """For each model whose bound broke, the tools that it may no longer call."""
    earlier: list[str] = field(default_factory=list)
    """Former champions, oldest first."""

    def is_canary(self, job_uid: str) -> bool:
        """The same at every step of a job, and on every worker."""
        return self.canary > 0 and int(digest(job_uid)[:8], 16) < self.canary * 16**8

    def among(self, usable: Collection[str]) -> Self:
        champion, challenger = (each if each in usable else None for each in (self.champion, self.challenger))
        return replace(
            self, champion=champion, challenger=challenger, canary=self.canary if challenger else 0.0
        )

    def promoted(self) -> Self:
        earlier = [*self.earlier, *filter(None, [self.champion])]
        return replace(self, champion=self.challenger, challenger=None, canary=0.0, earlier=earlier)

    def rolled_back(self) -> Self:
        """Ends a canary if there is one. Otherwise the champion goes back to shadowing."""
        if self.canary:
            return replace(self, canary=0.0)
        if self.champion is None:
            raise Conflict(
                "There is nothing to roll back: the agent file's model decides. "
                "`twogear halt --system1` stops that one."
            )
        former = self.earlier[-1] if self.earlier else None
        return replace(
            self, champion=former, challenger=self.challenger or self.champion, earlier=self.earlier[:-1]
        )

    def shadowing(self, version: str, tools: Iterable[str]) -> Self:
        return replace(
            self, shadowed=self.shadowed | {version: sorted({*self.shadowed.get(version, ()), *tools})}
        )
