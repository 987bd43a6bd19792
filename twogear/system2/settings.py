"""Mistakes in the agent file's `system2` section that its types cannot catch."""

import re

from twogear.engine.errors import SpecError
from twogear.engine.spec.agent import AgentSpec
from twogear.engine.spec.providers import System2Spec
from twogear.system2.prices import price_of

CHAT_CAP_KEYS = ("max_tokens", "max_completion_tokens")
CAP_KEYS = (*CHAT_CAP_KEYS, "max_output_tokens")
_OWN_KEYS = ("messages", "input", "tools")


def check_planner(agent: AgentSpec) -> None:
    if not (spec := agent.system2):
        return
    check_settings(spec)
    if "cost_usd" in agent.budget.model_fields_set and not price_of(spec):
        raise SpecError(
            ("budget", "cost_usd"),
            f"this limit cannot be kept, because the price of {spec.model!r} is unknown. Set `system2.price` "
            "(to `{input: 0, output: 0}` if the model is free), or remove the limit and use `budget.tokens`",
        )


def check_settings(spec: System2Spec) -> None:
    for name in spec.headers:
        if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name):
            raise SpecError(
                ("system2", "headers"), "a header's name is not allowed. Write it like `api-key: VALUE`"
            )
    for key, value in spec.params.items():
        path = ("system2", "params", key)
        if key in _OWN_KEYS:
            raise SpecError(path, "Twogear writes this part of the request. Remove it")
        if (key in ("stream", "background") and value) or (key == "n" and value not in (1, None)):
            raise SpecError(path, "the planner reads one whole reply to each request. Remove it")
        if key in CAP_KEYS and value is not None and (type(value) is not int or value < 1):
            raise SpecError(path, "this is a number of tokens. Write a whole number above 0, or null")
