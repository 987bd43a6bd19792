"""Accuracy, calibration and coverage of first-step routing, through `Router.decide`."""

import json
import random
import statistics
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks import semantic_router_baseline
from benchmarks.arguments import reads
from twogear.learning.train.evaluation import figures_of, outcomes_of
from twogear.settings import read_settings
from twogear.system1.data.examples import Example, read_examples
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import Encoder, RememberingEncoder, load_encoder
from twogear.system1.tensors import pack, unpack
from twogear.system1.trained import TrainedModel

SETS = ("clinc150", "banking77", "metatool")
_SHARES = ("accuracy", "ece", "brier", "coverage", "error")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the sets")
    parser.add_argument(
        "--sets", nargs="+", default=SETS, help="folders of tools.json and train, val, test.jsonl"
    )
    parser.add_argument("--shots", nargs="+", default=["10", "all"], help="examples a tool: numbers, or all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--encoder", help="a model name, or a folder such as a bundle's encoder/")
    parser.add_argument("--split", choices=["test", "train"], default="test", help="train is for tuning")
    parser.add_argument("--no-baseline", action="store_true", help="leave semantic-router out")
    parser.add_argument("--vectors", type=Path, help="a folder that keeps vectors between runs")


def measure(arguments: Namespace) -> dict[str, Any]:
    encoder = load_encoder(arguments.encoder, read_settings().cache)
    return {name: _measure_set(encoder, name, arguments) for name in arguments.sets}


def sample(rows: list[Example], shots: int, seed: int) -> list[Example]:
    """So many rows of each tool, and of no tool."""
    seen: Counter[str | None] = Counter()
    kept = []
    for row in random.Random(seed).sample(rows, len(rows)):
        seen[row.tool] += 1
        if seen[row.tool] <= shots:
            kept.append(row)
    return kept


def _measure_set(plain: Encoder, name: str, arguments: Namespace) -> dict[str, Any]:
    tools = reads(json.loads((arguments.data / name / "tools.json").read_text(encoding="utf-8")))
    names = {tool.name for tool in tools}
    train, val, measured = (
        read_examples(arguments.data / name / f"{split}.jsonl", names)
        for split in ("train", "val", arguments.split)
    )
    if arguments.split == "train":  # Ten examples a tool leave most of these unseen.
        measured = random.Random(0).sample(measured, 3000)
    # The one fact about the measured rows that a fit is given.
    out_of_scope = round(statistics.mean(row.tool is None for row in measured), 2) or None
    kept = arguments.vectors and arguments.vectors / f"{name}-{plain.identity[:16]}.safetensors"
    encoder = RememberingEncoder(plain, unpack(kept.read_bytes())[0] if kept and kept.exists() else None)

    figures: dict[str, Any] = {"out_of_scope": out_of_scope}
    for shots in arguments.shots:
        # A fit has no randomness, so with all rows every seed gives the same model.
        samples = (
            [train] if shots == "all" else [sample(train, int(shots), s) for s in range(arguments.seeds)]
        )
        runs, baselines = [], []
        for examples in samples:
            data = TrainingSet(tools, examples, 0.05, out_of_scope, val)
            started = time.perf_counter()
            router = TrainedModel.fit(encoder, data).router(encoder, data)
            seconds = time.perf_counter() - started
            runs.append(figures_of(outcomes_of(router, measured)) | {"fit_seconds": seconds})
            print(name, shots, {key: runs[-1][key] for key in (*_SHARES, "not_routed")}, file=sys.stderr)
            if kept:
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.write_bytes(pack(encoder.stored(unread=True), {}))
            if not arguments.no_baseline:
                baselines.append(semantic_router_baseline.measure(encoder, data, val, measured))
        # Later fits find most of their vectors known.
        figures[shots] = _summary(runs) | {"first_fit_seconds": round(runs[0]["fit_seconds"], 1)}
        if baselines:
            figures[shots]["semantic_router"] = {
                way: _summary([run[way] for run in baselines]) for way in baselines[0]
            }
    return figures


def _summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Means in percent, and the worst seed's error."""
    values = {key: [run[key] for run in runs if run.get(key) is not None] for key in _SHARES}
    means = {key: round(100 * statistics.mean(found), 2) for key, found in values.items() if found}
    return means | {"worst_error": round(100 * max(values["error"], default=0), 2)}
