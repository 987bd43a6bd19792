"""A whole decision on the CPU, beside the same encoder's bare forward pass in eager torch."""

import asyncio
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.callers import decisions_a_second, one_at_a_time
from benchmarks.environments import python_with, source_at
from benchmarks.routing import sample
from benchmarks.stages import stages_ms
from twogear.engine.errors import ConfigError
from twogear.engine.spec.catalog import Tool
from twogear.serving.batcher import Batcher
from twogear.settings import read_settings
from twogear.system1.data.examples import Example, read_examples
from twogear.system1.data.toolsfile import entry_of, read_tools, tools_from
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.interface import GPU_BATCH, cores
from twogear.system1.encoder.model import Encoder, RememberingEncoder, load_encoder
from twogear.system1.router import Router
from twogear.system1.trained import TrainedModel

_PEERS = ("torch==2.13.0", "transformers==5.27.1", "semantic-router==1.1.1")
_CALLERS, _TORCH_BATCH = 64, 32
_LONE_REQUESTS, _CROWD_REQUESTS = 48, 192
_CATALOGS = (100, 1000)
_PARTS = ("peers", "overhead", "growth")
_READ = {"risk": "low", "effect": "read"}
"""Every tool is one, so that a decision goes through every stage."""
_FIRST_RELEASE = "02e081c"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the sets")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    parser.add_argument(
        "--only", choices=_PARTS, nargs="+", help="by default all; with --json, all but growth"
    )
    parser.add_argument("--shots", type=int, default=10, help="the most examples that a tool has")


def measure(arguments: Namespace) -> dict[str, Any]:
    encoder = load_encoder(None, read_settings().cache)
    folder = arguments.data / "banking77"
    tools, examples = _taught(folder, arguments.shots)
    val, test = (read_examples(folder / f"{split}.jsonl", _names(tools)) for split in ("val", "test"))
    lessons = TrainingSet(tools, examples, calibration=val)
    texts = itertools.cycle(row.text for row in random.Random(0).sample(test, len(test)))
    router = _router(encoder, lessons)
    parts = arguments.only or (["peers", "overhead"] if arguments.json else _PARTS)
    found = []
    if "peers" in parts:
        with _peer(examples) as peer:
            found.append(asyncio.run(_contest(router, peer, texts, arguments)))
    if "overhead" in parts:
        found.append(_overhead(router, lessons, texts, arguments.rounds))
    if "growth" in parts:
        grown = [_router(encoder, each) for each in _catalogs(lessons, arguments)]
        found.append(asyncio.run(_growth(grown, texts, arguments.rounds)))
    figures = {"ratios": {name: ratio for part in found for name, ratio in part.pop("ratios").items()}}
    machine = {"cores": cores(), "load_average": round(os.getloadavg()[0], 1)}
    return figures | {name: value for part in (*found, machine) for name, value in part.items()}


def _overhead(router: Router, lessons: TrainingSet, texts: Iterator[str], rounds: int) -> dict[str, Any]:
    """The CPU time of all but the encoder's pass: in batches today, and for a lone decision in release 0.1."""
    try:
        source = source_at(_FIRST_RELEASE)
    except ConfigError as error:
        return {"ratios": {}, "overhead_ms": f"not measured: {error}"}
    given = {
        "tools": [entry_of(tool) for tool in lessons.tools],
        "examples": [(row.text, row.tool) for row in lessons.examples],
        "calibration": [(row.text, row.tool) for row in lessons.calibration],
    }
    command = [sys.executable, "-P", str(Path(__file__).parent / "peers" / "first_release.py")]
    environment = os.environ | {"PYTHONPATH": str(source)}
    turns: defaultdict[str, list[float]] = defaultdict(list)
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=source, env=environment
    ) as old:
        assert old.stdin and old.stdout
        print(json.dumps(given), file=old.stdin, flush=True)
        for _ in range(rounds + 1):
            batch = list(itertools.islice(texts, GPU_BATCH))
            print(json.dumps(batch), file=old.stdin, flush=True)
            turns["lone_in_0.1"].append(float(old.stdout.readline()))
            for name, size in (("batched", GPU_BATCH), ("lone", 1)):
                turns[name].append(stages_ms(router, batch, size, time.thread_time, detail=False)["the_rest"])
    return {
        "ratios": {"decision_overhead": _ratio(turns["batched"][1:], turns["lone_in_0.1"][1:])},
        "overhead_ms": {name: round(statistics.median(own[1:]), 3) for name, own in turns.items()},
        "stages_ms": stages_ms(
            router, list(itertools.islice(texts, _CROWD_REQUESTS)), GPU_BATCH, time.thread_time
        ),
    }


class _Peer:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdin and process.stdout
        self.requests, self._answers = process.stdin, process.stdout

    def seconds(self, peer: str, texts: list[str], batch: int) -> list[float]:
        """With one thread or with all, whichever is faster: on a busy machine its threads wait for each other."""
        turns = []
        for threads in {1, cores()}:
            request = {"peer": peer, "texts": texts, "batch": batch, "threads": threads}
            print(json.dumps(request), file=self.requests, flush=True)
            if not (line := self._answers.readline()):
                raise RuntimeError("The peers' process has stopped. See its error above.")
            turns.append(json.loads(line))
        return list(min(turns, key=statistics.median if batch == 1 else sum))


