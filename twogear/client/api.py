"""The blocking client. Each method runs `AsyncClient`'s, on I/O that blocks instead of suspending."""

import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Self, TypeVar

from twogear.client.async_api import AsyncClient
from twogear.client.io import BlockingIo, finish
from twogear.schemas.api import AuditRecord

if TYPE_CHECKING:
    from twogear.agent import Agent

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Awaitable[T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def blocking(self: "Client", /, *args: P.args, **options: P.kwargs) -> T:
        return finish(method(self._client, *args, **options))

    return blocking


def _iterating(
    method: Callable[Concatenate[AsyncClient, P], AsyncIterator[T]],
) -> Callable[Concatenate["Client", P], Iterator[T]]:
    @functools.wraps(method)
    def iterating(self: "Client", /, *args: P.args, **options: P.kwargs) -> Iterator[T]:
        parts = method(self._client, *args, **options)
        while True:
            try:
                yield finish(anext(parts))
            except StopAsyncIteration:
                return

    return iterating


class Client:
    """Talks to `url` (default TWOGEAR_URL), else to the local stack.

    If `twogear dev` is not running, the local stack is started for `agent` when it is first needed, and
    stopped by `close` or at the end of a `with` block. `on_record` sees each record of a job being followed.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        agent: "Agent | str | os.PathLike[str] | None" = None,
        on_record: Callable[[AuditRecord], None] | None = None,
    ) -> None:
        self._client = AsyncClient(url, api_key, agent=agent, on_record=on_record)
        self._api = self._client._api
        self._client._io = BlockingIo(self._api)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(AsyncClient.close)
    run = _blocking(AsyncClient.run)
    call = _blocking(AsyncClient.call)
    send = _blocking(AsyncClient.send)
    retry = _blocking(AsyncClient.retry)
    wait = _blocking(AsyncClient.wait)
    show = _blocking(AsyncClient.show)
    jobs = _blocking(AsyncClient.jobs)
    cancel = _blocking(AsyncClient.cancel)
    inbox = _blocking(AsyncClient.inbox)
    approve = _blocking(AsyncClient.approve)
    reject = _blocking(AsyncClient.reject)
    answer = _blocking(AsyncClient.answer)
    resolve = _blocking(AsyncClient.resolve)
    audit_show = _iterating(AsyncClient.audit_show)
    audit_verify = _blocking(AsyncClient.audit_verify)
    audit_calls = _blocking(AsyncClient.audit_calls)
    audit_export = _blocking(AsyncClient.audit_export)
    audit_erase = _blocking(AsyncClient.audit_erase)
    replay = _blocking(AsyncClient.replay)
    report = _blocking(AsyncClient.report)
    playbook_propose = _blocking(AsyncClient.playbook_propose)
    review = _blocking(AsyncClient.review)
    label = _blocking(AsyncClient.label)
    labels = _blocking(AsyncClient.labels)
    learning = _blocking(AsyncClient.learning)
    retrain = _blocking(AsyncClient.retrain)
    promote = _blocking(AsyncClient.promote)
    rollback = _blocking(AsyncClient.rollback)
    halt = _blocking(AsyncClient.halt)
    resume = _blocking(AsyncClient.resume)
    policy_apply = _blocking(AsyncClient.policy_apply)
    policy_history = _blocking(AsyncClient.policy_history)
    catalog_show = _blocking(AsyncClient.catalog_show)
    catalog_accept = _blocking(AsyncClient.catalog_accept)
    keys_create = _blocking(AsyncClient.keys_create)
    keys_revoke = _blocking(AsyncClient.keys_revoke)
    keys_list = _blocking(AsyncClient.keys_list)
