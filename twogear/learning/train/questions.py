"""Training a head for a named question, and measuring answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from twogear.learning.train.evaluation import Outcome, figures_of, figures_of_certificate
from twogear.system1.encoder.model import Encoder, Progress, load_encoder
from twogear.system1.questions.described import Passages
from twogear.system1.questions.files import (
    QuestionFolder,
    check_folder,
    read_labelled,
    read_question,
    save_question,
)
from twogear.system1.questions.forms import TextQuestion
from twogear.system1.questions.trained import QuestionHead


def train_question(
    question: Path,
    examples: Path,
    calibration: Path | None,
    out: Path,
    cache: Path,
    *,
    encoder: str | None,
    max_error: float,
    progress: Progress,
) -> dict[str, Any]:
    """Writes the folder, and returns what there is to say of it."""
    asked = read_question(question)
    rows, held_out = read_labelled(examples, asked), read_labelled(calibration, asked) if calibration else []
    check_folder(out)
    loaded = load_encoder(encoder, cache)
    head = QuestionHead.fit(loaded, asked, rows, held_out, max_error, progress)
    save_question(out, loaded, head)
    return {
        "model": str(out),
        "version": head.version,
        "options": len(asked.options),
        "examples": len(rows),
        "calibration_rows": len(held_out),
        "calibrated": head.calibrated,
        "max_error": max_error,
        **figures_of_certificate(head.certificate),
        "summary": head.explain(),
    }


def evaluate_question(folder: Path, file: Path, progress: Progress) -> dict[str, Any]:
    trained = QuestionFolder.load(folder)
    head, rows = trained.head, read_labelled(file, trained.head.question)
    encoder = Encoder(trained.graph, trained.tokenizer)
    answers = [head.probabilities(Passages(encoder, text)) for text, _ in progress("Answering", rows)]
    return figures_of_answers(head.question, answers, [label for _, label in rows])


def figures_of_answers(
    question: TextQuestion, answers: Sequence[dict[str, float]], labels: Sequence[str]
) -> dict[str, Any]:
    """Of the likeliest option. A score also gets the mean distance of its expected level from the label."""
    best = [max(shares, key=shares.__getitem__) for shares in answers]
    outcomes = [
        Outcome(label, name, shares[name], name, "")
        for label, name, shares in zip(labels, best, answers, strict=True)
    ]
    figures = {
        key: value
        for key, value in figures_of(outcomes).items()
        if key in ("rows", "accuracy", "ece", "brier")
    }
    if question.type == "score":
        expected = [sum(int(level) * share for level, share in shares.items()) for shares in answers]
        figures["distance"] = round(float(np.abs(np.subtract(expected, [*map(int, labels)])).mean()), 6)
    return figures
