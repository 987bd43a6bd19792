"""Noticing new topics: a lasting rise in the share of requests that no tool fits.

A model takes some of them for its tools, and those mistakes are spread too thinly for the sample to show
soon. It passes on most of them, though, and every one of those gets the planner's answer.
"""

from collections.abc import Iterable
from dataclasses import dataclass

_BLOCK = 100
_MOST_OF_A_BLOCK, _ALARM = 5, 15
"""In requests above the allowance. So it takes three blocks, and no single burst is enough."""


@dataclass
class TopicWatch:
    """Page's CUSUM over blocks of jobs, against their mean since its last alarm."""

    jobs: int = 0
    unmatched: int = 0
    in_block: int = 0
    excess: float = 0.0

    def add(self, unmatched: Iterable[bool], max_error: float) -> bool:
        """Takes, for each job, whether the planner found no tool for it. True if that sounds the alarm."""
        alarm = False
        for each in unmatched:
            self.jobs, self.unmatched, self.in_block = (
                self.jobs + 1,
                self.unmatched + each,
                self.in_block + each,
            )
            if self.jobs % _BLOCK == 0 and self._close_block(max_error) >= _ALARM:
                alarm, self.jobs, self.unmatched, self.excess = True, 0, 0, 0.0
        return alarm

    def _close_block(self, max_error: float) -> float:
        usual = self.unmatched / self.jobs
        # A smaller rise cannot use up a certificate's margin. Where such requests are common, they vary more.
        allowed = _BLOCK * (usual + max(max_error, usual * (1 - usual)) / 2)
        self.excess, self.in_block = max(self.excess + min(self.in_block - allowed, _MOST_OF_A_BLOCK), 0), 0
        return self.excess
