"""Noticing new topics: a lasting rise in the share of requests that no tool fits.

A model takes some of them for its tools, and those mistakes are spread too thinly for the sample to show
soon. It passes on most of them, though, and every one of those gets the planner's answer.
"""

from collections.abc import Sequence

import numpy as np

BLOCK, BLOCKS = 100, 100
"""Jobs are counted in the order in which they started. In a backlog, those that System 1 takes end first."""
_MOST_OF_A_BLOCK, _ALARM = 5, 15
"""In requests above the allowance. So it takes three blocks, and no single burst is enough."""


def have_appeared(blocks: Sequence[tuple[int, int, int]], max_error: float) -> bool:
    """Page's CUSUM from each block on, against the share before that block.

    Takes, oldest first, each block's jobs that no tool fitted, those that the planner has not answered, and
    those that wait for something else. Neither of the last two may lower the usual share, or raise a later one.
    """
    if len(blocks) < 2:
        return False
    unmatched, unanswered, waiting = np.array(blocks).T
    before, jobs = np.cumsum(unmatched + unanswered)[:-1], np.cumsum(BLOCK - waiting)[:-1].clip(min=1)
    usual = before / jobs
    # A smaller rise cannot use up a certificate's margin. Where such requests are common, they vary more.
    raised = np.minimum(usual + np.maximum(max_error, usual * (1 - usual)) / 2, 1)
    # Three standard errors, since the usual share may rest on few jobs, and is looked at again and again.
    allowed = BLOCK * (raised + 3 * np.sqrt(raised * (1 - raised) / jobs))
    excess = np.triu(np.minimum(unmatched[1:] - allowed[:, None], _MOST_OF_A_BLOCK))
    return bool(excess.cumsum(axis=1).max() >= _ALARM)
