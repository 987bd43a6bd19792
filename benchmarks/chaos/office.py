"""The people and programs around the jobs: they start them, send events, answer the inbox and retry."""

import json
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import twogear
from benchmarks.chaos import bank
from benchmarks.chaos.agent import Conditions
from benchmarks.chaos.orders import Order
from twogear.engine.errors import Conflict, Unavailable
from twogear.schemas.api import Item


class Webhook(ThreadingHTTPServer):
    """The office learns of a job's end only from here, so an announcement that is lost shows as a lost job."""

    request_queue_size = 128

    def __init__(self) -> None:
        endings = self.endings = queue.SimpleQueue[dict[str, Any]]()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                with suppress(ConnectionError, ValueError):  # Its sender may be killed at any moment.
                    event = json.loads(self.rfile.read(int(self.headers["content-length"])))
                    if event["type"] == "job.ended":
                        endings.put(event["data"])
                    self.send_response(204)
                    self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Office:
    def __init__(
        self, program: twogear.Client, person: twogear.Client, webhook: Webhook, conditions: Conditions
    ) -> None:
        self._program, self._person, self._webhook = program, person, webhook
        self._ledger, self._settled_after = bank.Ledger(conditions.ledger), conditions.settled_after
        self._orders: dict[str, Order] = {}
        self._to_do: list[tuple[float, Callable[[], object]]] = []
        self.awaiting_deploy: list[Order] = []
        self.open: set[str] = set()
        self.approvals: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
        """For each reference, when a person approved what amount."""
        self.actions: Counter[str] = Counter()

    def start(self, order: Order) -> None:
        self.open.add(order.id)
        self._orders |= dict.fromkeys([order.id, *order.references], order)
        self._later(0, partial(self._start, order))

    def work(self, release: int, *, is_last_release: bool) -> None:
        """One round of everything that is due."""
        for order in list(self.awaiting_deploy):
            if is_last_release or order.tool in bank.TIGHTENED[:release]:
                self.awaiting_deploy.remove(order)
                self._later(0, partial(self._send_receipt, order))
        while not self._webhook.endings.empty():
            self._note_ending(self._webhook.endings.get())
        with suppress(Unavailable):
            for task in [task for task in self._to_do if task[0] <= time.monotonic()]:
                with suppress(Conflict):  # Its first try was taken, and only the answer was lost.
                    task[1]()
                self._to_do.remove(task)
            for item in self._person.inbox():
                with suppress(Conflict):  # A check has closed the item meanwhile.
                    self._answer(item)

    def _later(self, seconds: float, task: Callable[[], object]) -> None:
        self._to_do.append((time.monotonic() + seconds, task))

    def _start(self, order: Order) -> None:
        self._program.run(**order.request(), id=order.id, detach=True)
        if order.kind == "across_deploy":
            self.awaiting_deploy.append(order)
        elif order.kind == "event":
            for delay in (0, 0) if order.number % 2 else (3, 4):  # Early or late, and twice.
                self._later(delay, partial(self._send_receipt, order))

    def _send_receipt(self, order: Order) -> None:
        self._program.send(order.id, "receipt", data={"cents": order.due}, id="receipt-1")
        self.actions["event"] += 1

    def _note_ending(self, ending: dict[str, Any]) -> None:
        order = self._orders.get(ending["job"])
        if order and order.kind == "instalments" and ending["status"] == "stopped":
            self._later(0, partial(self._retry, order))
        else:
            self.open.discard(ending["job"])

    def _retry(self, order: Order) -> None:
        self._program.retry(order.id, budget={"cost_usd": 100})
        self.actions["retry"] += 1

    def _answer(self, item: Item) -> None:
        if not item.args:
            return  # Nothing else should be asked. The job is left to count as lost.
        reference = item.args["reference"]
        if item.kind == "unknown_outcome":
            # Only once the bank has had its time, and from its books. Checks get the first chance.
            patience = self._settled_after * (2 if item.tool == "pay_resent" else 1)
            shows = self._ledger.shows(reference, reversal=item.tool == "reverse")
            is_checked = item.tool not in ("pay", "pay_keyed", "pay_undoable", "reverse")
            if time.time() - item.created_at.timestamp() > patience or (shows and not is_checked):
                shows = self._ledger.shows(reference, reversal=item.tool == "reverse")
                self._person.resolve(item.id, "done" if shows else "retry")
                self.actions["resolved_done" if shows else "resolved_retry"] += 1
        elif (due := self._orders[reference].due) is None and self._orders[reference].kind != "blocked":
            self._person.reject(item.id)
            self.actions["rejected"] += 1
        else:
            # A careless approver, who would approve a blocked payment, or the same one twice, if asked.
            cents = due or item.args["cents"]
            self.approvals[reference].append((time.time(), cents))
            self._person.approve(item.id, args=None if cents == item.args["cents"] else {"cents": cents})
            self.actions["approved"] += 1
