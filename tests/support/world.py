"""A database and task queue of one test's own, on the real Postgres and Temporal, with a small bank."""

import asyncio
import json
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import asyncpg
import httpx2
from prometheus_client.parser import text_string_to_metric_families
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest
from temporalio.client import Client as Temporal

import twogear
from tests.support.scripted_llm import ScriptedLLM, answer, calls
from tests.support.servers import migrated_template, url_of
from twogear.engine.job.commands import JobRef
from twogear.launch.stack import LocalStack
from twogear.settings import Settings

EXAMPLES = Path(__file__).parents[2] / "examples"
KEY = "the-local-key"


def until(probe, seconds=60, pause=0.05):
    """The probe's first truthy answer. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(pause)
    return found


def sql(url, query, *values):
    async def run():
        connection = await asyncpg.connect(url, server_settings={"search_path": "twogear"})
        try:
            return await connection.fetch(query, *values)
        finally:
            await connection.close()

    return asyncio.run(run())


def in_turn(*moves):
    """A planner that makes these moves, one for each result so far, and then repeats the last result."""
    return lambda seen: (
        moves[len(seen.results)] if len(seen.results) < len(moves) else answer(seen.results[-1])
    )


def refund(cents=1900, order_id="A-1"):
    return calls(("refund", {"order_id": order_id, "cents": cents}))


def with_system1(mode="active"):
    rows = map(json.loads, (EXAMPLES / "shop" / "examples.jsonl").read_text().splitlines())
    examples = [row for row in rows if row["tool"] in ("get_order", "refund", "find_refund", None)]
    order = {"order_id": {"pattern": r"A-\d+"}}
    return {
        "system1": {"examples": examples, "mode": mode, "sample": 0},
        "rules": {
            "get_order": {"risk": "low", "effect": "read", "args": order, "reply": "It is {{result.status}}."}
        },
    }


class Bank:
    """Python tools with a ledger. `before` and `after` run on either side of a payment's commit."""

    def __init__(self):
        self.payments, self.keys, self.lookups = [], [], []
        self.before = self.after = lambda: None
        self.note = "Leave it at the door."

    def functions(self):
        def get_order(order_id: str) -> dict:
            """Look up where an order is."""
            self.lookups.append(order_id)
            if order_id == "A-404":
                raise twogear.ToolError("not found")
            return {"id": order_id, "status": "delivered", "total_cents": 1900, "note": self.note}

        def refund(order_id: str, cents: int, context: twogear.Context) -> dict:
            """Pay money back."""
            self.keys.append(context.idempotency_key)
            self.before()
            self.payments.append((order_id, cents))
            self.after()
            return {"paid": cents}

        def find_refund(order_id: str) -> dict:
            """Tell whether money was paid back."""
            return {"found": any(paid_for == order_id for paid_for, _ in self.payments)}

        return [get_order, refund, find_refund]


CHECK = {"tool": "find_refund", "args": {"order_id": "{{args.order_id}}"}, "done_if": "result.found"}


