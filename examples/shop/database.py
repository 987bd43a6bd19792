"""The shop's SQLite database: shop.db beside this file, or the file that $SHOP_DB names."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

_HERE = Path(__file__).parent


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    """One transaction at a time across all threads and processes, so the shop is seeded exactly once."""
    path = Path(os.environ.get("SHOP_DB") or _HERE / "shop.db")
    with closing(sqlite3.connect(path, timeout=20, isolation_level=None)) as db, db:
        db.row_factory = sqlite3.Row
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("BEGIN IMMEDIATE")
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'orders'").fetchone():
            # Not `executescript`, which would commit first and let go of the lock.
            for statement in (_HERE / "shop.sql").read_text(encoding="utf-8").split(";\n"):
                db.execute(statement)
        yield db
