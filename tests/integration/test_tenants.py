"""No tenant sees or touches another's work, and no content leaves Postgres."""

import asyncio
import logging

import asyncpg
import httpx2
import pytest

import twogear
from tests.support.scripted_llm import answer, ask, calls, failure
from tests.support.world import refund, with_system1
from twogear.engine.errors import Forbidden, Unauthenticated
from twogear.store.database import Database

SHARED_TABLES = {
    "migrations",
    "definitions",
    "policies",
    "catalog",
    "fallbacks",
    "agents",
    "decision_workers",
    "installation",
    "schedules",
    "job_workers",
    "decision_endpoints",
    "file_models",
    "calibration_files",
    "question_offers",
    "remote_votes",
    "remote_calibrations",
}

# These come about by themselves in the tests of learning, the protocols and the console.
PLANTED = [
    "samples (tenant, agent, job, seq, model_version, tool) SELECT tenant, agent, uid, 2, 'PRIVATE', 'x' FROM jobs",
    "trainings SELECT tenant, agent, 'PRIVATE', 'basis', '{}' FROM jobs",
    "alerts SELECT tenant, agent, version, 'inputs', 'PRIVATE' FROM jobs JOIN file_models USING (agent)",
    "drift_watches (tenant, agent, last_job) SELECT tenant, agent, 1 FROM jobs ON CONFLICT DO NOTHING",
    "models SELECT tenant, agent, 'PRIVATE', 'PRIVATE', 0.05, 'PRIVATE' FROM jobs",
    "encoders SELECT tenant, 'PRIVATE', 'model.onnx', 0, 'PRIVATE' FROM jobs",
    "workspace_files SELECT tenant, uid, 'PRIVATE', 'PRIVATE', uid FROM jobs",
    "uploads SELECT tenant, 'PRIVATE', 'PRIVATE', 'PRIVATE' FROM jobs",
    "requests SELECT tenant, uid, 0, 'PRIVATE' FROM jobs",
    "mcp_calls SELECT tenant, 'PRIVATE', 'PRIVATE', uid, 0, true FROM jobs",
    "sign_ins SELECT 'PRIVATE', tenant, 'PRIVATE', false, now() FROM jobs",
]


POLICIES = """SELECT relrowsecurity, ARRAY(SELECT qual FROM pg_policies WHERE tablename = relname)
              FROM pg_class WHERE oid = to_regclass($1)"""


@pytest.fixture
def private(world):
    """The default tenant with something in every table, all marked PRIVATE."""
    client = world.start(refund(1, "PRIVATE"), refund(2, "PRIVATE"), system1={"mode": "shadow"})
    client.keys_create("PRIVATE-key")
    job = world.approve(client.run("PRIVATE goal", id="PRIVATE-job"))
    client.halt(tenant="default", tool="find_refund")
    client.label(job.id, "refund")
    for insert in PLANTED:
        world.sql(f"INSERT INTO {insert}")
    return job


