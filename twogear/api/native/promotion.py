"""Routes for training, promoting and rolling back a tenant's models."""

import asyncio
import uuid
from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field
from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError

from twogear.api.native.jobs import Body
from twogear.api.service import Caller, Service, Shared, reply
from twogear.engine.audit import register
from twogear.engine.errors import Conflict, Unavailable
from twogear.engine.job.commands import LEARNING_WORKFLOW, LearningTask, task_queue
from twogear.engine.policy.roles import ADMIN, Principal
from twogear.engine.rollout import IN_FORCE_SECONDS
from twogear.engine.spec.fields import Name
from twogear.learning import assessment
from twogear.learning.status import status
from twogear.schemas.learning import Learning
from twogear.store import links
from twogear.store.database import Connection
from twogear.store.learning import labels, rollouts
from twogear.store.learning.rollouts import Standing

router = APIRouter()

_PICKUP_SECONDS = 20
_UNTOUCHED_HISTORY = 2
_NOT_TRAINED = {
    "no_labels": "There are no labels to train on yet. They come from reviews, and from the planner's jobs.",
    "in_canary": "The challenger is in a canary. Promote it or roll it back first.",
}


Version = Annotated[str | None, Field(pattern=r"^[0-9a-f]{16}$")]


class ForAgent(Body):
    agent: Name | None = None


class Retraining(ForAgent):
    wait: bool = True
    """False: answer at once. `training` in the learning status then shows the progress."""


class Rollback(ForAgent):
    model: Version = None
    """The model to withdraw: the challenger in a canary, else the champion. Any other is refused."""


class Promotion(ForAgent):
    model: Version = None
    """The challenger that the caller has seen. If another has taken its place, nothing is promoted."""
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
async def retrain(given: Retraining, who: Caller, service: Shared) -> Response:
    """Train a challenger on the tenant's labels, and judge it. With nothing new to learn, nothing changes."""
    who.require(ADMIN, "retrain")
    agent = await service.agent(given.agent)
    standing = await _standing(service, who, agent)
    if not given.wait:
        if standing.in_force.canary:
            raise Conflict(_NOT_TRAINED["in_canary"])
        async with service.transaction(who) as connection:
            if not (await labels.tally(connection, agent, 0)).new:
                raise Conflict(_NOT_TRAINED["no_labels"])
            await rollouts.standing(connection, agent, to_change=True)
            await rollouts.ask_for_training(connection, agent, who.name)
        return await _status(service, who, agent)
    outcome = await _on_a_worker(service, agent, LearningTask("retrain", who.tenant, who.name))
    if outcome in _NOT_TRAINED:
        raise Conflict(_NOT_TRAINED[outcome])
    return await _once_in_force(service, who, agent)


@router.post("/learning/promote", response_model=Learning)
async def promote(given: Promotion, who: Caller, service: Shared) -> Response:
    """Judge the challenger on today's labels, and promote it if it passes. 409 says why it does not."""
    who.require(ADMIN, "promote a model")
    agent = await service.agent(given.agent)
    version = given.model or (await _standing(service, who, agent)).in_force.challenger
    _require_challenger(await _standing(service, who, agent), version)
    await _on_a_worker(service, agent, LearningTask("judge", who.tenant, who.name))
    async with service.transaction(who) as connection:
        standing = await rollouts.standing(connection, agent, to_change=True)
        if standing.champion == version and not given.canary:
            refusals = []  # Its new evidence has just promoted it.
        else:
            _require_challenger(standing, version)
            refusals = await _promote(connection, agent, standing, who, given.canary)
    if refusals:
        raise Conflict(" ".join([f"The challenger {version} is refused.", *refusals]))
    return await _once_in_force(service, who, agent)


def _require_challenger(standing: Standing, version: str | None) -> None:
    if (challenger := standing.in_force.challenger) is None:
        raise Conflict("There is no challenger for the agent's present tools. Train one first.")
    if challenger != version:
        raise Conflict(
            f"The challenger is now {challenger}, not {version}, so nothing was promoted. "
            "Look at its evidence, and decide again."
        )


async def _promote(
    connection: Connection, agent: str, standing: Standing, who: Principal, canary: float | None
) -> list[str]:
    """The reasons for a refusal, if any."""
    champion, challenger = await assessment.load(connection, agent, standing)
    assert challenger is not None
    judged = await assessment.judge(connection, agent, standing, champion, challenger)
    if judged.refusals:
        refusal = register.PromotionRefused(
            agent=agent,
            model_version=challenger.version,
            replaces=standing.champion,
            by=who.name,
            canary=canary,
            rows=judged.rows,
            routed=judged.routed,
            wrong=judged.wrong,
            regressions=len(judged.regressions),
        )
        await links.enter(connection, refusal)
    else:
        await assessment.promote(
            connection, agent, standing.stored, standing.champion, challenger, by=who.name, canary=canary
        )
    return judged.refusals


@router.post("/learning/rollback", response_model=Learning)
async def roll_back(given: Rollback, who: Caller, service: Shared) -> Response:
    """End the canary, or else go back to the champion before this one. It needs no worker."""
    who.require(ADMIN, "roll a model back")
    agent = await service.agent(given.agent)
    async with service.transaction(who) as connection:
        before = (await rollouts.standing(connection, agent, to_change=True)).stored
        withdrawn = before.challenger if before.canary else before.champion
        if given.model not in (None, withdrawn):
            raise Conflict(
                f"The model {given.model} is not the one to roll back now, so nothing was changed. "
                "Look at the models again: someone may have promoted or rolled back since."
            )
        after = before.rolled_back()
        await rollouts.change(connection, agent, after)
        await rollouts.mark_stale(connection, agent)
        entry = register.RolledBack(agent=agent, model_version=withdrawn, to=after.champion, by=who.name)
        await links.enter(connection, entry)
    return await _once_in_force(service, who, agent)
