"""Accepting a task: as a new job in a conversation, or as the answer that a job waits for."""

import asyncio
import secrets
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from twogear.api.native.jobs import take_answer
from twogear.api.refusals import Refused
from twogear.api.service import Service
from twogear.api.uhp import harnesses, ids
from twogear.api.uhp.following import no_response
from twogear.api.uhp.harnesses import Harness
from twogear.api.uhp.inputs import (
    Attachment,
    Input,
    Metadata,
    NewTask,
    as_answer,
    invalid,
    output_schema,
    read_input,
)
from twogear.engine.canonical import digest
from twogear.engine.errors import NotFound, TwogearError
from twogear.engine.job import machine
from twogear.engine.job.commands import JobRef
from twogear.engine.job.conversation import remembered
from twogear.engine.job.records import Limits
from twogear.engine.job.transcript import Task
from twogear.engine.limits import require_room
from twogear.engine.policy.roles import Principal
from twogear.store import conversations, inbox, responses, workspace
from twogear.store.database import Connection
from twogear.store.journal import JobEnded
from twogear.store.responses import Stretch


def _no_upload() -> Refused:
    return Refused(
        404, "file_not_found", "A file_id is unknown or has expired. Upload the file again.", param="input"
    )


async def paths(connection: Connection, conversation: str | None, given: Sequence[Attachment]) -> list[str]:
    """Where they will go. Whatever is wrong with them shows here, before anything has changed."""
    sizes: dict[str, int] = {}
    for each in given:
        name, size = await _uploaded(connection, each.upload) if each.upload else ("", len(each.body or b""))
        sizes[each.name or name] = size
    if len(sizes) < len(given):
        raise invalid("input", "has two files of the same name. Give each its own `filename`.")
    require_room(await workspace.listing(connection, conversation) if conversation else [], sizes)
    return list(sizes)


async def _uploaded(connection: Connection, upload: str) -> tuple[str, int]:
    if ids.could_be_file(upload) and (found := await workspace.name_and_size(connection, upload)):
        return found
    raise _no_upload()


async def put(connection: Connection, conversation: str, job_uid: str, path: str, given: Attachment) -> None:
    body = await workspace.use(connection, given.upload, job_uid) if given.upload else given.body
    if body is None:
        raise _no_upload()
    await workspace.put(connection, conversation, job_uid, path, body)


_VOIDING_SECONDS = 30.0
_FOR_THE_PLANNER = ("instructions", "max_output_tokens")
_FOR_A_NEW_JOB = (*_FOR_THE_PLANNER, "max_step", "timeout_seconds", "text")
_OF_OTHER_CHAPTERS = ("environment", "memory")
"""The protocol gives these a meaning in `metadata`, and an echo would claim that they were used."""
_SERVERS_METADATA = (
    "ignored_fields",
    "requested_model",
    "model_fallback",
    "model_fallback_reason",
    "voided_input_requests",
    "unresolved_call_id",
)


async def stretch_named(
    service: Service, who: Principal, response_id: str, param: str | None = None
) -> Stretch:
    if place := ids.stretch_in(response_id):
        async with service.transaction(who) as connection:
            if stretch := await responses.find(connection, *place):
                return stretch
    raise no_response(param)


async def accepted_before(service: Service, who: Principal, key: str | None) -> Stretch | None:
    if not key:
        return None
    async with service.transaction(who) as connection:
        place = await responses.begun_with(connection, digest(key))
    return await stretch_named(service, who, ids.response(*place)) if place else None


async def accept(service: Service, who: Principal, new: NewTask, key: str | None) -> Stretch:
    given, previous = await asyncio.to_thread(read_input, new.input), None
    if new.previous_response_id is not None:
        previous = await stretch_named(service, who, new.previous_response_id, "previous_response_id")
    metadata = new.metadata or Metadata()
    harness = _harness(await harnesses.registered(service), new.model, metadata.harness_id, previous)
    order = _Order(service, who, new, metadata, given, harness, digest(key) if key else None)
    try:
        return await (order.answer(previous, *given.answer) if given.answer else order.start(previous))
    except TwogearError:
        # What stood in the way may be this very request, sent twice at once.
        if first := await accepted_before(service, who, key):
            return first
        raise


