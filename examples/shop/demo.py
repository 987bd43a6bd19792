"""Runs real jobs of the shop through the command line, on services and a database of its own."""

import json
import os
import shlex
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

SHOP = Path(__file__).resolve().parent
TWOGEAR = [sys.executable, "-m", "twogear"]
COMPLETED, WAITING = 0, 3
SECONDS_TO_START = 1800
"""Long, because the first start downloads the model, Temporal and Postgres."""
SECONDS_PER_COMMAND = 120


class Terminal:
    """Runs commands in the shop's folder as a user would type them, and shows each one."""

    def __init__(self, scratch: Path) -> None:
        self.home, self.shop_db = scratch / "home", scratch / "shop.db"
        # The demo must reach neither a real installation nor an LLM that the shell is set up for.
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if name == "TWOGEAR_CACHE" or not name.startswith(("TWOGEAR_", "LLM_"))
        } | {"TWOGEAR_HOME": str(self.home), "SHOP_DB": str(self.shop_db)}

    def _start(self, arguments: tuple[str, ...], stdout: int | None = None) -> "subprocess.Popen[str]":
        print(f"\n$ {shlex.join(['twogear', *arguments])}", flush=True)
        return subprocess.Popen(
            [*TWOGEAR, *arguments],
            cwd=SHOP,
            env=self._environment,
            stdin=subprocess.DEVNULL,  # With a terminal, `run` would ask instead of leaving the job waiting.
            stdout=stdout,
            text=True,
        )

    def twogear(self, *arguments: str, expect: int = COMPLETED) -> str:
        command = self._start(arguments, subprocess.PIPE if "--json" in arguments else None)
        try:
            output, _ = command.communicate(timeout=SECONDS_PER_COMMAND)
        except subprocess.TimeoutExpired:
            sys.exit(f"The demo stopped: that command did not end within {SECONDS_PER_COMMAND} s.")
        finally:
            command.kill()
        if command.returncode != expect:
            sys.exit(f"The demo stopped: that command exited with {command.returncode}, not {expect}.")
        return output

    def waiting_item(self, kind: str) -> str:
        items = json.loads(self.twogear("inbox", "--json"))
        print(json.dumps(items, ensure_ascii=False), flush=True)
        ids = [str(item["id"]) for item in items if item["kind"] == kind]
        if len(ids) != 1:
            sys.exit(f"The demo stopped: the inbox should hold one {kind}, and holds {len(ids)}.")
        return ids[0]

    @contextmanager
    def services(self) -> Iterator[None]:
        dev = self._start(("dev", "--port", "0", "--agent", "."))
        try:
            deadline = time.monotonic() + SECONDS_TO_START
            while not (self.home / "connection.json").exists():
                if dev.poll() is not None or time.monotonic() > deadline:
                    sys.exit("The demo stopped: `twogear dev` did not start. Its messages are above.")
                time.sleep(0.1)
            yield
        finally:
            dev.terminate()
            dev.wait()


def say(text: str) -> None:
    print(f"\n# {text}", flush=True)


def show_lookups(terminal: Terminal) -> None:
    say("Routine requests are decided by the small local model. No LLM is involved.")
    terminal.twogear("run", "Where is order A-1042?")
    terminal.twogear("run", "Is SKU-200 in stock?")


def show_refund(terminal: Terminal) -> None:
    say("A refund is high-risk, so it waits for a person to approve that exact call.")
    job = ("run", "Refund order A-1042", "--id", "ticket-881")
    terminal.twogear(*job, expect=WAITING)
    terminal.twogear("approve", terminal.waiting_item("approval"), "--reason", "The mugs arrived chipped")
    say("The same id is the same job: this follows it, and starts nothing new.")
    terminal.twogear(*job)
    with closing(sqlite3.connect(terminal.shop_db)) as db:
        payments = db.execute("SELECT order_id, cents FROM refunds").fetchall()
    if len(payments) != 1:
        sys.exit(f"The demo stopped: the shop should have made one payment, and made {len(payments)}.")
    say(f"The shop's database holds one payment: {payments[0][1]} cents for order {payments[0][0]}.")


def show_playbooks(terminal: Terminal) -> None:
    say("A playbook takes a job of several steps to its end. The small model only chooses it.")
    terminal.twogear("run", "Please reorder A-1042")
    terminal.twogear("run", "Cancel all my open orders", "--context", "email=customer3@example.com")
    say("Here it also picks which of the customer's orders is meant. The refund still needs approval.")
    customer = ("--context", "email=customer2@example.com")
    job = ("run", "Please refund my espresso machine", "--id", "ticket-883", *customer)
    terminal.twogear(*job, expect=WAITING)
    terminal.twogear("approve", terminal.waiting_item("approval"))
    terminal.twogear(*job)


def show_escalation(terminal: Terminal) -> None:
    say("No tool fits this request. An LLM would take it; with none configured, a person does.")
    job = ("run", "Do you deliver to Iceland?", "--id", "ticket-882")
    terminal.twogear(*job, expect=WAITING)
    terminal.twogear("answer", terminal.waiting_item("escalation"), "Yes. It takes about a week.")
    terminal.twogear(*job)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="twogear-demo-") as scratch:
        # When root runs the demo, Postgres runs as another user, who has to reach its folder.
        Path(scratch).chmod(0o711)
        terminal = Terminal(Path(scratch))
        with terminal.services():
            show_lookups(terminal)
            show_refund(terminal)
            show_playbooks(terminal)
            show_escalation(terminal)
            say("Every step above is in a hash-chained audit.")
            terminal.twogear("audit", "verify")
            say("Every decision can be made again from that record, and added up.")
            terminal.twogear("replay", "--check")
            terminal.twogear("report")
    say("Done. To start an agent of your own: twogear init my-agent")


if __name__ == "__main__":
    main()