@contextmanager
def _peer(examples: list[Example]) -> Iterator[_Peer]:
    routes = defaultdict(list)
    for example in examples:
        routes[example.tool].append(example.text)
    command = [python_with("decisions", _PEERS), Path("-I"), Path(__file__).parent / "peers" / "encoders.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        peer = _Peer(process)
        print(json.dumps(routes), file=peer.requests, flush=True)
        yield peer


async def _contest(router: Router, peer: _Peer, texts: Iterator[str], arguments: Namespace) -> dict[str, Any]:
    batcher = Batcher()
    others = ["torch"] if arguments.json else ["torch", "semantic_router"]
    seconds: defaultdict[str, list[list[float]]] = defaultdict(list)
    rates: defaultdict[str, list[float]] = defaultdict(list)
    for turn in range(arguments.rounds + 1):
        print(f"Round {turn}" if turn else "Warming up", file=sys.stderr)
        lone, crowd = (list(itertools.islice(texts, count)) for count in (_LONE_REQUESTS, _CROWD_REQUESTS))
        seconds["twogear"].append(await one_at_a_time(batcher, router, lone))
        for name in others:
            seconds[name].append(peer.seconds(name, lone, 1))
        rates["twogear"].append(await decisions_a_second(batcher, router, crowd, _CALLERS))
        rates["torch"].append(len(crowd) / sum(peer.seconds("torch", crowd, _TORCH_BATCH)))
        if not turn:
            seconds.clear()
            rates.clear()
    medians = ([statistics.median(turn) for turn in seconds[name]] for name in ("twogear", "torch"))
    return {
        "ratios": {
            "decision_latency": _ratio(*medians),
            "decision_throughput": _ratio(rates["twogear"], rates["torch"]),
        },
        "latency_ms": {name: _percentiles(turns) for name, turns in seconds.items()},
        "a_second": {name: round(statistics.median(turns)) for name, turns in rates.items()},
    }


async def _growth(routers: list[Router], texts: Iterator[str], rounds: int) -> dict[str, Any]:
    batcher, turns, cpu = Batcher(), [], []
    for _ in range(rounds + 1):
        lone, turn, used = list(itertools.islice(texts, _LONE_REQUESTS)), [], []
        for router in routers:
            began = time.process_time()  # Of every thread, so that a library's spinning ones count.
            turn.append(await one_at_a_time(batcher, router, lone))
            used.append(time.process_time() - began)
        turns.append(turn)
        cpu.append(used)
    few, many = zip(*turns[1:], strict=True)
    ratios = {
        "tenfold_tools": _ratio(*([statistics.median(turn) for turn in side] for side in (many, few))),
        "tenfold_tools_cpu": _ratio([used[1] for used in cpu[1:]], [used[0] for used in cpu[1:]]),
    }
    times = {str(size): _percentiles(list(side)) for size, side in zip(_CATALOGS, (few, many), strict=True)}
    lone = list(itertools.islice(texts, _LONE_REQUESTS))
    stages = {str(len(router.tools)): stages_ms(router, lone, 1, time.thread_time) for router in routers}
    return {"ratios": ratios, "latency_ms_by_tools": times, "stages_ms_by_tools": stages}


def _ratio(ours: list[float], theirs: list[float]) -> float:
    """Each round gives a ratio, so a machine that slows down for a while slows both of its sides."""
    return round(statistics.median(a / b for a, b in zip(ours, theirs, strict=True)), 3)


def _percentiles(turns: list[list[float]]) -> dict[str, float]:
    return {f"p{rank}": round(1000 * float(np.percentile(turns, rank)), 2) for rank in (50, 99)}


def _router(encoder: Encoder, lessons: TrainingSet) -> Router:
    print(f"Fitting {len(lessons.tools)} tools, {len(lessons.examples)} examples", file=sys.stderr)
    return TrainedModel.cached(RememberingEncoder(encoder), lessons, read_settings().cache).router(
        encoder, lessons
    )


def _names(tools: list[Tool]) -> set[str]:
    return {tool.name for tool in tools}


def _taught(folder: Path, shots: int) -> tuple[list[Tool], list[Example]]:
    entries = [entry_of(tool) | _READ for tool in read_tools(folder / "tools.json")]
    tools = tools_from(entries, folder.name)
    return tools, sample(read_examples(folder / "train.jsonl", _names(tools)), shots, 0)


def _catalogs(base: TrainingSet, arguments: Namespace) -> Iterator[TrainingSet]:
    """BANKING77's tools among others from CLINC150, MetaTool and BFCL, each with the examples that it has."""
    others: dict[str, Tool] = {}
    examples: list[Example] = []
    for name in ("clinc150", "metatool"):
        tools, rows = _taught(arguments.data / name, arguments.shots)
        new = _names(tools) - _names([*base.tools, *others.values()])
        others |= {tool.name: tool for tool in tools if tool.name in new}
        examples += [row for row in rows if row.tool in new]
    own = _names(list(base.tools))
    for name in ("bfcl_simple", "bfcl_multiple", "bfcl_irrelevance"):
        for row in map(json.loads, (arguments.data / name / "test.jsonl").read_bytes().splitlines()):
            for entry in row["tools"]:
                if len(own) + len(others) < _CATALOGS[-1] and entry["name"] not in own | others.keys():
                    others[entry["name"]] = tools_from([entry | _READ], name)[0]
                    examples += [Example(row["text"], row["tool"])] if row["tool"] == entry["name"] else []
    if len(own) + len(others) < _CATALOGS[-1]:
        raise ConfigError(f"The sets in {arguments.data} have too few tools. Give the whole sets.")
    for size in _CATALOGS:
        added = random.Random(0).sample(list(others.values()), size - len(own))
        names = _names(added)
        rows = [*base.examples, *(row for row in examples if row.tool in names)]
        yield TrainingSet([*base.tools, *added], rows, calibration=base.calibration)