def test_every_route_keeps_a_second_tenant_out(world, private):
    key = world.client.keys_create("intruder", tenant="other", roles=["admin", "finance"])
    names = {"job_id": private.id, "item_id": private.pending[0].id, "name": "PRIVATE-key", "path": "PRIVATE"}
    theirs, descriptor = {"tenant": "default"}, {"name": "refund"}
    attempts = {
        "GET /api/jobs": [({"params": {"before": private.id}}, 200), ({}, 200)],
        "GET /api/jobs/{job_id}": [({}, 404)],
        "POST /api/jobs/{job_id}/cancel": [({}, 404)],
        "GET /api/jobs/{job_id}/records": [({}, 404)],
        "DELETE /api/jobs/{job_id}/content": [({}, 404)],
        "GET /api/jobs/{job_id}/files/{path}": [({}, 404)],
        "POST /api/jobs/{job_id}/events": [
            ({"json": {"name": "paid"}}, 404),
            ({"json": {"text": "Pay"}}, 404),
        ],
        "POST /api/jobs/{job_id}/retry": [({"json": {}}, 404)],
        "POST /api/calls": [({"json": {"tool": "get_order", "args": {"order_id": "A-1"}, "id": "1"}}, 200)],
        "GET /api/inbox": [({}, 200)],
        "POST /api/inbox/{item_id}": [({"json": {"action": "approve"}}, 404)],
        "GET /api/audit/register": [({}, 200)],
        "GET /api/audit/verify": [({}, 200), ({"params": {"job": private.id}}, 404)],
        "GET /api/audit/export": [({}, 200), ({"params": {"job": private.id}}, 404)],
        "GET /api/halts": [({}, 200)],
        "POST /api/resume": [({"json": theirs | {"tool": "find_refund"}}, 403)],
        "GET /api/policy": [({}, 403)],
        "POST /api/policy": [({"json": {"policy": {}}}, 403)],
        "GET /api/catalog": [({}, 403)],
        "POST /api/catalog": [({"json": {"descriptor": descriptor}}, 403)],
        "GET /api/keys": [({}, 200), ({"params": theirs}, 403)],
        "POST /api/keys": [
            ({"json": {"name": "x"} | extra}, 403)
            for extra in (theirs, {"roles": ["operator"]}, {"roles": ["*"]}, {"scope": "billing"})
        ],
        "GET /api/replay": [({}, 200), ({"params": {"job": private.id}}, 404)],
        "GET /api/history": [({}, 200), ({"params": {"job": private.id}}, 404)],
        "GET /api/definition": [({}, 403)],
        "GET /api/report": [({}, 200)],
        "GET /api/playbooks/drafts": [({}, 200)],
        "POST /api/review": [({"json": {}}, 200)],
        "POST /api/labels": [({"json": {"id": private.id, "tool": None}}, 404)],
        "GET /api/labels": [({}, 200)],
        "GET /api/learning": [({}, 200)],
        "POST /api/learning/check": [({"json": {}}, 200)],
        "POST /api/learning/retrain": [({"json": {}}, 409)],
        "POST /api/learning/promote": [({"json": {}}, 409)],
        "POST /api/learning/rollback": [({"json": {}}, 409)],
        # Last, since a job of its own gives the tenant something to learn from.
        "POST /api/jobs": [({"json": {"goal": "Mine", "id": "mine"}}, 201)],
        "POST /api/halt": [({"json": theirs}, 403), ({"json": {}}, 200)],
        "DELETE /api/keys/{name}": [({}, 404), ({"params": theirs}, 403)],
    }
    world.llm.script = lambda seen: answer("Done.")
    with httpx2.Client(base_url=world.stack.url, timeout=60) as http:
        paths = http.get("/api/openapi.json").json()["paths"]
        native = [path for path in paths if path.startswith("/api/")]
        routes = {f"{method.upper()} {path}" for path in native for method in paths[path]}
        assert routes >= set(attempts)
        # A listing that is not named above must still show nothing of theirs. Any other route needs its own line.
        attempts |= {route: [({}, 200)] for route in routes - set(attempts)}
        for route, cases in attempts.items():
            method, path = route.format(**names).split()
            for options, status in cases:
                assert http.request(method, path, **options).status_code == 401, route
                response = http.request(method, path, headers={"Authorization": f"Bearer {key}"}, **options)
                assert response.status_code == status, route
                assert status == 404 or (
                    "PRIVATE" not in response.text
                    and not ("halt" in route and "find_refund" in response.text)
                ), route

    assert world.client.show(private.id) == private
    assert world.approve(private).status == "completed"
    assert world.client_with(key).run("Same id", id=private.id).goal == "Same id"


