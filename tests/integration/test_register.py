"""A tenant's register, which Postgres chains at each commit."""

import asyncio

import pytest

from twogear.engine.audit.chain import GENESIS
from twogear.engine.audit.register import QuestionsAnswered
from twogear.engine.canonical import digest
from twogear.store import links
from twogear.store.database import Database

DATA = [{}, {"name": 'Zoë "%s" \\ 😀', "share": 1.0, "small": 1e-7}, {"huge": 2**70, "é": [None, True]}]


async def register_of(database):
    async with database.transaction("default") as connection:
        return [link async for link in links.read(connection, await links.chain(connection))]


def noted(data):
    return QuestionsAnswered(batch="b", requests=[data])


async def enter(database, *entries):
    async with database.transaction("default") as connection:
        for data in entries:
            await links.enter(connection, noted(data))


async def test_concurrent_entries_form_one_chain_with_the_hashes_that_verification_expects(world):
    async with Database(world.settings.database_url) as database:
        await asyncio.gather(*(enter(database, *DATA) for _ in range(8)))
        register = await register_of(database)

    assert [link.data["requests"][0] for link in register] == DATA * 8
    assert [link.hash for link in register] == [digest(link.covered()) for link in register]
    assert [link.previous for link in register] == [GENESIS, *(link.hash for link in register[:-1])]
    assert await asyncio.to_thread(world.sql, "SELECT FROM register_entries") == []


async def test_an_open_transaction_holds_up_no_other_and_leaves_nothing_if_it_fails(world):
    async with Database(world.settings.database_url) as database:
        with pytest.raises(ZeroDivisionError):
            async with database.transaction("default") as connection:
                await links.enter(connection, noted({"which": "slow"}))
                await enter(database, {"which": "quick"})
                raise ZeroDivisionError
        assert [link.data["requests"] for link in await register_of(database)] == [[{"which": "quick"}]]
