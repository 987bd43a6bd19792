"""A bank as an MCP server, with a ledger of its own and a gateway that cannot be relied on.

`bank.py LEDGER SEED LATE_SECONDS RELEASE` serves it. A transfer is a row from the moment that it is received,
and shows in the books from the moment that it commits. So it outlives this process, as it would a real gateway.
"""

import random
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

CALL_SECONDS = 8
"""The time-out that the agent gives a call."""
TIGHTENED = ("pay_small_1", "pay_small_2", "pay_small_3")
"""Release N of the agent, and each later one, wants approval for the Nth of these."""
UNKEYED = ("pay", "pay_checked", "pay_resent", "pay_metered", "pay_undoable", "reverse", *TIGHTENED)

_FATES = {"answered": 70, "504_after_commit": 8, "504_then_late_commit": 12, "504_and_lost": 7, "silence": 3}


class Transfer(NamedTuple):
    reference: str
    tool: str
    cents: int
    release: int
    """That of the worker that sent it."""
    received_at: float
    commits_at: float | None
    fate: str


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._run(f"CREATE TABLE IF NOT EXISTS transfers ({', '.join(Transfer._fields)}, key TEXT UNIQUE)")
        self._run("CREATE INDEX IF NOT EXISTS by_reference ON transfers (reference)")

    def _run(self, query: str, *values: object) -> list[Transfer]:
        with closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as connection:
            return [Transfer(*row[:-1]) for row in connection.execute(query, values)]

    def add(self, transfer: Transfer, key: str | None) -> None:
        self._run("INSERT OR IGNORE INTO transfers VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *transfer, key)

    def received(self, reference: str) -> list[Transfer]:
        return self._run("SELECT * FROM transfers WHERE reference = ?", reference)

    def shows(self, reference: str, *, reversal: bool = False) -> bool:
        """What anyone who looks at the books can see now."""
        return any(
            (each.tool == "reverse") == reversal and each.commits_at and each.commits_at <= time.time()
            for each in self.received(reference)
        )


def serve(ledger: Ledger, seed: str, late_seconds: float, release: int) -> None:
    from mcp.server import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server = MCPServer("bank")

    def transfer(tool: str, reference: str, cents: int, key: str | None = None) -> str:
        draw = random.Random(f"{seed}/{reference}/{len(ledger.received(reference))}")
        (fate,) = draw.choices(list(_FATES), list(_FATES.values()))
        time.sleep(0.05)  # Slow on both sides of the commit, so that kills land there.
        now, is_lost = time.time(), fate == "504_and_lost"
        delay = draw.uniform(0, late_seconds) if fate in ("504_then_late_commit", "silence") else 0
        commits_at = None if is_lost else now + delay
        ledger.add(Transfer(reference, tool, cents, release, now, commits_at, fate), None if is_lost else key)
        time.sleep(CALL_SECONDS + 2 if fate == "silence" else 0.05)
        if fate != "answered":
            raise ToolError("504 Gateway Timeout")
        return "paid"

    def offer(tool: str) -> None:
        @server.tool(name=tool)
        def send(reference: str, cents: int) -> str:
            return transfer(tool, reference, cents)

    for tool in UNKEYED:
        offer(tool)

    @server.tool()
    def pay_keyed(reference: str, cents: int, idempotency_key: str) -> str:
        return transfer("pay_keyed", reference, cents, idempotency_key)

    @server.tool()
    def is_paid(reference: str) -> bool:
        return ledger.shows(reference)

    @server.tool()
    def ship(reference: str) -> str:
        raise ToolError("out of stock")

    server.run()


if __name__ == "__main__":
    serve(Ledger(Path(sys.argv[1])), sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))
