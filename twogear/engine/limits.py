"""The limits on size and nesting. docs/guarantees.md lists them."""

from typing import Any

MAX_REQUEST_BYTES = 8 * 2**20
MAX_ARGUMENT_BYTES = 4 * 2**20
MAX_RESULT_BYTES = 64 * 2**20
MAX_DEPTH = 64


def too_deep(value: Any, limit: int = MAX_DEPTH) -> bool:
    level = [value]
    for _ in range(limit + 1):
        containers = [part for part in level if isinstance(part, dict | list)]
        if not containers:
            return False
        level = [
            child for part in containers for child in (part.values() if isinstance(part, dict) else part)
        ]
    return True
