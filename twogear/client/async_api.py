"""The Python client. It does what the command line does, through the same API."""

import math
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, Self
from urllib.parse import quote

from twogear.client.endpoint import Endpoint
from twogear.client.io import AsyncIo, Io
from twogear.client.replay import replay
from twogear.client.transport import Interrupted, Transport
from twogear.engine.canonical import loads
from twogear.engine.errors import InvalidRequest, NotFound, RateLimited, Unavailable
from twogear.faults import log
from twogear.schemas.api import (
    AuditRecord,
    CatalogTool,
    Halt,
    Item,
    Job,
    Key,
    PolicyVersion,
    RecordPage,
    Verification,
)
from twogear.schemas.calls import CallState
from twogear.schemas.insights import CallRecord, Draft, Replay, Report
from twogear.schemas.learning import Label, LabelExport, Learning, ReviewItem
from twogear.settings import read_settings

if TYPE_CHECKING:
    from twogear.agent import Agent

_PAGE = 1000
_OUTAGE_SECONDS = 30
_WAIT_SECONDS = 10

Until = Literal["paused", "ended"]


def _segment(name: str) -> str:
    if not name.strip(". ") or "/" in name:
        raise NotFound(f"{name!r} is no job's, item's or key's name. Is a shell variable unset?")
    return quote(name, safe="", errors="replace")


def _path(job: str | Job) -> str:
    return f"/jobs/{_segment(job.id if isinstance(job, Job) else job)}"


