"""The connection to Temporal, waking a job's workflow, and a worker's lifetime."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib.metadata import version
from pathlib import Path

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client, Interceptor, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import Priority, WorkerDeploymentVersion, WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode, TLSConfig
from temporalio.worker import Worker, WorkerDeploymentConfig

from twogear.engine.errors import ConfigError, Unavailable
from twogear.engine.job.commands import WAKE_SIGNAL, WORKFLOW, JobRef, task_queue
from twogear.faults import log
from twogear.settings import Settings
from twogear.telemetry import traces

_CLOSED_BY_OTHERS = (WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.TIMED_OUT)
_ANSWER_WITHIN = timedelta(seconds=5)
# A killed worker's local activities are noticed only when their workflow task times out.
_WORKFLOW_TASK_TIMEOUT = timedelta(seconds=8)
# An idle worker asks for work once a minute. Temporal goes on listing a killed one for five.
_WORKER_SILENCE = timedelta(seconds=80)


def _read(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read: {error.strerror}. Correct TWOGEAR_TEMPORAL_TLS_*."
        ) from None


def _tls(settings: Settings) -> TLSConfig | bool:
    ca, cert, key = map(
        _read, (settings.temporal_tls_ca, settings.temporal_tls_cert, settings.temporal_tls_key)
    )
    if (cert is None) != (key is None):
        raise ConfigError("Set both TWOGEAR_TEMPORAL_TLS_CERT and TWOGEAR_TEMPORAL_TLS_KEY, or neither.")
    implied = bool(ca or cert or settings.temporal_api_key)
    wanted = implied if settings.temporal_tls is None else settings.temporal_tls
    return wanted and TLSConfig(server_root_ca_cert=ca, client_cert=cert, client_private_key=key)


@cache
def _runtime() -> Runtime:
    # By default Temporal's core prints to stdout, where it would spoil `--json` and could fill an unread pipe.
    forwarding = LogForwardingConfig(
        logger=logging.getLogger("temporalio.core"), append_log_fields_to_message=False
    )
    return Runtime(telemetry=TelemetryConfig(logging=LoggingConfig(LoggingConfig.default.filter, forwarding)))


def _interceptors() -> list[Interceptor]:
    """Workers take these over from their client. They add headers to commands, and no command to a history."""
    if not (tracer := traces.tracer()):
        return []
    from temporalio.contrib.opentelemetry import TracingInterceptor

    return [TracingInterceptor(tracer)]


async def connect(settings: Settings, address: str) -> Client:
    namespace = settings.temporal_namespace
    try:
        async with asyncio.timeout(15):
            client = await Client.connect(
                address,
                namespace=namespace,
                api_key=settings.temporal_api_key,
                tls=_tls(settings),
                runtime=_runtime(),
                interceptors=_interceptors(),
            )
            # Any question about the namespace shows whether it exists and the credentials are good.
            await client.count_workflows("WorkflowId = 'twogear'")
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise Unavailable(
                f"Temporal at {address} has no namespace {namespace!r}. Create it, or set TWOGEAR_TEMPORAL_NAMESPACE."
            ) from None
        cause = error.message
    except (RuntimeError, ValueError, TimeoutError) as error:
        cause = (
            "connection refused"
            if "onnection refused" in str(error)
            else str(error)[:300] or "no answer in time"
        )
    else:
        return client
    raise Unavailable(
        f"Temporal at {address} cannot be used: {cause}. Check that it is running, "
        "and that TWOGEAR_TEMPORAL_ADDRESS and its TLS and API key settings are right."
    )


async def answers(client: Client, seconds: float) -> bool:
    """Asks within the namespace, since Temporal Cloud's API keys may not call the gRPC health check."""
    request = DescribeNamespaceRequest(namespace=client.namespace)
    try:
        await client.workflow_service.describe_namespace(request, timeout=timedelta(seconds=seconds))
    except RPCError:
        return False
    return True


async def count_workers(client: Client, agent: str) -> int:
    """The job workers that have lately asked for this agent's work."""
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue(agent)),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    try:
        queue = await client.workflow_service.describe_task_queue(request, timeout=_ANSWER_WITHIN)
    except RPCError as error:
        raise Unavailable(
            f"Temporal does not list its workers: {error.message}. Check that it is running."
        ) from None
    since = datetime.now(UTC) - _WORKER_SILENCE
    return sum(poller.last_access_time.ToDatetime(UTC) > since for poller in queue.pollers)


