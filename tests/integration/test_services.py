"""The embedded services, with the real servers."""

import asyncio
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import psutil
import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from twogear.engine.errors import Unavailable
from twogear.launch.embedded import Services
from twogear.settings import Settings

HOLD_UNTIL_STDIN_CLOSES = """
import json, signal, sys
from twogear.settings import Settings
from twogear.launch.embedded import Services

signal.signal(signal.SIGINT, signal.default_int_handler)
with Services(Settings(), temporal=sys.argv[1] == "True") as services:
    print(json.dumps(services.pids()), flush=True)
    sys.stdin.read()
"""


@activity.defn
async def shout(text: str) -> str:
    return text.upper()


@workflow.defn
class ShoutWhenTold:
    text: str | None = None

    @workflow.signal
    def tell(self, text: str) -> None:
        self.text = text

    @workflow.query
    def told(self) -> str | None:
        return self.text

    @workflow.run
    async def run(self) -> str:
        await workflow.wait_condition(lambda: self.text is not None)
        return await workflow.execute_activity(shout, self.text, start_to_close_timeout=timedelta(seconds=30))


def worker_on(client: Client) -> Worker:
    return Worker(
        client,
        task_queue="shouts",
        workflows=[ShoutWhenTold],
        activities=[shout],
        workflow_runner=UnsandboxedWorkflowRunner(),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    )


async def ask(services: Services, query: str) -> object:
    connection = await asyncpg.connect(services.database_url)
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


async def leave_work(services: Services) -> None:
    await ask(services, "CREATE TABLE notes AS SELECT 'größe' AS note")
    client = await Client.connect(services.temporal_address)
    async with worker_on(client):
        handle = await client.start_workflow(ShoutWhenTold.run, id="waiting", task_queue="shouts")
        assert await handle.query(ShoutWhenTold.told) is None


async def assert_work_goes_on(services: Services) -> None:
    assert await ask(services, "SELECT note FROM notes") == "größe"
    client = await Client.connect(services.temporal_address)
    async with worker_on(client):
        await client.start_workflow(ShoutWhenTold.run, id="new", task_queue="shouts")
        for name in ("waiting", "new"):
            handle = client.get_workflow_handle(name)
            await handle.signal("tell", name)
            assert await handle.result() == name.upper()


def family(pids: dict[str, int]) -> list[psutil.Process]:
    servers = [psutil.Process(pid) for pid in pids.values()]
    return servers + [child for server in servers for child in server.children()]


def living(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.01)


def edit_record(settings: Settings, name: str, **changes: object) -> None:
    path = settings.home / name / "server.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def settings(tmp_path: Path) -> Iterator[Settings]:
    closed = tmp_path / "closed to others"
    closed.mkdir(mode=0o700)
    settings = Settings(home=closed / "a home, 100% #1?", database_url=None, temporal_address=None)
    yield settings
    # Whatever a failed test left running.
    if settings.home.is_dir():
        with suppress(Unavailable), Services(settings, temporal=False):
            pass


