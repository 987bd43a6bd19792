"""What a job has used, and what it may still start."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from twogear.engine.job.records import Charge, Spent
from twogear.engine.spec.agent import Budget
from twogear.engine.spec.providers import Price

_NANO = 10**9
_SMALLEST_USEFUL_REPLY = 16


def nano_usd(usd: float) -> int:
    return round(usd * _NANO)


class Drawn(NamedTuple):
    """What jobs have taken from a budget that they share."""

    steps: int = 0
    tokens: int = 0
    nano_usd: int = 0
    children: int = 0
    reserved_tokens: int = 0
    reserved_nano_usd: int = 0

    def minus(self, other: "Drawn") -> "Drawn":
        return Drawn(*(mine - theirs for mine, theirs in zip(self, other, strict=True)))


@dataclass
class Usage:
    decided_by: Counter[str] = field(default_factory=lambda: Counter(code=0, system1=0, system2=0, human=0))
    tokens: int = 0
    output_tokens: int = 0
    unpriced_tokens: int = 0
    nano_usd: int = 0
    seconds: float = 0.0
    children: int = 0
    elsewhere: Drawn = field(default_factory=Drawn)
    """By the rest of the job's family or session. It is in their chains, so the store sets it."""

    def drawn(self, reservation: Charge | None) -> Drawn:
        reserved = (reservation.tokens, nano_usd(reservation.cost_usd)) if reservation else ()
        return Drawn(self.steps, self.tokens, self.nano_usd, self.children, *reserved)

    @property
    def steps(self) -> int:
        return sum(self.decided_by.values())

    def summary(self) -> Spent:
        return Spent(
            steps=self.steps,
            decided_by=dict(self.decided_by),
            tokens=self.tokens,
            cost_usd=self.nano_usd / _NANO,
            unpriced_tokens=self.unpriced_tokens,
        )

    def exceeded(self, budget: Budget, *, steps: int = 0, cost_usd: float = 0.0) -> str | None:
        """The stop reason, if this much more work would not fit."""
        others = self.elsewhere
        if self.steps + others.steps + steps > budget.steps:
            return "budget_steps"
        if self.tokens + others.tokens > budget.tokens:
            return "budget_tokens"
        wanted = nano_usd(cost_usd) + others.reserved_nano_usd if cost_usd else 0
        if self.nano_usd + others.nano_usd + wanted > nano_usd(budget.cost_usd):
            return "budget_cost"
        return "budget_time" if self.seconds >= budget.time else None

    def output_allowance(
        self, budget: Budget, price: Price, input_tokens: int, output_cap: int | None = None
    ) -> int | str:
        """How many tokens the planner may write after this prompt, or the reason to stop."""
        others = self.elsewhere
        allowance = budget.tokens - self.tokens - others.tokens - others.reserved_tokens - input_tokens
        if output_cap is not None:
            allowance = min(allowance, output_cap - self.output_tokens)
        if allowance < _SMALLEST_USEFUL_REPLY:
            return "budget_tokens"
        spare = (
            nano_usd(budget.cost_usd)
            - self.nano_usd
            - others.nano_usd
            - others.reserved_nano_usd
            - nano_usd(price.of(input_tokens, 0))
        )
        if price.output:
            allowance = min(allowance, int(spare / (price.output * _NANO / 1e6)))
        return allowance if spare >= 0 and allowance >= _SMALLEST_USEFUL_REPLY else "budget_cost"
