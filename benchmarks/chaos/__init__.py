"""Payments through an unreliable bank, while processes are killed, frozen and redeployed and the LLM goes down.

The bank's own ledger is the judge. The seed fixes the jobs, the bank's behaviour and the order of the strikes;
what each strike interrupts still depends on timing.
"""

import json
import random
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import twogear
from benchmarks.chaos import bank
from benchmarks.chaos.agent import Conditions, agent_file
from benchmarks.chaos.judge import FAULTS, faults_of
from benchmarks.chaos.office import Office, Webhook
from benchmarks.chaos.orders import BLOCKED_RULE, Order, draw_orders
from benchmarks.chaos.saboteur import FlakyLLM, Saboteur, draw_strikes
from benchmarks.cluster import Cluster
from tests.support.scripted_llm import ScriptedLLM
from twogear.schemas.api import Job


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strikes", type=int, default=70, help="kills, freezes and LLM outages")
    parser.add_argument("--deploys", type=int, default=3, choices=(1, 2, 3))
    parser.add_argument("--late", type=float, default=60, help="seconds that the bank may take to commit")
    parser.add_argument("--freeze", type=float, default=20, help="seconds that a worker stays frozen")
    parser.add_argument("--at-once", type=int, default=120, help="orders that are open at a time")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the log and the databases")


def _run(orders: list[Order], office: Office, saboteur: Saboteur, strikes: int, options: Namespace) -> None:
    """Strikes keep pace with the orders, so that they are spread over the run on a machine of any speed."""
    started, allowed, moved_at, ended = 0, 0, time.monotonic(), 0
    lost_after = 120 + 6 * (options.late + options.freeze)
    while (started < len(orders) or office.open) and time.monotonic() < moved_at + lost_after:
        struck = saboteur.struck.total()
        ahead = len(orders) * (struck + 2) // (strikes + 1)
        room = options.at_once - len(office.open) + len(office.awaiting_deploy)
        for order in orders[started : min(ahead, started + max(room, 0))]:
            office.start(order)
            started += 1
        while allowed < min(strikes, started * (strikes + 1) // len(orders)):
            saboteur.allow_one()
            allowed += 1
        office.work(saboteur.release, is_last_release=saboteur.release == options.deploys)
        if (now_ended := started - len(office.open)) > ended:
            if now_ended // 50 > ended // 50:
                print(f"{now_ended} jobs, {struck} strikes", file=sys.stderr)
            moved_at, ended = time.monotonic(), now_ended
        time.sleep(0.5)
    if not office.open:
        saboteur.join(lost_after)


def measure(options: Namespace) -> dict[str, Any]:
    draw, began = random.Random(options.seed), time.monotonic()
    orders = draw_orders(draw, options.jobs, options.deploys)
    strikes = draw_strikes(draw, options.strikes, options.deploys)
    with ExitStack() as held:
        folder = options.keep or Path(held.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=options.keep is None)
        script, webhook = FlakyLLM(), held.enter_context(Webhook())
        held.callback(webhook.shutdown)
        llm = held.enter_context(ScriptedLLM(script))
        ledger = bank.Ledger(path := folder.absolute() / "ledger.db")
        conditions = Conditions(path, options.seed, options.late, options.freeze, llm.url, webhook.url)
        cluster = held.enter_context(Cluster(folder, agent_file(conditions, 0)))
        program = held.enter_context(cluster.client())
        person = held.enter_context(twogear.Client(cluster.url, cluster.key_for("person", "operator")))
        saboteur = Saboteur(cluster, script, conditions, strikes, draw)
        (folder / "block.json").write_text(json.dumps({"rules": [BLOCKED_RULE]}), encoding="utf-8")
        person.policy_apply(folder / "block.json")
        office = Office(program, person, webhook, conditions)
        saboteur.start()
        try:
            _run(orders, office, saboteur, len(strikes), options)
        finally:
            saboteur.call_off()
        verification = program.audit_verify()
        jobs = {job.id: job for job in _all_jobs(program)}
        found = [
            (order.id, fault)
            for order in orders
            if order.id in jobs
            for fault in faults_of(order, jobs[order.id], ledger, office.approvals)
        ]
        transfers = [each for order in orders for part in order.references for each in ledger.received(part)]
    faults = dict.fromkeys(FAULTS, 0) | Counter(fault for _, fault in found)
    faults["lost_jobs"] = sum(order.id in office.open or order.id not in jobs for order in orders)
    faults["chains_not_verified"] = len(jobs) - (verification.jobs if verification.ok else 0)
    return {
        "jobs": len(orders),
        "child_jobs": sum(job.parent is not None for job in jobs.values()),
        "transfers": dict(Counter(each.fate for each in transfers)),
        "strikes": dict(saboteur.struck),
        "llm_refusals": script.refusals,
        "office": dict(office.actions),
        **faults,
        "first_faults": found[:20],
        "seconds": round(time.monotonic() - began),
        "passed": not any(faults.values()) and saboteur.struck.total() == len(strikes),
    }


def _all_jobs(client: twogear.Client) -> list[Job]:
    jobs = page = client.jobs()
    while page:
        jobs = jobs + (page := client.jobs(before=page[-1].id))
    return jobs
