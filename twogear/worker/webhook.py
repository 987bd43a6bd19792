"""Announcing new inbox items and the ends of jobs, signed as Standard Webhooks specifies."""

import asyncio
import base64
import binascii
import hmac
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx2

from twogear import tls
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Ended
from twogear.engine.spec.agent import Webhook
from twogear.faults import log
from twogear.schemas.api import to_json
from twogear.store import inbox, jobs, links
from twogear.store.database import NO_TENANT, Database
from twogear.store.operations import endings

# Where to look, and the summary that the agent file asks for. Arguments and text take a key to read.
_ITEM_FIELDS = ("id", "kind", "job", "agent", "tool", "role", "summary", "created_at", "expires_at")


def _signature(secret: str, message: bytes) -> str:
    key = secret.encode()
    if secret.startswith("whsec_"):
        with suppress(binascii.Error):
            key = base64.b64decode(secret.removeprefix("whsec_"))
    return "v1," + base64.b64encode(hmac.digest(key, message, "sha256")).decode()


async def announce(database: Database, agent: str, webhook: Webhook) -> None:
    """Sends all that is due, a batch at a time."""
    while True:
        async with database.transaction(NO_TENANT) as connection:
            items, ended = (
                await inbox.take_announcements(connection, agent),
                await endings.take(connection, agent),
            )
        if not items and not ended:
            return
        async with httpx2.AsyncClient(timeout=10, verify=tls.trusted()) as http:
            sender = _Sender(database, http, webhook)
            await asyncio.gather(
                *(sender.item(*each) for each in items), *(sender.ending(*each) for each in ended)
            )


@dataclass(frozen=True)
class _Sender:
    database: Database
    http: httpx2.AsyncClient
    webhook: Webhook

    async def item(self, tenant: str, item: str) -> None:
        async with self.database.transaction(tenant) as connection:
            waiting = await inbox.pending(connection, item=item)
        if not waiting:
            return
        data = {"tenant": tenant} | {key: waiting[0].get(key) for key in _ITEM_FIELDS}
        delivered = await self._post(item, "inbox.item_opened", data)
        async with self.database.transaction(tenant) as connection:
            await inbox.mark_announced(connection, item, delivered=delivered)

    async def ending(self, ref: JobRef, seq: int) -> None:
        """From its record, since a job that was retried has moved on."""
        async with self.database.transaction(ref.tenant) as connection:
            job, link = await jobs.view(connection, ref), (await links.page(connection, ref.uid, seq, 1))[0]
        ended = link.record()
        assert isinstance(ended, Ended)
        data = {"tenant": ref.tenant, "job": job["id"], "agent": job["agent"], "parent": job.get("parent")}
        data |= {"status": ended.status, "stop_reason": ended.stop_reason, "ended_at": link.at}
        delivered = await self._post(f"end_{ref.uid}_{seq}", "job.ended", data)
        async with self.database.transaction(ref.tenant) as connection:
            await endings.mark_announced(connection, ref, seq, delivered=delivered)

    async def _post(self, event: str, kind: str, data: dict[str, Any]) -> bool:
        body, now = to_json({"type": kind, "data": data}), str(int(time.time()))
        headers = {"content-type": "application/json", "webhook-id": event, "webhook-timestamp": now}
        headers["webhook-signature"] = _signature(self.webhook.secret, f"{event}.{now}.{body}".encode())
        try:
            response = await self.http.post(self.webhook.url, content=body, headers=headers)
            problem = None if response.is_success else f"HTTP {response.status_code}"
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            problem = type(error).__name__
        if problem:
            log.warning("The webhook did not take %s (%s). It will be sent again.", event, problem)
        return problem is None
