"""The bank's agent with one more tool, whose arguments are of every type, and an LLM that a goal can script."""

import json
from typing import Literal

from tests.support.scripted_llm import answer, ask, calls

MARKUP = '"></textarea></title><img src=x onerror=alert(1)><script>alert(1)</script>'
PARCEL = {"order_id": "007", "boxes": 2, "kilos": 1.5, "insured": False, "speed": "slow", "tags": ["a"]}


def calling(tool, **args):
    """A goal on which the LLM makes this call, and then repeats its result."""
    return f"Call {json.dumps([tool, args])}"


def _planner(seen):
    if seen.results:
        return answer(seen.results[-1])
    verb, _, rest = seen.goal.partition(" ")
    return (
        calls(tuple(json.loads(rest))) if verb == "Call" else ask(rest) if verb == "Ask" else answer("Done.")
    )


def post_room(world, **options):
    def ship(
        order_id: str,
        boxes: int,
        kilos: float,
        insured: bool,
        speed: Literal["slow", "fast"],
        tags: list[str],
        note: str | None = None,
    ) -> str:
        """Send a parcel."""
        world.shipped.append([order_id, boxes, kilos, insured, speed, tags, note])
        return "Shipped."

    rules = {
        "get_order": {"risk": "low", "effect": "read"},
        "refund": {"risk": "high", "approval": {"role": "finance", "expires": "48h"}},
        "find_refund": {"risk": "low", "effect": "read"},
        "ship": {"risk": "high"},
    }
    world.shipped, world.llm.script = [], _planner
    world.start(functions=[*world.bank.functions(), ship, rules], **options)
    return world
