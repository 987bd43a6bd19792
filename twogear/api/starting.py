"""Starting a job under an id, or finding that the same request has started it."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from twogear.api.service import Service
from twogear.engine.audit.chain import Link
from twogear.engine.canonical import canonical, digest, dumps
from twogear.engine.errors import Conflict, TooLarge
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Decided, Started
from twogear.engine.limits import MAX_ARGUMENT_BYTES
from twogear.engine.policy.roles import Principal
from twogear.store import jobs, links
from twogear.store.database import Connection

Call = tuple[str, dict[str, Any]]
AlsoStore = Callable[[Connection, JobRef], Awaitable[None]]


@dataclass(frozen=True)
class Order:
    """What a job is for: a goal, a playbook with its inputs, or an outside agent's call."""

    agent: str
    context: dict[str, Any] = field(default_factory=dict)
    goal: str = ""
    playbook: Call | None = None
    call: Call | None = None
    session: str | None = None

    def session_id(self, who: Principal) -> uuid.UUID | None:
        """A session is one key's own, so no other key can borrow its results or spend its budget."""
        if self.session is None:
            return None
        return uuid.UUID(digest([who.tenant, self.agent, who.name, self.session])[:32])


async def start(
    service: Service, who: Principal, job_id: str, order: Order, also: AlsoStore | None = None
) -> tuple[JobRef, bool]:
    """The job, and whether it is new. `also` writes in the transaction that stores a new one."""
    if order.call and len(await asyncio.to_thread(dumps, order.call[1])) > MAX_ARGUMENT_BYTES:
        raise TooLarge(
            f"The arguments are over {MAX_ARGUMENT_BYTES // 2**20} MiB. Pass large data by reference."
        )
    ref = JobRef(who.tenant, str(uuid.uuid4()), job_id)
    async with service.journal.starting(
        who, ref, job_id, order.agent, None, session=order.session_id(who), session_name=order.session
    ) as new:
        if new:
            new.goal, new.context, new.playbook, new.call = (
                order.goal,
                order.context,
                order.playbook,
                order.call,
            )
            if also:
                await also(new.connection, ref)
    if new:
        if not new.ended:
            await service.wake(order.agent, ref, "started")
        return ref, True
    async with service.transaction(who) as connection:
        ref = await jobs.find(connection, job_id)
        first = await links.page(connection, ref.uid, 0)
    if other := await asyncio.to_thread(_difference, first, who, order):
        raise Conflict(
            f"The id of job {job_id!r} is in use, with {other}. Nothing was started. Use a new id."
        )
    return ref, False


async def is_callers_own(connection: Connection, job: JobRef, who: Principal, agent: str) -> bool:
    started = (await links.page(connection, job.uid, 0, largest_content=1))[0].record()
    return isinstance(started, Started) and (started.by, started.agent) == (who.name, agent)


def _difference(first: list[Link], who: Principal, order: Order) -> str | None:
    """Content that is erased cannot differ, so a late resend still starts nothing."""
    started = first[0].record()
    assert isinstance(started, Started)
    decision = next((link for link in first[:3] if link.kind == Decided.KIND), None)
    decided = decision and decision.record()
    given = decided if isinstance(decided, Decided) and decided.final else None
    if started.agent != order.agent:
        return "another agent"
    if who.only and started.by != who.name:
        return "another key"
    if bool(given and given.source == "external") != bool(order.call):
        return "another kind of job"
    if started.session != (order.session and str(order.session_id(who))):
        return "another session"
    if first[0].content is None:
        return None
    if canonical(started.context) != canonical(order.context):
        return "another context"
    if (asked := order.call or order.playbook) is None:
        return "another goal" if started.goal != order.goal else None
    if given is None:
        return "another goal"
    if given.calls[0].tool != asked[0]:
        return "another tool" if order.call else "another playbook"
    if canonical(given.calls[0].args) != canonical(asked[1]):
        return "other arguments" if order.call else "other inputs"
    return None
