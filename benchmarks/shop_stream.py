"""A mixed stream of shop jobs, three ways, judged from the shop's database.

The LLM is a script that knows each job's right calls, so it never errs. The approver approves unread.
"""

import json
import os
import re
import sqlite3
import statistics
import tempfile
from argparse import ArgumentParser, Namespace
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track
from ruamel.yaml import YAML

import twogear
from benchmarks import shop_cases
from benchmarks.shop_cases import Call, Case
from tests.support.scripted_llm import Move, ScriptedLLM, Seen, answer, calls
from twogear.engine.job.encoding import decode
from twogear.engine.job.records import Decided
from twogear.schemas.api import Job

TINY = "--dev --jobs 3"
SHOP = Path(__file__).parents[1] / "examples" / "shop"
_CASES = Path(__file__).parent / "cases"
_WAYS = ("llm_for_every_step", "playbooks_chosen_by_llm", "twogear")
_LOGGED_CALL = re.compile(r"^(\w+)\((\{.*?\})\) -> ", re.M)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dev", action="store_true", help="use the development set, which tuning may look at"
    )
    parser.add_argument("--jobs", type=int, help="only the first so many")
    parser.add_argument("--seed", type=int, default=0)


def _agent(way: str, llm_url: str) -> twogear.Agent:
    file = YAML(typ="safe").load(SHOP / "agent.yaml")
    file["system2"] = {"model": "scripted", "base_url": llm_url, "price": {"input": 1, "output": 4}}
    file["system1"]["sample"] = 0  # Else the count of LLM calls would differ from run to run.
    if way == "llm_for_every_step":
        file |= {"playbooks": None, "system1": {"mode": "off"}}
    elif way == "playbooks_chosen_by_llm":
        # System 1 still picks and answers inside a playbook, but is never sure enough to start one.
        file["system1"] = {"mode": "active", "sample": 0}
        file["policy"]["confidence_floor"] = {"low": 1.0, "medium": 1.0}
    return twogear.Agent(**file, folder=SHOP)


def _move(cases: dict[str, Case], seen: Seen) -> Move:
    """The playbook if one fits and has not been tried, then whichever right call has not been made."""
    case = cases[re.findall(r"buyer\d+@example\.com", seen.system)[0]]
    made: list[Call] = seen.made
    made += [(tool, json.loads(args)) for text in seen.results for tool, args in _LOGGED_CALL.findall(text)]
    if case.playbook and case.kind in seen.tools:
        if case.playbook not in made:
            return calls(case.playbook)
        if any(f"{case.kind} is done" in text for text in seen.results):
            return answer("Done.")
    done = {(tool, args.get("order_id")) for tool, args in made}
    left = [(tool, args) for tool, args in case.calls if (tool, args.get("order_id")) not in done]
    return calls(left[0]) if left else answer("Done.")


def _run(client: twogear.Client, case: Case) -> tuple[Job, int]:
    """The job, and how many approvals it took."""
    job, approvals = client.run(case.text, context={"email": case.email}), 0
    while job.pending and job.pending[0].kind == "approval":
        client.approve(job.pending[0].id)
        job, approvals = client.wait(job.id), approvals + 1
    return job, approvals


def _misanswered(case: Case, job: Job) -> bool:
    """The database cannot show a reply about the wrong thing."""
    if job.completed_by != "code":
        return False
    return case.playbook is None or (case.kind == "track_item" and case.order not in (job.output or ""))


def _one_way(way: str, file: Path, seed: int, jobs_wanted: int | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, closing(sqlite3.connect(Path(scratch, "shop.db"))) as db:
        Path(scratch).chmod(0o711)  # Under root, Postgres runs as another user.
        os.environ.update(TWOGEAR_HOME=f"{scratch}/home", SHOP_DB=f"{scratch}/shop.db")
        db.executescript((SHOP / "shop.sql").read_text(encoding="utf-8"))
        cases = shop_cases.load(file, db, seed)[:jobs_wanted]
        db.commit()
        with (
            ScriptedLLM(partial(_move, {case.email: case for case in cases})) as llm,
            twogear.Client(agent=_agent(way, llm.url)) as client,
            ThreadPoolExecutor(4) as callers,
        ):
            ended = [_run(client, cases[0])]  # Alone, since it starts the services.
            running = callers.map(partial(_run, client), cases[1:])
            ended += track(running, way, total=len(cases) - 1, console=Console(stderr=True))
            report, replay = client.report(), client.replay()
            jobs = [job for job, _ in ended]
            handed_on = Counter(
                _why_llm(client, job) for case, job in zip(cases, jobs, strict=True) if case.playbook
            )
        written = [shop_cases.writes_in(db, case.email) for case in cases]
    outcomes = list(zip(cases, jobs, written, strict=True))
    failed = [
        {"request": case.text, "status": job.status, "output": job.output}
        for case, job, writes in outcomes
        if job.status != "completed" or writes != case.writes or _misanswered(case, job)
    ]
    figures = {
        "llm_calls": len(llm.requests),
        "succeeded": len(cases) - len(failed),
        "wrong_writes": sum((writes - case.writes).total() for case, _, writes in outcomes),
        "jobs_without_llm": report.jobs_without_llm,
        "approvals": sum(approvals for _, approvals in ended),
        "failed": failed,
        "replay": {"decisions": replay.decisions, "changed": len(replay.changed), "skipped": replay.skipped},
    }
    if way == "twogear":
        figures["llm_calls_avoided_by_report"] = report.avoided.llm_calls
        figures["why_playbook_jobs_reached_the_llm"] = {why: n for why, n in handed_on.most_common() if why}
    return figures


def _why_llm(client: twogear.Client, job: Job) -> str | None:
    records = (decode(each.kind, each.data, each.content) for each in client.audit_show(job.id))
    decided = (record for record in records if isinstance(record, Decided) and record.source == "system2")
    return next((record.escalation_reason for record in decided), None)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z']+", re.sub(r"\{\w+\}|A-\d+", "", text).lower()))


def _closest_example(requests: list[str]) -> dict[str, float]:
    """For each request, the largest share of words that it has in common with any one example (Jaccard)."""
    examples = [_words(example.text) for example in twogear.Agent.load(SHOP).examples()]
    shares = [max(len(said & each) / len(said | each) for each in examples) for said in map(_words, requests)]
    return {"median": round(statistics.median(shares), 2), "highest": round(max(shares), 2)}


def measure(arguments: Namespace) -> dict[str, Any]:
    # The stream must reach no real installation that the shell is set up for.
    for name in ("TWOGEAR_URL", "TWOGEAR_API_KEY", "TWOGEAR_DATABASE_URL", "TWOGEAR_TEMPORAL_ADDRESS"):
        os.environ.pop(name, None)
    file = _CASES / ("shop_stream_dev.jsonl" if arguments.dev else "shop_stream.jsonl")
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    ways = {way: _one_way(way, file, arguments.seed, arguments.jobs) for way in _WAYS}
    first, last = ways["llm_for_every_step"], ways["twogear"]
    fewer = 1 - last["llm_calls"] / first["llm_calls"]
    return {
        "jobs": len(rows[: arguments.jobs]),
        "no_playbook_fits": sum(row["kind"] not in shop_cases.PLAYBOOKS for row in rows),
        "words_shared_with_closest_example": _closest_example([row["text"] for row in rows]),
        **ways,
        "fewer_llm_calls": round(fewer, 4),
        "passed": fewer > 0 and last["wrong_writes"] <= first["wrong_writes"],
    }
