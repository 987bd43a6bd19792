"""`serve` and `worker` as an on-call engineer meets them: metrics, traces, logs, probes and shutdown."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx2
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from temporalio.contrib.opentelemetry import TracingInterceptor

import twogear
from tests.integration.test_histories import RECORDED, recorded, replay
from tests.support.commands import Shell
from tests.support.scripted_llm import answer, calls, failure
from tests.support.world import World, in_turn, sql, until
from twogear.engine.errors import ConfigError
from twogear.launch.embedded import process
from twogear.telemetry import traces

SECRET = "hunter2hunter2"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
TOOLS = '''
import logging, time
from pathlib import Path
from twogear import ToolError, tool

@tool(risk="low", effect="read", cost_usd=0.01)
def look(token: str) -> str:
    """Look."""
    logging.getLogger("desk").warning("Looking.")
    raise ToolError(token)

@tool(risk="high")
def pay(token: str) -> str:
    """Pay."""
    return token

@tool(risk="low", timeout=120)
def slow_write() -> str:
    """Write, once released."""
    with Path("writes").open("a") as writes:
        writes.write("x")
    while not Path("released").exists():
        time.sleep(0.02)
    return "written"
'''


@contextmanager
def collector():
    """An OTLP collector on loopback. Yields its URL and the bodies that it has been sent."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            bodies.append(gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body)
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def spans_in(bodies):
    requests = [ExportTraceServiceRequest.FromString(body) for body in list(bodies)]
    return [
        span
        for each in requests
        for source in each.resource_spans
        for scope in source.scope_spans
        for span in scope.spans
    ]


