"""The answer within a reply's text, which may also hold the model's reasoning or a call that it miswrote."""

import re
from typing import Any

from twogear.engine.arguments.validation import argument_fault
from twogear.engine.canonical import loads
from twogear.system2.dialects import Malformed
from twogear.system2.toolset import Toolset

WRITTEN_AS_TEXT = "It held a tool call written as text, which runs nothing."

# A server with no parser for its model leaves the model's own markup in the text.
_REASONING_TAG = re.compile(
    r"<(/?)(?:\w{1,12}:)?(?:think|thinking|thought|reasoning)>|\[(/?)THINK\]|◁(/?)think▷"
    r"|<\|channel\|>analysis|(<\|channel\|>final<\|message\|>)",
    re.IGNORECASE,
)
_CALL_MARKUP = re.compile(
    r"<\|?(?:\w{1,12}:)?(?:tool_calls?|function_calls?|tool_use|python_tag)|<function=|<invoke name=|\[TOOL_CALLS\]"
    r"|<｜tool▁call|<｜DSML｜|\bto=functions\.|```tool_(?:code|call)|<twogear:call>"
)
_CALL_AS_JSON = re.compile(
    r'"name"\s{0,20}:\s{0,20}"([\w-]{1,64})"\s{0,20},\s{0,20}"(?:arguments|parameters)"'
)
_CALL_AS_CODE = re.compile(r"\[?([\w-]+)\((?:\w+=.*|\{.*\})?\)\]?", re.DOTALL)
_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL | re.IGNORECASE)


def answer_in(text: str, toolset: Toolset) -> str:
    """Raises Malformed."""
    answer = _without_reasoning(text).strip()
    if not answer:
        raise Malformed("It was empty.")
    named = _CALL_AS_JSON.search(answer) or _CALL_AS_CODE.fullmatch(answer)
    if _CALL_MARKUP.search(answer) or (named and named[1] in toolset):
        raise Malformed(WRITTEN_AS_TEXT)
    return answer


def _is_mentioned(tag: re.Match[str]) -> bool:
    """An answer may speak of a tag. It then stands in quotes, or as a word in the middle of a sentence."""
    before, after = tag.string[max(tag.start() - 1, 0) : tag.start()], tag.string[tag.end() : tag.end() + 2]
    if before and before in "`'\"" and after.startswith(before):
        return True
    return before == " " and bool(re.match(r" [a-z]|[.,;:)]", after))


def _without_reasoning(text: str) -> str:
    kept: list[str] = []
    start, inside = 0, False
    for tag in _REASONING_TAG.finditer(text):
        closes = any(tag.groups())
        if not inside and _is_mentioned(tag):
            continue
        if not inside and closes:  # The chat template wrote the opening tag.
            kept.clear()
        elif not inside:
            kept.append(text[start : tag.start()])
        start, inside = tag.end(), not closes
    return "".join(kept if inside else [*kept, text[start:]])


def value_in(answer: str, schema: dict[str, Any] | None) -> Any:
    """The answer as data that fits the schema. Raises Malformed."""
    if not schema:
        return answer
    fenced = _FENCED.fullmatch(answer)
    try:
        readings = [loads(fenced[1] if fenced else answer)]
    except (ValueError, RecursionError):
        readings = []
    # Where text fits as well, 007 and 1.50 stay as they were written.
    is_plainly_json = readings and (readings[0] is None or isinstance(readings[0], dict | list))
    if schema.get("type") == "string" or not is_plainly_json:
        readings.insert(0, answer)
    if "properties" in schema or "items" in schema:
        readings = [reading for reading in readings if reading is not answer]
    fault = "it is not JSON"
    for reading in readings:
        if not (found := argument_fault(reading, schema)):
            return reading
        fault = found
    raise Malformed(f"It did not fit the JSON Schema ({fault}).")
