"""What a durable step costs in Twogear, beside pydantic-ai on Temporal and LangGraph on Postgres.

The contenders take turns on the same services, one job at a time. A turn's cost is the CPU time of all the
processes that work for the contender, so starting and ending a job are spread over its steps.
"""

import asyncio
import itertools
import random
import secrets
import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from temporalio.client import Client
from temporalio.service import RPCError

from benchmarks.contenders import CONTENDERS, Contender, Field, require, started
from benchmarks.cpu import cpu_ms
from benchmarks.peers.ledger import LEDGER

STEPS = 30
RATIOS = {
    "system1_step": ("twogear_write", "pydantic_ai_instant"),
    "system2_step": ("twogear_llm", "pydantic_ai_llm"),
    "read_step": ("twogear_read", "langgraph_agent"),
}
_OTHER_RATIOS = {
    "system1_step_over_the_floor": ("twogear_write", "bare_temporal"),
    "read_step_over_a_one_node_graph": ("twogear_read", "langgraph_one_node"),
}
_UNDER_LOAD = ("twogear_write", "twogear_read", "pydantic_ai_instant", "langgraph_agent")
_SETTLE_SECONDS = 0.25
_START_SECONDS = 15
_STALL_SECONDS = 90


@dataclass(frozen=True)
class Turn:
    cpu_ms: dict[str, float]
    """A step's, by process."""
    wall_ms: float
    gaps_ms: list[float]
    """From each call of the tool to the next."""
    workflow_id: str | None


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="only the ratios, from three short rounds")
    parser.add_argument("--only", choices=RATIOS, action="append", help="only this ratio; may be repeated")
    parser.add_argument("--rounds", type=int, help="turns for each contender (default 7)")
    parser.add_argument("--jobs", type=int, help="jobs in a turn (default 2)")
    parser.add_argument(
        "--concurrency", type=int, nargs="*", default=[1, 50, 500], help="jobs in flight, for jobs a second"
    )
    parser.add_argument("--load-steps", type=int, default=3, help="steps in a job, for jobs a second")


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
    brief = arguments.json or arguments.quick or arguments.only
    names = list(itertools.chain(*ratios.values()) if brief else CONTENDERS)
    rounds = arguments.rounds or (3 if arguments.quick else 7)
    jobs = arguments.jobs or (1 if arguments.quick else 2)
    turns: dict[str, list[Turn]] = {name: [] for name in names}
    async with started(folder, names) as field:
        _tell("Warming up")
        for contender in field.contenders.values():
            await _turn(contender, folder, 1, 8 if arguments.quick else STEPS)
        for number in range(rounds):
            # Temporal does some work late, in the next turn. Shuffling spreads that over all contenders.
            for name in random.Random(number).sample(names, len(names)):
                turns[name].append(await _turn(field.contenders[name], folder, jobs, STEPS))
            costs = ", ".join(f"{name} {_total(turns[name][-1]):.1f}" for name in names)
            _tell(f"Round {number + 1} of {rounds}, CPU ms a step: {costs}")
        each = {name: await _summary(field.temporal, turns[name]) for name in names}
        for name, summary in each.items():
            _tell(f"{name}: {summary}")
        figures: dict[str, Any] = {"ratios": _ratios(ratios, turns)}
        if brief:
            return figures
        return figures | {
            "other_ratios": _ratios(_OTHER_RATIOS, turns),
            "a_step": each,
            "idle_cpu_ms_a_second": await _idle(field.contenders["twogear_write"]),
            "jobs_a_second": await _under_load(field, folder, arguments.concurrency, arguments.load_steps),
        }


def _tell(news: str) -> None:
    print(news, file=sys.stderr, flush=True)


def _used(contender: Contender) -> dict[str, float]:
    return {part: cpu_ms(pid) for part, pid in contender.pids.items()}


def _total(turn: Turn) -> float:
    return sum(turn.cpu_ms.values())


def _new_jobs(count: int) -> list[str]:
    return [f"j{secrets.token_hex(6)}" for _ in range(count)]


async def _run(contender: Contender, job: str, steps: int) -> str | None:
    with suppress(TimeoutError):
        return await asyncio.wait_for(contender.run(job, steps), _START_SECONDS + 2 * steps)
    await contender.check(job, steps)  # It may be able to say why.
    raise TimeoutError(f"A job on {contender.name} did not end.")


