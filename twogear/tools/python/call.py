"""Runs one call of a Python tool."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from twogear.engine.errors import ToolError
from twogear.engine.spec.catalog import Tool
from twogear.tools.outcome import Deadline, Outcome, Overdue, failed, is_harmless, within
from twogear.tools.python.declaration import Context, PythonTool
from twogear.tools.values import plain_json


async def call_function(
    python: PythonTool, tool: Tool, args: dict[str, Any], context: Context, deadline: Deadline
) -> Outcome:
    threads: list[asyncio.Future[Any]] = []
    try:
        return await within(deadline, _run(python, tool, args, context, threads))
    except Overdue:
        if not threads or threads[0].done():
            return deadline.missed(tool)
        late: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def deliver(thread: asyncio.Future[Any]) -> None:
            if not late.done():
                ended = thread.result()
                late.set_result(ended if isinstance(ended, Outcome) else deadline.missed(tool))

        threads[0].add_done_callback(deliver)
        return replace(deadline.missed(tool), late=late)


async def _run(
    python: PythonTool, tool: Tool, args: dict[str, Any], context: Context, threads: list[asyncio.Future[Any]]
) -> Outcome:
    try:
        positional, keywords = python.parameters.bind(args, context)
    except (Exception, SystemExit) as error:
        return failed("refused", _text_of(error) or type(error).__name__)

    def start() -> Any:
        """An outcome, or something to await."""
        try:
            result = python.function(*positional, **keywords)
            # Converted in the tool's thread, to which a database cursor may be tied.
            return result if inspect.isawaitable(result) else Outcome("ok", plain_json(result))
        except BaseException as error:
            return _outcome_of(error, tool)

    try:
        if inspect.iscoroutinefunction(python.function):
            started = start()
        else:
            threads.append(_in_thread(start))
            started = await asyncio.shield(threads[0])
        return started if isinstance(started, Outcome) else Outcome("ok", plain_json(await started))
    except GeneratorExit:
        raise
    except BaseException as error:
        # SystemExit would stop the event loop. CancelledError is either the tool's own, and so an
        # error, or comes from `within`, which no longer waits for this answer.
        return _outcome_of(error, tool)


def _in_thread(work: Callable[[], Any]) -> asyncio.Future[Any]:
    """A daemon thread for each call: hung calls would use up a pool, and keep the process from exiting."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Any] = loop.create_future()

    def deliver(result: Any) -> None:
        if not future.done():
            future.set_result(result)

    def run() -> None:
        result = work()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(deliver, result)

    variables = contextvars.copy_context()
    try:
        threading.Thread(target=variables.run, args=(run,), name="twogear-tool", daemon=True).start()
    except RuntimeError:
        deliver(failed("unsent", "The worker has no thread left. Look for tools that never return"))
    return future


def _outcome_of(error: BaseException, tool: Tool) -> Outcome:
    text = _text_of(error)
    if isinstance(error, ToolError):
        return failed("refused", text or f"{tool.name} refused the call")
    described = f"{type(error).__name__}: {text}" if text else type(error).__name__
    harmless = is_harmless(tool, text) or is_harmless(tool, described)
    return failed("refused" if harmless else "error", described)


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
