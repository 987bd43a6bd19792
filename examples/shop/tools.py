"""What the shop's agent can do. agent.yaml says how far each tool is trusted.

A `ToolError` tells Twogear that the call changed nothing.
"""

import sqlite3
from typing import Annotated, Any

from database import transaction
from pydantic import Field

from twogear import Context, ToolError, tool

OrderId = Annotated[str, Field(pattern=r"^A-\d+$", description="Like A-1042")]


def _dollars(cents: int) -> str:
    return f"${cents // 100:,}.{cents % 100:02}"


def _is_callers(email: str, context: Context) -> bool:
    """A job whose context names no customer is the staff's, and may reach every order."""
    customer = context.context.get("email")
    return customer is None or str(customer).strip().lower() == email.lower()


def _order(db: sqlite3.Connection, order_id: str, context: Context) -> dict[str, Any]:
    query = "SELECT orders.*, name AS product FROM orders JOIN products USING (sku) WHERE id = ?"
    row = db.execute(query, (order_id,)).fetchone()
    # One message for both, so that a customer cannot find out which numbers are other people's.
    if row is None or not _is_callers(row["email"], context):
        raise ToolError(f"There is no order {order_id}.")
    return dict(row)


def _unshipped_order(db: sqlite3.Connection, order_id: str, context: Context) -> dict[str, Any]:
    order = _order(db, order_id, context)
    if order["status"] != "processing":
        raise ToolError(f"Order {order_id} is {order['status']}, so it can no longer be changed.")
    return order


def _ship_again(db: sqlite3.Connection, order_id: str, context: Context, *, free: bool) -> dict[str, Any]:
    key = context.idempotency_key
    # A retry brings the same key, and gets the order that the first attempt made.
    if made := db.execute("SELECT new_order FROM repeats WHERE idempotency_key = ?", (key,)).fetchone():
        return _order(db, made[0], context)
    order = _order(db, order_id, context)
    product = db.execute("SELECT * FROM products WHERE sku = ?", (order["sku"],)).fetchone()
    if product["in_stock"] < order["quantity"]:
        raise ToolError(f"Only {product['in_stock']} of {order['sku']} are in stock.")
    (new_id,) = db.execute("SELECT 'A-' || (max(CAST(substr(id, 3) AS INTEGER)) + 1) FROM orders").fetchone()
    total = 0 if free else product["price_cents"] * order["quantity"]
    db.execute(
        "INSERT INTO orders VALUES (?, ?, ?, ?, ?, 'processing', ?, NULL)",
        (new_id, order["email"], order["sku"], order["quantity"], total, order["address"]),
    )
    db.execute("UPDATE products SET in_stock = in_stock - ? WHERE sku = ?", (order["quantity"], order["sku"]))
    db.execute("INSERT INTO repeats VALUES (?, ?, ?, ?)", (key, order_id, new_id, free))
    return _order(db, new_id, context)


@tool
def get_order(order_id: OrderId, context: Context) -> dict[str, Any]:
    """Look up where an order is: its delivery status, contents, total and address."""
    with transaction() as db:
        return _order(db, order_id, context)


@tool
def list_orders(email: str, context: Context) -> dict[str, Any]:
    """List all the orders that a customer has placed, by their email address."""
    if not _is_callers(email, context):
        raise ToolError("A customer can list only their own orders.")
    with transaction() as db:
        query = """SELECT id, name AS product, status, total_cents FROM orders JOIN products USING (sku)
                   WHERE email = lower(?) ORDER BY id"""
        orders = [dict(row) for row in db.execute(query, (email,))]
    summary = ", ".join(f"{order['id']} ({order['status']})" for order in orders)
    return {"orders": orders, "summary": summary or "none"}


@tool
def check_stock(sku: str) -> dict[str, Any]:
    """Find a product's price and how many are in stock."""
    with transaction() as db:
        product = db.execute("SELECT * FROM products WHERE sku = upper(?)", (sku,)).fetchone()
    if product is None:
        raise ToolError(f"There is no product {sku}.")
    return dict(product) | {"price": _dollars(product["price_cents"])}


@tool
def gift_card_balance(code: str) -> dict[str, Any]:
    """Find how much is left on a gift card."""
    with transaction() as db:
        card = db.execute("SELECT * FROM gift_cards WHERE code = upper(?)", (code,)).fetchone()
    if card is None:
        raise ToolError(f"There is no gift card {code}.")
    return dict(card) | {"balance": _dollars(card["balance_cents"])}


