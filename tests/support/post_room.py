"""The bank's agent with tools for each kind of card, and an LLM that a goal can script."""

import json
from typing import Literal

import twogear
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

    def hurry(order_id: str) -> str:
        """Send an order by express."""
        return "Hurried."

    def quote(order_id: str) -> dict:
        """Tell what an order cost."""
        return {"cents": 64900}

    def credit(order_id: str, cents: int | None = None) -> str:
        """Credit an order, in full unless `cents` is given."""
        if (cents or 0) > 64900:
            raise twogear.ToolError("That is more than the order cost.")
        world.bank.payments.append((order_id, cents))
        return "Credited."

    rules = {
        "hurry": {"risk": "high", "approval": {"expires": "1s"}},
        "quote": {"risk": "low", "effect": "read", "trusted": ["cents"]},
        "credit": {
            "risk": "high",
            "summary": "Credit {{args.cents|or:preview.cents|money:USD}} for order {{args.order_id}}",
            "preview": {
                "tool": "quote",
                "args": {"order_id": "{{args.order_id}}"},
            },
        },
        "get_order": {"risk": "low", "effect": "read"},
        "refund": {"risk": "high", "approval": {"role": "finance", "expires": "48h"}},
        "find_refund": {"risk": "low", "effect": "read"},
        "ship": {"risk": "high"},
    }
    world.shipped, world.llm.script = [], _planner
    world.start(functions=[*world.bank.functions(), ship, hurry, quote, credit, rules], **options)
    return world
