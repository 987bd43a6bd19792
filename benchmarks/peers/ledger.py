"""The job that every contender is given, and the file in which its tool notes each call."""

import asyncio
import functools
import json
import os
import re
from collections.abc import Awaitable, Callable

LEDGER = "ledger"
"""In the folder that a contender runs in."""
SLOW = "slow"
"""In a job whose name begins so, the tool takes as long as a typical call to another system."""
_SLOW_SECONDS = 0.6


def goal_of(job: str, steps: int) -> str:
    return f"Record {steps} numbers for job {job}"


def read_goal(goal: str) -> tuple[str, int]:
    found = re.search(r"Record (\d+) numbers for job (\w+)", goal)
    assert found, goal
    return found[2], int(found[1])


@functools.cache
def _ledger() -> int:
    return os.open(LEDGER, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


async def record(job: str, number: int) -> int:
    """Record a number."""
    if job.startswith(SLOW):
        await asyncio.sleep(_SLOW_SECONDS)
    os.write(_ledger(), f"{job} {number}\n".encode())
    return number


async def serve(run: Callable[[str, str], Awaitable[None]]) -> None:
    """For a peer that is a library. A connection names a variant and a goal, and hears when the job is done."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await run(*json.loads(await reader.readline()))
            writer.write(b"Done.")
        finally:
            writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, backlog=1024) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await server.serve_forever()
