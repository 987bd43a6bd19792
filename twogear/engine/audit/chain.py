"""The hash chain, in which each link covers its record and the link before it, and Ed25519 signatures."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from twogear.engine.canonical import digest, dumps, loads
from twogear.engine.job import records  # noqa: F401  Makes the kinds known to `decode`.
from twogear.engine.job.encoding import Json, Record, decode

GENESIS = "0" * 64

Encoded = tuple[str, Json, Json]
"""A record's kind, data and content."""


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

    def record(self) -> Record:
        """Raises `Unreadable`. Content that is erased, or was not read, is empty."""
        return decode(self.kind, self.data, loads(self.content) if self.content else None)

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
        return dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:  # A lone surrogate can be written only as an escape.
        return dumps(content, separators=(",", ":")).encode()


def link(
    tenant: str, chain: str, seq: int, previous: str, at: datetime, record: Encoded, salt: bytes
) -> Link:
    kind, data, plain = record
    content = encode_content(plain) if plain else None
    sealed = content_digest(salt, content) if content else None
    fields = (tenant, chain, seq, at, kind, data, sealed, previous)
    return Link(*fields, digest(Link(*fields, "").covered()), salt if content else None, content)


class Signer:
    def __init__(self, pem: bytes) -> None:
        try:
            key = serialization.load_pem_private_key(pem, password=None)
        except (TypeError, UnsupportedAlgorithm) as error:
            raise ValueError(error) from None
        if not isinstance(key, Ed25519PrivateKey):
            raise ValueError("not an Ed25519 key")
        self._key = key
        self.public_key = key.public_key().public_bytes_raw().hex()

    def sign(self, message: bytes) -> str:
        return self._key.sign(message).hex()


def new_private_key() -> bytes:
    return Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def verify(public_key: str, signature: str | None, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(public_key)).verify(
            bytes.fromhex(signature or ""), message
        )
    except (InvalidSignature, ValueError):
        return False
    return True
