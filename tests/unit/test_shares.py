import asyncio
from contextlib import AsyncExitStack

import pytest

from twogear.store.shares import Shares


async def test_a_flood_leaves_another_tenant_its_slots_and_the_next_that_comes_free():
    shares, order = Shares(shared=3, guaranteed=1), []

    async def take(tenant):
        async with shares.slot(tenant):
            order.append(tenant)

    async with AsyncExitStack() as held, AsyncExitStack() as freed:
        for stack, tenant in ((held, "flood"), (held, "flood"), (freed, "flood"), (held, "quiet")):
            await stack.enter_async_context(shares.slot(tenant, timeout=1))
        with pytest.raises(TimeoutError):
            await held.enter_async_context(shares.slot("flood", timeout=0.01))
        waiting = [asyncio.ensure_future(take(tenant)) for tenant in ("flood", "flood", "quiet")]
        await asyncio.sleep(0)
        waiting.pop(0).cancel()
        await asyncio.sleep(0)
        assert (shares.waiting("flood"), order) == (1, [])
    await asyncio.gather(*waiting)

    assert order == ["quiet", "flood"]
