"""The hash chain. Each link covers its record and the link before it."""

import hashlib
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from twogear.engine.canonical import digest
from twogear.engine.records import Record

GENESIS = "0" * 64


@dataclass(frozen=True)
class Link:
    tenant: str
    chain: str
    seq: int
    at: datetime
    kind: str
    data: dict[str, Any]
    content_digest: str | None
    previous: str
    hash: str
    salt: bytes | None = None
    content: bytes | None = None
    """None if the record had no content, or if it was erased."""

    def covered(self) -> dict[str, Any]:
        """The fields that `hash` is the SHA-256 of, in RFC 8785 form."""
        return {
            "tenant": self.tenant,
            "chain": self.chain,
            "seq": self.seq,
            "at": self.at.astimezone(UTC).isoformat(timespec="microseconds"),
            "kind": self.kind,
            "data": self.data,
            "content_digest": self.content_digest,
            "previous": self.previous,
        }


def content_digest(salt: bytes, content: bytes) -> str:
    return hashlib.sha256(salt + content).hexdigest()


def encode_content(content: dict[str, Any]) -> bytes:
    try:
        return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:  # A lone surrogate can be written only as an escape.
        return json.dumps(content, separators=(",", ":")).encode()


def link(tenant: str, chain: str, seq: int, previous: str, at: datetime, record: Record, salt: bytes) -> Link:
    content = encode_content(record.content) if record.content else None
    sealed = content_digest(salt, content) if content else None
    fields = (tenant, chain, seq, at, record.kind, record.data, sealed, previous)
    return Link(*fields, digest(Link(*fields, "").covered()), salt if content else None, content)
