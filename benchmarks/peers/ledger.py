"""The job that every contender is given, and the file in which its tool notes each call."""

import functools
import os
import re
import time

LEDGER = "ledger"
"""In the folder that a contender runs in."""


def goal_of(job: str, steps: int) -> str:
    return f"Record {steps} numbers for job {job}"


def read_goal(goal: str) -> tuple[str, int]:
    found = re.search(r"Record (\d+) numbers for job (\w+)", goal)
    assert found, goal
    return found[2], int(found[1])


@functools.cache
def _ledger() -> int:
    return os.open(LEDGER, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


async def record(job: str, number: int) -> int:
    """Record a number."""
    os.write(_ledger(), f"{job} {number} {time.monotonic()}\n".encode())
    return number
