"""What one job's records mean for its parent and its children. All of it shares one commit, so none happens twice."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

from twogear.engine.errors import Conflict, InvalidRequest
from twogear.engine.job import inbox, machine, requests
from twogear.engine.job import records as r
from twogear.engine.job.commands import JobRef
from twogear.engine.job.encoding import Record
from twogear.engine.job.state import OpenChildren
from twogear.store.database import Connection
from twogear.store.journal.edit import Edit

Open = Callable[[JobRef], Awaitable[Edit]]
"""Locks another job in the same transaction, whether it has ended or not."""


async def found(connection: Connection, tenant: str, family: str) -> None:
    await connection.execute(
        "INSERT INTO families (id, tenant) VALUES ($1, $2) ON CONFLICT DO NOTHING", family, tenant
    )


async def follow(edit: Edit, record: Record, open_job: Open) -> None:
    state, tenant = edit.job.state, edit.ref.tenant
    if isinstance(record, r.ChildStarted):
        await (_retry_child if record.again else _start_child)(edit, record, open_job)
    if not isinstance(record, r.CancelRequested | r.Ended | r.Retried):
        return
    for uid in sorted(state.children.open if state.children else ()):
        child = await open_job(JobRef(tenant, uid))
        if child.job.state.ended:
            _report_end(edit, child)  # It ended while its parent could not listen.
        elif not isinstance(record, r.Retried):
            machine.request_cancel(child.job, "parent_cancelled", by=getattr(record, "by", None))
            child.wake = True
    if state.children and isinstance(record, r.CancelRequested):
        for stopped in [each for each in state.children.started if each.status == "stopped"]:
            child = await open_job(JobRef(tenant, stopped.uid))
            requests.cancel(child.job, "parent_cancelled", by=record.by)
            child.wake = True
    if state.parent and not isinstance(record, r.CancelRequested):
        parent = await open_job(JobRef(tenant, state.parent))
        (_report_end if state.ended else _report_retry)(parent, edit)


async def _start_child(parent: Edit, record: r.ChildStarted, open_job: Open) -> None:
    state, connection, definition = parent.job.state, parent.connection, (await parent.terms()).definition
    assert state.frame is not None and state.children is not None
    if parent.family is None:
        parent.family = state.uid
        await found(connection, state.tenant, state.uid)
        await connection.execute("UPDATE jobs SET family = uid WHERE uid = $1", state.uid)
    # A caller may have taken the plain id for a job of its own.
    await connection.execute(
        """INSERT INTO jobs (uid, tenant, id, agent, parent, family, schedule)
           SELECT $1::uuid, $2,
               $3 || CASE WHEN EXISTS (SELECT FROM jobs WHERE id = $3) THEN '~' || $1::uuid ELSE '' END, $4, $5, $6,
               (SELECT schedule FROM jobs WHERE uid = $5)""",
        *(record.uid, state.tenant, record.job, state.agent, state.uid, parent.family),
    )
    child, call = await open_job(JobRef(state.tenant, record.uid)), state.children.calls[record.index]
    child.job.add(
        r.Started(
            job=child.ref.id,
            agent=state.agent,
            by=state.started_by,
            local=state.started_locally,
            parent=state.uid,
            within=[*state.within, state.frame.name],
            asked_by=sorted(inbox.requesters(state) - {state.started_by}),
            authors=sorted(inbox.authors(state, state.calls[0]) - inbox.requesters(state)),
            budget=state.budget_changes,
            goal=state.goal
            if definition.playbooks[call.tool].reads_the_request
            else requests.goal_for(call.tool),
            context=state.context,
            salt=secrets.token_hex(16),
        )
    )
    if state.restored:
        child.job.add(r.Restored())
    requests.begin_with(child.job, definition, "code", call, child.policy_version)
    child.wake = True


async def _retry_child(parent: Edit, record: r.ChildStarted, open_job: Open) -> None:
    state, child = parent.job.state, await open_job(JobRef(parent.ref.tenant, record.uid))
    if not child.job.state.ended:
        return
    with suppress(Conflict, InvalidRequest):
        requests.retry(child.job, state.budget_changes, by=f"job:{state.id}")
        child.wake = True
        return
    _report_end(parent, child)


def _report_end(parent: Edit, child: Edit) -> None:
    state, children, ending = parent.job.state, parent.job.state.children, child.job.state.ending
    if ending and children and child.ref.uid in children.open and not state.ended:
        uid, status = child.ref.uid, ending.status
        parent.job.add(
            r.ChildEnded(
                uid=uid,
                job=child.ref.id,
                status=status,
                stop_reason=ending.stop_reason,
                result=ending.result,
                handed_over=ending.completed_by in ("system2", "human"),
            )
        )
        machine.settle(parent.job)
        parent.wake |= state.wait(OpenChildren) is None


def _report_retry(parent: Edit, child: Edit) -> None:
    """A parent that is still at that step waits for the child again."""
    state, children, uid = parent.job.state, parent.job.state.children, child.ref.uid
    if children and uid in children.places and uid not in children.open and not state.ending:
        parent.job.add(r.ChildStarted(index=children.places[uid], uid=uid, job=child.ref.id, again=True))
