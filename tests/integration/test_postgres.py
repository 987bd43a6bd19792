"""Postgres as managed services hand it out: their addresses, their poolers and their failovers."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.support.world import refund, until
from twogear.engine.errors import ConfigError, Unavailable
from twogear.launch.embedded.process import pick_ports
from twogear.store import address, database
from twogear.store.database import NO_TENANT, Database, connect


async def value(url, query):
    connection = await connect(url)
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://{login}@{host}:{port}/twogear?connect_timeout=10&channel_binding=prefer&sslmode=prefer",
        "postgres://{login}@{host}:{port}/twogear?keepalives=1&keepalives_idle=30&tcp_user_timeout=9000&",
        "postgresql://{login}@{host}:{port}/twogear?gssencmode=disable&client_encoding=auto&sslsni=0&sslmode=",
        "postgresql://{login}@db.invalid:{port}/twogear?hostaddr={host}&fallback_application_name=x",
        "postgresql://{login}@{host}:{closed},{host}:{port}/twogear?target_session_attrs=primary",
        "postgresql://{login}@{host}:{port}/other?dbname=twogear&pgbouncer=true&load_balance_hosts=random",
        "postgresql+asyncpg://{login}@{host}:{port}/twogear\n",
        "host={host} port={port} user=twogear password='{password}' dbname=twogear connect_timeout=3",
    ],
)
async def test_what_libpq_takes_connects(services, form):
    real = urlsplit(services.database_url)
    parts = {"host": real.hostname, "port": real.port, "password": real.password, "closed": pick_ports(1)[0]}
    url = form.format(login=f"twogear:{real.password}", **parts)

    assert await value(url, "SELECT current_database()") == "twogear"


async def test_options_reach_the_server_and_a_plus_stays_a_plus(services):
    url = f"{services.database_url}?options=-c%20work_mem%3D7MB&application_name=a+b"

    assert await value(url, "SELECT current_setting('work_mem') || current_setting('application_name')") == (
        "7MBa+b"
    )


@pytest.mark.parametrize("query", ["sslmode=require&channel_binding=require", "sslrootcert=system"])
def test_a_demand_for_a_proven_server_is_met_with_the_systems_authorities(query):
    (url,) = address.parse(f"postgresql://me:p%40ss+w@rd@[2001:db8::1]/app?{query}").urls
    given = dict(parse_qsl(urlsplit(url).query))

    assert (given["sslmode"], given["host"], given["password"]) == (
        "verify-full",
        "[2001:db8::1]",
        "p@ss+w@rd",
    )
    assert "BEGIN CERTIFICATE" in Path(given["sslrootcert"]).read_text()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://me:hunter2@localhost/app", "not a Postgres address"),
        ("postgresql://me:hun/ter2@localhost/app", "%2F"),
        ("postgresql://me:hunter2@localhost/app?sslmode=strict", "must be one of"),
        ("postgresql://me:hunter2@localhost/app?sslmode=verify-full&sslrootcert=gone.pem", "no such file"),
        ("postgresql://me:hunter2@localhost/app?require_auth=scram-sha-256", "cannot enforce"),
    ],
)
async def test_a_wrong_address_is_explained_without_its_password(url, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        await connect(url)

    assert "hun" not in str(refusal.value)


def at_port(url, port):
    parts = urlsplit(url)
    return parts._replace(netloc=f"{parts.username}:{parts.password}@127.0.0.1:{port}").geturl()


@contextmanager
def pgbouncer(url):
    """In transaction mode, and taking its few server connections in turn, so that no session state survives."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None and not os.environ.get("REQUIRE_PGBOUNCER"):
        pytest.skip("PgBouncer is not installed")
    real, (port,) = urlsplit(url), pick_ports(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "users").write_text(f'"{real.username}" "{real.password}"\n')
        (folder / "ini").write_text(
            f"[databases]\n* = host={real.hostname} port={real.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = {folder}/users\n"
            "pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n"
        )
        as_nobody = ["--user", "nobody"] if os.geteuid() == 0 else []

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        with subprocess.Popen([program, "--quiet", *as_nobody, folder / "ini"]) as pooler:
            try:
                until(listens)
                yield at_port(url, port)
            finally:
                pooler.kill()


def test_jobs_run_through_pgbouncer_in_transaction_mode(world):
    with pgbouncer(world.settings.database_url) as url:
        world.settings = world.settings.model_copy(update={"database_url": url})
        client = world.start(refund())
        started = [client.run(f"Refund {number}", detach=True) for number in range(4)]
        ended = [world.approve(client.wait(job.id)) for job in started]

        assert ([job.status for job in ended], len(world.bank.payments)) == (["completed"] * 4, 4)
        assert client.audit_verify().ok and client.audit_verify().ok
        world.stop()
        assert asyncio.run(value(url, "SELECT current_user")) == "twogear", "no role is left on a session"


async def test_a_failover_that_leaves_the_old_sockets_silent_costs_one_time_limit(world, monkeypatch):
    assert database.ANSWER_SECONDS < 30
    real, writers, relays, silent = urlsplit(world.settings.database_url), [], [], set()

    async def relay(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer not in silent:
                    writer.write(data)

    async def accept(reader, writer):
        relays.append(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection(real.hostname, real.port)
        writers.extend([writer, to_server])
        await asyncio.gather(relay(reader, to_server), relay(from_server, writer))

    async def ask(pool, before=lambda: None):
        async with pool.transaction(NO_TENANT) as connection:
            before()
            return await connection.fetchval("SELECT 1")

    proxy = await asyncio.start_server(accept, "127.0.0.1")
    async with Database(at_port(world.settings.database_url, proxy.sockets[0].getsockname()[1])) as pool:
        await asyncio.gather(*(ask(pool) for _ in range(3)))
        with monkeypatch.context() as patch, pytest.raises(Unavailable, match="no answer in time"):
            patch.setattr(database, "ANSWER_SECONDS", 0.5)
            await ask(pool, lambda: silent.update(writers))

        assert await asyncio.gather(*(ask(pool) for _ in range(3))) == [1, 1, 1]
    proxy.close()
    for writer in writers:
        writer.close()
    await asyncio.gather(*relays)
