"""Answering many callers' requests to System 1 off the event loop, in batches where the device gains by it."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from twogear.engine.errors import Unavailable
from twogear.schemas.system1 import AgentState, Choice, Decision
from twogear.system1.encoder.interface import cores
from twogear.system1.encoder.model import Encoder
from twogear.system1.heads.choosing import choose
from twogear.system1.router import Query, Router

Given = TypeVar("Given")
Answer = TypeVar("Answer")
Answer_co = TypeVar("Answer_co", covariant=True)

CAPACITY = 512
# The Python part of a decision holds the interpreter's lock, which more threads would only queue for.
_MAX_CPU_THREADS = 4
# One thread finishes a batch's decisions while the device reads the next batch.
_GPU_THREADS = 2
_CPU_BATCH = 8


class QueueFull(Unavailable):
    code = "system1_overloaded"


@dataclass(frozen=True)
class InferenceRequest(Generic[Answer_co]):
    encoder: Encoder
    answer: Callable[[], Answer_co]
    texts: Callable[[], Sequence[str]] = tuple
    """What `answer` is expected to encode. It may encode others too, at the price of a pass of their own."""
    batch: tuple[Callable[[Any], Sequence[Any]], Any] | None = None
    """A function of many inputs, and this one's. Requests that wait with the same function are one call."""
    ran_on: dict[str, str] = field(default_factory=dict)
    """Once it is answered, the `device` and `precision` of its encoder's pass."""


def together(
    encoder: Encoder, answer_all: Callable[[Sequence[Given]], Sequence[Answer]], given: Given
) -> InferenceRequest[Answer]:
    return InferenceRequest(encoder, lambda: answer_all([given])[0], batch=(answer_all, given))


_Waiting = tuple[InferenceRequest[Any], asyncio.Future[Any]]
_Outcome = tuple[asyncio.Future[Any], Callable[[Any], None], Any]


class Batcher:
    """There is no timer: a free thread takes at once whatever has gathered while it was busy."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        """`capacity` is how many questions may wait for each encoder."""
        self._capacity = capacity
        self._lines: dict[Encoder, _Line] = {}

    async def ask(self, question: InferenceRequest[Answer]) -> Answer:
        """Raises QueueFull at once if too many wait. A question that is cancelled while it waits is not run."""
        if (line := self._lines.get(question.encoder)) is None:
            line = self._lines[question.encoder] = _Line(question.encoder, self._capacity)
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        line.join((question, future))
        try:
            return await future
        except asyncio.CancelledError:
            line.leave((question, future))
            raise


class _Line:
    """The questions for one encoder, whichever routers they are for, oldest first."""

    def __init__(self, encoder: Encoder, capacity: int) -> None:
        self._encoder, self._capacity = encoder, capacity
        self._waiting: deque[_Waiting] = deque()
        self._idle = _GPU_THREADS if encoder.batch_size > 1 else min(cores(), _MAX_CPU_THREADS)
        self._thread_count = self._idle
        self._threads = ThreadPoolExecutor(self._idle, thread_name_prefix="system1")
        self._lock = threading.Lock()

    def join(self, entry: _Waiting) -> None:
        with self._lock:
            if len(self._waiting) >= self._capacity:
                raise QueueFull(
                    f"System 1 has {self._capacity} requests waiting. Try again, or add a decision worker."
                )
            self._waiting.append(entry)
            if self._idle:
                self._idle -= 1
                self._threads.submit(self._work)

    def leave(self, entry: _Waiting) -> None:
        with self._lock, suppress(ValueError):
            self._waiting.remove(entry)

    def _work(self) -> None:
        while batch := self._take():
            groups: defaultdict[object, list[_Waiting]] = defaultdict(list)
            for entry in batch:
                groups[entry[0].batch and entry[0].batch[0]].append(entry)
            with self._encoder.holding(self._read_together([request for request, _ in batch])):
                for group in groups.values():
                    self._answer(group)

    def _answer(self, group: list[_Waiting]) -> None:
        if len(group) > 1 and (calls := [request.batch for request, _ in group if request.batch]):
            # If this fails, each is asked alone, so that only the one at fault fails.
            with suppress(BaseException):
                self._settle(group, calls[0][0]([given for _, given in calls]))
                return
        for request, future in group:
            try:
                self._settle([(request, future)], [request.answer()])
            except BaseException as error:  # A Rust library's panic is no Exception.
                _hand_over([(future, future.set_exception, error)])

    def _settle(self, group: list[_Waiting], answers: Sequence[object]) -> None:
        runner = self._encoder.runner
        ran_on = {"device": runner.device, "precision": runner.precision}
        for request, _ in group:
            request.ran_on.update(ran_on)
        pairs = zip(group, answers, strict=True)
        _hand_over([(future, future.set_result, answer) for (_, future), answer in pairs])

    def _take(self) -> list[_Waiting]:
        with self._lock:
            # On a CPU only the heads gain by a batch, and other threads must get their share.
            share = min(_CPU_BATCH, -(-len(self._waiting) // self._thread_count))
            count = min(len(self._waiting), max(share, self._encoder.batch_size))
            if not count:
                self._idle += 1
            return [self._waiting.popleft() for _ in range(count)]

    def _read_together(self, questions: list[InferenceRequest[Any]]) -> dict[str, Any]:
        if len(questions) > 1 and self._encoder.batch_size > 1:
            # If this fails, each question encodes for itself, so that only the one at fault fails.
            with suppress(BaseException):
                texts = list(dict.fromkeys(text for question in questions for text in question.texts()))
                return dict(zip(texts, self._encoder.layers(texts), strict=True))
        return {}


def _hand_over(outcomes: list[_Outcome]) -> None:
    """Wakes each event loop once. Waking it for each answer would cost a third of a decision in a batch."""

    def settle(loop: asyncio.AbstractEventLoop) -> None:
        for future, end, value in outcomes:
            if future.get_loop() is loop and not future.cancelled():
                end(value)

    for loop in {future.get_loop() for future, _, _ in outcomes}:
        with suppress(RuntimeError):  # The loop is closed, so nobody waits.
            loop.call_soon_threadsafe(settle, loop)


def next_call(router: Router, state: AgentState, **query: Any) -> InferenceRequest[Decision]:
    """`query` holds the other fields of a `Query`."""
    return together(router.encoder, router.decide_many, Query(state, **query))


def one_of(
    router: Router, text: str, options: Sequence[Sequence[str]], *, pick: bool
) -> InferenceRequest[Choice]:
    """Its text and options are a batch already."""
    return InferenceRequest(router.encoder, partial(choose, router.encoder, text, options, pick=pick))


@dataclass(frozen=True)
class Inference:
    batcher: Batcher = field(default_factory=Batcher)
    encoders: dict[str, Encoder] = field(default_factory=dict)
    """By identity."""


_SHARED: WeakKeyDictionary[object, Inference] = WeakKeyDictionary()


def shared_by(database: object) -> Inference:
    """The parts of a process have their `Database` in common, and the models are freed with it."""
    return _SHARED.setdefault(database, Inference())
