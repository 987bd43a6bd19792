"""The answer within a reply's text, which may also hold the model's reasoning or a call that it miswrote."""

import re
from typing import Any

from twogear.engine.arguments.validation import argument_fault
from twogear.engine.canonical import loads
from twogear.system2.dialects import Malformed
from twogear.system2.toolset import Toolset

WRITTEN_AS_TEXT = "It held a tool call written as text, which runs nothing."
_STRAY_TAG = (
    "It held a reasoning tag that left unclear where the answer begins. "
    "Write only the answer, and put any tag that it speaks of in backticks."
)

# A server with no parser for its model leaves the model's own markup in the text.
_REASONING_TAG = re.compile(
    r"<(/?)(?:\w{1,12}:)?(?:think|thinking|thought|reasoning)>|\[(/?)THINK\]|◁(/?)think▷"
    r"|<\|channel\|>analysis|(<\|channel\|>final<\|message\|>)",
    re.IGNORECASE,
)
_CODE = re.compile(r"```+.*?```+|(?<![\w`])(``?)[^`\n]+\1", re.DOTALL | re.ASCII)
_MID_SENTENCE = re.compile(r"(?<=[^\s.!?] )")
_SENTENCE_GOES_ON = re.compile(r" +\S|[.,;:!?)'\"*]+(?!\S)")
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


def _without_reasoning(text: str) -> str:
    """Reasoning comes first. Any other tag may be markup or the answer's own word, so the reply is not used."""
    if not (count := len(_REASONING_TAG.findall(text))):
        return text
    prose = _CODE.sub(lambda code: "x" * len(code[0]), text)
    tags = list(_REASONING_TAG.finditer(prose))
    if len(tags) < count and "`" in prose:  # With one left over, what looks quoted may not be.
        raise Malformed(_STRAY_TAG)
    start, inside = 0, False
    for tag in tags:
        closes = any(tag.groups())
        if inside:
            is_markup = True
        elif closes:  # The chat template may have written the opening tag.
            is_markup = start == 0 and not _reads_as_a_word(tag)
        else:
            is_markup = not prose[start : tag.start()].strip()
        if not is_markup:
            raise Malformed(_STRAY_TAG)
        start, inside = tag.end(), not closes
    return "" if inside else text[start:]


def _reads_as_a_word(tag: re.Match[str]) -> bool:
    return bool(
        _MID_SENTENCE.match(tag.string, tag.start()) or _SENTENCE_GOES_ON.match(tag.string, tag.end())
    )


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
