import asyncio
import threading
from functools import partial

import pytest

from tests.support.desk import ROWS, TOOLS
from twogear.schemas.system1 import AgentState
from twogear.serving.batcher import Batcher, InferenceRequest, QueueFull, next_call, one_of, together
from twogear.settings import read_settings
from twogear.system1.data.examples import Example
from twogear.system1.data.toolsfile import tools_from
from twogear.system1.encoder.model import load_encoder
from twogear.system1.trained import fit_router

STAMP = {"audit_id": "a", "policy_version": "p"}
STATES = [AgentState(objective=row["text"]) for row in ROWS[:12]]


class Batching:
    """The real back end, asking for batches as a GPU's does."""

    name, device, precision, batch_size = "batching", "cpu", "int8", 8

    def __init__(self, real):
        self.real, self.sizes = real, []

    def read(self, texts):
        self.sizes.append(len(texts))
        return self.real.read(texts)


@pytest.fixture(scope="module")
def plain():
    return load_encoder(None, read_settings().cache)


@pytest.fixture(scope="module")
def batching(plain):
    return plain.on(Batching(plain.runner))


@pytest.fixture(scope="module")
def routers(batching):
    examples = [Example(**row) for row in ROWS]
    return [fit_router(batching, tools_from(TOOLS, "tools"), rows) for rows in (examples, examples[::2])]


async def occupy(batcher, encoder):
    """Keeps both threads of a batching encoder busy until the returned event is set."""
    release, loop, tasks = threading.Event(), asyncio.get_running_loop(), []
    for _ in range(2):
        started = asyncio.Event()

        def hold(started=started):
            loop.call_soon_threadsafe(started.set)
            release.wait(60)

        tasks.append(asyncio.create_task(batcher.ask(InferenceRequest(encoder, hold))))
        await started.wait()
    return release


async def waiting(batcher, questions):
    tasks = [asyncio.create_task(batcher.ask(question)) for question in questions]
    await asyncio.sleep(0)
    return tasks


async def test_a_lone_question_is_read_alone(routers, batching):
    batching.runner.sizes.clear()
    decision = await Batcher().ask(next_call(routers[0], STATES[0], **STAMP))
    assert batching.runner.sizes == [1]
    assert decision == routers[0].decide(STATES[0], **STAMP)


async def test_requests_that_gather_share_a_pass_for_each_router_and_get_their_own_answers(routers, batching):
    pairs = [(routers[index % 2], state) for index, state in enumerate(STATES)]
    alone, batcher = [router.decide(state, **STAMP) for router, state in pairs], Batcher()
    release = await occupy(batcher, batching)
    tasks = await waiting(batcher, [next_call(router, state, **STAMP) for router, state in pairs])
    batching.runner.sizes.clear()
    release.set()

    assert await asyncio.gather(*tasks) == alone
    assert sorted(batching.runner.sizes) == [2, 2, 4, 4]


async def test_on_the_cpu_concurrent_decisions_are_exactly_those_made_alone(plain, forgetful_encoder):
    router, batcher = fit_router(plain, tools_from(TOOLS, "tools"), [Example(**r) for r in ROWS]), Batcher()
    at_once = await asyncio.gather(*(batcher.ask(next_call(router, state, **STAMP)) for state in STATES))
    assert at_once == [router.decide(state, **STAMP) for state in STATES]


async def test_a_failing_question_fails_alone(routers, batching):
    batcher = Batcher()
    release = await occupy(batcher, batching)
    broken = InferenceRequest(batching, lambda: 1 / 0, lambda: [None])
    pick = one_of(routers[0], "the red kettle", [["red kettle"], ["blue sofa"]], pick=True)
    failing, fine = await waiting(batcher, [broken, pick])
    release.set()

    assert (await fine).index == 0
    with pytest.raises(ZeroDivisionError):
        await failing


async def test_one_bad_input_does_not_fail_its_batch(batching):
    def invert(numbers):
        return [1 / number for number in numbers]

    batcher = Batcher()
    release = await occupy(batcher, batching)
    tasks = await waiting(batcher, [together(batching, invert, number) for number in (2, 0, 4)])
    release.set()

    half, failure, quarter = await asyncio.gather(*tasks, return_exceptions=True)
    assert (half, type(failure), quarter) == (0.5, ZeroDivisionError, 0.25)


async def test_plain_requests_share_the_pass_for_the_texts_that_they_announce(batching):
    batcher = Batcher()
    release = await occupy(batcher, batching)
    asked = [
        InferenceRequest(batching, partial(batching.encode, [text]), partial(list, [text])) for text in "abc"
    ]
    tasks = await waiting(batcher, asked)
    batching.runner.sizes.clear()
    release.set()

    await asyncio.gather(*tasks)
    assert batching.runner.sizes == [3]


async def test_a_full_queue_refuses_at_once_and_a_cancelled_question_frees_its_place(batching):
    batcher, ran = Batcher(capacity=2), []
    release = await occupy(batcher, batching)
    questions = [InferenceRequest(batching, lambda name=name: ran.append(name)) for name in "abcd"]
    first, second = await waiting(batcher, questions[:2])
    with pytest.raises(QueueFull, match="add a decision worker"):
        await batcher.ask(questions[2])
    first.cancel()
    await asyncio.wait([first])
    (last,) = await waiting(batcher, questions[3:])
    release.set()

    await asyncio.gather(second, last)
    assert sorted(ran) == ["b", "d"]
