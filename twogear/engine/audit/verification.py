"""Verifying a tenant's audit, from the database or from an export.

A chain proves its own order and wording. What it cannot prove alone, that it is whole and that it
exists at all, the tenant's register does: it is a chain too, and lists each job's start and final head.
"""

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from twogear.engine.audit import register
from twogear.engine.audit.chain import GENESIS, Link, content_digest
from twogear.engine.canonical import digest
from twogear.engine.job import records as r
from twogear.engine.job.encoding import Unreadable, decode, encode

_CHECKED_KINDS = (r.Pinned.KIND, r.Judged.KIND, r.Ended.KIND)


@dataclass(frozen=True)
class Heading:
    """What the `jobs` or `tenants` table says of a chain. Its links follow it."""

    tenant: str
    chain: str
    job: str | None
    """None for the register, which comes first."""
    status: str | None
    records: int
    head: str
    agent: str | None = None
    usage: dict[str, Any] | None = None


class Broken(Exception):
    def __init__(self, job: str | None, seq: int | None, problem: str, *, place: str | None = None) -> None:
        place = place or ("the register" if job is None else f"job {job}")
        super().__init__(f"{place}{'' if seq is None else f', record {seq}'}: {problem}")
        self.job, self.seq = job, seq

    def summary(self) -> dict[str, Any]:
        return {"job": self.job, "seq": self.seq, "message": str(self)}


@dataclass
class _Registered:
    job: str
    first_hash: str
    ending: register.JobEnded | None = None
    erased: bool = False


@dataclass
class Verifier:
    """Feed it headings and links in order, then call `finish`. It raises at the first fault."""

    only_job: str | None = None
    jobs: int = 0
    records: int = 0
    cited: dict[str, tuple[str | None, int]] = field(default_factory=dict)
    """Each definition and policy that a record rests on, with the first such job and record."""
    tenants: set[str] = field(default_factory=set)
    """Those that a register says were given a key."""
    _registered: dict[str, _Registered] = field(default_factory=dict)
    _heading: Heading | None = None
    _last: Link | None = None
    _usage: Any = None
    """Of the chain's latest ending."""

    def feed(self, entry: Heading | Link) -> None:
        if isinstance(entry, Link):
            self._check_link(entry)
            return
        self._close_chain()
        self._heading, self._last = entry, None
        if entry.job is not None:
            self.jobs += 1
            registered = self._registered.get(entry.chain)
            if registered is None or registered.job != entry.job:
                raise Broken(entry.job, None, "the register does not list this job")

    def feed_listing(self, link: Link) -> None:
        """In place of the whole register, one of its records about the job. Its neighbours are not checked."""
        if digest(link.covered()) != link.hash:
            raise Broken(None, link.seq, "the record has been altered or moved")
        self._note(link)

    def finish(self) -> None:
        self._close_chain()
        for registered in self._registered.values():
            if self.only_job in (None, registered.job):
                raise Broken(registered.job, None, "the job is in the register, but has been deleted")

    def check_against(self, intact_versions: dict[str, bool], tenants: list[str]) -> None:
        """What the chains refer to must still be in the database, unchanged."""
        for version, (job, seq) in self.cited.items():
            if not intact_versions.get(version):
                raise Broken(
                    job, seq, f"the agent or policy {version} that it rests on has been altered or removed"
                )
        for tenant in sorted(self.tenants.difference(tenants)):
            raise Broken(None, None, f"the tenant {tenant} has been deleted")

    def _check_link(self, link: Link) -> None:
        heading = self._heading
        if heading is None:
            raise Broken(None, link.seq, "it belongs to no chain")
        seq, previous = (self._last.seq + 1, self._last.hash) if self._last else (0, GENESIS)
        if link.seq != seq:
            raise Broken(heading.job, seq, "the record is missing or out of order")
        try:
            intact = digest(link.covered()) == link.hash
        except (ValueError, OverflowError):
            intact = False
        if not intact or (link.tenant, link.chain) != (heading.tenant, heading.chain):
            raise Broken(heading.job, seq, "the record has been altered or moved")
        if link.previous != previous:
            raise Broken(heading.job, seq, "the record does not follow the one before it")
        registered = self._registered.get(link.chain)
        if link.content is not None:
            if content_digest(link.salt or b"", link.content) != link.content_digest:
                raise Broken(heading.job, seq, "the record's content has been altered")
        elif link.content_digest and not (registered and registered.erased):
            raise Broken(heading.job, seq, "the record's content is gone, and no erasure is on record")
        if heading.job is None:
            self._note(link)
        elif registered and seq == 0 and link.hash != registered.first_hash:
            raise Broken(heading.job, seq, "the chain is not the one that the register lists")
        elif seq == 0 or link.kind in _CHECKED_KINDS:
            self._check_record(heading, link)
        self._last = link
        self.records += 1

    def _check_record(self, heading: Heading, link: Link) -> None:
        try:
            record = decode(link.kind, link.data, None)
        except Unreadable as error:
            raise Broken(heading.job, link.seq, f"{error}. Verify with the release that wrote it") from None
        if link.seq == 0 and not (isinstance(record, r.Started) and record.agent == heading.agent):
            raise Broken(heading.job, 0, "the job's row names another agent than its chain")
        match record:
            case r.Ended(usage=usage):
                self._usage, _ = encode(usage)
            case r.Pinned(agent_version=version) | r.Judged(policy_version=version) if version:
                self.cited.setdefault(version, (heading.job, link.seq))

    def _note(self, link: Link) -> None:
        try:
            entry = register.listing(link.kind, link.data)
        except ValidationError:
            raise Broken(None, link.seq, f"it is no proper entry of the kind {link.kind}") from None
        if isinstance(entry, register.KeyCreated):
            self.tenants.add(entry.tenant)
        elif isinstance(entry, register.JobStarted):
            self._registered[entry.uid] = _Registered(entry.job, entry.head)
        elif isinstance(entry, register.AboutJob) and (listed := self._registered.get(entry.uid)):
            if isinstance(entry, register.JobErased):
                listed.erased = True
            else:
                listed.ending = entry if isinstance(entry, register.JobEnded) else None

    def _close_chain(self) -> None:
        heading, last = self._heading, self._last
        if heading is None:
            return
        found = (last.seq + 1, last.hash) if last else (0, GENESIS)
        expected = [(heading.records, heading.head)]
        ending = self._registered.pop(heading.chain).ending if heading.job is not None else None
        if ending:
            expected.append((ending.records, ending.head))
        for records, head in expected:
            if found[0] < records or (heading.job is not None and last is None):
                raise Broken(heading.job, found[0], "the record is missing: the chain's tail has been cut")
            if found != (records, head):
                raise Broken(heading.job, found[0] - 1, "the chain does not end where it was recorded to end")
        if ending and self._usage != heading.usage:
            raise Broken(heading.job, found[0] - 1, "the job's row gives another usage than its chain")
        statuses = (ending.status,) if ending else ("running", "waiting")
        if heading.job is not None and heading.status not in statuses:
            raise Broken(
                heading.job, None, f"its status is {heading.status}, which the register does not bear out"
            )
        self._heading = None
