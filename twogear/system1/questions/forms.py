"""Questions as the System One API writes them, and their answers."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

Content = str | dict[str, Any] | list[Any]

TOOL_QUESTION = "tool"
"""The name under which a router is asked."""
_NO_TOOL = "none_of_these"
_DIGITS = 6


class ChoiceQuestion(BaseModel):
    type: Literal["choice"]
    instructions: Content | None = None
    criteria: dict[str, Content | None] = Field(min_length=1)

    @property
    def options(self) -> dict[str, str]:
        """Each option's name and description, in the order of the answer's probabilities."""
        return {name: text_of(description) for name, description in self.criteria.items()}

    def answer(self, probabilities: Sequence[float]) -> dict[str, Any]:
        shares, count = dict(zip(self.criteria, probabilities, strict=True)), len(probabilities)
        best = max(shares, key=shares.__getitem__)
        return {
            "type": self.type,
            "choice": best,
            "probabilities": {name: round(share, _DIGITS) for name, share in shares.items()},
            "confidence": _share((count * shares[best] - 1) / (count - 1) if count > 1 else 1),
        }


class ScoreQuestion(BaseModel):
    type: Literal["score"]
    instructions: Content | None = None
    criteria: list[Content] = Field(min_length=1)

    @property
    def options(self) -> dict[str, str]:
        return {str(level): text_of(description) for level, description in enumerate(self.criteria)}

    def answer(self, probabilities: Sequence[float]) -> dict[str, Any]:
        levels, top = range(len(probabilities)), len(probabilities) - 1
        best = max(levels, key=probabilities.__getitem__)
        distance = sum(abs(level - best) * probabilities[level] for level in levels)
        spread = sum(abs(level - top / 2) for level in levels) / len(levels)
        return {
            "type": self.type,
            "score": round(sum(level * probabilities[level] for level in levels), _DIGITS),
            "probabilities": {str(level): round(probabilities[level], _DIGITS) for level in levels},
            "legend": {str(level): self.criteria[level] for level in levels},
            "confidence": _share(1 - distance / spread if top else 1),
        }


class YesNoCriteria(BaseModel):
    true: Content | None = None
    false: Content | None = None


class YesNoQuestion(BaseModel):
    type: Literal["noul"]
    instructions: Content | None = None
    criteria: YesNoCriteria | None = None

    @property
    def options(self) -> dict[str, str]:
        criteria = self.criteria or YesNoCriteria()
        return {"false": text_of(criteria.false), "true": text_of(criteria.true)}

    def answer(self, probabilities: Sequence[float]) -> dict[str, Any]:
        return {"type": self.type, "noul": _share(probabilities[1])}


TextQuestion = ChoiceQuestion | ScoreQuestion | YesNoQuestion
TaggedQuestion = Annotated[TextQuestion, Field(discriminator="type")]


def text_of(content: Any) -> str:
    """An object becomes a line of `key: value` for each of its values."""
    return "\n".join(_lines(content, ""))


def asked_by(question: TextQuestion) -> str:
    """Its instructions. Of pydantic-ai's, only the question: the rest is the same for every field."""
    given = question.instructions
    if isinstance(given, dict) and "question" in given:
        return text_of([given["question"], given.get("option")])
    return text_of(given)


def no_tool_option(tools: Sequence[str]) -> str:
    """The option that says that no tool fits."""
    name = _NO_TOOL
    while name in tools:
        name += "_"
    return name


def _lines(content: Any, prefix: str) -> Iterator[str]:
    if isinstance(content, dict):
        for key, part in content.items():
            yield from _lines(part, f"{key[:100]}: ")
    elif isinstance(content, list):
        for part in content:
            yield from _lines(part, prefix)
    elif content is not None:
        text = content.strip() if isinstance(content, str) else json.dumps(content)
        if text:
            yield prefix + text


def _share(value: float) -> float:
    return round(min(max(float(value), 0.0), 1.0), _DIGITS)
