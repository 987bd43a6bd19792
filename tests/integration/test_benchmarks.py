"""Each benchmark that needs no outside data or peer still runs, at the size that its `TINY` gives."""

import json
import os
from argparse import ArgumentParser
from importlib import import_module
from unittest.mock import patch

import pytest

from benchmarks.__main__ import BENCHMARKS
from tests.support.shortcuts import forked_cluster

ELSEWHERE = {"steps": "it needs its peers", "chaos": "test_chaos.py runs it"}


@pytest.mark.parametrize("name", sorted(BENCHMARKS.keys() - ELSEWHERE.keys()))
def test_it_runs_and_passes_its_own_checks(name, monkeypatch):
    forked_cluster(monkeypatch)
    module, parser = import_module(f"benchmarks.{name}"), ArgumentParser()
    parser.add_argument("--json", action="store_true")
    module.configure(parser)
    if any(action.required for action in parser._actions):
        assert "--data" in parser.format_usage()
        return
    with patch.dict(os.environ):
        figures = json.loads(json.dumps(module.measure(parser.parse_args(module.TINY.split()))))
    assert figures and figures.get("passed", True), str(figures)
