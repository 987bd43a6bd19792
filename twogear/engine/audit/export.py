"""The audit export: JSON Lines, signed as a whole. docs/reference/audit.md describes the format."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from datetime import datetime
from typing import Any

from twogear.engine.audit import chain
from twogear.engine.audit.chain import Link
from twogear.engine.audit.verification import Broken, Heading, Verifier
from twogear.engine.errors import InvalidRequest

FORMAT = 1


class Exporter:
    def __init__(self, signer: chain.Signer) -> None:
        self._signer = signer
        self._written = hashlib.sha256()

    def _line(self, fields: dict[str, Any]) -> bytes:
        line = json.dumps(fields, separators=(",", ":")).encode()
        self._written.update(line + b"\n")
        return line + b"\n"

    def header(self, tenant: str, job: str | None, by: str, now: datetime) -> bytes:
        fields = {
            "type": "export",
            "format": FORMAT,
            "tenant": tenant,
            "job": job,
            "by": by,
            "at": now.isoformat(),
        }
        return self._line(fields | {"public_key": self._signer.public_key})

    def entry(self, entry: Heading | Link) -> bytes:
        if isinstance(entry, Heading):
            return self._line({"type": "chain", **asdict(entry)})
        # The content stays a string: its digest is over these exact bytes.
        content = entry.content and entry.content.decode(errors="surrogateescape")
        fields = {"hash": entry.hash, "salt": entry.salt and entry.salt.hex(), "content": content}
        return self._line({"type": "record", **entry.covered(), **fields})

    def signature(self) -> bytes:
        return self._line({"type": "signature", "ed25519": self._signer.sign(self._written.digest())})


def _entry(kind: str, fields: dict[str, Any]) -> Heading | Link:
    if kind == "chain":
        return Heading(**fields)
    salt, content = fields["salt"], fields["content"]
    decoded: dict[str, Any] = {
        "at": datetime.fromisoformat(fields["at"]),
        "salt": None if salt is None else bytes.fromhex(salt),
        "content": None if content is None else content.encode(errors="surrogateescape"),
    }
    return Link(**fields | decoded)


def verify_export(lines: Iterable[bytes], public_key: str | None) -> dict[str, Any]:
    """Needs nothing but the file. Only with `public_key` does it also prove who signed."""
    verifier, read = Verifier(), hashlib.sha256()
    signer: str | None = None
    signed, problem = False, None
    # A BOM, CRLF or a blank line is how the file was saved, not what it says.
    cleaned = ((number, line.removeprefix(b"\xef\xbb\xbf").strip()) for number, line in enumerate(lines, 1))
    try:
        for number, line in (pair for pair in cleaned if pair[1]):
            try:
                fields = json.loads(line)
                kind = fields.pop("type")
                if signer is None:
                    signer, verifier.only_job = _read_header(kind, fields)
                elif signed:
                    raise ValueError
                elif kind == "signature":
                    verifier.finish()
                    signed = chain.verify(signer, fields["ed25519"], read.digest())
                    if not signed:
                        raise Broken(
                            None, None, "its signature does not match its contents", place="the export"
                        )
                else:
                    verifier.feed(_entry(kind, fields))
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                raise Broken(None, None, "it is not a line of an export", place=f"line {number}") from None
            read.update(line + b"\n")
        if not signed:
            raise Broken(None, None, "it has been cut short: the signature is missing", place="the export")
        if public_key and signer != public_key.strip().lower():
            raise Broken(None, None, f"it is signed by another key, {signer}", place="the export")
    except Broken as broken:
        problem = broken.summary()
    return {
        "ok": not problem,
        "jobs": verifier.jobs,
        "records": verifier.records,
        "broken": problem,
        "signed_by": signer,
    }


def _read_header(kind: str, fields: dict[str, Any]) -> tuple[str, str | None]:
    if kind != "export":
        raise ValueError
    if fields["format"] != FORMAT:
        raise InvalidRequest(f"This export has format {fields['format']}. Verify it with a newer Twogear.")
    return str(fields["public_key"]), fields["job"]
