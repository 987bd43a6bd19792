import asyncio
import logging
import socket
import subprocess
import sys
import threading
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

from twogear.engine.arguments.validation import argument_fault
from twogear.engine.canonical import loads
from twogear.engine.errors import Unavailable
from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.engine.spec.servers import McpSpec
from twogear.launch.embedded.process import pick_ports
from twogear.tools import outcome as outcomes
from twogear.tools.mcp import connection
from twogear.tools.mcp import server as mcp_server
from twogear.tools.outcome import Outcome
from twogear.tools.python.declaration import Context
from twogear.tools.toolbox import Toolbox

SUPPORT = Path(__file__).parents[1] / "support"
DESK = McpSpec(command=["python", str(SUPPORT / "mcp_desk.py")])
HANDSHAKE = McpSpec(command=["python", str(SUPPORT / "mcp_handshake.py")])
CONTEXT = Context("job-1", "acme", "key-1", {"private": "value"})
SECRET = "planted-secret-4711"


def named(name, server="desk", **rules):
    return Tool(descriptor=Descriptor(name=name), server=server, rules=ToolRules(**rules))


async def call(box, name, args=None, **rules):
    return await box.call(named(name, **rules), args or {}, CONTEXT)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def noted(folder):
    log = folder / "calls.log"
    return log.read_text().splitlines() if log.exists() else []


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@asynccontextmanager
async def http_desk(folder, port):
    process = subprocess.Popen([sys.executable, SUPPORT / "mcp_desk.py", str(port)], cwd=folder)
    try:
        await until(lambda: accepts(port))
        yield McpSpec(url=f"http://127.0.0.1:{port}/mcp")
    finally:
        process.kill()
        process.wait()