class Part:
    """`serve` or `worker`, with a metrics port and a log file of its own."""

    def __init__(self, folder, environment, *words):
        (port,) = process.pick_ports(1)
        self.monitor, self._log = f"http://127.0.0.1:{port}", folder / f"{words[0]}.log"
        with self._log.open("w") as log:
            shell = Shell(folder, **environment, TWOGEAR_METRICS_PORT=str(port))
            self.process = shell.start(*words, "--json", stderr=log)

    def ready(self):
        line = self.process.stdout.readline()
        assert line, self.text()
        return json.loads(line)

    def text(self):
        return self._log.read_text()

    def log(self):
        return [json.loads(line) for line in self.text().splitlines() if line.startswith("{")]

    def get(self, path):
        return httpx2.get(self.monitor + path, trust_env=False, timeout=30)

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return {
            (
                sample.name.removeprefix("twogear_"),
                *(value for key, value in sample.labels.items() if key != "agent"),
            ): sample.value
            for family in families
            for sample in family.samples
        }

    def stop(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture(scope="module")
def site(services, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with World(services, folder) as world, collector() as (endpoint, bodies), ExitStack() as running:
        world.start(worker=False)
        operator = world.client.keys_create("on-call", roles=["operator"])
        tenant = world.client.keys_create("boss", tenant="acme", roles=["admin"])
        approver = world.client.keys_create("treasurer", tenant="acme", roles=["admin"])
        world.stop()
        system2 = {"model": "scripted", "base_url": world.llm.url, "price": {"input": 10, "output": 50}}
        agent = {"name": world.name, "python": ["tools.py"], "system1": {"mode": "off"}, "system2": system2}
        (folder / "agent.yaml").write_text(json.dumps(agent))
        (folder / "tools.py").write_text(TOOLS)
        environment = {
            "TWOGEAR_DATABASE_URL": world.settings.database_url,
            "TWOGEAR_TEMPORAL_ADDRESS": world.settings.temporal_address,
            "TWOGEAR_LOG_FORMAT": "json",
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{endpoint}/v1/traces",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }
        api, worker = Part(folder, environment, "serve", "--port", 0), Part(folder, environment, "worker")
        running.callback(api.stop)
        running.callback(worker.stop)
        url = api.ready()["url"]
        worker.ready()
        http = running.enter_context(httpx2.Client(base_url=url, trust_env=False, timeout=60))
        client = running.enter_context(twogear.Client(url, tenant))
        yield SimpleNamespace(**locals())


def with_gauges(api):
    """On a busy machine a scrape may leave them out."""
    return until(lambda: ("workers",) in (metrics := api.metrics()) and metrics)


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def story(site):
    """One job in a caller's trace: the LLM fails once, a read fails, and a payment is approved."""
    outage = [failure(500, message=SECRET)]
    script = in_turn(calls(("look", {"token": SECRET})), calls(("pay", {"token": SECRET})), answer(SECRET))
    site.world.llm.script = lambda seen: outage.pop() if outage else script(seen)
    headers = bearer(site.tenant) | {
        "traceparent": f"00-{TRACE}-00f067aa0ba902b7-01",
        "baggage": f"token={SECRET}",
    }
    site.http.post("/api/jobs", json={"goal": SECRET, "id": "ticket-1"}, headers=headers).raise_for_status()
    waiting = site.client.wait("ticket-1")
    site.client.halt(tenant="acme", tool="slow_write")
    while_waiting = with_gauges(site.api)
    site.client.resume(tenant="acme", tool="slow_write")
    with twogear.Client(site.url, site.approver) as approver:
        approver.approve(waiting.pending[0].id, reason=SECRET)
    job = site.client.wait("ticket-1")
    site.http.get(f"/{SECRET}?q={SECRET}")
    site.http.get(f"/api/jobs/{SECRET}", headers=bearer(site.tenant))
    until(lambda: any(line.get("event") == "ended" for line in site.worker.log()))
    return SimpleNamespace(job=job, while_waiting=while_waiting)


def test_metrics_agree_with_the_audit(site, story):
    usage, worker, api = story.job.usage, site.worker.metrics(), with_gauges(site.api)

    assert story.job.status == "completed"
    assert (worker["jobs_ended_total", "completed"], worker["jobs_ended_total", "failed"]) == (1, 0)
    assert {source: worker["steps_total", source] for source in usage.decided_by} == usage.decided_by
    assert worker["llm_tokens_total",] == usage.tokens
    assert worker["cost_usd_total", "llm"] + worker["cost_usd_total", "tools"] == pytest.approx(
        usage.cost_usd
    )
    assert (worker["llm_seconds_count",], worker["llm_failures_total", "unavailable"]) == (4, 1)
    assert worker["escalations_total", "system1_off"] == 3
    assert worker["tool_calls_total", "failed", "look"] == worker["tool_seconds_count", "pay"] == 1
    assert worker["verdicts_total", "approval", "needs_approval"] == 1
    assert api["jobs_started_total",] == api["inbox_closed_total", "approve", "approval"] == 1
    assert api["http_requests_total", "GET", "/api/jobs/{job_id}", "404"] == 1
    assert api["workers",] == 1
    for gauge in (("inbox_items", "approval"), ("jobs_open", "waiting"), ("halts", "tool")):
        assert (story.while_waiting[gauge], api[gauge]) == (1, 0)
    assert (
        story.while_waiting["inbox_oldest_seconds", "approval"] > api["inbox_oldest_seconds", "approval"] == 0
    )


def test_only_an_operator_reads_metrics_and_they_name_no_tenant_or_job(site, story):
    asked = [
        site.http.get("/metrics", headers=headers)
        for headers in ({}, bearer(site.tenant), bearer(site.operator))
    ]

    assert [response.status_code for response in asked] == [401, 403, 200]
    assert "twogear_inbox_items" in asked[2].text
    for private in (SECRET, "acme", "ticket-1", "boss"):
        assert private not in asked[2].text + site.worker.get("/metrics").text
    assert site.worker.get("/api/jobs").status_code == site.api.get("/api/jobs").status_code == 404


def test_one_trace_runs_from_the_caller_to_each_step_and_holds_no_content(site, story):
    def trace():
        return {span.span_id: span for span in spans_in(site.bodies) if span.trace_id.hex() == TRACE}

    def ancestry(span):
        parent = spans.get(span.parent_span_id)
        return [*(ancestry(parent) if parent else ()), span.name]

    until(lambda: any(span.name.startswith("CompleteWorkflow") for span in trace().values()))
    until(lambda: any(span.name == "GET unrouted" for span in spans_in(site.bodies)))
    spans = trace()
    by_name = {span.name: span for span in spans.values()}
    history = site.world.history(story.job)

    path = ancestry(by_name["tool pay"])
    assert path[:2] == ["POST /api/jobs", "StartWorkflow:twogear.job"]
    assert path[-2].startswith("RunActivity:")
    assert {pair.key: pair.value.string_value for pair in by_name["tool pay"].attributes}[
        "twogear.job_id"
    ] == "ticket-1"
    assert [span.name for span in spans.values()].count("system2") == 4
    assert (by_name["tool look"].status.code, by_name["tool pay"].status.code) == (2, 0)
    assert "verdict" in {event.name for span in spans.values() for event in span.events}
    assert SECRET.encode() not in b"".join(
        [*site.bodies, *(event.SerializeToString() for event in history.events)]
    )
    assert replay(history) is None, "a worker with tracing off must be able to take the job over"


def test_a_history_from_before_tracing_replays_with_it_on():
    for path in RECORDED:
        assert replay(recorded(path), interceptors=[TracingInterceptor()]) is None


def test_json_logs_name_the_job_and_its_trace_and_hold_no_content(site, story):
    lines = [line for line in site.api.log() + site.worker.log() if line.get("job_id") == "ticket-1"]
    (of_tool,) = [line for line in lines if line["logger"] == "desk"]

    events = [line["event"] for line in lines if "event" in line]
    assert events == ["started", "answered", "llm_failed", "result", "asked", "ended"]
    assert (of_tool["tenant"], of_tool["trace_id"], of_tool["message"]) == ("acme", TRACE, "Looking.")
    assert SECRET not in site.api.text() + site.worker.text()


def test_without_postgres_both_stay_alive_but_are_not_ready(site, services):
    name = site.world.name
    sql(services.database_url, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    try:
        sql(
            services.database_url,
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1",
            name,
        )
        for get in (site.http.get, site.worker.get):
            until(lambda get=get: get("/readyz").status_code != 200)
            refusal = get("/readyz")
            assert refusal.json() == {"status": "unavailable", "postgres": "down", "temporal": "up"}
            assert (refusal.status_code, get("/healthz").status_code) == (503, 200)
        assert site.api.metrics()["service_up", "postgres"] == 0
    finally:
        sql(services.database_url, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    until(lambda: site.http.get("/readyz").status_code == site.worker.get("/readyz").status_code == 200)


def test_sigterm_lets_a_write_finish_and_tells_a_waiting_client_to_ask_again(site, story):
    """Last in this file: it stops both."""
    site.world.llm.script = in_turn(calls(("slow_write", {})))
    site.client.run("Write", id="ticket-2", detach=True)
    until((site.folder / "writes").exists)

    with ThreadPoolExecutor() as pool:
        watch = {"params": {"start": 1000, "wait": 30}, "headers": bearer(site.tenant)}
        following = pool.submit(site.http.get, "/api/jobs/ticket-2/records", **watch)
        site.worker.process.terminate()
        until(lambda: site.worker.get("/readyz").json() == {"status": "stopping"})
        until(lambda: "Waiting for calls in flight" in site.worker.text())
        site.api.process.terminate()
        assert following.result().json() == {"records": [], "status": "running", "more": False}
    assert site.worker.process.poll() is None
    (site.folder / "released").touch()

    assert (site.api.process.wait(), site.worker.process.wait()) == (0, 0)
    assert (site.folder / "writes").read_text() == "x"
    assert site.world.sql("SELECT state FROM effects WHERE tool = 'slow_write'")[0][0] == "done"
    assert "tool slow_write" in {span.name for span in spans_in(site.bodies)}
    assert not [line for line in site.api.log() if "stack" in line]


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({}, False),
        ({"OTEL_SERVICE_NAME": "shop"}, False),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, True),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_SDK_DISABLED": "true"}, False),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "Set it to otlp"),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http/protobuf"),
    ],
)
def test_the_standard_variables_say_whether_to_trace(monkeypatch, variables, wanted):
    monkeypatch.setattr("os.environ", variables)
    if isinstance(wanted, bool):
        assert traces.is_wanted() is wanted
    else:
        with pytest.raises(ConfigError, match=wanted):
            traces.is_wanted()
