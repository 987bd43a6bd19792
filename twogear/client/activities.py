"""Activities with which a user's own Temporal workflow awaits a job or a call."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from twogear.client.async_api import AsyncClient
from twogear.engine.canonical import version_of
from twogear.engine.errors import RateLimited, TwogearError, Unavailable
from twogear.schemas.api import Job, View

_HEARTBEAT_SECONDS = 20


def temporal_activities(client: AsyncClient) -> list[Callable[..., Awaitable[dict[str, Any]]]]:
    """`twogear.run` and `twogear.call`, for a worker's `activities`.

    Each takes the client method's arguments as a dict, and returns once the job or call has ended, so the
    workflow's history holds one activity however long that takes. A retry joins what the first attempt began.
    """

    @activity.defn(name="twogear.run")
    async def run(options: dict[str, Any]) -> dict[str, Any]:
        async def to_its_end() -> Job:
            job = await client.run(**_given(options))
            return job if job.ended_at else await client.wait(job, until="ended")

        return await _attend(to_its_end)

    @activity.defn(name="twogear.call")
    async def call(options: dict[str, Any]) -> dict[str, Any]:
        return await _attend(lambda: client.call(**_given(options, wait=math.inf)))

    return [run, call]


def _given(options: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    info = activity.info()
    own_id = f"activity_{version_of([info.workflow_id, info.workflow_run_id, info.activity_id])}"
    return {"id": own_id, **defaults, **options}


async def _attend(work: Callable[[], Awaitable[View]]) -> dict[str, Any]:
    timeout = activity.info().heartbeat_timeout

    async def beat() -> None:
        while True:
            activity.heartbeat()
            await asyncio.sleep(timeout.total_seconds() / 3 if timeout else _HEARTBEAT_SECONDS)

    beating = asyncio.create_task(beat())
    try:
        return (await work()).model_dump(mode="json")
    except (TwogearError, TypeError) as error:  # TypeError: an option that the method does not have.
        passing = isinstance(error, Unavailable | RateLimited)
        code = getattr(error, "code", "invalid_request")
        raise ApplicationError(str(error), type=code, non_retryable=not passing) from None
    finally:
        beating.cancel()
