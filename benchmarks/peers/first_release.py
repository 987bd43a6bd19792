# mypy: ignore-errors
"""Lone decisions of release 0.1, whose modules these are. Each line of input asks what some texts cost."""

import json
import sys
import time
from pathlib import Path

from twogear.engine.contracts import AgentState
from twogear.system1.examples import Example
from twogear.system1.fitted import Fitted
from twogear.system1.lessons import Lessons
from twogear.system1.toolsfile import tools_from
from twogear.system1.vectors import RememberingEncoder

from twogear.settings import read_settings
from twogear.system1.encoder import load_encoder


def main() -> None:
    given, encoder = json.loads(sys.stdin.readline()), load_encoder(None, read_settings().cache)
    examples, calibration = ([Example(*row) for row in given[part]] for part in ("examples", "calibration"))
    lessons = Lessons(tools_from(given["tools"], "tools"), examples, calibration=calibration)
    router = Fitted.cached(RememberingEncoder(encoder), lessons, Path.cwd()).router(encoder, lessons)
    pooled, in_encoder = encoder._backend.pooled, []

    def timed(texts):
        began = time.thread_time()
        vectors = pooled(texts)
        in_encoder.append(time.thread_time() - began)
        return vectors

    encoder._backend.pooled = timed
    for texts in map(json.loads, sys.stdin):
        states = [AgentState(objective=text) for text in texts]
        in_encoder.clear()
        began = time.thread_time()
        for state in states:
            router.decide(state, audit_id="", policy_version="")
        print(1000 * (time.thread_time() - began - sum(in_encoder)) / len(texts), flush=True)


if __name__ == "__main__":
    main()
