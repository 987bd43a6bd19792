"""semantic-router on the same encoder and examples, calibrated by its own `fit` and held to the same bound."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from twogear.learning.train.evaluation import Outcome, figures_of
from twogear.settings import read_settings
from twogear.system1.compiler import example_text
from twogear.system1.data.examples import Example
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import Encoder
from twogear.system1.heads.threshold import Traffic, lowest_threshold
from twogear.system1.train import describe

_RELEASE = "semantic-router==1.1.1"
_AGGREGATIONS = ("mean", "sum")
"""Its default, and a vote among the nearest examples."""


def measure(
    encoder: Encoder, data: TrainingSet, val: list[Example], measured: list[Example]
) -> dict[str, Any]:
    routes = {tool.name: [describe(tool)] for tool in data.tools}
    for example in data.examples:
        if example.tool is not None:
            routes[example.tool].append(example_text(example))
    asked = {"val": [example_text(row) for row in val], "measured": [example_text(row) for row in measured]}
    texts = sorted({text for group in (*routes.values(), *asked.values()) for text in group})
    job = {
        "routes": routes,
        "texts": texts,
        "val_labels": [row.tool for row in val],
        "aggregations": _AGGREGATIONS,
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "job.json").write_text(json.dumps(job | asked), encoding="utf-8")
        np.save(folder / "vectors.npy", encoder.encode(texts))
        runner = Path(__file__).with_name("semantic_router_runner.py")
        subprocess.run([_python(), "-I", runner, folder], check=True, stdout=sys.stderr)
        answers = json.loads((folder / "answers.json").read_text(encoding="utf-8"))

    figures = {}
    for aggregation, answered in answers.items():
        threshold = _threshold(data, val, [answered[text] for text in asked["val"]])
        outcomes = []
        for row, (name, confidence) in zip(measured, map(answered.get, asked["measured"]), strict=True):
            routed = name if confidence >= threshold else None
            outcomes.append(Outcome(row.tool, name, confidence, routed, "low_confidence", routed != row.tool))
        figures[aggregation] = figures_of(outcomes)
    return figures


def _threshold(data: TrainingSet, val: list[Example], answers: list[tuple[str | None, float]]) -> float:
    confidence = np.array([confidence for _, confidence in answers])
    right = np.array([row.tool == name for row, (name, _) in zip(val, answers, strict=True)])
    in_scope = np.array([row.tool is not None for row in val])
    traffic = Traffic(data.out_of_scope or 0, int(in_scope.sum()), int((~in_scope).sum()))
    reweighted = (traffic, in_scope) if data.out_of_scope else None
    return lowest_threshold(confidence, right, data.max_error, reweighted=reweighted) or np.inf


def _python() -> Path:
    """Of an environment that holds semantic-router, whose requirements must not mix with ours."""
    home = read_settings().cache / "benchmarks" / _RELEASE.replace("==", "-")
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run(
            [home / "bin/python", "-m", "pip", "install", "-q", _RELEASE], check=True, stdout=sys.stderr
        )
        (home / "installed").touch()
    return home / "bin/python"
