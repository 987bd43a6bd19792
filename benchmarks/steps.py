"""What durable steps and short jobs cost in Twogear, beside pydantic-ai, LangGraph, DBOS and bare Temporal.

The trials take turns on the same services. A turn's cost is the CPU time of all the server processes that work
for its contender, so starting and ending a job are spread over its steps.
"""

import asyncio
import random
import secrets
import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.contenders import Contender, require, started
from benchmarks.counting_agents import DECIDED_STEPS
from benchmarks.cpu import cpu_ms
from benchmarks.peers.ledger import LEDGER, SLOW


@dataclass(frozen=True)
class Work:
    steps: int
    jobs: int
    at_once: int = 1
    slow: bool = False


WORK = {
    "long": Work(steps=30, jobs=1),
    "short": Work(steps=1, jobs=10),
    # Side by side, or the figure would mostly be what idle servers use while the tool takes its time.
    "slow": Work(steps=DECIDED_STEPS, jobs=8, at_once=8, slow=True),
    "crowd": Work(steps=3, jobs=100, at_once=50),
}
# Each is the work, our contender and the peer. A crowd compares jobs a second, and the others CPU time.
RATIOS = {
    "short_job": ("short", "twogear_one_read", "bare_temporal_with_local"),
    "short_jobs_rate": ("crowd", "twogear_read", "langgraph_agent"),
    "slow_step": ("slow", "twogear_decided_write", "pydantic_ai_instant"),
    "remote_decision": ("short", "twogear_one_read_remote", "twogear_one_read"),
    "system1_step": ("long", "twogear_write", "pydantic_ai_instant"),
    "system2_step": ("long", "twogear_llm", "pydantic_ai_llm"),
    "read_step": ("long", "twogear_read", "langgraph_agent"),
    "short_job_over_dbos": ("short", "twogear_one_read", "dbos"),
    "short_jobs_rate_over_dbos": ("crowd", "twogear_read", "dbos"),
    "slow_step_over_dbos": ("slow", "twogear_decided_write", "dbos"),
    "system1_step_over_dbos": ("long", "twogear_write", "dbos"),
    "system1_step_over_bare_temporal": ("long", "twogear_write", "bare_temporal"),
}
_SETTLE_SECONDS = 0.25
_TURN_SECONDS = 300
_CHECKED_JOBS = 3


@dataclass(frozen=True)
class Turn:
    cpu_ms: dict[str, float]
    """A step's, by process."""
    jobs_a_second: float
    job_ms: float
    """The median time from starting a job to its answer."""

    @property
    def total(self) -> float:
        return sum(self.cpu_ms.values())


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--only", choices=RATIOS, action="append", help="only this ratio; may be repeated")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each trial")
    parser.add_argument("--quick", action="store_const", const=3, dest="rounds", help="three rounds")


def measure(arguments: Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            return asyncio.run(_measure(arguments, Path(folder)))
        except Exception:
            if (log := Path(folder) / "log").exists():
                _tell(log.read_text(errors="replace")[-4000:])
            raise


async def _measure(arguments: Namespace, folder: Path) -> dict[str, Any]:
    ratios = {name: RATIOS[name] for name in arguments.only or RATIOS}
    turns: dict[tuple[str, str], list[Turn]] = {
        (work, who): [] for work, *pair in ratios.values() for who in pair
    }
    async with started(folder, {who for _, who in turns}) as contenders:
        _tell("Warming up")
        for who, kind in {who: kind for kind, who in turns}.items():
            work = WORK[kind]
            await _turn(contenders[who], folder, Work(min(work.steps, DECIDED_STEPS), jobs=4, at_once=4))
        for number in range(arguments.rounds):
            _tell(f"Round {number + 1} of {arguments.rounds}")
            # Temporal does some work late, in the next turn. Shuffling spreads that over all contenders.
            for kind, who in random.Random(number).sample(list(turns), len(turns)):
                turns[kind, who].append(await _turn(contenders[who], folder, WORK[kind]))
    return {
        "ratios": {
            name: _ratio(kind, turns[kind, a], turns[kind, b]) for name, (kind, a, b) in ratios.items()
        },
        "trials": {f"{kind}: {who}": _summary(own) for (kind, who), own in sorted(turns.items())},
        # On a busy machine it may answer late. Jobs then decide by themselves, which flatters `remote_decision`.
        "decision_worker_timeouts": (folder / "log").read_bytes().count(b"decides without it"),
    }


def _tell(news: str) -> None:
    print(news, file=sys.stderr, flush=True)


def _used(contender: Contender) -> dict[str, float]:
    return {part: cpu_ms(pid) for part, pid in contender.pids.items()}


async def _turn(contender: Contender, folder: Path, work: Work) -> Turn:
    jobs = [f"{SLOW if work.slow else 'j'}{secrets.token_hex(6)}" for _ in range(work.jobs)]
    waiting, seconds = iter(jobs), []

    async def caller() -> None:
        for job in waiting:
            began = time.perf_counter()
            await contender.run(job, work.steps)
            seconds.append(time.perf_counter() - began)

    before, began = _used(contender), time.perf_counter()
    await asyncio.wait_for(asyncio.gather(*(caller() for _ in range(work.at_once))), _TURN_SECONDS)
    rate = work.jobs / (time.perf_counter() - began)
    await asyncio.sleep(_SETTLE_SECONDS)  # The services finish their bookkeeping after they have answered.
    cost = {part: (used - before[part]) / (work.jobs * work.steps) for part, used in _used(contender).items()}
    _check_ledger(contender, folder, jobs, work.steps)
    for job in jobs[-_CHECKED_JOBS:]:
        await contender.check(job, work.steps)
    return Turn(cost, rate, 1000 * statistics.median(seconds))


def _check_ledger(contender: Contender, folder: Path, jobs: list[str], steps: int) -> None:
    """The tool's own ledger must show each call of each job once, in order."""
    made: dict[str, list[int]] = {job: [] for job in jobs}
    for job, number in map(str.split, (folder / LEDGER).read_text().splitlines()):
        made.get(job, []).append(int(number))
    for numbers in made.values():
        require(numbers == list(range(steps)), f"{contender.name} called its tool with {numbers}")


def _ratio(kind: str, ours: list[Turn], theirs: list[Turn]) -> float:
    """Each round gives a ratio, so a machine that slows down for a while slows both of its sides."""
    pairs = zip(ours, theirs, strict=True)
    ratios = (a.jobs_a_second / b.jobs_a_second if kind == "crowd" else a.total / b.total for a, b in pairs)
    return round(statistics.median(ratios), 3)


def _summary(turns: list[Turn]) -> dict[str, Any]:
    def median(values: list[float]) -> float:
        return round(statistics.median(values), 1)

    totals = [turn.total for turn in turns]
    return {
        "cpu_ms_a_step": median(totals),
        "cpu_ms_range": [round(min(totals), 1), round(max(totals), 1)],
        "cpu_ms_by_process": {
            part: median([turn.cpu_ms[part] for turn in turns]) for part in turns[0].cpu_ms
        },
        "job_ms": median([turn.job_ms for turn in turns]),
        "jobs_a_second": median([turn.jobs_a_second for turn in turns]),
    }
