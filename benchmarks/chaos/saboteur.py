"""What goes wrong around the jobs: kills, frozen workers, LLM outages and deploys."""

import json
import os
import random
import signal
import threading
import time
from collections import Counter
from contextlib import suppress

import psutil

from benchmarks.chaos.agent import Conditions, agent_file, plan
from benchmarks.cluster import Cluster
from tests.support.scripted_llm import Move, Seen, failure

STRIKES = ("llm", "bank", "freeze", "worker", "postgres", "temporal", "api")


def draw_strikes(draw: random.Random, count: int, deploys: int) -> list[str]:
    strikes: list[str] = []
    while len(strikes) < count:
        strikes += draw.sample(STRIKES, len(STRIKES))
    strikes = strikes[:count]
    for number in range(deploys, 0, -1):
        strikes.insert(count * number // (deploys + 1), "deploy")
    return strikes


class FlakyLLM:
    def __init__(self) -> None:
        self._status, self._down_until = 503, 0.0
        self.refusals = 0

    def go_down(self, status: int, seconds: float) -> None:
        self._status, self._down_until = status, time.monotonic() + seconds

    def __call__(self, seen: Seen) -> Move:
        if time.monotonic() >= self._down_until:
            return plan(seen)
        self.refusals += 1
        return failure(self._status)


class Saboteur(threading.Thread):
    def __init__(
        self, cluster: Cluster, llm: FlakyLLM, conditions: Conditions, strikes: list[str], draw: random.Random
    ) -> None:
        super().__init__(daemon=True)
        self._cluster, self._llm, self._conditions, self._draw = cluster, llm, conditions, draw
        self._strikes, self._turns = strikes, threading.Semaphore(0)
        self._workers = [cluster.ready(worker) for worker in (cluster.start_worker(), cluster.start_worker())]
        self._is_called_off = False
        self.release = 0
        """That of every worker that is alive."""
        self.struck: Counter[str] = Counter()

    def allow_one(self) -> None:
        self._turns.release()

    def call_off(self) -> None:
        self._is_called_off = True
        self._turns.release()
        self.join()

    def run(self) -> None:
        for strike in self._strikes:
            self._turns.acquire()
            if self._is_called_off:
                return
            time.sleep(self._draw.uniform(0, 1))
            self._strike(strike, self._draw.randrange(2))
            self.struck[strike] += 1

    def _strike(self, strike: str, which: int) -> None:
        cluster = self._cluster
        if strike == "llm":
            self._llm.go_down(self._draw.choice((503, 429, 401)), self._conditions.late_seconds / 3)
        elif strike == "worker":
            self._replace(which)
        elif strike == "freeze":
            self._workers[which].send_signal(signal.SIGSTOP)
            time.sleep(self._conditions.freeze_seconds)
            self._workers[which].send_signal(signal.SIGCONT)
        elif strike == "deploy":
            file = agent_file(self._conditions, self.release + 1)
            (cluster.folder / "agent.yaml").write_text(json.dumps(file), encoding="utf-8")
            self._replace(0)
            self._replace(1)
            self.release += 1
        elif strike == "api":
            cluster.api.kill()
            cluster.api.wait()
            cluster.api = cluster.ready(cluster.start_api())
        elif strike == "bank":
            for server in psutil.Process(self._workers[which].pid).children():
                with suppress(psutil.NoSuchProcess):
                    server.kill()
        else:
            os.kill(cluster.services.pids()[strike], signal.SIGKILL)
            time.sleep(0.5)
            cluster.services.revive()

    def _replace(self, which: int) -> None:
        self._workers[which].kill()
        self._workers[which] = self._cluster.ready(self._cluster.start_worker())
