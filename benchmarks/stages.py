"""Where the time of a batch of decisions goes."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from twogear.schemas.system1 import AgentState
from twogear.system1.encoder.tokens import Tokens
from twogear.system1.heads.classifier import ToolClassifier
from twogear.system1.heads.familiarity import Familiarity
from twogear.system1.heads.training import Heads
from twogear.system1.router import Query, Router

_STAGES = {
    "tokenizer": (Tokens, "window"),
    "tool_head_and_calibration": (ToolClassifier, "read"),
    "arguments": (Heads, "fill"),
    "familiarity": (Familiarity, "know_reads"),
}


def stages_ms(
    router: Router, texts: Sequence[str], batch: int, clock: Callable[[], float], *, detail: bool = True
) -> dict[str, float]:
    """For one decision. Without `detail` only the encoder is told from the rest, which slows nothing."""
    spent: Counter[str] = Counter()

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            began = clock()
            result = function(*arguments, **options)
            spent.update({stage: clock() - began})
            return result

        return call

    stages = {"encoder": (type(router.encoder.runner), "read"), **(_STAGES if detail else {})}
    queries = [Query(AgentState(objective=text)) for text in texts]
    with ExitStack() as patches:
        for stage, (owner, name) in stages.items():
            patches.enter_context(patch.object(owner, name, timed(stage, getattr(owner, name))))
        began = clock()
        for first in range(0, len(queries), batch):
            router.decide_many(queries[first : first + batch])
        rest = clock() - began - spent.total()
    return {
        stage: round(1000 * seconds / len(texts), 4) for stage, seconds in {**spent, "the_rest": rest}.items()
    }