def _arguments(given: Mapping[str, Any] | str | None) -> Any:
    if not isinstance(given, str):
        return dict(given) if isinstance(given, Mapping) else given or {}
    try:
        return loads(given.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The arguments are not JSON ({error}). Give one JSON object.") from None


def _has_reached(status: str | None, until: Until) -> bool:
    return status != "running" and (status != "waiting" or until == "paused")


class AsyncClient:
    """Talks to `url` (default TWOGEAR_URL), else to the local stack. `Client` has the same methods, blocking.

    If `twogear dev` is not running, the local stack is started for `agent` when it is first needed, and
    stopped by `close` or at the end of the `with` block. `on_record` sees each record of a job being followed.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        agent: "Agent | str | os.PathLike[str] | None" = None,
        on_record: Callable[[AuditRecord], None] | None = None,
    ) -> None:
        given = {name: value for name, value in (("url", url), ("api_key", api_key)) if value}
        self._endpoint = Endpoint(read_settings().model_copy(update=given), agent)
        self._api = Transport(self._endpoint)
        self._io: Io = AsyncIo(self._api)
        self._on_record = on_record
        self._always_follows = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._api.close_async()
        self._api.close()
        await self._io.run(self._endpoint.close)

    async def run(
        self,
        goal: str | None = None,
        *,
        playbook: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        detach: bool = False,
    ) -> Job:
        """Start a job with a goal or a playbook, and return it once it has ended or waits; with `detach`, at once."""
        order = {"goal": goal, "playbook": playbook, "inputs": None if inputs is None else dict(inputs)}
        job = await self._start(order, id, context, wait=None if detach or self._on_record else _WAIT_SECONDS)
        return job if detach else await self._follow(job, 0)

    async def call(
        self,
        tool: str,
        args: Mapping[str, Any] | str | None = None,
        *,
        id: str | None = None,
        session: str | None = None,
        context: Mapping[str, Any] | None = None,
        wait: float | None = None,
    ) -> CallState:
        """Pass an outside agent's call through the gate. The same `id` again starts nothing, and gives its state.

        It returns once the call has ended or waits. With `wait`, once it has ended or after that many seconds.
        `args` may be the JSON text that a model wrote.
        """
        body = {
            "tool": tool,
            "args": _arguments(args),
            "id": secrets.token_hex(8) if id is None else id,
            "session": session,
            "context": dict(context or {}),
            "agent": await self._io.run(self._endpoint.prepare_to_run),
        }
        deadline, first = time.monotonic() + (math.inf if wait is None else wait), True
        while True:
            left = None if wait is None else max(0, min(deadline - time.monotonic(), _WAIT_SECONDS))
            call = CallState(**await self._insist("POST", "/calls", body | {"wait": left}, first=first))
            if call.ended or not time.monotonic() < deadline or (wait is None and call.status == "waiting"):
                return call
            first = False

    async def send(
        self,
        job_id: str | Job,
        name: str | None = None,
        data: Any = None,
        *,
        text: str | None = None,
        id: str | None = None,
    ) -> Job:
        """Send a job the event `name` with `data`, or steer its planner with `text`. One `id` counts once."""
        body = {"name": name, "data": data, "text": text, "id": secrets.token_hex(8) if id is None else id}
        return await self._see_through(
            await self._insist("POST", f"{_path(job_id)}/events", body, first=True)
        )

    async def retry(self, job_id: str | Job, *, budget: Mapping[str, Any] | None = None) -> Job:
        """Go on with a failed or stopped job, repeating no write. `budget` sets new limits for the whole job."""
        body = {"budget": dict(budget or {})}
        return await self._see_through(await self._io.send("POST", f"{_path(job_id)}/retry", body))

    async def wait(self, job_id: str | Job, until: Until = "paused") -> Job:
        """Follow a job until it has ended or waits. With `until="ended"`, also through its waits."""
        if until not in ("paused", "ended"):
            raise InvalidRequest(f"until={until!r} is no state to wait for. Use 'paused' or 'ended'.")
        return await self._follow(await self.show(job_id), 0, until)

    async def show(self, job_id: str | Job) -> Job:
        return Job(**await self._io.send("GET", _path(job_id)))

    async def jobs(
        self,
        *,
        status: str | None = None,
        session: str | None = None,
        before: str | None = None,
        limit: int = 100,
    ) -> list[Job]:
        """Newest first. For the next page, pass the last job's id as `before`."""
        page = await self._io.send("GET", "/jobs", status=status, session=session, before=before, limit=limit)
        return [Job(**job) for job in page]

    async def cancel(self, job_id: str | Job) -> Job:
        return await self._see_through(await self._io.send("POST", f"{_path(job_id)}/cancel"))

    async def inbox(self) -> list[Item]:
        items: list[Item] = []
        while True:
            page = await self._io.send("GET", "/inbox", after=items[-1].id if items else None, limit=_PAGE)
            items += [Item(**item) for item in page]
            if len(page) < _PAGE:
                return items

    async def approve(
        self, item: str, *, args: Mapping[str, Any] | None = None, reason: str | None = None
    ) -> Job:
        """`args` changes the named arguments first, and `None` removes one."""
        return await self._decide(item, action="approve", args=args and dict(args), reason=reason)

    async def reject(self, item: str, *, reason: str | None = None) -> Job:
        return await self._decide(item, action="reject", reason=reason)

    async def answer(
        self,
        item: str,
        text: str | None = None,
        *,
        tool: str | None = None,
        args: Mapping[str, Any] | None = None,
        reason: str | None = None,
    ) -> Job:
        """Answer a question with text, or an escalation with final text or a call."""
        return await self._decide(
            item, action="answer", text=text, tool=tool, args=args and dict(args), reason=reason
        )

    async def resolve(
        self,
        item: str,
        outcome: Literal["done", "retry", "failed"],
        *,
        result: Any = None,
        reason: str | None = None,
    ) -> Job:
        """Say what became of a call whose outcome is unknown."""
        return await self._decide(item, action=outcome, result=result, reason=reason)

    async def audit_show(self, job_id: str | None = None, *, full: bool = True) -> AsyncIterator[AuditRecord]:
        """A job's records, or the tenant's register. Without `full`, large contents are left out."""
        path = "/audit/register" if job_id is None else f"{_path(job_id)}/records"
        start = 0
        while True:
            page = RecordPage(**await self._io.send("GET", path, start=start, full=full))
            for record in page.records:
                yield record
            if not page.more:
                return
            start = page.records[-1].seq + 1

    async def audit_verify(self, job_id: str | None = None) -> Verification:
        return Verification(**await self._io.send("GET", "/audit/verify", job=job_id, patient=True))

    async def audit_calls(
        self,
        *,
        tool: str | None = None,
        approved_by: str | None = None,
        source: str | None = None,
        outcome: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        csv: BinaryIO | None = None,
    ) -> list[CallRecord]:
        """Every call that matches, newest first. With `csv`, they are written there instead."""
        query: dict[str, Any] = {
            "tool": tool,
            "approved_by": approved_by,
            "source": source,
            "outcome": outcome,
        }
        for name, moment in (("since", since), ("until", until)):
            query[name] = moment and moment.astimezone().isoformat()
        if csv is not None:
            await self._download(csv, "/audit/calls", format="csv", **query)
            return []
        return [
            CallRecord(**call) for call in await self._io.send("GET", "/audit/calls", patient=True, **query)
        ]

    async def audit_export(self, out: BinaryIO, job_id: str | None = None) -> None:
        await self._download(out, "/audit/export", job=job_id)

    async def _download(self, out: BinaryIO, path: str, **query: Any) -> None:
        def copy() -> None:
            with self._api.stream("GET", path, patient=True, **query) as response:
                for chunk in response.iter_bytes():
                    out.write(chunk)

        await self._io.run(copy)

    async def audit_erase(self, job_id: str) -> Job:
        return Job(**await self._io.send("DELETE", f"{_path(job_id)}/content"))

    async def replay(
        self,
        under: "Agent | str | os.PathLike[str] | None" = None,
        *,
        job: str | None = None,
        on_progress: Callable[[int, int, int], None] | None = None,
    ) -> Replay:
        """Decide and judge past jobs again: under the recorded versions, or `under` another agent.

        `on_progress` is given the decisions so far, the jobs so far, and the jobs in all.
        """
        agent = None if under else await self._agent()
        return await self._io.run(lambda: replay(self._api, agent, under, job, on_progress))

    async def report(self, *, since: datetime | None = None) -> Report:
        """Figures for the jobs that began at `since` or later."""
        start = since and since.astimezone().isoformat()
        return Report(
            **await self._io.send("GET", "/report", agent=await self._agent(), since=start, patient=True)
        )

    async def playbook_propose(self, *, min_jobs: int = 3) -> list[Draft]:
        """Drafts of playbooks, each from at least `min_jobs` completed jobs. Nothing is applied."""
        agent = await self._agent()
        drafts = await self._io.send("GET", "/playbooks/drafts", agent=agent, min_jobs=min_jobs, patient=True)
        return [Draft(**draft) for draft in drafts]

    async def review(self, *, useful: int = 15, sample: int = 5) -> list[ReviewItem]:
        """Decisions to label: a random sample of System 1's calls, then disputed, rare and unsure ones."""
        body = {"agent": await self._agent(), "useful": useful, "sample": sample}
        return [ReviewItem(**item) for item in await self._io.send("POST", "/review", body)]

    async def label(
        self, decision: str, tool: str | None, *, args: Mapping[str, Any] | None = None, replace: bool = False
    ) -> Label:
        """Say which tool should have come next, if any. `decision` is a review item's id, or a job's.

        It overrules another person's label only with `replace`.
        """
        body = {
            "id": decision,
            "tool": tool,
            "args": None if args is None else dict(args),
            "replace": replace,
        }
        return Label(**await self._io.send("POST", "/labels", body))

    async def labels(self) -> LabelExport:
        return LabelExport(**await self._io.send("GET", "/labels", agent=await self._agent(), patient=True))

    async def learning(self, *, check: bool = False) -> Learning:
        """The champion, the challenger, the live error and alerts. `check` looks for drift first."""
        if check:
            return await self._learn("check")
        return Learning(**await self._io.send("GET", "/learning", agent=await self._agent()))

    async def retrain(self) -> Learning:
        """Train a challenger on the labels, and wait until it is judged. It only shadows."""
        return await self._learn("retrain")

    async def promote(self, *, canary: float | None = None, model: str | None = None) -> Learning:
        """Give the challenger every job, or the share `canary`. With `model`, only if that is its version."""
        return await self._learn("promote", canary=canary, model=model)

    async def rollback(self, *, model: str | None = None) -> Learning:
        """End the canary, or else go back to the former champion. With `model`, only to withdraw that one."""
        return await self._learn("rollback", model=model)

    async def halt(
        self, *, tenant: str | None = None, tool: str | None = None, system1: bool = False
    ) -> list[Halt]:
        """Returns the halts that stand."""
        return await self._switch("/halt", tenant, tool, system1)

    async def resume(
        self,
        *,
        tenant: str | None = None,
        tool: str | None = None,
        system1: bool = False,
        by: str | None = None,
    ) -> list[Halt]:
        """Lifts your own halt with the same arguments, or that of the key `by`. Returns those that still stand."""
        halts = await self._switch("/resume", tenant, tool, system1, **{"by": by} if by else {})
        await self._see_released_through()
        return halts

    async def policy_apply(self, file: str | os.PathLike[str] | None = None) -> PolicyVersion:
        """Publish the policy in a policy file, or by default the one in the agent's file."""
        policy = await self._io.run(lambda: self._endpoint.read_policy(None if file is None else Path(file)))
        body = {"policy": policy.model_dump(by_alias=True), "from_agent_file": file is None}
        return PolicyVersion(**await self._io.send("POST", "/policy", body | {"agent": await self._agent()}))

    async def policy_history(self) -> list[PolicyVersion]:
        return [
            PolicyVersion(**row) for row in await self._io.send("GET", "/policy", agent=await self._agent())
        ]

    async def catalog_show(self) -> list[CatalogTool]:
        return [
            CatalogTool(**row) for row in await self._io.send("GET", "/catalog", agent=await self._agent())
        ]

    async def catalog_accept(
        self, tool: CatalogTool, *, key: str | os.PathLike[str] | None = None
    ) -> list[CatalogTool]:
        """Pin a tool exactly as `catalog_show` showed it. The private `key` signs it, and is not sent."""
        from twogear.engine.spec.catalog import Descriptor, signed_bytes
        from twogear.store.keys import load_signer

        descriptor = Descriptor.model_validate(tool.descriptor)
        signature = None if key is None else load_signer(Path(key)).sign(signed_bytes(tool.agent, descriptor))
        body = {"agent": tool.agent, "descriptor": descriptor, "signature": signature}
        tools = [CatalogTool(**row) for row in await self._io.send("POST", "/catalog", body)]
        await self._see_released_through()
        return tools

    async def keys_create(
        self,
        name: str,
        *,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        scope: str | None = None,
        only: Literal["read", "calls"] | None = None,
    ) -> str:
        """`only` confines the key to reading, or to making calls."""
        body = {"name": name, "tenant": tenant, "roles": list(roles), "scope": scope} | (
            {"only": only} if only else {}
        )
        return str((await self._io.send("POST", "/keys", body))["api_key"])

    async def keys_revoke(self, name: str, *, tenant: str | None = None) -> None:
        await self._io.send("DELETE", f"/keys/{_segment(name)}", tenant=tenant)

    async def keys_list(self, *, tenant: str | None = None) -> list[Key]:
        return [Key(**row) for row in await self._io.send("GET", "/keys", tenant=tenant)]

    async def _learn(self, what: str, **options: Any) -> Learning:
        body = {"agent": await self._io.run(self._endpoint.prepare_to_run), **options}
        return Learning(**await self._io.send("POST", f"/learning/{what}", body, patient=True))

    async def _switch(
        self, path: str, tenant: str | None, tool: str | None, system1: bool, **more: str
    ) -> list[Halt]:
        body = {"tenant": tenant, "tool": tool, "system1": system1, **more}
        return [Halt(**row) for row in await self._io.send("POST", path, body)]

    async def _decide(self, item: str, **answer: Any) -> Job:
        return await self._see_through(await self._io.send("POST", f"/inbox/{_segment(item)}", answer))

    async def _start(
        self, order: dict[str, Any], id: str | None, context: Mapping[str, Any] | None, **query: Any
    ) -> Job:
        body = {name: value for name, value in order.items() if value is not None} | {
            "id": id or f"job_{secrets.token_hex(8)}",  # With an id, the request is safe to send again.
            "context": dict(context or {}),
            "agent": await self._io.run(self._endpoint.prepare_to_run),
        }
        return Job(**await self._insist("POST", "/jobs", body, first=True, **query))

    async def _agent(self) -> str | None:
        return await self._io.run(self._endpoint.agent_name)

    async def _see_through(self, changed: dict[str, Any]) -> Job:
        """With no stack of its own to go on in, a job gets this client's until it ends or waits again."""
        job = Job(**changed)
        if self._endpoint.is_served(job.agent) and not self._always_follows:
            return job
        return await self._follow(job, job.records)

    async def _see_released_through(self) -> None:
        if self._endpoint.is_transient:
            for job in reversed(await self.jobs(status="running", limit=_PAGE)):
                await self._follow(job, job.records)

    async def _insist(
        self, method: str, path: str, body: Any = None, *, first: bool = False, **query: Any
    ) -> Any:
        """Outlasts a restart of the server. A `first` request that was plainly not taken fails at once."""
        failing_since = None
        while True:
            try:
                return await self._io.send(method, path, body, **query)
            except (Unavailable, RateLimited) as error:
                if first and failing_since is None and not isinstance(error, Interrupted):
                    raise
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > _OUTAGE_SECONDS:
                    raise
            await self._io.sleep(1)

    async def _follow(self, job: Job, start: int, until: Until = "paused") -> Job:
        """`on_record` is told of the records from `start` on."""
        name, path, warned = job.agent, _path(job), False
        reached = _has_reached(job.status, until) and job.held != "children"
        if not reached and not await self._io.run(lambda: self._endpoint.prepare_to_continue(name)):
            return job
        while not reached or (self._on_record and start < job.records):
            if self._on_record:
                start = await self._tell_records(self._on_record, path, start, until)
            wait = None if self._on_record else _WAIT_SECONDS
            job = Job(**(shown := await self._insist("GET", path, wait=wait, until=until)))
            reached = _has_reached(job.status, until) and not shown.get("children_running")
            if job.status == "running" and job.records == 1 and not warned:
                log.warning(
                    "No worker has taken job %s yet. Is `twogear worker` running for %s?", job.id, name
                )
                warned = True
        return job

    async def _tell_records(
        self, tell: Callable[[AuditRecord], None], path: str, start: int, until: Until
    ) -> int:
        """Goes on until the job is as wanted, or has been quiet for a while. Returns the next record's number."""
        while True:
            page = RecordPage(
                **await self._insist("GET", f"{path}/records", start=start, wait=_WAIT_SECONDS, until=until)
            )
            for record in page.records:
                tell(record)
                start = record.seq + 1
            if not page.records or (_has_reached(page.status, until) and not page.more):
                return start