async def wake(client: Client, agent: str, job: JobRef, about: str, *, ended: bool) -> bool:
    """Signal the job's workflow, starting it if none runs. False if the job's last one is closed for good.

    The signal carries an id and no authority: the workflow's activities read what happened from Postgres.
    """
    handle = client.get_workflow_handle(job.workflow_id)
    try:
        if ended:
            await handle.signal(WAKE_SIGNAL, about, rpc_timeout=_ANSWER_WITHIN)
            return True
        with suppress(WorkflowAlreadyStartedError):
            await _start(client, agent, job, about, WorkflowIDReusePolicy.REJECT_DUPLICATE)
            return True
        # The job is open and its workflow is not: it has been retried, terminated, or restored from a backup.
        last = await handle.describe(rpc_timeout=_ANSWER_WITHIN)
        if last.status in _CLOSED_BY_OTHERS and about != "retried":
            return False
        seen = await _records_seen(client, job, last.run_id) if last.close_time else 0
        await _start(client, agent, replace(job, records=seen), about, WorkflowIDReusePolicy.ALLOW_DUPLICATE)
    except RPCError as error:
        if ended and error.status == RPCStatusCode.NOT_FOUND:
            return False
        raise Unavailable(f"Temporal did not take a signal: {error.message}") from None
    return True


async def _records_seen(client: Client, job: JobRef, run_id: str) -> int:
    """The length of the chain when a closed workflow ended, if its result says."""
    handle = client.get_workflow_handle(job.workflow_id, run_id=run_id)
    try:
        outcome = await handle.result(follow_runs=False, rpc_timeout=_ANSWER_WITHIN)
    except WorkflowFailureError as failure:
        outcome = next(
            iter(failure.cause.details if isinstance(failure.cause, ApplicationError) else ()), None
        )
    return int(outcome["records"]) if isinstance(outcome, dict) else 0


async def _start(client: Client, agent: str, job: JobRef, about: str, reuse: WorkflowIDReusePolicy) -> None:
    # A new job needs no signal. Without one, a worker in this process gets its first task with the reply.
    is_new = about == "started" and reuse == WorkflowIDReusePolicy.REJECT_DUPLICATE
    await client.start_workflow(
        WORKFLOW,
        job,
        id=job.workflow_id,
        task_queue=task_queue(agent),
        task_timeout=_WORKFLOW_TASK_TIMEOUT,
        id_reuse_policy=reuse,
        static_summary=f"{agent}: job `{job.id.replace('`', '')}`",
        priority=Priority(fairness_key=job.tenant),
        start_signal=None if is_new else WAKE_SIGNAL,
        start_signal_args=[about],
        request_eager_start=is_new,
        rpc_timeout=_ANSWER_WITHIN,
    )


def deployment(agent: str) -> WorkerDeploymentConfig:
    """Names the release without pinning jobs to it. Unnamed, a worker would hash every loaded module."""
    release = WorkerDeploymentVersion(f"twogear-{agent.replace('.', '-')}", version("twogear"))
    return WorkerDeploymentConfig(version=release, use_worker_versioning=False)


@dataclass(frozen=True)
class Running:
    system1: str
    """What System 1 will act on, in a sentence."""
    failed: asyncio.Future[None]
    """Done only if the worker has died."""


@asynccontextmanager
async def running(worker: Worker, chores: Awaitable[None], system1: str) -> AsyncIterator[Running]:
    """Run the worker, and its endless chores beside it. Leaving the block lets its activities finish."""
    working, tending = asyncio.ensure_future(worker.run()), asyncio.ensure_future(chores)
    try:
        yield Running(system1, working)
    finally:
        tending.cancel()
        await asyncio.gather(tending, return_exceptions=True)
        if not working.done():
            patience = "Waiting for calls in flight. Interrupting now would leave a write's outcome unknown."
            notice = asyncio.get_running_loop().call_later(2, log.warning, patience)
            await worker.shutdown()
            notice.cancel()
        await asyncio.gather(working, return_exceptions=True)
