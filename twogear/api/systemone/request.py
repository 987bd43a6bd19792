"""A request, and the limits on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field

from twogear.api.refusals import Refused
from twogear.system1.questions.forms import (
    ChoiceQuestion,
    Content,
    ScoreQuestion,
    TextQuestion,
    YesNoQuestion,
    asked_by,
    text_of,
)

OWN_NAME = "twogear"


ALIASES = (OWN_NAME, "jev-latest", "jev-preview")


MAX_BYTES = 2**20


MAX_QUESTIONS = 64


MAX_STATE_CHARACTERS = 32_000


class BoxQuestion(BaseModel):
    """Always refused: it is about an image."""

    type: Literal["box"]


class Body(BaseModel):
    model: str
    state: Content
    questions: dict[
        str,
        Annotated[ChoiceQuestion | ScoreQuestion | YesNoQuestion | BoxQuestion, Field(discriminator="type")],
    ] = Field(min_length=1, max_length=MAX_QUESTIONS)
    assets: dict[str, Any] | None = None


def invalid(param: str, message: str) -> Refused:
    return Refused(400, "invalid_input", message, param=param)


def no_images(param: str | None) -> Refused:
    return Refused(
        400,
        "twogear_images_unsupported",
        "Twogear's System 1 reads text only, and answers no question about an image. "
        "Send JSON with no assets and no `box` question, or use a server with a vision model.",
        param=param,
    )


@dataclass(frozen=True)
class Inquiry:
    model: str
    text: str
    questions: Mapping[str, TextQuestion]

    @classmethod
    def of(cls, body: Body) -> Self:
        if body.assets:
            raise no_images("assets")
        questions = {}
        for name, question in body.questions.items():
            if isinstance(question, BoxQuestion):
                raise no_images(f"questions.{name}")
            if isinstance(question, YesNoQuestion) and not (
                asked_by(question) or any(question.options.values())
            ):
                raise invalid(
                    f"questions.{name}",
                    f"The question {name!r} asks nothing. Give it instructions or criteria.",
                )
            questions[name] = question
        if len(text := text_of(body.state)) > MAX_STATE_CHARACTERS:
            raise invalid(
                "state",
                f"The state is over {MAX_STATE_CHARACTERS:,} characters. Send the part that the questions are about.",
            )
        return cls(body.model, text, questions)
