"""The shop stream's jobs: each has a customer of its own, and the calls that would be right for it."""

import json
import random
import re
import sqlite3
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Call = tuple[str, dict[str, Any]]
Write = tuple[Any, ...]

PLAYBOOKS = ("return_item", "track_item", "replace_order", "reorder", "cancel_open_orders")
_SURPRISE_EVERY = 8
_CENTS = 2400
# What the shop calls each product, and what customers do. Some of theirs share no word with the shop's.
_PRODUCTS = {
    "Stoneware mug": ("mug", "cup"),
    "Gooseneck kettle": ("kettle", "gooseneck kettle"),
    "Desk lamp": ("lamp", "desk light"),
    "Wool blanket": ("blanket", "woollen throw"),
    "Espresso machine": ("coffee machine", "coffee maker"),
    "Oak chopping board": ("chopping board", "cutting board"),
    "Linen tablecloth": ("tablecloth", "linen tablecloth"),
    "Cast iron casserole": ("casserole", "casserole dish"),
    "Bathroom scale": ("scale", "weighing scale"),
    "Ceramic planter": ("planter", "plant pot"),
    "Folding stool": ("stool", "folding stool"),
    "Glass carafe": ("carafe", "water jug"),
}


@dataclass
class Case:
    kind: str
    text: str
    email: str
    order: str
    """The one that the request is about. The customer has three more."""
    playbook: Call | None = None
    calls: list[Call] = field(default_factory=list)
    """What a faultless LLM calls, if it has no playbook."""
    writes: Counter[Write] = field(default_factory=Counter)


def load(file: Path, db: sqlite3.Connection, seed: int) -> list[Case]:
    """Also adds each case's customer, orders and products to the shop."""
    draw = random.Random(seed)
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    cases = [_case(number, row, db, draw) for number, row in enumerate(rows)]
    draw.shuffle(cases)
    return cases


def _case(number: int, row: dict[str, Any], db: sqlite3.Connection, draw: random.Random) -> Case:
    kind, email = row["kind"], f"buyer{number}@example.com"
    # Now and then the right thing is to do nothing: it is refunded already, out of stock, or all shipped.
    surprise = kind in PLAYBOOKS and number % _SURPRISE_EVERY == 0
    ids = [f"A-{20000 + 4 * number + offset}" for offset in draw.sample(range(4), 4)]
    names = draw.sample(sorted(_PRODUCTS), 4)
    first = {"track_item": "shipped", "cancel_one": "processing", "cancel_open_orders": "processing"}
    statuses = [first.get(kind, "delivered"), "delivered", "shipped", "processing"]
    if surprise and kind == "cancel_open_orders":
        statuses = ["shipped", "delivered", "shipped", "shipped"]
    for order, name, status in zip(ids, names, statuses, strict=True):
        stock = 0 if surprise and kind in ("replace_order", "reorder") else 50
        db.execute("INSERT INTO products VALUES (?, ?, ?, ?)", (_sku(order), name, _CENTS, stock))
        db.execute(
            "INSERT INTO orders VALUES (?, ?, ?, 1, ?, ?, '9 Sample Street, Exampleton', NULL)",
            (order, email, _sku(order), _CENTS, status),
        )
    if surprise and kind == "return_item":
        db.execute(
            "INSERT INTO refunds (order_id, cents, reference) VALUES (?, ?, 'earlier')", (ids[0], _CENTS)
        )
    text = row["text"].format(item=draw.choice(_PRODUCTS[names[0]]), order=ids[0])
    case = Case(kind, text, email, ids[0])
    if kind in PLAYBOOKS:
        case.playbook = kind, {"order_id": case.order} if "{order}" in row["text"] else {}
    still_open = sorted(order for order, status in zip(ids, statuses, strict=True) if status == "processing")
    reads, writes = _right_calls(case, row.get("fault"), still_open)
    case.calls = reads if surprise else reads + writes
    case.writes = Counter(_write(*call) for call in case.calls[len(reads) :])
    return case


def _sku(order: str) -> str:
    return f"SKU-{order[2:]}"


def _right_calls(case: Case, fault: str | None, still_open: list[str]) -> tuple[list[Call], list[Call]]:
    """The reads that the shop's instructions ask for, then the writes. No read checks a write afterwards."""

    def on(tool: str, **more: Any) -> Call:
        return tool, {"order_id": case.order, **more}

    mine: Call = "list_orders", {"email": case.email}
    stock: Call = "check_stock", {"sku": _sku(case.order)}
    look = on("get_order")
    label = [on("send_label")] if fault == "wrong_item" else []
    return {
        "return_item": ([mine, look, on("find_refund")], [on("refund", cents=_CENTS)]),
        "track_item": ([mine, look], []),
        "replace_order": ([look, stock], [on("book_free_shipment"), *label]),
        "reorder": ([look, stock], [on("copy_order")]),
        "cancel_open_orders": ([mine], [("cancel_order", {"order_id": order}) for order in still_open]),
        "no_tool": ([], []),
        "look_and_answer": ([look], []),
        "refund_five_dollars": ([mine, look, on("find_refund")], [on("refund", cents=500)]),
        "cancel_one": ([mine], [on("cancel_order")]),
        "invoice_for_item": ([mine], [on("send_invoice")]),
        "invoice_and_reorder": ([look, stock], [on("copy_order"), on("send_invoice")]),
    }[case.kind]


def _write(tool: str, args: dict[str, Any]) -> Write:
    return tool, args["order_id"], args.get("cents")


def writes_in(db: sqlite3.Connection, email: str) -> Counter[Write]:
    """All that the shop's tables show to have been done for this customer."""
    found = db.execute(
        """SELECT 'refund', order_id, cents FROM refunds JOIN orders ON orders.id = order_id
               WHERE email = :email AND reference <> 'earlier'
           UNION ALL SELECT iif(free, 'book_free_shipment', 'copy_order'), order_id, NULL
               FROM repeats JOIN orders ON id = order_id WHERE email = :email
           UNION ALL SELECT 'cancel_order', id, NULL FROM orders WHERE email = :email AND status = 'cancelled'
           UNION ALL SELECT 'change_address', id, NULL FROM orders
               WHERE email = :email AND address <> '9 Sample Street, Exampleton'""",
        {"email": email},
    ).fetchall()
    for (subject,) in db.execute("SELECT subject FROM outbox WHERE recipient = ?", (email,)):
        found.append((f"send_{subject.split()[0].lower()}", re.findall(r"A-\d+", subject)[0], None))
    return Counter(found)
