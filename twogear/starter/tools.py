"""The agent's tools. Type hints become a tool's schema, and its docstring becomes its description."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from twogear import ToolError, tool

# Sample data. Replace it with calls to your own systems.
ORDERS = {
    "A-1042": {"status": "delivered", "total_cents": 1900},
    "A-1043": {"status": "shipped", "total_cents": 5400},
    "A-1044": {"status": "processing", "total_cents": 8900},
}
PRODUCTS = {
    "SKU-100": {"name": "Stoneware mug", "in_stock": 140},
    "SKU-200": {"name": "Gooseneck kettle", "in_stock": 0},
}


@contextmanager
def _payments() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(Path(__file__).with_name("shop.db"), timeout=20)) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS refunds (order_id TEXT PRIMARY KEY, cents INTEGER NOT NULL)")
        yield db


@tool
def get_order(order_id: str) -> dict[str, Any]:
    """Look up where an order is: its delivery status and total."""
    if order_id not in ORDERS:
        # A ToolError says that nothing happened. After any other exception, a write's outcome is unknown.
        raise ToolError(f"There is no order {order_id}.")
    return {"id": order_id, **ORDERS[order_id]}


@tool
def check_stock(sku: str) -> dict[str, Any]:
    """Find how many of a product are in stock."""
    if sku not in PRODUCTS:
        raise ToolError(f"There is no product {sku}.")
    return {"sku": sku, **PRODUCTS[sku]}


@tool
def refund(order_id: str, cents: int | None = None) -> dict[str, Any]:
    """Refund an order: pay the customer back, in full unless `cents` is given."""
    total = get_order(order_id)["total_cents"]
    cents = total if cents is None else cents
    if not 0 < cents <= total:
        raise ToolError(f"A refund of order {order_id} is between 1 and {total} cents.")
    with _payments() as db:
        if not db.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?)", (order_id, cents)).rowcount:
            raise ToolError(f"Order {order_id} has already been refunded.")
    return {"order_id": order_id, "amount": f"${cents / 100:.2f}"}


@tool
def find_refund(order_id: str) -> dict[str, Any]:
    """Find out whether a refund has already been paid."""
    get_order(order_id)
    with _payments() as db:
        (cents,) = db.execute("SELECT total(cents) FROM refunds WHERE order_id = ?", (order_id,)).fetchone()
    return {"order_id": order_id, "found": cents > 0, "amount": f"${cents / 100:.2f}"}
