"""Routes for training, promoting and rolling back a tenant's models."""

import asyncio
import uuid
from dataclasses import replace
from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field
from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError

from twogear.api.native.jobs import Body
from twogear.api.service import Caller, Service, Shared, reply
from twogear.engine.errors import Conflict, Unavailable
from twogear.engine.job.commands import LEARNING_WORKFLOW, LearningTask, task_queue
from twogear.engine.policy.roles import ADMIN, Principal
from twogear.engine.rollout import IN_FORCE_SECONDS
from twogear.engine.spec.fields import Name
from twogear.learning.status import current_judgement, status
from twogear.schemas.learning import Learning
from twogear.store import links, rollouts
from twogear.store.rollouts import Standing

router = APIRouter()

_PICKUP_SECONDS = 20
_UNTOUCHED_HISTORY = 2
_NOT_TRAINED = {
    "no_labels": "There are no labels to train on. Give some with `twogear review`; one in four is held out.",
    "in_canary": "The challenger is in a canary. End that first with `twogear promote`, or its --rollback.",
}


class ForAgent(Body):
    agent: Name | None = None


class Promotion(ForAgent):
    canary: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of jobs that the challenger gets. Unset: it becomes the champion."""


async def _standing(service: Service, who: Principal, agent: str) -> Standing:
    async with service.transaction(who) as connection:
        standing = await rollouts.standing(connection, agent)
    if standing.file.version is None:
        raise Conflict(f"{agent} has `system1.mode: off`, so it has no model. Remove that line.")
    return standing


async def _on_a_worker(service: Service, agent: str, task: LearningTask) -> str | None:
    """The API loads no model. The work goes on if the caller hangs up."""
    no_worker = Unavailable(f"No worker serves {agent}. Start `twogear worker --agent PATH`, and try again.")
    if service.temporal is None:
        raise no_worker
    try:
        handle = await service.temporal.start_workflow(
            LEARNING_WORKFLOW,
            task,
            id=f"twogear-learning/{agent}/{task.tenant}/{uuid.uuid4()}",
            task_queue=task_queue(agent),
            execution_timeout=timedelta(hours=6),
        )
        result = asyncio.ensure_future(handle.result())
        try:
            done, _ = await asyncio.wait([result], timeout=_PICKUP_SECONDS)
            if not done and (await handle.describe()).history_length <= _UNTOUCHED_HISTORY:
                await handle.terminate(reason="no worker")
                raise no_worker
            outcome: str | None = await result
        finally:
            result.cancel()
    except RPCError as error:
        raise Unavailable(f"Temporal did not answer: {error.message}. Try again.") from None
    except WorkflowFailureError:
        raise Unavailable("The worker could not finish this. See its log, and try again.") from None
    return outcome


async def _status(service: Service, who: Principal, agent: str) -> Response:
    async with service.database.transaction(who.tenant, "snapshot") as connection:
        return reply(await status(connection, agent))


async def _once_in_force(service: Service, who: Principal, agent: str) -> Response:
    await asyncio.sleep(IN_FORCE_SECONDS)
    return await _status(service, who, agent)


@router.get("/learning", response_model=Learning)
async def show_learning(who: Caller, service: Shared, agent: str | None = None) -> Response:
    return await _status(service, who, await service.agent(agent))


@router.post("/learning/check", response_model=Learning)
async def check_drift(given: ForAgent, who: Caller, service: Shared) -> Response:
    """Look for drift now. Workers also do so by themselves."""
    who.require(ADMIN, "start a check for drift")
    agent = await service.agent(given.agent)
    await _standing(service, who, agent)
    await _on_a_worker(service, agent, LearningTask("check_drift", who.tenant, who.name))
    return await _status(service, who, agent)


@router.post("/learning/retrain", response_model=Learning)
async def retrain(given: ForAgent, who: Caller, service: Shared) -> Response:
    """Train a challenger on the tenant's labels, and judge it. With nothing new to learn, nothing changes."""
    who.require(ADMIN, "retrain")
    agent = await service.agent(given.agent)
    await _standing(service, who, agent)
    outcome = await _on_a_worker(service, agent, LearningTask("retrain", who.tenant, who.name))
    if outcome in _NOT_TRAINED:
        raise Conflict(_NOT_TRAINED[outcome])
    return await _once_in_force(service, who, agent)


@router.post("/learning/promote", response_model=Learning)
async def promote(given: Promotion, who: Caller, service: Shared) -> Response:
    """Judge the challenger on today's labels, and promote it if it passes. 409 says why it does not."""
    who.require(ADMIN, "promote a model")
    agent = await service.agent(given.agent)
    challenger = (await _standing(service, who, agent)).in_force.challenger
    if challenger is None:
        raise Conflict(
            "There is no challenger for the agent's present tools. Train one with `twogear retrain`."
        )
    await _on_a_worker(service, agent, LearningTask("judge", who.tenant, who.name))
    async with service.transaction(who) as connection:
        standing = await rollouts.standing(connection, agent, to_change=True)
        judged = current_judgement(standing)
        if judged is None or judged.challenger != challenger:
            raise Conflict(
                "The models changed while the challenger was judged. See `twogear learning`, and try again."
            )
        about = {"agent": agent, "model_version": challenger, "replaces": standing.champion, "by": who.name}
        figures = judged.model_dump(include={"rows", "routed", "wrong"})
        figures |= {"regressions": len(judged.regressions), "canary": given.canary}
        if not judged.refusals:
            rollout = (
                replace(standing.stored, canary=given.canary) if given.canary else standing.stored.promoted()
            )
            await rollouts.change(connection, agent, rollout)
        await links.enter(connection, "promotion_refused" if judged.refusals else "promoted", about | figures)
    if judged.refusals:
        raise Conflict(" ".join([f"The challenger {challenger} is refused.", *judged.refusals]))
    return await _once_in_force(service, who, agent)


@router.post("/learning/rollback", response_model=Learning)
async def roll_back(given: ForAgent, who: Caller, service: Shared) -> Response:
    """End the canary, or else go back to the champion before this one. It needs no worker."""
    who.require(ADMIN, "roll a model back")
    agent = await service.agent(given.agent)
    async with service.transaction(who) as connection:
        before = (await rollouts.standing(connection, agent, to_change=True)).stored
        after = before.rolled_back()
        await rollouts.change(connection, agent, after)
        withdrawn = before.challenger if before.canary else before.champion
        about = {"agent": agent, "model_version": withdrawn, "to": after.champion, "by": who.name}
        await links.enter(connection, "rolled_back", about)
    return await _once_in_force(service, who, agent)
