# mypy: disable-error-code="import-not-found"
"""pydantic-ai agents, made durable as its guide to Temporal shows."""

import os
from typing import Any

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.durable_exec.temporal import TemporalDurability
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import RequestUsage

from benchmarks.peers.ledger import read_goal, record


async def _answer_at_once(messages: list[Any], _: Any) -> Any:
    job, steps = read_goal(messages[0].parts[-1].content)
    done = len(messages) // 2
    part = ToolCallPart("record", {"job": job, "number": done}) if done < steps else TextPart("Done.")
    # Without a usage, FunctionModel spends CPU on estimating one from the whole transcript.
    return ModelResponse(parts=[part], usage=RequestUsage(input_tokens=100, output_tokens=20))


_MODELS = {
    "instant": FunctionModel(_answer_at_once),
    "llm": OpenAIChatModel(
        "scripted", provider=OpenAIProvider(base_url=os.environ["LLM_URL"], api_key="none")
    ),
}
AGENTS = {
    name: Agent(model, name=name, tools=[record], capabilities=[TemporalDurability()])
    for name, model in _MODELS.items()
}
