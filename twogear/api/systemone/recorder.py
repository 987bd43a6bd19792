"""Entering answers in each tenant's register, in batches, after they have been sent."""

import asyncio
import json
import uuid
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from twogear.engine.audit import register
from twogear.engine.errors import Unavailable
from twogear.faults import log, log_fault
from twogear.store.database import Database
from twogear.store.learning import questions

CAPACITY = 20_000
"""How many answers may wait for each tenant. Beyond that, none is given."""
PARTING_SECONDS = 10.0

_BATCH_ANSWERS = 250
# A tenant's jobs start and end under the same lock, so it is not taken for every request.
_GATHER_SECONDS = 0.2
_RETRY_SECONDS = 0.5

Entry = dict[str, Any]


class Backlog(Unavailable):
    pass


class _Queue:
    def __init__(self) -> None:
        self.batches: deque[register.QuestionsAnswered] = deque()
        self.answers = 0
        self.room = 0
        """For further answers in the last batch. One that is being written has none."""


class Recorder:
    def __init__(self, database: Database, spool: Path) -> None:
        """`spool` keeps what Postgres would not take before a shutdown, until the next start."""
        self._database, self._spool = database, spool
        self._queues: dict[str, _Queue] = {}
        self._writers: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        for file in sorted(self._spool.glob("*.json")):
            self._start(self._recover(file))
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._writers:
                await asyncio.wait(self._writers, timeout=PARTING_SECONDS)
        finally:
            for writer in self._writers:
                writer.cancel()
            for tenant, queue in self._queues.items():
                self._set_aside(tenant, queue)

    def add(self, tenant: str, entry: Entry) -> None:
        """Raises Backlog if the entry cannot be kept. Its answers must then not be sent."""
        if (queue := self._queues.get(tenant)) is None:
            queue = self._queues[tenant] = _Queue()
            self._start(self._drain(tenant, queue))
        if queue.answers >= CAPACITY:
            raise Backlog(
                f"{CAPACITY:,} answers are waiting to be recorded, so no more are given. Try again."
            )
        if queue.room <= 0:
            queue.batches.append(register.QuestionsAnswered(batch=uuid.uuid4().hex, requests=[]))
            queue.room = _BATCH_ANSWERS
        queue.batches[-1].requests.append(entry)
        queue.answers += len(entry["answers"])
        queue.room -= len(entry["answers"])

    def _start(self, work: Any) -> None:
        self._writers.add(writer := asyncio.ensure_future(work))
        writer.add_done_callback(self._writers.discard)

    async def _drain(self, tenant: str, queue: _Queue) -> None:
        while queue.batches:
            if len(queue.batches) == 1:
                await asyncio.sleep(_GATHER_SECONDS)
            if len(queue.batches) == 1:
                queue.room = 0
            await self._write(tenant, queue.batches[0], again=False)
            queue.answers -= sum(len(entry["answers"]) for entry in queue.batches.popleft().requests)
        del self._queues[tenant]

    async def _write(self, tenant: str, batch: register.QuestionsAnswered, *, again: bool) -> None:
        while True:
            try:
                async with self._database.transaction(tenant) as connection:
                    await questions.record(connection, batch, again=again)
                return
            except Unavailable:
                await asyncio.sleep(_RETRY_SECONDS)
            except Exception as error:
                log_fault("Recording answers", error)
                await asyncio.sleep(10 * _RETRY_SECONDS)
            again = True

    def _set_aside(self, tenant: str, queue: _Queue) -> None:
        file = self._spool / f"{uuid.uuid4().hex}.partial"
        try:
            self._spool.mkdir(parents=True, exist_ok=True)
            batches = [{"batch": each.batch, "requests": each.requests} for each in queue.batches]
            file.write_text(json.dumps({"tenant": tenant, "batches": batches}))
            file.rename(file.with_suffix(".json"))
        except OSError as error:
            log.error(
                "The record of %d answers is lost: Postgres did not take it, and %s cannot be written (%s).",
                *(queue.answers, self._spool, error.strerror),
            )
        else:
            log.warning(
                "Postgres did not take the record of %d answers. It is in %s, and is entered at the next start.",
                *(queue.answers, self._spool),
            )

    async def _recover(self, file: Path) -> None:
        try:
            with suppress(FileNotFoundError):  # Another process has this home too.
                kept = json.loads(file.read_bytes())
                for batch in kept["batches"]:
                    await self._write(kept["tenant"], register.QuestionsAnswered(**batch), again=True)
                file.unlink()
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.error(
                "The answers in %s cannot be recorded (%s). Restore the file.", file, type(error).__name__
            )