@contextmanager
def gateway(port, status):
    """Stands where a server was, and answers everything with one status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(status)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("desk")


@pytest.fixture(scope="module", params=["stdio", "http"])
async def desk(request, folder):
    if request.param == "stdio":
        async with Toolbox([], {"desk": DESK}, folder) as box:
            yield box
    else:
        async with http_desk(folder, *pick_ports(1)) as spec, Toolbox([], {"desk": spec}, folder) as box:
            yield box


async def test_public_servers_work_from_a_virtual_environment_that_is_not_activated(tmp_path, monkeypatch):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    subprocess.run(["git", *identity, "commit", "-qm", "First", "--allow-empty"], cwd=tmp_path, check=True)
    monkeypatch.setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
    servers = {"git": McpSpec(command=["mcp-server-git"]), "time": McpSpec(command=["mcp-server-time"])}
    async with Toolbox([], servers, tmp_path) as box:
        offers = {offer.descriptor.name: offer for offer in box.offered()}
        log = await call(box, "git_log", {"repo_path": "."}, server="git")
        now = await call(box, "get_current_time", {"timezone": "UTC"}, server="time")
        lost = await call(box, "get_current_time", {"timezone": "Mars"}, server="time", effect="read")
    assert (offers["git_log"].server, offers["git_log"].hints["readOnlyHint"]) == ("git", True)
    assert "First" in str(log.value)
    assert now.value["timezone"] == "UTC"
    assert lost.status == "refused" and "Mars" in lost.error


async def test_results_arrive_as_the_tool_meant_them(desk):
    unusual = {"none": None, "text": "\x00\u2028 é 🙂\n", "big": 2**63, "": [[], {}]}
    assert await call(desk, "echo", {"value": unusual}) == Outcome("ok", {"value": unusual})
    assert await call(desk, "echo", {"value": None}) == Outcome("ok", {"value": None})
    assert isinstance((await call(desk, "pid")).value, int)
    assert (await call(desk, "verdict")).value == {"result": "fine"}
    assert (await call(desk, "say", {"text": '{"a": [1, NaN]}'})).value == {"a": [1, "NaN"]}
    assert (await call(desk, "say", {"text": "007"})).value == "007"
    assert (await call(desk, "say", {"text": "[not json"})).value == "[not json"


async def test_text_that_says_more_than_the_structured_result_is_kept(desk):
    async def answer(structured, *texts):
        result = {"structuredContent": structured, "content": [{"type": "text", "text": t} for t in texts]}
        return (await call(desk, "answer", {"result": result})).value

    assert await answer({"id": 7}, "Only half was shipped.") == {
        "id": 7,
        "_content": ["Only half was shipped."],
    }
    assert await answer({"id": 7, "note": None}, '{"id": 7}') == {"id": 7, "note": None}
    assert await answer({"content": "Saved"}, "Saved") == {"content": "Saved"}
    assert await answer({"ids": [1, 2]}, "1", "2") == {"ids": [1, 2]}
    assert (
        repr(await answer({"sum": 1.0}, '{"sum": 1.000000000000000001}')) == "{'sum': 1.000000000000000001}"
    )


async def test_a_long_amount_reaches_a_decimal_parameter_whole(desk):
    tool = Tool(descriptor=await desk.current(named("transfer")), server="desk")
    outcome = await desk.call(tool, loads('{"amount": 1.000000000000000001}'), CONTEXT)
    assert outcome == Outcome("ok", "1.000000000000000001")


async def test_progress_is_passed_on_and_extends_the_time_out_up_to_a_cap(desk, monkeypatch):
    heard = []
    context = Context("job-1", "acme", "key-1", on_progress=heard.append)
    assert await desk.call(named("crawl", timeout=4), {"reports": 90}, context) == Outcome("ok", "done")
    assert heard[:2] == ["0 of 90", "1 of 90"]
    monkeypatch.setattr(outcomes, "PROGRESS_FACTOR", 1)
    endless = await desk.call(named("crawl", timeout=2, effect="read"), {"reports": 10_000}, context)
    assert endless.status == "timeout" and "reported progress" in endless.error


async def test_prefixes_tell_two_servers_apart_and_odd_schemas_and_long_numbers_pass(tmp_path):
    servers = {name: HANDSHAKE.model_copy(update={"prefix": f"{name}_"}) for name in ("a", "b")}
    async with Toolbox([], servers, tmp_path) as box:
        offers = {offer.descriptor.name: offer for offer in box.offered()}
        sent = await call(box, "b_third", loads('{"n": [1.000000000000000001]}'), server="b")
        assert (await call(box, "third", server="b")).status == "unsent"
    assert (offers["a_third"].server, offers["b_third"].server) == ("a", "b")
    assert '"name":"third","arguments":{"n":[1.000000000000000001]}' in sent.value
    schema = offers["a_first"].descriptor.input_schema
    assert argument_fault({"name": "Zoë"}, schema) is None
    assert argument_fault({"name": "R2"}, schema) and argument_fault({"name": 2}, schema)


async def test_a_20_mb_result_arrives_whole(desk):
    outcome = await call(desk, "say", {"text": "0123456789", "times": 2_000_000}, timeout=120)
    assert (outcome.status, len(outcome.value)) == ("ok", 20_000_000)


async def test_the_idempotency_key_reaches_the_tool_and_no_planner_can_choose_it(desk):
    schema = (await desk.current(named("pay"))).input_schema
    paid = (await call(desk, "pay", {"cents": 5, "idempotency_key": "chosen"})).value
    assert (list(schema["properties"]), schema["required"]) == (["cents"], ["cents"])
    assert paid["key"] == "key-1"
    assert paid["meta"].items() >= {"idempotency_key": "key-1", "job_id": "job-1", "tenant": "acme"}.items()
    assert "private" not in str(paid)


async def test_an_error_is_a_refusal_only_when_nothing_can_have_happened(desk):
    async def status(message, **rules):
        return (await call(desk, "fail", {"message": message}, **rules)).status

    assert await status("not found") == "error"
    assert await status("not found", effect="idempotent") == "error"
    assert await status("not found", effect="read") == "refused"
    assert await status("not found", harmless_errors=["^not found"]) == "refused"
    assert await status("504 from the bank", harmless_errors=["not found"]) == "error"


async def test_arguments_that_cannot_be_encoded_do_not_end_the_connection(desk):
    before = await call(desk, "pid")
    assert (await call(desk, "echo", {"value": "\ud800"})).status == "refused"
    assert await call(desk, "pid") == before


async def test_a_slow_or_cancelled_call_harms_no_other(desk, folder):
    before = (await call(desk, "pid")).value
    others = [asyncio.create_task(call(desk, "wait_for", {"name": f"go-{before}"})) for _ in range(20)]
    await until(lambda: noted(folder).count(f"waiting for go-{before}") == 20)
    assert (await call(desk, "wait_for", {"name": "never"}, timeout=0.2)).status == "timeout"
    cancelled = others.pop()
    cancelled.cancel()
    assert (await call(desk, "pid")).value == before
    (folder / f"go-{before}").touch()
    assert await asyncio.gather(*others) == [Outcome("ok", before)] * 19
    assert cancelled.cancelled()


async def test_a_write_that_answers_after_its_time_out_is_still_heard(desk, folder):
    process = (await call(desk, "pid")).value
    outcome = await call(desk, "wait_for", {"name": f"late-{process}"}, timeout=0.2)
    (folder / f"late-{process}").touch()
    assert (outcome.status, await outcome.late) == ("timeout", Outcome("ok", process))


async def test_a_call_is_not_sent_again_when_the_server_asks_for_that(desk, folder):
    before = noted(folder).count("paid")
    outcome = await call(desk, "pay_and_ask")
    assert outcome.status == "error" and "more input" in outcome.error
    assert noted(folder).count("paid") == before + 1


async def test_a_withdrawn_tool_is_noticed(desk, monkeypatch):
    monkeypatch.setattr(mcp_server, "LISTING_LIFE_SECONDS", 3600)
    await desk.current(named("freeze"), fresh=True)
    await call(desk, "withdraw", {"name": "freeze"})
    assert await desk.current(named("freeze")) is not None
    assert await desk.current(named("freeze"), fresh=True) is None
    assert (await call(desk, "freeze")).status == "unsent"

    await call(desk, "withdraw", {"name": "pay_and_die", "announce": True})
    async with asyncio.timeout(30):
        while await desk.current(named("pay_and_die")):
            await asyncio.sleep(0.02)

    await call(desk, "withdraw", {"name": "withdraw"})
    monkeypatch.setattr(mcp_server, "LISTING_LIFE_SECONDS", 0)
    assert await desk.current(named("withdraw")) is None


async def test_a_server_that_dies_after_a_write_is_restarted_and_the_write_is_not_repeated(tmp_path):
    async with Toolbox([], {"desk": DESK}, tmp_path) as box:
        first = (await call(box, "pid")).value
        outcome = await call(box, "pay_and_die", harmless_errors=[".*"])
        restarted = {outcome.value for outcome in await asyncio.gather(*(call(box, "pid") for _ in range(5)))}
    assert outcome.status == "error"
    assert noted(tmp_path) == ["paid"]
    (second,) = restarted
    assert second != first and not psutil.pid_exists(second)


async def test_a_server_that_dies_while_idle_costs_no_call_its_certainty(tmp_path):
    before = set(psutil.Process().children())
    async with Toolbox([], {"desk": HANDSHAKE}, tmp_path) as box:
        (child,) = set(psutil.Process().children()) - before
        child.kill()
        await until(lambda: not child.is_running())
        await asyncio.sleep(0.05)
        assert (await call(box, "first")).status == "ok"


async def test_a_hung_server_is_replaced_and_not_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(mcp_server, "PROBE_SECONDS", 0.3)
    async with Toolbox([], {"desk": DESK}, tmp_path) as box:
        hung = (await call(box, "pid")).value
        assert (await call(box, "freeze", timeout=0.3)).status == "timeout"
        replacement = await call(box, "pid")
    assert replacement.status == "ok" and replacement.value != hung
    assert not psutil.pid_exists(hung) and not psutil.pid_exists(replacement.value)


async def test_http_faults_say_whether_the_call_was_sent(tmp_path):
    (port,) = pick_ports(1)
    async with http_desk(tmp_path, port) as spec, Toolbox([], {"desk": spec}, tmp_path) as box:
        assert (await call(box, "pay_and_die", harmless_errors=[".*"])).status == "error"
        await until(lambda: not accepts(port))
        assert (await call(box, "pid")).status == "unsent"
        with pytest.raises(Unavailable, match=r"desk.*Start the server"):
            await box.current(named("pid"))
        async with http_desk(tmp_path, port):
            assert (await call(box, "pid")).status == "ok"
        with gateway(port, 404):
            not_found = await call(box, "pid", harmless_errors=["(?i)not found"])
    assert not_found.status == "error"
    assert noted(tmp_path) == ["paid"]


async def test_a_restarted_http_server_that_forgot_its_session_is_greeted_again(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "Client", partial(connection.Client, mode="legacy"))
    (port,) = pick_ports(1)
    async with AsyncExitStack() as stack:
        async with http_desk(tmp_path, port) as spec:
            box = await stack.enter_async_context(Toolbox([], {"desk": spec}, tmp_path))
        async with http_desk(tmp_path, port):
            assert (await call(box, "pay_and_die")).status == "unsent"
            assert (await call(box, "pid")).status == "ok"
    assert noted(tmp_path) == []


async def test_an_older_server_is_paged_heard_and_forgiven_its_output_schema(tmp_path, monkeypatch):
    monkeypatch.setattr(mcp_server, "LISTING_LIFE_SECONDS", 3600)
    async with Toolbox([], {"desk": HANDSHAKE}, tmp_path) as box:
        assert [offer.descriptor.name for offer in box.offered()] == ["first", "second", "third"]
        assert await call(box, "first") == Outcome("ok", {"paid": True})
        assert (await box.current(named("third"))).description == "After"
        assert (await call(box, "second")).status == "error"
        assert (await call(box, "second", harmless_errors=["not found"])).status == "refused"


async def test_nothing_that_a_server_writes_reaches_our_logs(tmp_path, caplog, capfd):
    caplog.set_level(logging.INFO)
    async with Toolbox([], {"desk": HANDSHAKE}, tmp_path) as box:
        assert (await call(box, "first", {"card": SECRET})).status == "ok"
    assert SECRET not in caplog.text + "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["no-such-mcp-server"], "cannot be started.*Install it"),
        (["python", "missing.py"], "No such file"),
        (["python", "-c", "import os; raise ValueError('bad ' + os.environ['TOKEN'])"], "ValueError: bad"),
        (["python", "-c", "import sys; sys.exit(str(sys.argv))", f"--api-key={SECRET}x"], "api-key"),
        (["python", "-c", "import sys; sys.stdin.read()"], "did not answer"),
    ],
)
async def test_a_server_that_cannot_start_is_explained_and_none_is_left_running(
    tmp_path, monkeypatch, command, cause
):
    if cause == "did not answer":
        monkeypatch.setattr(mcp_server, "MIN_START_SECONDS", 0)
    before = set(psutil.Process().children())
    servers = {"good": HANDSHAKE, "bank": McpSpec(command=command, env={"TOKEN": SECRET}, timeout=0.5)}
    with pytest.raises(Unavailable, match=f"MCP server bank .*{cause}") as raised:
        await Toolbox([], servers, tmp_path).__aenter__()
    assert SECRET not in str(raised.value) and "Traceback" not in str(raised.value)
    assert set(psutil.Process().children()) <= before


async def test_an_unreachable_url_is_explained_without_its_credentials(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (port,) = pick_ports(1)

    async def explanation(url):
        with pytest.raises(Unavailable) as raised:
            await Toolbox([], {"bank": McpSpec(url=url, headers={"X-Key": SECRET})}, tmp_path).__aenter__()
        assert SECRET not in str(raised.value) + caplog.text
        return str(raised.value)

    url = f"http://user:{SECRET}@127.0.0.1:{port}/{SECRET}/mcp?key={SECRET}"
    assert f"no connection to 127.0.0.1:{port}" in await explanation(url)
    with gateway(port, 401):
        assert "HTTP 401. Check the credentials" in await explanation(url)
    assert "not an HTTP address" in await explanation("just words")
