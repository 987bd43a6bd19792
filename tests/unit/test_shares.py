import asyncio
from contextlib import AsyncExitStack

import pytest

from twogear.store.shares import Shares
from twogear.worker.fairness import Pace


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


def test_a_tenants_burst_is_spread_out_only_while_others_use_the_worker():
    pace = Pace()

    def delays(tenant, count, now):
        pace.note(tenant, now)
        return [pace.delay(tenant, now) for _ in range(count)]

    assert not any(delays("flood", 300, now=1000))
    assert delays("quiet", 1, now=1001) == [0]
    burst = delays("flood", 310, now=1002)
    assert burst == pytest.approx([0] * 10 + [number / 30 for number in range(1, 301)], abs=1e-6)
    assert not any(delays("quiet", 9, now=1003))
    assert not any(delays("flood", 9, now=1020))
    assert not any(delays("flood", 300, now=2000))
