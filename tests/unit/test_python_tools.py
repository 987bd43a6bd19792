from __future__ import annotations

import asyncio
import enum
import inspect
import json
import sqlite3
import subprocess
import sys
import textwrap
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from twogear import Context, ToolError, tool
from twogear.engine.errors import ConfigError
from twogear.engine.limits import too_deep
from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.tools.outcome import Outcome
from twogear.tools.python.declaration import as_python_tool, load_tools
from twogear.tools.toolbox import Toolbox

CONTEXT = Context("job-1", "acme", "key-1", {"customer": "c-7"})


class Speed(enum.Enum):
    FAST = "fast"


class Line(BaseModel):
    sku: str
    count: int = 1


@dataclass
class Receipt:
    day: date
    total: Decimal


async def run(function, args=None, **rules) -> Outcome:
    python = as_python_tool(function)
    async with Toolbox([python], {}, Path()) as box:
        return await box.call(
            Tool(descriptor=python.descriptor, rules=ToolRules(**rules)), args or {}, CONTEXT
        )


def write(path: Path, source: str) -> Path:
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip())
    return path


def test_the_schema_comes_from_the_hints_and_hides_what_twogear_fills_in():
    @tool(risk="high", timeout="5s")
    def refund(
        job: Context,
        cents: Annotated[int, Field(gt=0, description="Amount")],
        idempotency_key: str,
        why: Literal["late", "lost"] = "late",
    ) -> OnlyKnownToTypeCheckers:  # noqa: F821
        """Refund an order."""

    described = as_python_tool(refund)
    assert described.rules == {"risk": "high", "timeout": "5s"}
    assert described.descriptor == Descriptor(
        name="refund",
        description="Refund an order.",
        input_schema={
            "type": "object",
            "additionalProperties": False,
            "required": ["cents"],
            "properties": {
                "cents": {"type": "integer", "exclusiveMinimum": 0, "description": "Amount"},
                "why": {"type": "string", "enum": ["late", "lost"], "default": "late"},
            },
        },
    )


async def test_a_decorated_function_is_still_called_as_written():
    async def double(number: int) -> int:
        return number * 2

    first, second = tool(name="first")(double), tool(name="second", description="Twice")(double)
    assert inspect.iscoroutinefunction(first) and await first(2) == 4
    assert [as_python_tool(each).descriptor.name for each in (first, second)] == ["first", "second"]
    assert as_python_tool(second).descriptor.description == "Twice"


async def test_a_tool_gets_typed_values_its_context_and_the_key():
    got = []

    def ship(day: date, /, speed: Speed, lines: list[Line], job: Context, idempotency_key: str, *, json=3):
        got.extend([day, speed, lines, job, idempotency_key, json])

    outcome = await run(ship, {"day": "2026-01-02", "speed": "fast", "lines": [{"sku": "a", "count": 2.0}]})
    assert outcome == Outcome("ok")
    assert got == [date(2026, 1, 2), Speed.FAST, [Line(sku="a", count=2)], CONTEXT, "key-1", 3]


@pytest.mark.parametrize(
    "args",
    [
        {"cents": "900"},
        {"cents": True},
        {"cents": 1.5},
        {},
        {"cents": 1, "urgent": "no"},
        {"cents": 1, "other": 1},
        {"cents": 1, "idempotency_key": "chosen"},
        {"cents": 1, "line": {"sku": "a", "cuont": 5}},
    ],
)
async def test_no_value_is_coerced_or_dropped_on_its_way_to_the_function(args):
    ran = []

    def pay(cents: int, idempotency_key: str, urgent: bool = False, line: Line | None = None):
        ran.append(cents)

    outcome = await run(pay, args)
    assert (outcome.status, ran) == ("refused", [])
    assert outcome.error.startswith("Invalid arguments")


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ToolError("no such order"), "refused"),
        (LookupError("order not found"), "refused"),
        (RuntimeError("504"), "error"),
        (TimeoutError(), "error"),
        (StopIteration(), "error"),
        (SystemExit(1), "error"),
        (KeyboardInterrupt(), "error"),
        (asyncio.CancelledError(), "error"),
    ],
)
async def test_only_a_declared_error_means_that_nothing_happened(error, status, asynchronous):
    def in_thread():
        raise error

    async def on_loop():
        raise error

    outcome = await run(on_loop if asynchronous else in_thread, harmless_errors=["^order not found"])
    assert outcome.status == status and outcome.error


