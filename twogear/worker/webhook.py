"""Announcing new inbox items, signed as Standard Webhooks specifies."""

import asyncio
import base64
import binascii
import hmac
import json
import time
from contextlib import suppress

import httpx2

from twogear import tls
from twogear.engine.spec.agent import Webhook
from twogear.faults import log
from twogear.store import inbox
from twogear.store.database import NO_TENANT, Database

# Where to look, not what is there: the receiver needs a key to read arguments or text.
_ANNOUNCED_FIELDS = ("id", "kind", "job", "agent", "tool", "role", "created_at", "expires_at")


def _signature(secret: str, message: bytes) -> str:
    key = secret.encode()
    if secret.startswith("whsec_"):
        with suppress(binascii.Error):
            key = base64.b64decode(secret.removeprefix("whsec_"))
    return "v1," + base64.b64encode(hmac.digest(key, message, "sha256")).decode()


async def announce(database: Database, agent: str, webhook: Webhook) -> None:
    async with database.transaction(NO_TENANT) as connection:
        due = await inbox.take_announcements(connection, agent)
    if due:
        async with httpx2.AsyncClient(timeout=10, verify=tls.trusted()) as http:
            await asyncio.gather(*(_send(database, http, webhook, tenant, item) for tenant, item in due))


async def _send(
    database: Database, http: httpx2.AsyncClient, webhook: Webhook, tenant: str, item: str
) -> None:
    async with database.transaction(tenant) as connection:
        waiting = await inbox.pending(connection, item=item)
    if not waiting:
        return
    data = {"tenant": tenant} | {key: waiting[0].get(key) for key in _ANNOUNCED_FIELDS}
    body = json.dumps({"type": "inbox.item_opened", "data": data}, default=lambda at: at.isoformat())
    now = str(int(time.time()))
    headers = {"content-type": "application/json", "webhook-id": item, "webhook-timestamp": now}
    headers["webhook-signature"] = _signature(webhook.secret, f"{item}.{now}.{body}".encode())
    try:
        response = await http.post(webhook.url, content=body, headers=headers)
        problem = None if response.is_success else f"HTTP {response.status_code}"
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        problem = type(error).__name__
    if problem:
        log.warning("The webhook did not take %s (%s). It will be sent again.", item, problem)
    async with database.transaction(tenant) as connection:
        await inbox.mark_announced(connection, item, delivered=problem is None)
