"""An accounts-payable ledger in SQLite, with 50 invoices. It refuses no repeat, so that one would show."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import twogear

CLOSED_ACCOUNT = "INV-13"
LARGE = {"INV-7": 1_250_000, "INV-31": 4_800_000}
INVOICES = {f"INV-{number}": number * 10_000 for number in range(1, 51)} | LARGE


@contextmanager
def ledger() -> Iterator[sqlite3.Connection]:
    path = os.environ.get("PAYABLES_DB") or Path(__file__).with_name("payables.db")
    with closing(sqlite3.connect(path, timeout=30)) as db, db:
        db.execute(
            "CREATE TABLE IF NOT EXISTS reservations (invoice TEXT PRIMARY KEY, cents INTEGER, state TEXT)"
        )
        db.execute("CREATE TABLE IF NOT EXISTS payments (invoice TEXT, cents INTEGER)")
        yield db


@twogear.tool()
def due_invoices() -> dict[str, Any]:
    """List the invoices that no run has taken up."""
    with ledger() as db:
        taken = {invoice for (invoice,) in db.execute("SELECT invoice FROM reservations")}
    return {
        "invoices": [{"id": name, "cents": cents} for name, cents in INVOICES.items() if name not in taken]
    }


@twogear.tool()
def reserve(invoice: str, cents: int) -> None:
    """Set the money for an invoice aside."""
    with ledger() as db:
        db.execute("INSERT OR IGNORE INTO reservations VALUES (?, ?, 'reserved')", (invoice, cents))


@twogear.tool()
def release(invoice: str) -> None:
    """Give an invoice's reservation back."""
    with ledger() as db:
        db.execute("UPDATE reservations SET state = 'released' WHERE invoice = ?", (invoice,))


@twogear.tool()
def pay(invoice: str, cents: int) -> dict[str, int]:
    """Pay a supplier."""
    if invoice == CLOSED_ACCOUNT:
        raise twogear.ToolError("The supplier's account is closed.")
    with ledger() as db:
        db.execute("INSERT INTO payments VALUES (?, ?)", (invoice, cents))
    return {"cents": cents}


@twogear.tool()
def find_payment(invoice: str) -> dict[str, Any]:
    """Tell whether an invoice has been paid."""
    with ledger() as db:
        row = db.execute("SELECT cents FROM payments WHERE invoice = ?", (invoice,)).fetchone()
    return {"found": row is not None, "cents": row[0] if row else 0}