async def test_any_result_becomes_plain_json():
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    def report():
        loop, deep = [], []
        loop += [loop, loop]
        for _ in range(5000):
            deep = [deep]
        database = sqlite3.connect(":memory:")
        database.row_factory = sqlite3.Row
        return {
            "typed": (Receipt(date(2026, 1, 2), Decimal("19.90")), Line(sku="a"), Speed.FAST, {2, 1}),
            "odd": [float("nan"), b"text", b"\xff", Unprintable(), loop],
            7: database.execute("select 1 as one"),
            "vast": [deep, 10**5000],
        }

    value = (await run(report)).value
    assert json.loads(json.dumps(value, allow_nan=False)) == value and not too_deep(value)
    assert value["typed"] == [
        {"day": "2026-01-02", "total": "19.90"},
        {"sku": "a", "count": 1},
        "fast",
        [1, 2],
    ]
    assert value["odd"][:3] == ["NaN", "text", {"base64": "/w=="}]
    assert value["7"] == [{"one": 1}]


async def test_hung_functions_time_out_and_starve_no_other():
    release = threading.Event()

    def hang():
        release.wait()

    def quick():
        return "done"

    try:
        hung = await asyncio.gather(*(run(hang, timeout=0.05) for _ in range(64)))
        assert {outcome.status for outcome in hung} == {"timeout"}
        assert await run(quick) == Outcome("ok", "done")
    finally:
        release.set()


async def test_a_tool_that_ignores_cancellation_still_times_out():
    release = asyncio.Event()

    async def stubborn():
        try:
            await release.wait()
        except asyncio.CancelledError:
            await release.wait()

    assert (await run(stubborn, timeout=0.05)).status == "timeout"
    release.set()


async def test_cancelling_a_call_cancels_the_tool():
    started, stopped = asyncio.Event(), asyncio.Event()

    async def wait():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    call = asyncio.create_task(run(wait))
    await started.wait()
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    await asyncio.wait_for(stopped.wait(), 30)


async def test_a_tool_that_is_gone_is_not_sent():
    async with Toolbox([], {}, Path()) as box:
        for server in (None, "bank"):
            gone = Tool(descriptor=Descriptor(name="gone"), server=server)
            assert await box.current(gone) is None
            assert (await box.call(gone, {}, CONTEXT)).status == "unsent"


def test_a_process_with_a_hung_tool_exits_and_never_imported_mcp():
    program = """
        import asyncio, pathlib, sys, time
        from twogear.engine.catalog import Tool
        from twogear.tools.python import Context, as_python_tool
        from twogear.tools.toolbox import Toolbox
        def hang(): time.sleep(600)
        async def main():
            python = as_python_tool(hang)
            async with Toolbox([python], {}, pathlib.Path()) as box:
                tool = Tool(descriptor=python.descriptor, rules={"timeout": 0.05})
                print((await box.call(tool, {}, Context("j", "t", "k"))).status, "mcp" in sys.modules)
        asyncio.run(main())
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    assert subprocess.check_output(command, text=True, timeout=60) == "timeout False\n"


async def test_two_agents_keep_their_own_tools_and_siblings(tmp_path):
    source = """
        from __future__ import annotations
        from dataclasses import dataclass
        import twogear
        from shop_facts import NAME

        @twogear.tool
        def whose(order: Order) -> str:
            return f"{NAME} {order.id}"

        @dataclass
        class Order:
            id: int

        def helper(): ...
        alias = whose
    """
    loaded = []
    for name in ("north", "south"):
        write(tmp_path / name / "shop_facts.py", f"NAME = {name!r}")
        loaded += load_tools(write(tmp_path / name / "tools.py", source))
    assert [(await run(each.function, {"order": {"id": 1}})).value for each in loaded] == [
        "north 1",
        "south 1",
    ]


@pytest.mark.parametrize(
    ("source", "line", "cause"),
    [
        ("def broken(:", 2, "Correct the syntax"),
        ("import not_installed_anywhere", 2, "No module named 'not_installed_anywhere'. Install"),
        ("\n1 / 0", 3, "ZeroDivisionError"),
        ("raise SystemExit(3)", 2, "SystemExit"),
        ("@tool(rsik='low')\ndef f(): ...", 2, "no key `rsik`"),
        ("@tool(risk='tiny')\ndef f(): ...", 2, "'low', 'medium'"),
        ("@tool('name')\ndef f(): ...", 2, "keywords only"),
        ("@tool\ndef f(**more): ...", 2, "Name each parameter"),
        ("@tool\ndef f(): yield", 2, "generator"),
        ("@tool\ndef f(x: 'Missing'): ...", 2, "`x` cannot be resolved"),
        ("class Odd: ...\n@tool\ndef f(x: Odd): ...", 3, "no JSON form"),
        ("@tool\ndef f(): ...\n@tool(name='f')\ndef g(): ...", 4, "two tools are named f"),
    ],
)
def test_a_wrong_module_gets_one_message_with_its_file_and_line(tmp_path, source, line, cause):
    path = write(tmp_path / "tools.py", f"from twogear import tool\n{source}\n")
    with pytest.raises(ConfigError) as raised:
        load_tools(path)
    message = str(raised.value)
    assert message.startswith(f"{path.resolve()}:{line}: ") and cause in message and "\n" not in message


def test_a_missing_module_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.py: No such file"):
        load_tools(tmp_path / "absent.py")
