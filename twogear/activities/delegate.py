"""Seeing a task through on a remote harness. Any worker can take it up from the job's records."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from temporalio import activity

from twogear.activities.runtime import Runtime
from twogear.engine.errors import InvalidRequest, NotFound, TooLarge, Unavailable
from twogear.engine.job import effects, inbox
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Delegated
from twogear.engine.job.state import Delegation, JobState
from twogear.engine.job.transitions import JobChange
from twogear.engine.limits import MAX_FILE_BYTES, MAX_WORKSPACE_FILES, WRITTEN, confined
from twogear.engine.spec.catalog import Tool
from twogear.engine.templates import as_text
from twogear.store.journal import Edit
from twogear.store.workspace import Workspaces
from twogear.tools import harness
from twogear.tools.harness import Harness, HarnessError, Response, Usage, path_of


@dataclass(frozen=True)
class Ferry:
    workspaces: Workspaces
    tenant: str
    job_id: str

    async def load(self, paths: list[str]) -> dict[str, bytes]:
        try:
            return {
                confined(path): await self.workspaces.get(self.tenant, self.job_id, path) for path in paths
            }
        except (InvalidRequest, NotFound) as error:
            raise HarnessError("refused", str(error)) from None
        except Unavailable as error:
            raise HarnessError("unsent", str(error)) from None

    async def bring_back(self, harness: Harness, session: str, since: float) -> dict[str, Any]:
        """Every file of the session that the workspace did not hold as it is when the task began.

        Safe to repeat: a file that an earlier try has brought is named again.
        """
        held = await self.workspaces.listing(self.tenant, self.job_id)
        older = {file.path for file in held if file.written_at.timestamp() < since}
        written, left, seen = [], [], set()
        listed = await harness.listing(session)
        for file in listed[:MAX_WORKSPACE_FILES]:
            name = path_of(file)
            try:
                if (path := confined(name)) in seen:
                    raise InvalidRequest("The server lists another file under this path.")
                seen.add(path)
                written += await self._copy(harness, file, path, older)
            except (InvalidRequest, TooLarge) as error:
                left.append({"file": name, "why": str(error)})
            except HarnessError as error:
                if error.status != "refused":
                    raise
                left.append({"file": name, "why": str(error)})
        if (more := len(listed) - MAX_WORKSPACE_FILES) > 0:
            left.append({"file": f"{more} more", "why": f"A workspace holds {MAX_WORKSPACE_FILES} files."})
        return {WRITTEN: written} | ({"files_left_behind": left} if left else {})

    async def _copy(self, harness: Harness, file: dict[str, Any], path: str, older: set[str]) -> list[str]:
        if (body := await harness.download(file, MAX_FILE_BYTES)) is None:
            raise TooLarge(f"It is over {MAX_FILE_BYTES // 2**20} MiB.")
        if path in older and body == await self.workspaces.get(self.tenant, self.job_id, path):
            return []
        return [await self.workspaces.put(self.tenant, self.job_id, path, body)]


_WATCH_SECONDS = 0.5
_CANCEL_SECONDS = 30.0
_RETRY_SECONDS = 2.0
_CHARACTERS_PER_TOKEN = 4


class _Overtaken(Exception):
    """Another worker has moved the task on."""


class Delegate:
    """One stretch of a delegated call: from its claim, an answer or a restart, to a question or the end."""

    def __init__(self, runtime: Runtime, ref: JobRef, state: JobState, tool: Tool) -> None:
        call, spec = state.calls[0], runtime.spec.harnesses[tool.name]
        self._runtime, self._ref, self._tool, self._price = runtime, ref, tool, spec.price
        self._harness = Harness(spec)
        self._ferry = Ferry(Workspaces(runtime.journal.database), ref.tenant, state.id)
        self._step, self._args = call.id, call.exchange.args
        self._remote = replace(call.delegation or Delegation())
        self._turn = self._remote.turn
        self._key = f"{state.idempotency_key(call.id)}-{self._turn}"
        self._unwanted = bool(state.ending or state.usage.exceeded(state.budget))
        self._seconds = min(tool.timeout, state.budget.time - state.usage.seconds)
        self._began = time.monotonic()
        self._is_retrying = False

    async def run(self) -> None:
        following = asyncio.ensure_future(self._follow_through_faults())
        try:
            with suppress(_Overtaken):
                try:
                    await self._watch(following)
                except HarnessError as error:
                    await self._record_failure(error)
        finally:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)
            await self._harness.close()

    async def _watch(self, following: asyncio.Future[None]) -> None:
        """Passes on a cancellation or a time-out."""
        give_up_at, cancelled = math.inf, False
        while not (await asyncio.wait([following], timeout=_WATCH_SECONDS))[0]:
            running = self._remote.response if self._remote.request is None else None
            with suppress(Unavailable):
                job = await self._look()
                if (running or self._is_retrying) and activity.is_worker_shutdown():
                    return  # The next worker attaches to it.
                self._unwanted |= job.state.ending is not None
            if self._unwanted or time.monotonic() > self._began + self._seconds:
                give_up_at = min(give_up_at, time.monotonic() + _CANCEL_SECONDS)
                if running and not cancelled:
                    cancelled = await self._harness.cancel(running, None)
            if time.monotonic() > give_up_at:
                raise HarnessError("timeout", "The harness did not confirm that it had stopped the task.")
        following.result()

    async def _follow_through_faults(self) -> None:
        """A task that the server has named stays claimed through a fault, so that a cancellation reaches it."""
        while True:
            try:
                return await self._follow()
            except HarnessError as error:
                if not self._remote.response or error.status in ("refused", "timeout"):
                    raise
            self._is_retrying = True
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self) -> None:
        remote = self._remote
        if remote.response and remote.request and self._unwanted:
            if not await self._harness.cancel(remote.response, remote.session):
                raise HarnessError("timeout", "The harness did not take the cancellation.")
            return await self._finish(Response(id=remote.response, status="cancelled", usage=Usage()))
        try:
            async with aclosing(await self._open()) as responses:
                async for response in responses:
                    await self._report(response)
        except HarnessError as error:
            if error.code != "input_response_invalid" or not remote.request:
                raise
            return await self._ask(remote.request, remote.prompt, None, refusal=error)
        if not (question := response.question):
            return await self._finish(response)
        if question.get("kind") == "secret":
            await self._harness.cancel(response.id, response.session)
            refusal = {"message": "It asked for a secret, which would have been kept in the audit."}
            return await self._finish(response.model_copy(update={"status": "cancelled", "error": refusal}))
        return await self._ask(str(question["id"]), harness.prompt(question), response)

    async def _open(self) -> AsyncGenerator[Response, None]:
        # Not the time that is left: a request that is sent again must be the same.
        remote, seconds = self._remote, math.ceil(self._tool.timeout)
        if remote.response and remote.request:
            return self._harness.answer(
                remote.response, remote.request, remote.answer or "", seconds, self._key
            )
        if remote.response:
            return self._harness.attach(remote.response)
        if (
            self._tool.rules.effect == "idempotent"
            and "idempotency" not in await self._harness.capabilities()
        ):
            raise HarnessError(
                "refused", f"This harness cannot tell a repeated task. Give {self._tool.name} `effect: once`."
            )
        await self._harness.require_harness()
        files = await self._ferry.load(self._args.get("files", []))
        return self._harness.start(self._args["task"], files, seconds, self._key)

    async def _report(self, response: Response) -> None:
        items = harness.settled(response.output, ended=response.ended)

        def add(job: JobChange, remote: Delegation) -> None:
            if remote.response != response.id:
                job.add(replace(self._draft("accepted"), response=response.id, session=response.session))
                remote = Delegation()
            for item in items[remote.reported :]:
                job.add(replace(self._draft("progress"), text=harness.summary(item)))

        if self._remote.response != response.id or len(items) > self._remote.reported:
            await self._write(add)

    async def _ask(
        self, request: str, prompt: str, response: Response | None, refusal: HarnessError | None = None
    ) -> None:
        # Whoever answers next may not have seen the question, and must know what a "yes" would release.
        message = f"The last answer was not accepted. {refusal}\n\n{prompt}" if refusal else prompt

        def add(job: JobChange, remote: Delegation) -> None:
            job.add(replace(self._draft("question", response), request=request, prompt=prompt))
            if not job.state.ending:
                inbox.ask_for_harness(job, job.state.calls[0], message)

        await self._write(add)

    async def _finish(self, response: Response) -> None:
        result = harness.result(response)
        wanted = self._runtime.spec.workspace and response.status in ("completed", "incomplete")
        if wanted and response.session and "files_output" in await self._harness.capabilities():
            result |= await self._ferry.bring_back(self._harness, response.session, self._remote.accepted_at)
        unfinished = response.status != "completed"

        def add(job: JobChange, remote: Delegation) -> None:
            job.add(replace(self._draft("ended", response), status=response.status))
            if response.status == "failed":
                why = f"The task failed, perhaps partway: {result.get('reason')}"
                effects.leave_unknown(job, self._tool, why, self._latency_ms())
            else:
                effects.succeed(
                    job,
                    self._tool,
                    effects.storable(result),
                    latency_ms=self._latency_ms(),
                    unfinished=unfinished,
                )

        await self._write(add)

    async def _record_failure(self, error: HarnessError) -> None:
        def add(job: JobChange, remote: Delegation) -> None:
            if remote.response:
                # The task was begun and is out of reach. Sending it again is a person's decision.
                lost = Response(id=remote.response, status="lost")
                job.add(replace(self._draft("ended", lost), status=lost.status))
                effects.leave_unknown(job, self._tool, str(error), self._latency_ms())
            else:
                cause = "error" if error.status == "ok" else error.status
                effects.record_failed_attempt(job, self._tool, cause, str(error), self._latency_ms())

        await self._write(add)

    async def _write(self, add: Callable[[JobChange, Delegation], None]) -> None:
        async def write(edit: Edit) -> None:
            call = edit.job.state.call
            if not call or (call.id, call.phase) != (self._step, "claimed"):
                raise _Overtaken
            if (remote := call.delegation or Delegation()).turn != self._turn:
                raise _Overtaken
            add(edit.job, remote)

        job = (await self._runtime.commit_with_retry(self._ref, write))[0].job
        if job.state.call and job.state.call.delegation:
            self._remote = replace(job.state.call.delegation)

    async def _look(self) -> JobChange:
        async with self._runtime.edit(self._ref) as edit:
            return edit.job

    def _draft(
        self, event: Literal["accepted", "progress", "question", "ended"], response: Response | None = None
    ) -> Delegated:
        record = Delegated(step=self._step, tool=self._tool.name, event=event, latency_ms=self._latency_ms())
        if response is None:
            return record
        if (used := response.usage) is None:
            # All that is known is the text that passed. With no price on it, the job's cost shows as unknown.
            least = 1 + len(as_text([self._args, response.output])) // _CHARACTERS_PER_TOKEN
            return replace(record, tokens=least, unpriced_tokens=least, usage_estimated=True)
        read, written, cached = used.all_input_tokens, used.output_tokens, used.cache_read_tokens or 0
        return replace(
            record,
            input_tokens=read,
            cached_tokens=cached,
            output_tokens=written,
            tokens=read + written,
            cost_usd=self._price.of(read, written, cached) if self._price else 0.0,
            unpriced_tokens=0 if self._price else read + written,
        )

    def _latency_ms(self) -> float:
        return round((time.monotonic() - self._began) * 1000, 2)
