"""What the planner's tokens cost: the agent file's price, or the list price that genai-prices ships."""

import os
from contextlib import suppress
from typing import Any

from twogear.engine.spec.providers import Price, System2Spec

_MILLION = 10**6


def address_of(spec: System2Spec) -> str:
    return spec.base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"


def price_of(spec: System2Spec, input_tokens: int = 1000) -> Price | None:
    """None if it is unknown. Some models charge more for a long prompt.

    With no price in the file, the first call imports the library, which takes a moment.
    """
    if spec.price:
        return spec.price
    model, size = spec.model.removeprefix("models/"), max(input_tokens, 1)
    with suppress(LookupError):
        return _listed(model, size, provider_api_url=address_of(spec))
    # A gateway passes on the maker's price. A name with a tag, like mistral:7b, is a model of Ollama's.
    with suppress(LookupError):
        if ":" not in model and (price := _listed(model, size)).output:
            return price
    return None


def _listed(model: str, size: int, **provider: Any) -> Price:
    from genai_prices import Usage, calc_price

    fresh = calc_price(Usage(input_tokens=size, output_tokens=_MILLION), model, **provider)
    cached = calc_price(Usage(input_tokens=size, cache_read_tokens=size), model, **provider)
    return Price(
        input=float((fresh.total_price - fresh.output_price) * _MILLION / size),
        cached_input=float(cached.total_price * _MILLION / size),
        output=float(fresh.output_price),
    )
