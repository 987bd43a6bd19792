"""Trained and described questions of each type, through the code that answers /v1/systemone."""

import random
import statistics
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twogear.learning.train.questions import figures_of_answers
from twogear.settings import read_settings
from twogear.system1.data.examples import Example, read_examples
from twogear.system1.data.toolsfile import read_tools
from twogear.system1.encoder.model import Encoder, load_encoder
from twogear.system1.questions.described import Describer, Passages
from twogear.system1.questions.entailment import Entailment, EntailmentFiles
from twogear.system1.questions.forms import ChoiceQuestion, ScoreQuestion, TextQuestion, YesNoQuestion
from twogear.system1.questions.trained import Labelled, QuestionHead

_YES_NO_QUESTIONS = 10
_NUMBERS = ("zero", "one", "two", "three", "four", "five")
_VERDICTS = ("worthless", "bad", "poor", "fair", "good", "excellent")

Answer = Callable[[Passages], dict[str, float]]


@dataclass(frozen=True)
class Task:
    question: TextQuestion
    train: list[Labelled]
    test: list[Labelled]


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the sets")
    parser.add_argument("--entailment", help="also measure this model, by name or folder")
    parser.add_argument("--rows", type=int, default=400, help="measured rows for each line")
    parser.add_argument("--shots", type=int, default=20, help="training rows for each option")
    parser.add_argument("--split", choices=["test", "val"], default="test", help="val is for tuning")


def measure(arguments: Namespace) -> dict[str, Any]:
    cache = read_settings().cache
    encoder = load_encoder(None, cache)
    ways: dict[str, Callable[[Task], Answer]] = {
        "trained": lambda task: QuestionHead.fit(encoder, task.question, task.train).probabilities,
        "descriptions": lambda task: _described(task.question, None),
    }
    if arguments.entailment:
        entailment = EntailmentFiles.find(arguments.entailment, cache).load()
        ways["entailment"] = lambda task: _described(task.question, entailment)
    figures = {}
    for name, tasks in tasks_in(arguments):
        figures[name] = {way: _figures(encoder, tasks, prepare) for way, prepare in ways.items()}
        labels = Counter(label for task in tasks for _, label in task.test)
        figures[name]["commonest_label"] = {"accuracy": round(max(labels.values()) / labels.total(), 3)}
        print(name, figures[name], file=sys.stderr)
    return figures


def tasks_in(arguments: Namespace) -> Iterator[tuple[str, list[Task]]]:
    rows, shots, draw = arguments.rows, arguments.shots, random.Random(0)
    for name in ("snips", "banking77", "clinc150"):
        tools = {
            tool.name: tool.descriptor.description
            for tool in read_tools(arguments.data / name / "tools.json")
        }
        train, test = (
            read_examples(arguments.data / name / f"{part}.jsonl", tools)
            for part in ("train", arguments.split)
        )
        draw.shuffle(train)
        draw.shuffle(test)

        def task(
            question: TextQuestion,
            label_of: Callable[[Example], str | None],
            each: int | None = None,
            parts: tuple[list[Example], list[Example]] = (train, test),
        ) -> Task:
            learned, measured = (
                [(row.text, label) for row in part if (label := label_of(row))] for part in parts
            )
            return Task(question, _first(learned, shots), _first(measured, each) if each else measured[:rows])

        if name != "clinc150":
            choice = ChoiceQuestion(type="choice", instructions="What is the request?", criteria=dict(tools))
            yield f"choice, {name}", [task(choice, lambda row: row.tool)]
        if name == "snips":
            named = [f"a rating of {number} ({level})" for level, number in enumerate(_NUMBERS)]
            for wording, levels in (("numbers", named), ("words", _VERDICTS)):
                score = ScoreQuestion(type="score", instructions="What rating is given?", criteria=[*levels])
                yield f"score in {wording}, {name}", [task(score, _rating)]
        else:
            yield (
                f"yes/no, {name}",
                [
                    task(
                        YesNoQuestion(type="noul", instructions=f"Is this message about {tools[topic]}?"),
                        _is_about(topic),
                        rows // _YES_NO_QUESTIONS // 2,
                    )
                    for topic in draw.sample(sorted(tools), _YES_NO_QUESTIONS)
                ],
            )


def _is_about(topic: str) -> Callable[[Example], str]:
    return lambda row: str(row.tool == topic).lower()


def _rating(row: Example) -> str | None:
    given = str((row.args or {}).get("rating_value")).lower()
    return next((str(level) for level, number in enumerate(_NUMBERS) if given in (number, str(level))), None)


def _first(rows: list[Labelled], each: int) -> list[Labelled]:
    """So many rows of each label."""
    seen: Counter[str] = Counter()
    kept = []
    for row in rows:
        seen[row[1]] += 1
        if seen[row[1]] <= each:
            kept.append(row)
    return kept


def _described(question: TextQuestion, entailment: Entailment | None) -> Answer:
    describer = Describer()
    return lambda state: dict(
        zip(question.options, describer.probabilities(question, state, entailment), strict=True)
    )


def _figures(encoder: Encoder, tasks: list[Task], prepare: Callable[[Task], Answer]) -> dict[str, Any]:
    answers, seconds = [], []
    for task in tasks:
        answer = prepare(task)
        for text, _ in task.test:
            began = time.perf_counter()
            answers.append(answer(Passages(encoder, text)))
            seconds.append(time.perf_counter() - began)
    figures = figures_of_answers(
        tasks[0].question, answers, [label for task in tasks for _, label in task.test]
    )
    figures["median_ms"] = 1000 * statistics.median(seconds)
    return {key: round(value, 3) for key, value in figures.items()}