@tool
def send_invoice(order_id: OrderId, context: Context) -> dict[str, Any]:
    """Email an order's invoice to the customer who placed it."""
    with transaction() as db:
        order = _order(db, order_id, context)
        body = f"{order['quantity']} x {order['product']}: {_dollars(order['total_cents'])}"
        # A retry brings the same key, so the customer gets one email.
        db.execute(
            "INSERT OR IGNORE INTO outbox VALUES (?, ?, ?, ?)",
            (context.idempotency_key, order["email"], f"Invoice for {order_id}", body),
        )
    return {"order_id": order_id, "sent_to": order["email"]}


@tool
def change_address(
    order_id: OrderId, address: Annotated[str, Field(min_length=8)], context: Context
) -> dict[str, Any]:
    """Change the delivery address of an order that has not shipped."""
    with transaction() as db:
        _unshipped_order(db, order_id, context)
        db.execute("UPDATE orders SET address = ? WHERE id = ?", (address, order_id))
        return _order(db, order_id, context)


@tool
def cancel_order(order_id: OrderId, context: Context) -> dict[str, Any]:
    """Cancel an order that has not shipped, and put its goods back in stock."""
    with transaction() as db:
        order = _unshipped_order(db, order_id, context)
        db.execute("UPDATE orders SET status = 'cancelled' WHERE id = ?", (order_id,))
        db.execute(
            "UPDATE products SET in_stock = in_stock + ? WHERE sku = ?", (order["quantity"], order["sku"])
        )
        return _order(db, order_id, context)


@tool
def copy_order(order_id: OrderId, context: Context) -> dict[str, Any]:
    """Write a copy of an order into the order book, at today's price."""
    with transaction() as db:
        new = _ship_again(db, order_id, context, free=False)
    return new | {"total": _dollars(new["total_cents"])}


@tool
def book_free_shipment(order_id: OrderId, context: Context) -> dict[str, Any]:
    """Book a shipment of an order's goods at the shop's expense. An order gets one at most."""
    with transaction() as db:
        _order(db, order_id, context)
        earlier = "SELECT 1 FROM repeats WHERE order_id = ? AND free AND idempotency_key <> ?"
        if db.execute(earlier, (order_id, context.idempotency_key)).fetchone():
            raise ToolError(f"Order {order_id} has already been replaced.")
        if db.execute("SELECT 1 FROM refunds WHERE order_id = ?", (order_id,)).fetchone():
            raise ToolError(f"Order {order_id} has been refunded, so it is not replaced.")
        return _ship_again(db, order_id, context, free=True)


@tool
def send_label(order_id: OrderId, context: Context) -> dict[str, Any]:
    """Email a prepaid postage label to an order's customer."""
    with transaction() as db:
        order = _order(db, order_id, context)
        db.execute(
            "INSERT OR IGNORE INTO outbox VALUES (?, ?, ?, ?)",
            (
                context.idempotency_key,
                order["email"],
                f"Label for {order_id}",
                "Print it, and post the parcel.",
            ),
        )
    return {"order_id": order_id, "sent_to": order["email"]}


@tool
def refund(
    order_id: OrderId, context: Context, cents: Annotated[int, Field(gt=0)] | None = None
) -> dict[str, Any]:
    """Refund an order: pay the customer back, in full unless `cents` is given."""
    # Like a bank transfer, this pays whenever it is called. Twogear sees to it that a job calls it once.
    with transaction() as db:
        total = _order(db, order_id, context)["total_cents"]
        cents = cents or total
        if cents > total:
            raise ToolError(f"Order {order_id} cost only {_dollars(total)}.")
        db.execute(
            "INSERT INTO refunds (order_id, cents, reference) VALUES (?, ?, ?)",
            (order_id, cents, context.idempotency_key),
        )
    return {"order_id": order_id, "cents": cents, "amount": _dollars(cents)}


@tool
def find_refund(order_id: OrderId, context: Context, reference: str | None = None) -> dict[str, Any]:
    """Find out whether a refund has already been paid. With `reference`, only that payment counts."""
    with transaction() as db:
        _order(db, order_id, context)
        rows = db.execute("SELECT * FROM refunds WHERE order_id = ? ORDER BY id", (order_id,))
        payments = [dict(row) for row in rows if reference in (None, row["reference"])]
    cents = sum(payment["cents"] for payment in payments)
    return {
        "order_id": order_id,
        "found": bool(payments),
        "cents": cents,
        "amount": _dollars(cents),
        "payments": payments,
    }
