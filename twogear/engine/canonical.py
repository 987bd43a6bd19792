"""One byte form for each JSON value, and digests of it."""

import hashlib
import json
from typing import Any

import rfc8785


def canonical(value: Any) -> bytes:
    """RFC 8785, or sorted ASCII JSON for what it cannot write: huge integers and lone surrogates."""
    try:
        return rfc8785.dumps(value)
    except (rfc8785.CanonicalizationError, UnicodeError):
        return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


def version_of(value: Any) -> str:
    """A digest short enough to read, for naming catalogs, policies and models."""
    return digest(value)[:16]