@pytest.fixture
def hold(settings: Settings) -> Iterator[Callable[..., subprocess.Popen]]:
    """Starts another process that holds the services, in a process group of its own."""
    holders = []

    def start(*, temporal: bool = True, **environment: str) -> subprocess.Popen:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TWOGEAR_")}
        folders = {"TWOGEAR_HOME": str(settings.home), "TWOGEAR_CACHE": str(settings.cache)}
        holder = subprocess.Popen(
            [sys.executable, "-c", HOLD_UNTIL_STDIN_CLOSES, str(temporal)],
            env=inherited | folders | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        holders.append(holder)
        return holder

    yield start
    for holder in holders:
        with holder:
            holder.kill()


def pids_of(holder: subprocess.Popen) -> dict[str, int]:
    return json.loads(holder.stdout.readline())


def let_go(holder: subprocess.Popen) -> None:
    holder.stdin.close()
    assert holder.wait() == 0


def test_explicit_addresses_are_used_as_they_are(tmp_path):
    given = Settings(home=tmp_path / "home", database_url="postgresql:///mine", temporal_address="mine:7233")
    with Services(given) as services:
        services.revive()
        assert (services.database_url, services.temporal_address) == ("postgresql:///mine", "mine:7233")
        assert services.pids() == {}
    assert not given.home.exists()


def test_only_the_service_without_an_address_is_started(settings):
    with Services(settings.model_copy(update={"database_url": "postgresql:///mine"})) as services:
        assert list(services.pids()) == ["temporal"]
    assert not (settings.home / "postgres").exists()


async def test_the_database_is_utf8_durable_and_can_create_roles(settings):
    with Services(settings, temporal=False) as services:
        assert services.temporal_address is None
        assert list(services.pids()) == ["postgres"]
        assert await ask(services, "SHOW server_encoding") == "UTF8"
        assert await ask(services, "SHOW synchronous_commit") == await ask(services, "SHOW fsync") == "on"
        assert await ask(services, "SELECT rolcreaterole FROM pg_roles WHERE rolname = current_user")


async def test_the_servers_are_private(settings, monkeypatch):
    monkeypatch.setenv("LLM_KEY", "secret")
    with Services(settings) as services:
        temporal = psutil.Process(services.pids()["temporal"])
        assert {connection.laddr.ip for connection in temporal.net_connections()} == {"127.0.0.1"}
        assert temporal.environ()["TEMPORAL_VERSION_CHECK_DISABLED"] == "1"
        assert "LLM_KEY" not in temporal.environ()
        assert await ask(services, "SHOW listen_addresses") == "127.0.0.1"
        assert await ask(services, "SHOW unix_socket_directories") == ""
        assert psutil.Process(services.pids()["postgres"]).uids().effective != 0
        password = urlsplit(services.database_url).password
        with pytest.raises(asyncpg.InvalidPasswordError):
            await asyncpg.connect(services.database_url.replace(password, "wrong"))
    assert stat.S_IMODE((settings.home / "postgres" / "password").stat().st_mode) == 0o600
    assert stat.S_IMODE(settings.home.parent.stat().st_mode) == 0o700
    assert (settings.home / ".gitignore").read_text() == "*\n"


async def test_a_stop_leaves_no_process_and_loses_no_work(settings):
    with Services(settings) as services:
        await leave_work(services)
        processes = family(services.pids())
    assert living(processes) == []
    services.revive()
    assert services.pids() == {}
    with Services(settings) as services:
        await assert_work_goes_on(services)


@pytest.mark.parametrize("killed", [(), ("postgres",), ("temporal",), ("postgres", "temporal")], ids=str)
async def test_the_next_start_takes_over_whatever_a_killed_holder_left(settings, hold, killed):
    holder = hold()
    before = pids_of(holder)
    with Services(settings) as services:
        await leave_work(services)
    processes = family(before)
    for pid in (holder.pid, *(before[name] for name in killed)):
        os.kill(pid, signal.SIGKILL)
    holder.wait()

    with Services(settings) as services:
        assert {name for name, pid in services.pids().items() if pid != before[name]} == set(killed)
        await assert_work_goes_on(services)
        processes += family(services.pids())
    assert living(processes) == []


def test_a_command_that_needs_no_temporal_still_stops_an_abandoned_one(settings, hold):
    holder = hold()
    processes = family(pids_of(holder))
    holder.kill()
    holder.wait()
    Services(settings, temporal=False).start().stop()
    assert living(processes) == []


async def test_revive_brings_killed_servers_back_at_the_same_addresses(settings):
    with Services(settings) as services:
        await leave_work(services)
        before = services.pids()
        services.revive()
        assert services.pids() == before
        for pid in before.values():
            os.kill(pid, signal.SIGKILL)
        services.revive()
        assert set(services.pids().values()).isdisjoint(before.values())
        await assert_work_goes_on(services)


async def test_a_busy_backend_of_a_killed_postgres_does_not_block_the_restart(settings):
    with Services(settings, temporal=False) as services:
        connection = await asyncpg.connect(services.database_url)
        backend = psutil.Process(connection.get_server_pid())
        busy = asyncio.ensure_future(connection.execute("DO $$ BEGIN LOOP END LOOP; END $$"))
        while not await ask(services, "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'DO%'"):
            pass
        os.kill(services.pids()["postgres"], signal.SIGKILL)
        services.revive()
        assert living([backend]) == []
        assert await ask(services, "SELECT 1") == 1
        with pytest.raises(asyncpg.ConnectionDoesNotExistError):
            await busy


def test_two_started_together_share_one_stack_and_the_last_out_stops_it(hold):
    first, second = hold(), hold()
    pids = pids_of(first)
    assert pids_of(second) == pids
    servers = [psutil.Process(pid) for pid in pids.values()]
    let_go(first)
    assert living(servers) == servers
    let_go(second)
    assert living(servers) == []


async def test_ctrl_c_in_one_terminal_spares_servers_that_another_holds(settings, hold):
    starter = hold()
    pids = pids_of(starter)
    with Services(settings) as services:
        os.killpg(starter.pid, signal.SIGINT)
        starter.wait()
        await leave_work(services)
        assert services.pids() == pids


async def test_a_reused_pid_is_never_signalled(settings):
    Services(settings).start().stop()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        for name in ("postgres", "temporal"):
            edit_record(settings, name, process={"pid": bystander.pid, "birth": "long ago"})
        (settings.home / "postgres" / "data" / "postmaster.pid").write_text(f"{bystander.pid}\n")
        with Services(settings) as services:
            assert await ask(services, "SELECT 1") == 1
    assert bystander.returncode == 0


def test_a_copy_of_a_running_home_leaves_the_originals_servers_alone(settings, tmp_path):
    with Services(settings, temporal=False) as original:
        pids = original.pids()
        copy = shutil.copytree(settings.home, tmp_path / "copy")
        with Services(settings.model_copy(update={"home": copy}), temporal=False) as other:
            assert other.database_url != original.database_url
        assert original.pids() == pids


async def test_a_port_taken_since_the_last_run_is_replaced(settings):
    with Services(settings, temporal=False) as services:
        port = urlsplit(services.database_url).port
    with socket.create_server(("127.0.0.1", port)), Services(settings, temporal=False) as services:
        assert await ask(services, "SHOW port") != str(port)


async def test_an_interrupted_first_start_is_begun_again(settings):
    (settings.home / "postgres" / "unfinished-1" / "data").mkdir(parents=True)
    (settings.home / "temporal").mkdir()
    (settings.home / "temporal" / "unfinished").touch()
    (settings.home / "temporal" / "temporal.db").write_text("half a schema")
    with Services(settings) as services:
        await leave_work(services)
    assert list(settings.home.glob("*/unfinished*")) == []


def test_a_server_that_cannot_start_names_its_log_and_leaves_nothing_running(settings):
    Services(settings).start().stop()
    (settings.home / "postgres" / "data" / "postgresql.auto.conf").write_text("no_such_setting = 1\n")
    before = set(psutil.Process().children())
    with pytest.raises(Unavailable, match=r"(?s)postgres\.log.*no_such_setting"):
        Services(settings).start()
    assert living(list(set(psutil.Process().children()) - before)) == []


def test_a_home_that_cannot_be_made_is_explained(settings):
    settings.home.write_text("a file")
    with pytest.raises(Unavailable, match="TWOGEAR_HOME"):
        Services(settings).start()


def test_data_of_a_version_that_cannot_be_had_is_refused_with_the_remedy(settings):
    data = settings.home / "postgres" / "data"
    data.mkdir(parents=True)
    (data / "PG_VERSION").write_text("3\n")
    with pytest.raises(Unavailable, match="put Postgres 3 on PATH"):
        Services(settings, temporal=False).start()
    shutil.rmtree(settings.home)


async def test_a_download_survives_a_kill_and_a_race_and_keeps_opening_its_data(settings, hold):
    cache = settings.home.parent / "a cache"
    bare = {"temporal": False, "PATH": str(cache / "nothing"), "TWOGEAR_CACHE": str(cache)}
    interrupted = hold(**bare)
    wait_until(lambda: any(cache.glob("programs/downloads/packages/*")) or interrupted.poll() is not None)
    os.killpg(interrupted.pid, signal.SIGKILL)

    racers = [hold(**bare), hold(**bare, TWOGEAR_HOME=str(settings.home.parent / "another home"))]
    for racer in racers:
        assert str(cache) in psutil.Process(pids_of(racer)["postgres"]).cmdline()[0]
        let_go(racer)

    # PATH is back, and may offer another major version.
    with Services(settings, temporal=False) as services:
        assert (await ask(services, "SHOW server_version")).startswith("18.")
    shutil.rmtree(cache)
    shutil.rmtree(settings.home)
