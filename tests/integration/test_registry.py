"""A stored System 1 decides as the one that was stored, and a tenant's own stays its own."""

import asyncio

import pytest

from tests.support.world import with_system1
from twogear.engine.errors import ConfigError
from twogear.schemas.system1 import AgentState
from twogear.serving.loading import load_system1
from twogear.serving.registry import Registry
from twogear.store.database import Database
from twogear.store.migrate import migrate
from twogear.tools.toolbox import Offer


@pytest.fixture
def fitted(world):
    asyncio.run(migrate(world.settings.database_url))
    agent = world.agent(**with_system1())
    definition = agent.define([Offer(function.descriptor) for function in agent.functions])
    return load_system1(agent, definition, world.settings)[0], list(definition.tools.values())


def with_registry(world, use):
    """A new registry each time, so that nothing comes from its memory."""

    async def run():
        async with Database(world.settings.database_url) as database:
            return await use(Registry(database))

    return asyncio.run(run())


def test_a_stored_model_decides_exactly_as_the_original_and_its_encoder_is_stored_once(world, fitted):
    router, tools = fitted
    with_registry(world, lambda registry: registry.store("bank", router))
    parts = world.sql("SELECT count(*) FROM encoders")
    for agent, tenant in (("bank", ""), ("bank", "acme"), ("other", "acme")):
        with_registry(world, lambda registry: registry.store(agent, router, tenant=tenant))  # noqa: B023
    assert world.sql("SELECT count(*) FROM encoders") == parts
    assert sorted(map(tuple, world.sql("SELECT tenant, agent FROM models"))) == [
        ("", "bank"),
        ("acme", "other"),
    ]

    loaded = with_registry(
        world, lambda registry: registry.load("bank", router.version, tools, tenant="acme")
    )
    for text in ("Where is order A-1042?", "Refund order A-7", "Do you sell bicycles?"):
        first, again = (
            each.decide(AgentState(objective=text), audit_id="a", policy_version="p")
            for each in (router, loaded)
        )
        assert first == again


def test_a_tenants_model_is_loaded_by_that_tenant_alone_and_damage_is_named(world, fitted):
    router, tools = fitted
    with_registry(world, lambda registry: registry.store("bank", router, tenant="acme"))

    def load(tenant):
        return with_registry(
            world, lambda registry: registry.load("bank", router.version, tools, tenant=tenant)
        )

    assert load("acme").version == router.version
    assert load("rival") is None
    assert load("") is None
    world.sql("DELETE FROM encoders WHERE part = 1")
    with pytest.raises(ConfigError, match=r"stored encoder .* is damaged"):
        load("acme")
