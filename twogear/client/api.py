"""The Python client. It does what the command line does, through the same API."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, Self
from urllib.parse import quote

from twogear.client.endpoint import Endpoint
from twogear.client.replay import replay
from twogear.client.transport import Transport
from twogear.engine.errors import NotFound, RateLimited, Unavailable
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
from twogear.schemas.insights import Draft, Replay, Report
from twogear.schemas.learning import Label, LabelExport, Learning, ReviewItem
from twogear.settings import read_settings

if TYPE_CHECKING:
    from twogear.agent import Agent

_PAGE = 1000
_OUTAGE_SECONDS = 30


def _segment(name: str) -> str:
    if not name.strip(". ") or "/" in name:
        raise NotFound(f"{name!r} is no job's, item's or key's name. Is a shell variable unset?")
    return quote(name, safe="", errors="replace")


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
        given = {name: value for name, value in (("url", url), ("api_key", api_key)) if value}
        self._endpoint = Endpoint(read_settings().model_copy(update=given), agent)
        self._api = Transport(self._endpoint)
        self._on_record = on_record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._api.close()
        self._endpoint.close()

    def run(
        self,
        goal: str,
        *,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        detach: bool = False,
    ) -> Job:
        """Start a job, and return it once it has ended or waits for a person; with `detach`, at once."""
        body = {
            "goal": goal,
            "id": id,
            "context": dict(context or {}),
            "agent": self._endpoint.prepare_to_run(),
        }
        job = Job(**self._api.send("POST", "/jobs", body))
        return job if detach else self._follow(job, 0)

    def wait(self, job_id: str) -> Job:
        """Follow a job until it has ended or waits for a person."""
        return self._follow(self.show(job_id), 0)

    def show(self, job_id: str) -> Job:
        return Job(**self._api.send("GET", f"/jobs/{_segment(job_id)}"))

    def jobs(self, *, status: str | None = None, before: str | None = None, limit: int = 100) -> list[Job]:
        """Newest first. For the next page, pass the last job's id as `before`."""
        return [
            Job(**job) for job in self._api.send("GET", "/jobs", status=status, before=before, limit=limit)
        ]

    def cancel(self, job_id: str) -> Job:
        return self._see_through(self._api.send("POST", f"/jobs/{_segment(job_id)}/cancel"))

    def inbox(self) -> list[Item]:
        items: list[Item] = []
        while True:
            page = self._api.send("GET", "/inbox", after=items[-1].id if items else None, limit=_PAGE)
            items += [Item(**item) for item in page]
            if len(page) < _PAGE:
                return items

    def approve(self, item: str, *, args: Mapping[str, Any] | None = None, reason: str | None = None) -> Job:
        """`args` changes the named arguments first, and `None` removes one."""
        return self._decide(item, action="approve", args=args and dict(args), reason=reason)

    def reject(self, item: str, *, reason: str | None = None) -> Job:
        return self._decide(item, action="reject", reason=reason)

    def answer(
        self,
        item: str,
        text: str | None = None,
        *,
        tool: str | None = None,
        args: Mapping[str, Any] | None = None,
        reason: str | None = None,
    ) -> Job:
        """Answer a question with text, or an escalation with final text or a call."""
        return self._decide(
            item, action="answer", text=text, tool=tool, args=args and dict(args), reason=reason
        )

    def resolve(
        self,
        item: str,
        outcome: Literal["done", "retry", "failed"],
        *,
        result: Any = None,
        reason: str | None = None,
    ) -> Job:
        """Say what became of a call whose outcome is unknown."""
        return self._decide(item, action=outcome, result=result, reason=reason)

    def audit_show(self, job_id: str | None = None, *, full: bool = True) -> Iterator[AuditRecord]:
        """A job's records, or the tenant's register. Without `full`, large contents are left out."""
        path = "/audit/register" if job_id is None else f"/jobs/{_segment(job_id)}/records"
        start = 0
        while True:
            page = RecordPage(**self._api.send("GET", path, start=start, full=full))
            yield from page.records
            if not page.more:
                return
            start = page.records[-1].seq + 1

    def audit_verify(self, job_id: str | None = None) -> Verification:
        return Verification(**self._api.send("GET", "/audit/verify", job=job_id, patient=True))

    def audit_export(self, out: BinaryIO, job_id: str | None = None) -> None:
        with self._api.stream("GET", "/audit/export", job=job_id, patient=True) as response:
            for chunk in response.iter_bytes():
                out.write(chunk)

    def audit_erase(self, job_id: str) -> Job:
        return Job(**self._api.send("DELETE", f"/jobs/{_segment(job_id)}/content"))

    def replay(
        self,
        under: "Agent | str | os.PathLike[str] | None" = None,
        *,
        job: str | None = None,
        on_progress: Callable[[int, int, int], None] | None = None,
    ) -> Replay:
        """Decide and judge past jobs again: under the recorded versions, or `under` another agent.

        `on_progress` is given the decisions so far, the jobs so far, and the jobs in all.
        """
        return replay(self._api, None if under else self._endpoint.agent_name(), under, job, on_progress)

    def report(self, *, since: datetime | None = None) -> Report:
        """Figures for the jobs that began at `since` or later."""
        start = since and since.astimezone().isoformat()
        return Report(
            **self._api.send("GET", "/report", agent=self._endpoint.agent_name(), since=start, patient=True)
        )

    def playbook_propose(self, *, min_jobs: int = 3) -> list[Draft]:
        """Drafts of playbooks, each from at least `min_jobs` completed jobs. Nothing is applied."""
        agent = self._endpoint.agent_name()
        drafts = self._api.send("GET", "/playbooks/drafts", agent=agent, min_jobs=min_jobs, patient=True)
        return [Draft(**draft) for draft in drafts]

    def review(self, *, useful: int = 15, sample: int = 5) -> list[ReviewItem]:
        """Decisions to label: a random sample of System 1's calls, then disputed, rare and unsure ones."""
        body = {"agent": self._endpoint.agent_name(), "useful": useful, "sample": sample}
        return [ReviewItem(**item) for item in self._api.send("POST", "/review", body)]

    def label(self, decision: str, tool: str | None, *, args: Mapping[str, Any] | None = None) -> Label:
        """Say which tool should have come next, if any. `decision` is a review item's id, or a job's."""
        body = {"id": decision, "tool": tool, "args": None if args is None else dict(args)}
        return Label(**self._api.send("POST", "/labels", body))

    def labels(self) -> LabelExport:
        return LabelExport(
            **self._api.send("GET", "/labels", agent=self._endpoint.agent_name(), patient=True)
        )

    def learning(self, *, check: bool = False) -> Learning:
        """The champion, the challenger, the live error and alerts. `check` looks for drift first."""
        if check:
            return self._learn("check")
        return Learning(**self._api.send("GET", "/learning", agent=self._endpoint.agent_name()))

    def retrain(self) -> Learning:
        """Train a challenger on the labels, and wait until it is judged. It only shadows."""
        return self._learn("retrain")

    def promote(self, *, canary: float | None = None) -> Learning:
        """Give the challenger every job, or the share `canary`. A refusal is an error that says why."""
        return self._learn("promote", canary=canary)

    def rollback(self) -> Learning:
        """End the canary, or else go back to the former champion."""
        return Learning(
            **self._api.send("POST", "/learning/rollback", {"agent": self._endpoint.agent_name()})
        )

    def halt(
        self, *, tenant: str | None = None, tool: str | None = None, system1: bool = False
    ) -> list[Halt]:
        """Returns the halts that stand."""
        return self._switch("/halt", tenant, tool, system1)

    def resume(
        self, *, tenant: str | None = None, tool: str | None = None, system1: bool = False
    ) -> list[Halt]:
        """Lifts the halt that was set with the same arguments. Returns those that still stand."""
        halts = self._switch("/resume", tenant, tool, system1)
        self._see_released_through()
        return halts

    def policy_apply(self, file: str | os.PathLike[str] | None = None) -> PolicyVersion:
        """Publish the policy in a policy file, or by default the one in the agent's file."""
        policy = self._endpoint.read_policy(None if file is None else Path(file))
        body = {"policy": policy.model_dump(by_alias=True), "from_agent_file": file is None}
        return PolicyVersion(
            **self._api.send("POST", "/policy", body | {"agent": self._endpoint.agent_name()})
        )

    def policy_history(self) -> list[PolicyVersion]:
        return [
            PolicyVersion(**row)
            for row in self._api.send("GET", "/policy", agent=self._endpoint.agent_name())
        ]

    def catalog_show(self) -> list[CatalogTool]:
        return [
            CatalogTool(**row) for row in self._api.send("GET", "/catalog", agent=self._endpoint.agent_name())
        ]

    def catalog_accept(
        self, tool: CatalogTool, *, key: str | os.PathLike[str] | None = None
    ) -> list[CatalogTool]:
        """Pin a tool exactly as `catalog_show` showed it. The private `key` signs it, and is not sent."""
        from twogear.engine.spec.catalog import Descriptor, signed_bytes
        from twogear.store.keys import load_signer

        descriptor = Descriptor.model_validate(tool.descriptor)
        signature = None if key is None else load_signer(Path(key)).sign(signed_bytes(tool.agent, descriptor))
        body = {"agent": tool.agent, "descriptor": descriptor, "signature": signature}
        tools = [CatalogTool(**row) for row in self._api.send("POST", "/catalog", body)]
        self._see_released_through()
        return tools

    def keys_create(
        self, name: str, *, tenant: str | None = None, roles: Sequence[str] = (), scope: str | None = None
    ) -> str:
        body = {"name": name, "tenant": tenant, "roles": list(roles), "scope": scope}
        return str(self._api.send("POST", "/keys", body)["api_key"])

    def keys_revoke(self, name: str, *, tenant: str | None = None) -> None:
        self._api.send("DELETE", f"/keys/{_segment(name)}", tenant=tenant)

    def keys_list(self, *, tenant: str | None = None) -> list[Key]:
        return [Key(**row) for row in self._api.send("GET", "/keys", tenant=tenant)]

    def _learn(self, what: str, **options: Any) -> Learning:
        body = {"agent": self._endpoint.prepare_to_run(), **options}
        return Learning(**self._api.send("POST", f"/learning/{what}", body, patient=True))

    def _switch(self, path: str, tenant: str | None, tool: str | None, system1: bool) -> list[Halt]:
        return [
            Halt(**row)
            for row in self._api.send("POST", path, {"tenant": tenant, "tool": tool, "system1": system1})
        ]

    def _decide(self, item: str, **answer: Any) -> Job:
        return self._see_through(self._api.send("POST", f"/inbox/{_segment(item)}", answer))

    def _see_through(self, changed: dict[str, Any]) -> Job:
        """With no stack of its own to go on in, a job gets this client's until it ends or waits again."""
        job = Job(**changed)
        return job if self._endpoint.is_served(job.agent) else self._follow(job, job.records)

    def _see_released_through(self) -> None:
        if self._endpoint.is_transient:
            for job in reversed(self.jobs(status="running", limit=_PAGE)):
                self._follow(job, job.records)

    def _follow(self, job: Job, start: int) -> Job:
        if job.status == "running" and not self._endpoint.prepare_to_continue(job.agent):
            return job
        path, heard_at, warned = f"/jobs/{_segment(job.id)}/records", time.monotonic(), False
        while True:
            try:
                page = RecordPage(**self._api.send("GET", path, start=start, wait=10))
            except (Unavailable, RateLimited):
                if time.monotonic() - heard_at > _OUTAGE_SECONDS:
                    raise
                time.sleep(1)
                continue
            heard_at = time.monotonic()
            if start == 1 and page.status == "running" and not page.records and not warned:
                log.warning(
                    "No worker has taken job %s yet. Is `twogear worker` running for %s?", job.id, job.agent
                )
                warned = True
            for record in page.records:
                start = record.seq + 1
                if self._on_record:
                    self._on_record(record)
            if page.status != "running" and not page.more:
                job = self.show(job.id)
                if job.status != "running" and job.records <= start:
                    return job
