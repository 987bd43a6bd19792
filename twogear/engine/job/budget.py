"""What a job has used, and what it may still start."""

from dataclasses import dataclass, field
from typing import get_args

from twogear.engine.job.records import Source, Spent
from twogear.engine.spec.agent import Budget
from twogear.engine.spec.providers import Price

_NANO = 10**9
_SMALLEST_USEFUL_REPLY = 16


def nano_usd(usd: float) -> int:
    return round(usd * _NANO)


def llm_cost(price: Price, input_tokens: int, output_tokens: int) -> float:
    return round((input_tokens * price.input + output_tokens * price.output) / 1e6, 9)


@dataclass
class Usage:
    decided_by: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(Source), 0))
    tokens: int = 0
    output_tokens: int = 0
    unpriced_tokens: int = 0
    nano_usd: int = 0
    seconds: float = 0.0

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
        if self.steps + steps > budget.steps:
            return "budget_steps"
        if self.tokens > budget.tokens:
            return "budget_tokens"
        if self.nano_usd + nano_usd(cost_usd) > nano_usd(budget.cost_usd):
            return "budget_cost"
        return "budget_time" if self.seconds >= budget.time else None

    def output_allowance(
        self, budget: Budget, price: Price, input_tokens: int, output_cap: int | None = None
    ) -> int | str:
        """How many tokens the planner may write after this prompt, or the reason to stop."""
        allowance = budget.tokens - self.tokens - input_tokens
        if output_cap is not None:
            allowance = min(allowance, output_cap - self.output_tokens)
        if allowance < _SMALLEST_USEFUL_REPLY:
            return "budget_tokens"
        spare = nano_usd(budget.cost_usd) - self.nano_usd - nano_usd(llm_cost(price, input_tokens, 0))
        if price.output:
            allowance = min(allowance, int(spare / (price.output * _NANO / 1e6)))
        return allowance if spare >= 0 and allowance >= _SMALLEST_USEFUL_REPLY else "budget_cost"
