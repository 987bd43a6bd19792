"""Verification catches tampering, erasure keeps the chain, and exports stand alone."""

import io
import json

import pytest

from tests.support.commands import Shell
from tests.support.world import refund
from twogear.engine.audit.export import verify_export
from twogear.engine.errors import Conflict, Forbidden

ENDED = "(SELECT uid FROM jobs WHERE id = 'ended')"
OPEN = "(SELECT uid FROM jobs WHERE id = 'open')"
THIRD = f"chain = {ENDED} AND seq = 3"

TAMPERINGS = {
    f"UPDATE audit SET {change} WHERE {THIRD}": ("ended", 3)
    for change in (
        'data = data || \'{"model": "other"}\'',
        "data = '[]'",
        "at = at + interval '1 microsecond'",
        "kind = 'verdict'",
        "tenant = 'other'",
        "chain = gen_random_uuid()",
        "seq = 99",
        "content_digest = 'x'",
        "previous = hash",
        "hash = previous",
    )
} | {
    f"DELETE FROM audit WHERE {THIRD}": ("ended", 3),
    f"UPDATE audit SET seq = -1 WHERE {THIRD}; UPDATE audit SET seq = 3 WHERE chain = {ENDED} AND seq = 4;"
    " UPDATE audit SET seq = 4 WHERE seq = -1": ("ended", 3),
    f"UPDATE content SET body = '{{}}' WHERE chain = {ENDED} AND seq = 0": ("ended", 0),
    f"DELETE FROM content WHERE chain = {ENDED}": ("ended", 0),
    f"DELETE FROM audit WHERE chain = {OPEN} AND seq >= 5": ("open", 5),
    f"DELETE FROM audit WHERE chain = {ENDED} AND seq >= 5; UPDATE jobs SET records = 5,"
    f" head = (SELECT hash FROM audit WHERE chain = {ENDED} AND seq = 4) WHERE id = 'ended'": ("ended", 5),
    f"DELETE FROM audit WHERE chain = {ENDED}; DELETE FROM jobs WHERE id = 'ended'": ("ended", None),
    f"DELETE FROM audit WHERE chain = {OPEN}; DELETE FROM jobs WHERE id = 'open'": ("open", None),
    "UPDATE jobs SET agent = 'other' WHERE id = 'ended'": ("ended", 0),
    "UPDATE jobs SET usage = usage || '{\"tokens\": 0}' WHERE id = 'ended'": ("ended", 14),
    "UPDATE jobs SET status = 'failed' WHERE id = 'ended'": ("ended", None),
    "DELETE FROM audit WHERE kind = 'job_started' AND data ->> 'job' = 'ended'": (None, 1),
    "DELETE FROM audit WHERE kind = 'job_started' AND data ->> 'job' = 'open'": (None, 3),
}
TABLES = ("jobs", "audit", "content")


@pytest.fixture
def client(world):
    client = world.start(refund(order_id="PERSONAL"))
    world.approve(client.run("Refund PERSONAL", id="ended"))
    client.run("Refund", id="open")
    return client


def exported(client, job=None):
    out = io.BytesIO()
    client.audit_export(out, job)
    return out.getvalue().splitlines(keepends=True)


def test_verification_names_the_first_broken_record(world, client):
    client = world.start(worker=False)
    for table in TABLES:
        world.sql(f"CREATE TABLE public.{table} AS TABLE twogear.{table}")
    for tampering, expected in TAMPERINGS.items():
        assert client.audit_verify().ok
        for statement in tampering.split(";"):
            world.sql(statement)

        broken = client.audit_verify().broken
        assert broken and (broken.job, broken.seq) == expected, tampering
        assert not verify_export(exported(client), None)["ok"], tampering
        for table in TABLES:
            world.sql(f"DELETE FROM {table}")
            world.sql(f"INSERT INTO {table} OVERRIDING SYSTEM VALUE TABLE public.{table}")


@pytest.mark.parametrize(
    ("tampering", "cause"),
    [
        ("UPDATE definitions SET body = replace(body, 'high', 'low')", "record 1: the agent or policy"),
        ('UPDATE policies SET body = \'{"policy_id": "other"}\'', "the agent or policy"),
        ("DELETE FROM keys; DELETE FROM tenants WHERE id = 'other'", "other has been deleted"),
    ],
)
def test_verification_covers_what_the_chains_refer_to(world, client, tampering, cause):
    client.keys_create("someone", tenant="other")
    for statement in tampering.split(";"):
        world.sql(statement)

    assert cause in client.audit_verify().broken.message


def test_erased_content_is_gone_and_its_chain_still_verifies(world, client):
    with pytest.raises(Conflict, match="Cancel"):
        client.audit_erase("open")
    with pytest.raises(Forbidden):
        world.person("clerk").audit_erase("ended")
    client.cancel("open")
    for job_id in ("ended", "open"):
        job = client.audit_erase(job_id)

    assert (job.goal, job.output, job.status) == (None, None, "cancelled")
    assert client.audit_verify().ok and client.audit_verify("ended").ok
    assert verify_export(exported(client), None)["ok"]
    for (table,) in world.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'twogear'"):
        assert "PERSONAL" not in str(world.sql(f"SELECT * FROM {table}")), table


def test_any_change_to_an_export_is_caught(client):
    lines = exported(client)
    key = json.loads(lines[0])["public_key"]
    assert verify_export(lines, key) == {
        "ok": True,
        "jobs": 2,
        "records": len(lines) - 5,
        "broken": None,
        "signed_by": key,
    }
    assert verify_export(exported(client, "open"), key)["jobs"] == 1
    assert verify_export([b"\xef\xbb\xbf", *(line.replace(b"\n", b"\r\n") for line in lines)], key)["ok"]

    assert "another key" in verify_export(lines, "0" * 64)["broken"]["message"]
    for index, line in enumerate(lines):
        edited = line.replace(b'":"', b'":"0', 2)
        for changed in (
            lines[:index],
            lines[:index] + lines[index + 1 :],
            [*lines[:index], edited, *lines[index + 1 :]],
        ):
            assert not verify_export(changed, None)["ok"]
    assert not verify_export(lines + lines[-2:], None)["ok"]


def test_an_export_verifies_with_no_services(world, client, tmp_path):
    online = Shell(tmp_path, TWOGEAR_URL=world.stack.url, TWOGEAR_API_KEY=world.stack.key)
    key = online.json("audit", "export", "--out", "audit.jsonl")["public_key"]
    world.stop()

    assert online.json("audit", "verify", "--file", "audit.jsonl", "--public-key", key)["jobs"] == 2
    file = tmp_path / "audit.jsonl"
    file.write_bytes(file.read_bytes().replace(b"1900", b"1901"))
    assert "job ended, record" in online.run("audit", "verify", "--file", file, code=1)[0]
