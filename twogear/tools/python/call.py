"""Runs one call of a Python tool."""

import asyncio
import base64
import contextlib
import contextvars
import dataclasses
import inspect
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set, ValuesView
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from twogear.engine.errors import ToolError
from twogear.engine.limits import MAX_DEPTH
from twogear.engine.spec.catalog import Tool
from twogear.tools.outcome import Outcome, Overdue, failed, is_harmless, timed_out, within
from twogear.tools.python.declaration import Context, PythonTool

# Python refuses to write an integer of more than 4,300 decimal digits.
_MAX_INTEGER_BITS = 14_000


def plain_json(value: Any) -> Any:
    """Never raises: the tool has run, and a result that is hard to write down must not hide that."""
    return _convert(value, set())


def _convert(value: Any, ancestors: set[int]) -> Any:
    kind = type(value)
    if value is None or kind is str or kind is bool:
        return value
    if kind is int:
        return value if value.bit_length() <= _MAX_INTEGER_BITS else hex(value)
    if kind is float:
        if math.isfinite(value):
            return value
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if id(value) in ancestors:
        return "[circular reference]"
    if len(ancestors) >= MAX_DEPTH:
        return "[nested too deeply]"
    ancestors.add(id(value))
    try:
        simple = _simplify(value)
        if isinstance(simple, dict):
            return {_key(key): _convert(part, ancestors) for key, part in simple.items()}
        if isinstance(simple, list):
            return [_convert(part, ancestors) for part in simple]
        return _convert(simple, ancestors)
    except Exception:
        return f"[{kind.__name__} that cannot be written as JSON]"
    finally:
        ancestors.remove(id(value))


def _simplify(value: Any) -> Any:
    """One step towards JSON. The parts of what it returns may need more."""
    if isinstance(value, dict | list):
        return value
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, BaseModel):
        try:
            return value.model_dump(mode="json", by_alias=True, warnings=False)
        except ValueError:
            return value.model_dump(by_alias=True, warnings=False)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping) or hasattr(value, "keys"):  # Database rows are seldom Mappings.
        return dict(value)
    if isinstance(value, Set):
        return sorted(value, key=repr)
    if isinstance(value, tuple | deque | range | ValuesView | Iterator):
        return list(value)
    if hasattr(value, "tolist"):  # Arrays and their scalars.
        return value.tolist()
    for base in (float, int):
        if isinstance(value, base):
            return base(value)
    return to_jsonable_python(value, fallback=str)


def _key(key: Any) -> str:
    return key if type(key) is str else str(plain_json(key))


async def call_function(python: PythonTool, tool: Tool, args: dict[str, Any], context: Context) -> Outcome:
    try:
        return await within(tool.timeout, _run(python, tool, args, context))
    except Overdue:
        return timed_out(tool)


async def _run(python: PythonTool, tool: Tool, args: dict[str, Any], context: Context) -> Outcome:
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
        started = start() if inspect.iscoroutinefunction(python.function) else await _in_thread(start)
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
