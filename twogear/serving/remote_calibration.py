"""Calibrating a remote System 1 on the agent's rows. Each of its answers is paid for once."""

import asyncio
import logging
import time
from dataclasses import asdict

from twogear.engine.canonical import digest
from twogear.serving.remote_client import UNAVAILABLE, Reply, Vote
from twogear.serving.remote_tier import RemoteCalibration, RemoteTier, Sample
from twogear.store.database import NO_TENANT, Database
from twogear.store.learning import models

log = logging.getLogger("twogear.remote")
log.setLevel(logging.INFO)  # Its few lines say what was shown, and what it cost.

_AT_ONCE = 8
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 30.0, 1800.0


class _Interrupted(Exception):
    pass


class Calibrator:
    def __init__(self, database: Database, tier: RemoteTier) -> None:
        self._database, self._tier = database, tier
        self._sample: Sample | None = None
        self._not_before, self._pause = 0.0, _FIRST_PAUSE_SECONDS

    async def keep_up(self) -> None:
        """Does nothing while the model that answers has a calibration."""
        if not self._is_due() or time.monotonic() < self._not_before:
            return None
        await self._load()
        if not self._is_due():
            return self._report(self._tier.last_served_by or [*self._tier.calibrations][-1])
        self._not_before = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        try:
            await self._calibrate()
        except _Interrupted as cause:
            log.warning(
                "The remote System 1 is not calibrated, since %s. Check `system1.remote`. "
                "It takes familiar requests only, and calibration is tried again later.",
                cause,
            )

    def _is_due(self) -> bool:
        tier = self._tier
        if not tier.has_rows or (self._sample and not self._sample.texts):
            return False
        return tier.last_served_by not in tier.calibrations if tier.last_served_by else not tier.calibrations

    async def _load(self) -> None:
        async with self._database.transaction(NO_TENANT) as connection:
            stored = await models.calibrations(connection, self._tier.basis)
        self._tier.calibrations = {name: RemoteCalibration.from_facts(body) for name, body in stored.items()}

    async def _calibrate(self) -> None:
        tier, paid = self._tier, Reply()
        sample = self._sample = self._sample or await asyncio.to_thread(tier.sample)
        if not sample.texts:
            log.info("The remote System 1 takes familiar requests only: no row is one that it would get.")
            return
        try:
            served_by, votes = await self._votes(sample.texts, paid)
        finally:
            if paid.tokens:
                log.info(
                    "Calibrating the remote System 1 used %d tokens ($%.4f).",
                    paid.tokens,
                    tier.client.cost(paid),
                )
        calibration = await asyncio.to_thread(tier.calibrate, sample, votes)
        async with self._database.transaction(NO_TENANT) as connection:
            await models.save_calibration(connection, tier.basis, served_by, asdict(calibration))
        await self._load()  # If another worker was quicker, all use that one's.
        tier.last_served_by = served_by
        self._report(served_by)

    async def _votes(self, texts: list[str], paid: Reply) -> tuple[str, dict[str, Vote]]:
        """The first answer says which model is there, and so which stored votes still count."""
        client, served_by, waiting, unreadable = self._tier.client, None, texts, 0
        votes: dict[str, Vote] = {}
        while waiting:
            count = 1 if served_by is None else _AT_ONCE
            asked, waiting = waiting[:count], waiting[count:]
            replies = dict(zip(asked, await asyncio.gather(*map(client.ask, asked)), strict=True))
            for reply in replies.values():
                paid.input_tokens += reply.input_tokens
                paid.output_tokens += reply.output_tokens
            if served_by is None and replies[asked[0]].vote:
                served_by = replies[asked[0]].served_by
                votes = await self._stored(texts, served_by)
                waiting = [text for text in waiting if text not in votes]
            new = {
                text: each.vote for text, each in replies.items() if each.vote and each.served_by == served_by
            }
            if new and served_by is not None:
                async with self._database.transaction(NO_TENANT) as connection:
                    rows = {digest(text): asdict(vote) for text, vote in new.items()}
                    await models.save_votes(connection, client.question, served_by, rows)
            votes = new | votes
            for reply in replies.values():
                unreadable += reply.vote is None
                if reply.fault == UNAVAILABLE or (reply.fault and unreadable > 2 + len(votes) / 10):
                    raise _Interrupted(reply.cause)
                if reply.vote and reply.served_by != served_by:
                    raise _Interrupted("several models answer under its name; name one of them as `model`")
        if served_by is None:
            raise _Interrupted("none of its answers was valid")
        return served_by, votes

    async def _stored(self, texts: list[str], served_by: str) -> dict[str, Vote]:
        async with self._database.transaction(NO_TENANT) as connection:
            stored = await models.votes(connection, self._tier.client.question, served_by)
        found = ((text, stored.get(digest(text))) for text in texts)
        return {text: Vote([*map(tuple, vote["ranking"])], vote["none"]) for text, vote in found if vote}

    def _report(self, served_by: str) -> None:
        said = "is uncertified, so it takes only familiar requests. `system1.calibration` can certify it."
        if certificate := self._tier.calibrations[served_by].certificate:
            said = certificate.explain(self._tier.max_error)
        log.info("The remote System 1 (%s) %s", served_by, said)