def _harness(
    served: list[Harness], model: str | None, harness_id: str | None, previous: Stretch | None
) -> Harness:
    """OpenAI's clients know nothing of harnesses, so a model's name chooses one too."""
    chosen = None if harness_id is None else harnesses.named(served, harness_id, "metadata.harness_id")
    chosen = chosen or next((each for each in served if model in (each.name, each.id)), None)
    if previous and chosen and chosen.name != previous.agent:
        message = f"This session belongs to {ids.harness(previous.agent)}. Use that harness, or start a new session."
        raise Refused(409, "harness_mismatch", message)
    if previous:
        return harnesses.named(served, ids.harness(previous.agent))
    if not served:
        raise Refused(
            404, "harness_not_found", "No agent is registered yet. Start `twogear worker --agent PATH`."
        )
    return chosen or served[0]


def _busy() -> Refused:
    message = "A task is running in this session. Wait for it to end, or cancel it."
    return Refused(409, "session_busy", message, detail={"retry_after_ms": 1000})


@dataclass(frozen=True)
class _Order:
    service: Service
    who: Principal
    new: NewTask
    metadata: Metadata
    given: Input
    harness: Harness
    key: str | None

    async def start(self, previous: Stretch | None) -> Stretch:
        new, given, agent = self.new, self.given, self.harness.name
        paths, schema = await self._paths(previous), await asyncio.to_thread(output_schema, new.text)
        if not given.text and not paths:
            raise invalid("input", "does not end with a message of the user's. Say what the task should do.")
        voided = await self._void_pending(previous.conversation) if previous else None
        job_id = f"job_{secrets.token_hex(8)}"
        ref = JobRef(self.who.tenant, str(uuid.uuid4()), job_id)
        conversation = previous.conversation if previous else ref.uid
        request = self._echo(() if self.harness.definition.has_planner else _FOR_THE_PLANNER)
        if voided:
            request["metadata"]["voided_input_requests"] = [ids.input_request(voided)]
        async with self.service.journal.starting(self.who, ref, job_id, agent, conversation) as start:
            if start is None:
                raise _busy()
            context = self.metadata.context
            if context is None and previous:
                context = await conversations.last_context(start.connection, conversation)
            await self._store(start.connection, conversation, ref, 0, paths, request, schema is not None)
            start.goal = given.text or "See the attached files."
            start.context = context or {}
            start.task = Task(
                earlier=remembered(given.earlier),
                instructions="\n\n".join(filter(None, [new.instructions, *given.instructions])),
                files=paths,
                output=schema,
            )
            start.limits = Limits(
                rounds=new.max_step, seconds=new.timeout_seconds, output_tokens=new.max_output_tokens
            )
        await self.service.wake(agent, ref, "started")
        return Stretch(ref, 0, job_id, agent, conversation, start.at, None, request, schema is not None)

    async def answer(self, previous: Stretch | None, request_id: str, answer: str) -> Stretch:
        if previous is None:
            raise invalid("previous_response_id", "is missing. Name the response that asked.")
        item_id, ref, paths = ids.item_in(request_id), previous.job, await self._paths(previous)
        request = self._echo(_FOR_A_NEW_JOB)
        if self.metadata.context is not None:
            request["metadata"].setdefault("ignored_fields", []).append("metadata.context")
        async with self.service.transaction(self.who) as connection:
            seq = await _asking_record(connection, previous, item_id) + 1
        assert item_id is not None
        taken = False
        with suppress(JobEnded):
            async with self.service.change(ref, item_id) as edit:
                item = edit.job.state.item
                if item and item.id == item_id:
                    await _asking_record(edit.connection, previous, item_id)  # It may have been asked anew.
                    given = as_answer(item.kind, answer, self.given.text, paths)
                    taken = await take_answer(self.service, edit, self.who, item_id, given)
                    await self._store(edit.connection, previous.conversation, ref, seq, paths, request)
        if taken:
            return await stretch_named(self.service, self.who, ids.response(ref.uid, seq))
        async with self.service.transaction(self.who) as connection:
            entry = await inbox.entry(connection, item_id)
        went_on = {"response_id": ids.response(ref.uid, seq)}
        remedy = f"The job went on in {went_on['response_id']}."
        if entry.outcome == "expired":
            raise Refused(
                410, "input_request_expired", f"This input request has expired. {remedy}", detail=went_on
            )
        message = f"This input request is already decided ({entry.outcome}). {remedy}"
        raise Refused(409, "input_not_pending", message, detail=went_on)

    async def _void_pending(self, conversation: str) -> str | None:
        """Other input than an answer ends the job that waits, so its call never runs. Returns the item."""
        async with self.service.transaction(self.who) as connection:
            found = await conversations.find(connection, conversation)
        if found is None or not found.asking:
            return None
        ref, item = JobRef(self.who.tenant, found.latest_job), None
        with suppress(JobEnded):
            async with self.service.change(ref, "cancelled") as edit:
                if item := edit.job.state.item:
                    machine.request_cancel(edit.job, "superseded", by=self.who.name)
        if item is None:
            return None
        # If a remote harness asked, the job ends only once that has been told.
        deadline = time.monotonic() + _VOIDING_SECONDS
        while not (await self.service.view(ref))["ended_at"] and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        return item.id

    async def _paths(self, previous: Stretch | None) -> list[str]:
        if not self.given.attachments:
            return []
        if not self.harness.definition.workspace:
            raise invalid(
                "input", f"has a file, and {self.harness.name} has no workspace. Set `workspace: true`."
            )
        async with self.service.transaction(self.who) as connection:
            return await paths(
                connection, previous.conversation if previous else None, self.given.attachments
            )

    async def _store(
        self,
        connection: Connection,
        conversation: str,
        ref: JobRef,
        seq: int,
        paths: list[str],
        request: dict[str, Any],
        typed: bool = False,
    ) -> None:
        if not await responses.note_request(connection, ref, seq, self.key, request, typed=typed):
            raise Refused(
                409, "idempotency_key_reused", "Another request has this Idempotency-Key. Use a new one."
            )
        for each, path in zip(self.given.attachments, paths, strict=True):
            await put(connection, conversation, ref.uid, path, each)

    def _echo(self, without_effect: tuple[str, ...]) -> dict[str, Any]:
        """What the response repeats of the request, and says about it."""
        new, name = self.new, self.harness.name
        metadata = {
            key: value
            for key, value in (self.metadata.model_extra or {}).items()
            if key not in _SERVERS_METADATA
        }
        ignored = [
            *(new.model_extra or ()),
            *(key for key in without_effect if getattr(new, key) is not None),
        ]
        ignored += [f"metadata.{key}" for key in _OF_OTHER_CHAPTERS if metadata.pop(key, None) is not None]
        ignored += [f"text.{key}" for key in (new.text and new.text.model_extra) or ()]
        if new.store is False:
            ignored.append("store")  # Every job is on record.
        if ignored:
            metadata["ignored_fields"] = ignored
        if new.model not in (None, name, self.harness.id):
            reason = f"The harness {self.harness.id} runs only the model {name}."
            metadata |= {
                "requested_model": new.model,
                "model_fallback": True,
                "model_fallback_reason": reason,
            }
        return {
            "previous_response_id": new.previous_response_id,
            "metadata": metadata,
            "input": self.given.items,
        }


async def _asking_record(connection: Connection, response: Stretch, item_id: str | None) -> int:
    """The record at which this very response asked for this item."""
    with suppress(NotFound):
        entry = await inbox.entry(connection, item_id or "")
        asked_at = await responses.last_record(connection, response) if entry.job == response.job else None
        if entry.seq == asked_at:
            return entry.seq
        if asked_at is not None and asked_at < entry.seq:
            # Another approver has answered or edited it, so consent must be given to what is asked now.
            went_on = ids.response(response.job.uid, asked_at + 1)
            message = (
                f"That response's request is answered. The job went on in {went_on}: answer its request."
            )
            raise Refused(409, "input_not_pending", message, detail={"response_id": went_on})
    message = "The previous response holds no such input request. Use the id of its `input_request` item."
    raise Refused(409, "input_not_pending", message)
