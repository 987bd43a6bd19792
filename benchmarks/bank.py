"""A bank as an MCP server, with a ledger of its own. It sometimes answers 504 after it has paid."""

import random
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

LOST_ANSWERS = 0.05


def connect(path: Path) -> closing[sqlite3.Connection]:
    ledger = sqlite3.connect(path, timeout=30, isolation_level=None)
    ledger.execute("CREATE TABLE IF NOT EXISTS payments (reference TEXT, cents INTEGER, key TEXT UNIQUE)")
    return closing(ledger)


def serve(path: Path) -> None:
    from mcp.server import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server = MCPServer("bank")

    def book(reference: str, cents: int, key: str | None = None) -> str:
        # Slow on both sides of the commit, so that kills land there.
        time.sleep(0.05)
        with connect(path) as ledger:
            ledger.execute("INSERT OR IGNORE INTO payments VALUES (?, ?, ?)", (reference, cents, key))
        time.sleep(0.05)
        if random.random() < LOST_ANSWERS:
            raise ToolError("504 Gateway Timeout")
        return "paid"

    @server.tool()
    def pay(reference: str, cents: int) -> str:
        return book(reference, cents)

    @server.tool()
    def pay_checked(reference: str, cents: int) -> str:
        return book(reference, cents)

    @server.tool()
    def pay_keyed(reference: str, cents: int, idempotency_key: str) -> str:
        return book(reference, cents, idempotency_key)

    @server.tool()
    def is_paid(reference: str) -> bool:
        with connect(path) as ledger:
            return bool(ledger.execute("SELECT 1 FROM payments WHERE reference = ?", (reference,)).fetchone())

    server.run()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