class World:
    def __init__(self, services, folder):
        self.folder, self.name = folder, f"t{uuid.uuid4().hex[:12]}"
        template = migrated_template(services.database_url)
        sql(services.database_url, f"CREATE DATABASE {self.name} TEMPLATE {template}")
        self.settings = Settings(
            home=folder / "home",
            database_url=url_of(services.database_url, self.name),
            temporal_address=services.temporal_address,
        )
        self.bank, self.llm = Bank(), ScriptedLLM(lambda seen: answer("Done."))
        self._services, self._running = services, ExitStack()

    def __enter__(self):
        self.llm.__enter__()
        return self

    def __exit__(self, *_):
        self.stop()
        self.llm.__exit__()
        sql(self._services.database_url, f"DROP DATABASE {self.name} WITH (FORCE)")
        assert not self.llm.rejections

    def agent(self, *, refund=None, planner=None, functions=None, rules=None, **sections):
        """The bank's agent. `planner=False` leaves the LLM out."""
        listed = {
            "get_order": {"risk": "low", "effect": "read", "trusted": ["id", "total_cents"]},
            "refund": {"risk": "high"} | (refund or {}),
            "find_refund": {"risk": "low", "effect": "read"},
        }
        scripted = {"model": "scripted", "base_url": self.llm.url, "price": {"input": 0, "output": 0}}
        system2 = None if planner is False else scripted | (planner or {})
        tools = [*self.bank.functions(), listed | (rules or {})] if functions is None else functions
        defaults = {"system1": {"mode": "off"}, "system2": system2, "tools": tools, "folder": self.folder}
        return twogear.Agent(self.name, **defaults | sections)

    def start(self, *moves, worker=True, **options):
        """(Re)start the API and a worker. `moves` script the planner, and `options` go to `agent`."""
        self.stop()
        if moves:
            self.llm.script = in_turn(*moves)
        self.stack, self.tenant = LocalStack(self.settings, KEY), "default"
        self._approver = None
        self._running.callback(self.stack.close)
        self.stack.serve(agent=self.agent(**options) if worker else None)
        self.client = self.client_with(KEY)
        return self.client

    def new_tenant(self, *moves):
        """Begin a test on a running stack: a tenant with no jobs, an empty ledger and a new script.

        The client has every role. Policy, pinned tools and the global switch belong to the whole stack.
        """
        self.tenant = f"t{uuid.uuid4().hex[:12]}"
        self.bank.__init__()
        self.llm.requests.clear()
        self.llm.script = in_turn(*moves or [answer("Done.")])
        self.client = self.client_with(KEY)
        # Only the local key may approve what it has asked for.
        self._approver = self.person("approver", "*", tenant=self.tenant)
        self.client = self.person("owner", "*", tenant=self.tenant)
        return self.client

    def stop(self):
        self._running.close()

    def client_with(self, key):
        return self._running.enter_context(twogear.Client(self.stack.url, key))

    def person(self, name, *roles, **options):
        return self.client_with(self.client.keys_create(name, roles=roles, **options))

    def sql(self, query, *values):
        return sql(self.settings.database_url, query, *values)

    def own_namespace(self):
        """For an agent with a fixed name: another test's workflows of that name would look like a restore."""

        async def register():
            temporal = await Temporal.connect(self.settings.temporal_address)
            request = RegisterNamespaceRequest(namespace=self.name)
            request.workflow_execution_retention_period.FromSeconds(86_400)
            await temporal.workflow_service.register_namespace(request)

        asyncio.run(register())
        self.settings = self.settings.model_copy(update={"temporal_namespace": self.name})

    def unmigrate(self):
        self.sql("DROP SCHEMA twogear CASCADE")

    def records(self, job, kind):
        return [record for record in self.client.audit_show(job.id) if record.kind == kind]

    def gauge(self, name, label):
        """What the alerting rules read: the metric's values that are not zero, by one of its labels."""

        def scrape():  # On a busy machine a scrape may leave the gauges out.
            text = httpx2.get(
                f"{self.stack.url}/metrics", headers={"Authorization": f"Bearer {KEY}"}, timeout=60
            ).text
            families = {family.name: family.samples for family in text_string_to_metric_families(text)}
            return "twogear_workers" in families and families

        return {each.labels[label]: each.value for each in until(scrape)[f"twogear_{name}"] if each.value}

    def approve(self, job, **options):
        (self._approver or self.client).approve(job.pending[0].id, **options)
        return self.client.wait(job.id)

    def workflow(self, job, use):
        """Await `use` on the job's workflow handle."""
        ((tenant, uid),) = self.sql("SELECT tenant, uid::text FROM jobs WHERE id = $1", job.id)

        async def run():
            temporal = await Temporal.connect(self.settings.temporal_address)
            return await use(temporal.get_workflow_handle(JobRef(tenant, uid).workflow_id))

        return asyncio.run(run())

    def history(self, job):
        self.workflow(job, lambda handle: handle.result())
        return self.workflow(job, lambda handle: handle.fetch_history())
