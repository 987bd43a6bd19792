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
from twogear.engine.canonical import dumps, loads
from twogear.engine.errors import ConfigError
from twogear.engine.limits import too_deep
from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.tools.outcome import Outcome
from twogear.tools.python.declaration import as_python_tool, load_tools
from twogear.tools.toolbox import Toolbox
from twogear.tools.values import plain_json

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
        from twogear.engine.spec.catalog import Tool
        from twogear.tools.python.declaration import Context, as_python_tool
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


async def test_every_digit_reaches_the_function():
    def pay(amount: Decimal, lines: list[Receipt], extra: dict, rate: float):
        return [amount, lines[0].total, extra, type(rate).__name__]

    long = "1.000000000000000001"
    line = f'{{"day": "2026-01-02", "total": {long}}}'
    args = loads(f'{{"amount": {long}, "lines": [{line}], "extra": {{"n": {long}}}, "rate": {long}}}')
    assert dumps((await run(pay, args)).value) == f'["{long}", "{long}", {{"n": {long}}}, "float"]'


async def test_tables_and_rows_arrive_whole():
    import pandas as pd
    import sqlalchemy as sql
    from sqlalchemy.orm import DeclarativeBase

    class Base(DeclarativeBase):
        pass

    class Order(Base):
        __tablename__ = "orders"
        id = sql.Column(sql.Integer, primary_key=True)

    def report():
        both = pd.concat([pd.DataFrame({"id": [1, 2]}), pd.DataFrame({"id": [3], "at": [pd.NaT]})])
        with sql.create_engine("sqlite://").connect() as database:
            row = database.execute(sql.text("select 1 as id, 2 as id, 'x' as id_2")).one()
            rows = database.execute(sql.text("select 'a' as name, 1 as n union all select 'a', 2"))
            by_name = pd.DataFrame({"name": ["a", "a"], "n": [1, 2]}).set_index("name")
            return [both, both["id"], row, plain_json(rows), by_name, Order(id=7), {1: "a", "1": "b"}]

    pairs = [{"name": "a", "n": 1}, {"name": "a", "n": 2}]
    assert (await run(report)).value == [
        [{"id": n, "at": None} for n in (1, 2, 3)],
        [1, 2, 3],
        {"id": 1, "id_3": 2, "id_2": "x"},
        pairs,
        pairs,
        {"id": 7},
        {"1": "a", "1_2": "b"},
    ]


async def test_an_existing_schema_can_describe_a_function():
    properties = {
        "day": {"type": "STRING", "required": True},
        "for": {"type": "ARRAY", "items": [{"type": "int"}], "maxItems": "1", "nullable": True},
        "idempotency_key": {"type": "STRING"},
    }

    @tool(parameters={"type": "OBJECT", "properties": properties})
    def book(day: date, job: Context, **rest):
        return [day.weekday(), job.tenant, rest]

    assert as_python_tool(book).descriptor.input_schema == {
        "type": "object",
        "required": ["day"],
        "properties": {
            "day": {"type": "string"},
            "for": {
                "type": ["array", "null"],
                "prefixItems": [{"type": "integer"}],
                "items": True,
                "maxItems": 1,
            },
        },
    }
    outcome = await run(book, {"day": "2026-01-02", "for": [1], "idempotency_key": "chosen"})
    assert outcome.value == [4, "acme", {"for": [1], "idempotency_key": "key-1"}]
    for schema, cause in [
        ({"properties": {"b": {}}}, "does not take"),
        ({"properties": {"a": {}}}, "does not require"),
        ({"type": "text"}, "unusable"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            as_python_tool(tool(name="f", parameters=schema)(lambda a: a))


async def test_a_function_reports_progress_is_told_to_stop_and_its_late_result_is_kept():
    heard = []

    def export(job: Context):
        job.progress("Fetched https://crm.example/a?key=k3y")
        job.cancellation.wait(60)
        return job.cancelled

    python = as_python_tool(export)
    context = Context("job-1", "acme", "key-1", on_progress=heard.append)
    async with Toolbox([python], {}, Path()) as box:
        outcome = await box.call(Tool(descriptor=python.descriptor, rules={"timeout": 0.2}), {}, context)
    assert (outcome.status, await outcome.late) == ("timeout", Outcome("ok", True))
    assert heard == ["Fetched https://crm.example/a?key=[hidden]"]


async def test_a_trusted_path_that_matches_nothing_is_named_in_the_log(caplog):
    def get_user():
        return {"methods": {"card_1": {"id": "card_1"}}, "email": None}

    await run(get_user, trusted=["methods.*.id", "email", "method.*.id"])
    (warning,) = caplog.messages
    assert "method.*.id matches nothing in what get_user returned" in warning


@pytest.mark.parametrize(
    ("quoted", "kept"),
    [
        ("401 for url 'https://api.example/v1/a?appid=S3CRET&q=S3CRET'", "https://api.example/v1/a?appid="),
        ("Max retries exceeded with url: /v1/a?key=S3CRET (Caused by a reset)", "(Caused by a reset)"),
        ("cannot reach postgresql://ann:S3C@RET@db.example/shop", "@db.example/shop"),
        ("404 for https://hooks.example/bot12:AAH4S3CRETx9Zk2Lq7Vb1/send", "/send"),
        ("{'Authorization': 'Bearer S3CRET.a-b'} Basic authentication failed", "Basic authentication failed"),
        ("the key from-env/S3CRET, or from-env%2FS3CRET, is wrong", "is wrong"),
    ],
)
async def test_credentials_that_an_exception_quotes_are_hidden(quoted, kept, monkeypatch):
    monkeypatch.setenv("BANK_API_KEY", "from-env/S3CRET")

    def fetch():
        raise OSError(quoted)

    error = (await run(fetch)).error
    assert "S3C" not in error and "RET" not in error and kept in error
