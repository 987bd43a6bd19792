"""What System 1 can be asked, in the form that the batcher takes."""

from collections.abc import Sequence
from functools import partial

from twogear.engine.choice import Choice
from twogear.engine.contracts import AgentState, Decision
from twogear.system1.batcher import Question
from twogear.system1.choosing import choose
from twogear.system1.compiler import compile_state
from twogear.system1.model import Opinion
from twogear.system1.router import Router


def next_call(
    router: Router, state: AgentState, *, audit_id: str, policy_version: str, opinion: Opinion | None = None
) -> Question[Decision]:
    decide = partial(router.decide, state, audit_id=audit_id, policy_version=policy_version, opinion=opinion)
    return Question(router.encoder, decide, lambda: [compile_state(state).text])


def one_of(router: Router, text: str, options: Sequence[Sequence[str]], *, pick: bool) -> Question[Choice]:
    """Its text and options are a batch already."""
    return Question(router.encoder, partial(choose, router.encoder, text, options, pick=pick))