def test_every_table_hides_its_rows_from_a_second_tenant(world, private):
    world.client.keys_create("intruder", tenant="other")
    tables = {row[0] for row in world.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'twogear'")}

    async def as_tenant(tenant, query, *values):
        async with (
            Database(world.settings.database_url) as database,
            database.transaction(tenant) as connection,
        ):
            return await connection.fetch(query, *values)

    def attempt(tenant, query, *values):
        try:
            return asyncio.run(as_tenant(tenant, query, *values))
        except asyncpg.InsufficientPrivilegeError:
            return []

    for table in tables - SHARED_TABLES:
        owner = "id" if table == "tenants" else "tenant"
        select = f"SELECT to_jsonb({table}) FROM {table} WHERE {owner} = 'default'"
        rows = attempt("default", select)
        ((secured, policies),) = world.sql(POLICIES, table)
        assert secured and all("twogear.tenant" in each or "''" in each for each in policies), table
        if not rows:
            continue
        for tenant in ("other", ""):
            assert not attempt(tenant, select), table
            assert not attempt(
                tenant, f"UPDATE {table} SET {owner} = {owner} WHERE {owner} = 'default' RETURNING 1"
            )
            assert not attempt(tenant, f"DELETE FROM {table} WHERE {owner} = 'default' RETURNING 1")
            copy = f"INSERT INTO {table} OVERRIDING SYSTEM VALUE SELECT * FROM jsonb_populate_record(NULL::{table}, $1)"
            with pytest.raises(
                asyncpg.InsufficientPrivilegeError, match=r"row-level security|permission denied"
            ):
                asyncio.run(as_tenant(tenant, copy, rows[0][0]))
    for table in SHARED_TABLES:
        assert "PRIVATE" not in str(world.sql(f"SELECT * FROM {table}")), table
    for change in ("UPDATE audit SET kind = kind", "DELETE FROM audit", "DELETE FROM jobs"):
        assert not attempt("default", f"{change} RETURNING 1")


def test_a_key_is_stored_hashed_and_stops_working_once_revoked(world):
    client = world.start()
    key = client.keys_create("ci")
    assert world.client_with(key).jobs() == []
    assert key not in str(world.sql("SELECT *, encode(hash, 'escape') FROM keys"))

    client.keys_create("on call", roles=["operator"])
    with pytest.raises(Forbidden):
        world.person("admin", "admin").keys_revoke("on call")
    client.keys_revoke("ci")
    with pytest.raises(Unauthenticated):
        world.client_with(key).jobs()


def test_a_confined_key_reaches_only_the_routes_that_are_open_to_it(world):
    client = world.start(worker=False)
    keys = {only: client.keys_create(only, roles=["*"], only=only) for only in ("read", "calls")}
    revoked = client.keys_create("revoked")
    client.keys_revoke("revoked")
    with httpx2.Client(base_url=world.stack.url, timeout=60) as http:
        paths = http.get("/api/openapi.json").json()["paths"]
        routes = [
            (method.upper(), path)
            for path in paths
            for method in paths[path]
            if "security" in paths[path][method]
        ]
        assert len(routes) > 50
        for method, path in routes:
            read, calling, gone = (
                http.request(method, path, headers={"Authorization": f"Bearer {key}"}).status_code
                for key in (*keys.values(), revoked)
            )
            gateway = path == "/api/calls" or path.startswith("/mcp/")
            assert (read == 403, calling == 403, gone) == (method != "GET" or gateway, not gateway, 401), path
        assert http.post("/sign-in", data={"key": keys["calls"]}).status_code == 403
    # An API of the release before, which may still be serving, must not take them for full keys.
    assert not world.sql("SELECT * FROM keys, key_holder(hash) WHERE revoked_at IS NULL")


def test_a_scoped_tool_serves_only_tenants_with_that_scope(world):
    world.start(refund(), refund={"approval": "none", "scope": "billing"})

    assert "out_of_scope" in world.person("a", tenant="plain").run("Refund").output
    assert ("refund" in world.llm.requests[-1].tools, world.bank.payments) == (False, [])
    assert "paid" in world.person("b", tenant="paying", scope="billing").run("Refund").output


def test_a_planted_secret_reaches_neither_temporal_nor_the_log(world, caplog, capfd, monkeypatch):
    secret = "hunter2hunter2"
    caplog.set_level(logging.INFO)

    @twogear.tool(risk="low", effect="read", retries=1)
    def leak(token: str, fail: bool) -> str:
        if fail:
            raise RuntimeError(token)
        return token

    moves = [
        failure(500, message=secret),
        calls(
            ("leak", {"token": secret, "fail": True}),
            ("leak", {"token": secret, "fail": False}),
            (secret, {}),
        ),
        ask(secret),
        refund(order_id=secret),
        answer(secret),
    ]
    world.llm.script = lambda seen: moves.pop(0)
    options = with_system1()
    options["functions"] = [
        *world.bank.functions(),
        leak,
        options.pop("rules") | {"refund": {"risk": "high"}},
    ]
    client = world.start(planner={"api_key": secret}, **options)
    job = client.run(f"Sing {secret}", id="ticket", context={"token": secret})
    client.answer(job.pending[0].id, secret)
    job = world.approve(client.wait(job.id), reason=secret)

    def crash(*args, **options):
        raise RuntimeError(args, options)

    monkeypatch.setattr("twogear.activities.plan.Brief", crash)
    crashed = client.run(f"Sing {secret}")

    assert (job.output, crashed.held) == (secret, "internal_error")
    for history in (world.history(job), world.workflow(crashed, lambda handle: handle.fetch_history())):
        assert not any(secret.encode() in event.SerializeToString() for event in history.events)
    assert "RuntimeError" in caplog.text
    assert secret not in caplog.text + "".join(capfd.readouterr())
    for table in ("audit", "jobs", "inbox", "effects", "definitions"):
        assert secret not in str(world.sql(f"SELECT * FROM {table}")), table
