"""Reading what a conversation or session remembers. Each of its jobs reads all of it, so it is decoded once."""

from collections import OrderedDict

from twogear.engine.canonical import loads
from twogear.engine.job import requests
from twogear.engine.job.records import Remembered, Started
from twogear.store.database import Connection

REMEMBERED_JOBS = 1000
_REMEMBERED_BYTES = 8 * 2**20
_CACHED_BYTES = 4 * _REMEMBERED_BYTES
_BYTES_OF_AN_ENTRY = 1024

# The row's xmin tells a memory from one that was written in its place after the database was restored.
_WHICH = """
    SELECT number, job::text, version, size FROM (
        SELECT number, job, content.xmin::text AS version, octet_length(body) AS size,
            sum(octet_length(body)) OVER (ORDER BY number DESC) AS total
        FROM (SELECT * FROM memories WHERE thread = $1 AND number <= $2 ORDER BY number DESC LIMIT $3) newest
        JOIN content ON (content.chain, content.seq) = (newest.job, newest.seq)) sized
    WHERE total <= $4 ORDER BY number
"""
_BODIES = """
    SELECT number, body FROM memories JOIN content ON (content.chain, content.seq) = (job, memories.seq)
    WHERE thread = $1 AND number = ANY ($2::bigint[])
"""

Key = tuple[int, str, str, int]
"""A row of `_WHICH`."""


class _Decoded:
    """Postgres says each time which memories count, so an erased one is never served from here."""

    def __init__(self) -> None:
        self._memories: OrderedDict[Key, Remembered] = OrderedDict()
        self._bytes = 0

    async def get(self, connection: Connection, thread: str, keys: list[Key]) -> list[Remembered]:
        found = {key: memory for key in keys if (memory := self._memories.get(key))}
        if missing := {key[0]: key for key in keys if key not in found}:
            for number, body in await connection.fetch(_BODIES, thread, list(missing)):
                found[missing[number]] = self._keep(missing[number], requests.memory(loads(body)))
        return [found[key] for key in keys if key in found]

    def _keep(self, key: Key, memory: Remembered) -> Remembered:
        if key not in self._memories:
            self._memories[key] = memory
            self._bytes += key[3] + _BYTES_OF_AN_ENTRY
        while self._bytes > _CACHED_BYTES:
            self._bytes -= self._memories.popitem(last=False)[0][3] + _BYTES_OF_AN_ENTRY
        return memory


_decoded = _Decoded()


async def memories(connection: Connection, started: Started) -> list[Remembered]:
    """What the job's conversation or session held when it started, oldest first. Erased jobs count for nothing."""
    if not (started.after and (thread := started.conversation or started.session)):
        return []
    rows = await connection.fetch(_WHICH, thread, started.after, REMEMBERED_JOBS, _REMEMBERED_BYTES)
    # A job that was retried has remembered more than once, and its last memory holds the others.
    return await _decoded.get(connection, thread, list({row[1]: tuple(row) for row in rows}.values()))
