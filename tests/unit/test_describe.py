"""Every kind of record has a description, in words that are not written for a programmer."""

import dataclasses
import typing

import pytest

from twogear.engine.audit import words
from twogear.engine.audit.describe import describe
from twogear.engine.job import encoding


def _example(annotation):
    """One value of each alternative of the type."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return parts
    if origin in (list, dict):
        return [origin()]
    if parts:
        return _example(parts[0])
    if dataclasses.is_dataclass(annotation):
        return [next(_examples(annotation))]
    return [{str: "x", int: 1, float: 1.0, bool: True}.get(annotation)]


def _examples(cls):
    required = [each for each in dataclasses.fields(cls) if each.default is each.default_factory]
    values = {each.name: _example(each.type) for each in required}
    first = {name: options[0] for name, options in values.items()}
    yield cls(**first)
    for name, options in values.items():
        yield from (cls(**first | {name: option}) for option in options[1:])


@pytest.mark.parametrize("kind", sorted(encoding._KINDS))
def test_every_kind_of_record_is_described(kind):
    for record in _examples(encoding._KINDS[kind]):
        said = describe(record)
        assert said.who and said.title and "_" not in said.title and "None" not in said.title, record


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("the rule `tool == 'pay' && args.cents > 5` applies", "a policy rule applies"),
        ("to: 'x' does not match '^A-\\\\d+$'", "to: 'x' is not in the form that the tool takes"),
        ('to: "x" does not match "^A-1$"', 'to: "x" is not in the form that the tool takes'),
        ('arguments: "to" is a required property', "arguments: to is missing"),
        ("boxes: 2.5 is not of type 'integer'", "boxes: 2.5 is not a whole number"),
        ("There is no job 'a.b'. `twogear jobs` lists them.", "There is no job 'a.b'."),
        ("There are several agents. Name one with --agent: a, b.", "There are several agents."),
        (
            "The key 'cy' may not decide item_0a1b. Use a key with the role 'finance'.",
            "You may not decide this item. That needs the role finance.",
        ),
    ],
)
def test_a_message_loses_its_commands_and_expressions(message, shown):
    assert words.plain(message) == shown


def test_a_cost_that_is_not_known_is_never_nothing():
    costs = [
        (0, 0, 0),
        (0.25, 900, 0),
        (None, 900, 900),
        (0, 900, 900),
        (0.001, 900, 900),
        (0, 900, 0),
        (4e-8, 9, 0),
    ]
    assert [words.cost(*each) for each in costs] == [
        *("$0", "$0.25", "cost unknown", "cost unknown"),
        *("over $0.001", "no cost on record", "under $0.000001"),
    ]
