"""Keeping each System 1 in Postgres by version, and making a router of it again."""

import asyncio
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from twogear.engine.errors import ConfigError
from twogear.engine.spec.catalog import Tool
from twogear.store.database import NO_TENANT, Connection, Database
from twogear.store.learning import models, questions
from twogear.store.learning.models import StoredModel
from twogear.store.learning.questions import Offer
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import Encoder, digest_of
from twogear.system1.encoder.placement import as_calibrated
from twogear.system1.questions.entailment import Entailment, EntailmentFiles
from twogear.system1.questions.files import QuestionFolder
from twogear.system1.questions.trained import QuestionHead
from twogear.system1.router import Router
from twogear.system1.trained import TrainedModel

HasFiles = Encoder | QuestionFolder | EntailmentFiles


class Registry:
    """Loads each encoder once. Routers are not kept: whoever loads one holds on to it."""

    def __init__(
        self, database: Database, *, exact: bool = False, encoders: dict[str, Encoder] | None = None
    ) -> None:
        """A model's back end may be missing here. With `exact` it then fails to load, else the nearest serves.

        `encoders` are those that are loaded already, by identity. It adds to them.
        """
        self._database, self._exact = database, exact
        self._encoders = {} if encoders is None else encoders
        self._loading = asyncio.Lock()

    async def store(self, agent: str, router: Router | None, *, tenant: str = NO_TENANT) -> None:
        """With `tenant`, only that tenant can load it. One that is already there costs one query."""
        # A stale router is not what its version stands for, and decides nothing.
        if router is None or router.stale:
            return
        encoder = router.encoder
        self._encoders.setdefault(encoder.identity, encoder)
        async with self._database.transaction(tenant) as connection:
            if await models.exists(connection, agent, router.version):
                return
            await _save_files(connection, encoder)
            heads = TrainedModel.of(router).to_bytes()
            await models.save(
                connection, agent, router.version, StoredModel(encoder.identity, router.max_error, heads)
            )

    async def load(
        self, agent: str, version: str, tools: Sequence[Tool], *, tenant: str = NO_TENANT
    ) -> Router | None:
        """None if there is no such model among the agent's and this tenant's."""
        async with self._database.transaction(tenant) as connection:
            stored = await models.find(connection, agent, version)
        if stored is None:
            return None
        try:
            trained = TrainedModel.from_bytes(stored.heads)
        except (ValueError, KeyError, TypeError):
            raise _damaged(version) from None
        encoder = await self._encoder(stored.encoder, tenant)
        return trained.router(encoder, TrainingSet(tools, (), stored.max_error))

    async def offer(
        self, agent: str, trained: Mapping[str, QuestionFolder], entailment: EntailmentFiles | None
    ) -> None:
        """Makes these, and no others, the agent's models for /v1/systemone."""
        offer = Offer({name: folder.head.version for name, folder in trained.items()})
        async with self._database.transaction(NO_TENANT) as connection:
            for folder in trained.values():
                if not await models.exists(connection, agent, (head := folder.head).version):
                    await _save_files(connection, folder)
                    stored = StoredModel(folder.digest, head.max_error, head.to_bytes())
                    await models.save(connection, agent, head.version, stored)
            if entailment:
                await _save_files(connection, entailment)
                offer = replace(offer, entailment=entailment.digest, entailment_label=entailment.label)
            await questions.announce(connection, agent, offer)

    async def load_question(self, agent: str, version: str) -> tuple[QuestionHead, Encoder]:
        async with self._database.transaction(NO_TENANT) as connection:
            stored = await models.find(connection, agent, version)
        if stored is None:
            raise _damaged(version)
        try:
            head = QuestionHead.from_bytes(stored.heads)
        except (ValueError, KeyError, TypeError):
            raise _damaged(version) from None
        return head, await self._encoder(stored.encoder, NO_TENANT)

    async def load_entailment(self, digest: str, label: int) -> Entailment:
        return await asyncio.to_thread(Entailment, *await self._files(digest, NO_TENANT), label)

    async def _files(self, digest: str, tenant: str) -> tuple[Path, Path]:
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
        async with self._database.transaction(tenant) as connection:
            await models.write_encoder(connection, digest, folder)
        graph, tokenizer = folder / models.GRAPH, folder / models.TOKENIZER
        if await asyncio.to_thread(lambda: digest_of(graph.read_bytes(), tokenizer.read_bytes())) != digest:
            raise ConfigError(f"The stored encoder {digest[:16]} is damaged. Restore the table `encoders`.")
        return graph, tokenizer

    async def _encoder(self, identity: str, tenant: str) -> Encoder:
        digest = identity.partition(":")[0]
        async with self._loading:
            if self._encoders.keys().isdisjoint((identity, digest)):
                self._encoders[digest] = await asyncio.to_thread(Encoder, *await self._files(digest, tenant))
            if identity not in self._encoders:
                self._encoders[identity] = await asyncio.to_thread(
                    as_calibrated, self._encoders[digest], identity, or_nearest=not self._exact
                )
        return self._encoders[identity]

    @cached_property
    def _scratch(self) -> "tempfile.TemporaryDirectory[str]":
        """Not the shared cache: an encoder may be one tenant's own."""
        return tempfile.TemporaryDirectory(prefix="twogear-encoders-")


def _damaged(version: str) -> ConfigError:
    return ConfigError(
        f"The stored model {version} is damaged, or another release of Twogear fitted it. "
        "Use that release, or restore the table `models`."
    )


async def _save_files(connection: Connection, encoder: HasFiles) -> None:
    if not await models.has_encoder(connection, encoder.digest):
        await models.save_encoder(connection, encoder.digest, *await asyncio.to_thread(_files_of, encoder))


def _files_of(encoder: HasFiles) -> tuple[bytes, bytes]:
    files = encoder.graph.read_bytes(), encoder.tokenizer.read_bytes()
    if digest_of(*files) != encoder.digest:
        raise ConfigError(f"The encoder in {encoder.graph.parent} changed while it was in use. Start again.")
    return files
