"""How much of a stream of requests System 1 takes over from the planner, with no examples and no person."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import stream_plot
from benchmarks.environments import python_with
from benchmarks.stream_tenant import Tenant
from twogear.engine.spec.catalog import Tool
from twogear.engine.spec.system1 import System1Spec
from twogear.settings import read_settings
from twogear.system1.compiler import example_text
from twogear.system1.data.examples import Example, read_examples
from twogear.system1.data.toolsfile import tools_from
from twogear.system1.encoder.model import RememberingEncoder, load_encoder
from twogear.system1.tensors import pack, unpack

_LOOK_EVERY = 25
"""Requests between two looks of the worker."""
_POINTS = 20
_SHIFTED_TOOLS = 5
_TRACER = ["tracer-llm==0.3.3", "numpy==2.0.2", "scikit-learn==1.9.1"]
_TRACER_REFITS = (0.05, 0.1, 0.2, 0.35, 0.55, 0.75, 1.0)
_TRACER_MODELS = ("logreg_c1", "logreg_c10", "sgd_log", "mlp_1h", "mlp_2h", "dt", "rf", "et", "gbt")
_NO_TOOL = "(none)"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the sets")
    parser.add_argument("--sets", nargs="+", default=["banking77", "clinc150"])
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--split", choices=["test", "val"], default="test", help="mixed with train; val is for tuning"
    )
    parser.add_argument("--max-error", type=float, default=0.05)
    parser.add_argument(
        "--planner-error", type=float, default=0.0, help="how often it picks a tool at random"
    )
    parser.add_argument(
        "--shift",
        choices=["meaning", "topics"],
        help="halfway, five tools' requests go to other tools, or five topics appear that no tool fits",
    )
    parser.add_argument(
        "--tracer", nargs="*", choices=_TRACER_MODELS, help="run TRACER instead, with these models"
    )
    parser.add_argument("--encoder", help="in place of the default, as `system1.encoder` names it")
    parser.add_argument("--vectors", type=Path, help="a folder that keeps vectors between runs")
    parser.add_argument("--plot", type=Path, help="an SVG file for System 1's share over the stream")


@dataclass(frozen=True)
class Stream:
    tools: list[Tool]
    truth: list[Example]
    planned: list[Example]
    shifted: frozenset[int]
    """The requests whose right answer the first half gave no sign of."""


def stream_of(name: str, seed: int, arguments: Namespace) -> Stream:
    folder, chance = arguments.data / name, random.Random(f"{arguments.split}:{seed}")
    entries = json.loads((folder / "tools.json").read_text(encoding="utf-8"))
    tools = tools_from([entry | {"risk": "low", "effect": "read"} for entry in entries], name)
    names = [tool.name for tool in tools]
    rows = [
        row for split in ("train", arguments.split) for row in read_examples(folder / f"{split}.jsonl", names)
    ]
    chance.shuffle(rows)
    half, shifted = arguments.requests // 2, set()
    affected = chance.sample(names, _SHIFTED_TOOLS) if arguments.shift else []
    if arguments.shift == "topics":
        early = [index for index, row in enumerate(rows) if row.tool not in affected][:half]
        rows = [*(rows[index] for index in early), *rows[early[-1] + 1 :]]
        tools = [tool for tool in tools if tool.name not in affected]
    truth = [replace(row, args=row.args or {}) if row.tool else row for row in rows[: arguments.requests]]
    successor = dict(zip(affected, [*affected[1:], *affected[:1]], strict=True))
    for index, row in enumerate(truth[half:], half):
        if row.tool in successor:
            shifted.add(index)
            now = successor[row.tool] if arguments.shift == "meaning" else None
            truth[index] = replace(row, tool=now, args={} if now else None)

    def plan(row: Example) -> Example:
        if chance.random() >= arguments.planner_error:
            return row
        return replace(
            row, tool=chance.choice([tool.name for tool in tools if tool.name != row.tool]), args={}
        )

    return Stream(tools, truth, list(map(plan, truth)), frozenset(shifted))


def figures_of(right: Sequence[bool | None]) -> dict[str, Any]:
    """Takes, for each request, whether the call was right. None: the planner took it."""

    def of(part: Sequence[bool | None]) -> tuple[float, float]:
        taken = len(part) - part.count(None)
        return round(taken / len(part), 4), round(part.count(False) / max(taken, 1), 4)

    step = max(len(right) // _POINTS, 1)
    names = ("taken", "wrong", "last_quarter_taken", "last_quarter_wrong")
    return dict(zip(names, (*of(right), *of(right[-(len(right) // 4) :])), strict=True)) | {
        "first_taken_at": next((index + 1 for index, each in enumerate(right) if each is not None), None),
        "curve": [of(right[start : start + step])[0] for start in range(0, len(right), step)],
    }


def _twogear(encoder: RememberingEncoder, stream: Stream, seed: int, max_error: float) -> dict[str, Any]:
    tenant = Tenant(encoder, stream.tools, System1Spec(max_error=max_error, promote="auto"), seed)
    right: list[bool | None] = []
    wrong_tools: Counter[str] = Counter()
    withdrawn: dict[str, int] = {}
    for start in range(0, len(stream.truth), _LOOK_EVERY):
        calls = tenant.serve(stream.planned[start : start + _LOOK_EVERY])
        for index, call in enumerate(calls, start):
            right.append(tenant.is_right(call, stream.truth[index]) if call else None)
            if call and not right[-1] and index in stream.shifted:
                wrong_tools[call.tool] += 1
        for tool in tenant.assurance.withdrawn:
            withdrawn.setdefault(tool, len(right))
    figures = figures_of(right) | {"trainings": tenant.trainings, "promotions": tenant.promotions}
    figures |= {"certificate": tenant.assurance.certificate, "withdrawn_at": withdrawn}
    figures |= {"new_topics_noticed_at": tenant.shifts}
    if stream.shifted:
        figures |= {"shifted_requests": len(stream.shifted), "wrong_calls_on_them": wrong_tools.total()}
        figures |= {"wrong_calls_by_tool": dict(wrong_tools.most_common())}
    return figures


def _tracer(
    encoder: RememberingEncoder, stream: Stream, models: Sequence[str], max_error: float
) -> dict[str, Any]:
    texts = [example_text(row) for row in stream.truth]
    given = {
        "texts": texts,
        "teacher": [row.tool or _NO_TOOL for row in stream.planned],
        "target": 1 - max_error,
        "refits": [round(share * len(texts)) for share in _TRACER_REFITS],
        "skip": [name for name in _TRACER_MODELS if models and name not in models],
    }
    runner = Path(__file__).parent / "peers" / "tracer_stream.py"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stream.json").write_text(json.dumps(given), encoding="utf-8")
        np.save(Path(folder, "vectors.npy"), encoder.encode(texts))
        command = [str(python_with("tracer", _TRACER)), "-I", str(runner), folder]
        answers = json.loads(
            subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
        )
    # A request that no tool fits needs the planner's answer, whoever recognises it.
    pairs = zip(answers, stream.truth, strict=True)
    return figures_of([None if answer in (None, _NO_TOOL) else answer == row.tool for answer, row in pairs])


def _measure_set(name: str, arguments: Namespace) -> dict[str, Any]:
    plain = load_encoder(arguments.encoder, read_settings().cache)
    kept = arguments.vectors and arguments.vectors / f"{name}-{plain.identity[:16]}.safetensors"
    encoder = RememberingEncoder(plain, unpack(kept.read_bytes())[0] if kept and kept.exists() else None)
    runs = []
    for seed in arguments.seeds:
        stream = stream_of(name, seed, arguments)
        encoder.layers([example_text(row) for row in stream.truth])
        began = time.process_time()
        if arguments.tracer is None:
            runs.append(_twogear(encoder, stream, seed, arguments.max_error))
        else:
            runs.append(_tracer(encoder, stream, arguments.tracer, arguments.max_error))
        print(
            f"{name}, seed {seed}: {time.process_time() - began:.0f} CPU s, {json.dumps(runs[-1])}",
            file=sys.stderr,
        )
        if kept:
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_bytes(pack(encoder.stored(unread=True), {}))
    means = {
        key: round(statistics.mean(run[key] for run in runs), 4)
        for key in ("taken", "wrong", "last_quarter_taken", "last_quarter_wrong")
    }
    return means | {"curve": np.mean([run["curve"] for run in runs], axis=0).round(4).tolist(), "runs": runs}


def measure(arguments: Namespace) -> dict[str, Any]:
    figures = {name: _measure_set(name, arguments) for name in arguments.sets}
    if arguments.plot:
        curves = {name: each["curve"] for name, each in figures.items()}
        arguments.plot.write_text(stream_plot.draw(curves, arguments.requests), encoding="utf-8")
    return figures