async def _turn(contender: Contender, folder: Path, count: int, steps: int) -> Turn:
    jobs = _new_jobs(count)
    before, began = _used(contender), time.perf_counter()
    workflows = [await _run(contender, job, steps) for job in jobs]
    wall_ms = (time.perf_counter() - began) * 1000
    await asyncio.sleep(_SETTLE_SECONDS)  # The services finish their bookkeeping after they have answered.
    cost = {part: (used - before[part]) / (count * steps) for part, used in _used(contender).items()}
    gaps = _gaps_ms(contender, folder, jobs, steps)
    for job in jobs:
        await contender.check(job, steps)
    return Turn(cost, wall_ms / (count * steps), gaps, workflows[-1])


def _gaps_ms(contender: Contender, folder: Path, jobs: list[str], steps: int) -> list[float]:
    """Read from the tool's own ledger, which must show each call of each job once, in order."""
    made: dict[str, list[tuple[int, float]]] = {job: [] for job in jobs}
    for job, number, at in map(str.split, (folder / LEDGER).read_text().splitlines()):
        if job in made:
            made[job].append((int(number), float(at)))
    for calls in made.values():
        numbers = [number for number, _ in calls]
        require(numbers == list(range(steps)), f"{contender.name} called its tool with {numbers}")
    return [(b[1] - a[1]) * 1000 for calls in made.values() for a, b in itertools.pairwise(calls)]


def _ratios(pairs: dict[str, tuple[str, str]], turns: dict[str, list[Turn]]) -> dict[str, float]:
    """Each round gives a ratio, so a machine that slows down for a while slows both of its sides."""
    return {
        name: round(
            statistics.median(_total(a) / _total(b) for a, b in zip(turns[ours], turns[peer], strict=True)), 3
        )
        for name, (ours, peer) in pairs.items()
    }


async def _summary(temporal: Client, turns: list[Turn]) -> dict[str, Any]:
    totals = [_total(turn) for turn in turns]
    gaps = statistics.quantiles([gap for turn in turns for gap in turn.gaps_ms], n=100, method="inclusive")
    summary = {
        "cpu_ms": round(statistics.median(totals), 1),
        "cpu_ms_range": [round(min(totals), 1), round(max(totals), 1)],
        "cpu_ms_by_process": {
            part: round(statistics.median(turn.cpu_ms[part] for turn in turns), 1) for part in turns[0].cpu_ms
        },
        "wall_ms": round(statistics.median(turn.wall_ms for turn in turns), 1),
        "p50_ms": round(gaps[49], 1),
        "p99_ms": round(gaps[98], 1),
    }
    if workflow_id := turns[-1].workflow_id:
        sizes = await _event_sizes(temporal, workflow_id)
        summary["history_events"] = round(len(sizes) / STEPS, 1)
        summary["history_kb"] = round(sum(sizes) / STEPS / 1000, 1)
    return summary


async def _event_sizes(temporal: Client, workflow_id: str) -> list[int]:
    """Of every run, since a job may have continued as new."""
    sizes: list[int] = []
    run_id = None
    while run_id != "":
        events = (await temporal.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()).events
        sizes += [event.ByteSize() for event in events]
        run_id = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return sizes


async def _idle(contender: Contender, seconds: int = 10) -> dict[str, float]:
    """What the processes use with no job to run. It is not subtracted from any figure."""
    await asyncio.sleep(seconds)
    before = _used(contender)
    await asyncio.sleep(seconds)
    return {part: round((used - before[part]) / seconds, 1) for part, used in _used(contender).items()}


async def _under_load(field: Field, folder: Path, levels: list[int], steps: int) -> dict[str, Any]:
    rates: dict[str, dict[int, float | str]] = {name: {} for name in _UNDER_LOAD}
    for level, name in itertools.product(levels, _UNDER_LOAD):
        try:
            rates[name][level] = await _jobs_a_second(field.contenders[name], folder, level, steps)
        except RPCError as error:  # The development server may give up. The other figures still stand.
            rates[name][level] = f"not measured: {error}"
        _tell(f"{name}, {level} at once: {rates[name][level]} jobs a second")
    return {"steps_in_a_job": steps, **rates}


async def _jobs_a_second(contender: Contender, folder: Path, level: int, steps: int) -> float:
    jobs = _new_jobs(max(level, min(20 * level, 100)))
    waiting = iter(jobs)

    async def caller() -> None:
        for job in waiting:
            await contender.run(job, steps)

    began = time.perf_counter()
    callers, noted = asyncio.gather(*(caller() for _ in range(level))), -1
    while not (await asyncio.wait([callers], timeout=_STALL_SECONDS))[0]:
        before, noted = noted, (folder / LEDGER).stat().st_size
        require(noted > before, f"{contender.name} has stalled with {level} jobs at once")
    await callers
    seconds = time.perf_counter() - began
    _gaps_ms(contender, folder, jobs, steps)
    return round(len(jobs) / seconds, 1)
