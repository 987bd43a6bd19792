"""What users and tools wrote stays text, and all of it can be seen: in a terminal, a spreadsheet and a form."""

import io
import json

import pytest

from twogear.api import spreadsheet
from twogear.api.console import forms, learning, text
from twogear.cli import terminal
from twogear.engine.audit.words import call_text
from twogear.engine.errors import InvalidRequest
from twogear.engine.invisible import exact_json
from twogear.schemas.learning import Learning, Model


@pytest.mark.parametrize(
    "unseen", list("\x1b\x07\x08\r\x7f\x9b\u061c\u200b\u200f\u2028\u202e\u2066\U000e0041")
)
def test_a_terminal_gets_no_character_that_steers_it_or_hides(unseen):
    assert terminal.safe(f"a{unseen}b").isprintable()


def test_prose_keeps_its_joiners_and_a_call_shows_them():
    said = "می\u200cخواهم ❤\ufe0f"
    assert terminal.safe(said) == said
    assert call_text("pay", {"to": said}) == 'pay(to="می\\u200cخواهم ❤\\ufe0f")'


def test_a_cell_cannot_add_a_row_to_a_table(monkeypatch):
    monkeypatch.setattr(terminal, "_RESULTS", printed := io.StringIO())
    terminal.say_table(["GOAL"], [["mine\nforged"]], empty="")
    assert printed.getvalue() == "GOAL\nmine forged\n"


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1", "@A1", "  =1", "\t=1", "\n=1", "＝1", '"=1'])
def test_a_formula_becomes_text(formula):
    assert spreadsheet.cell(formula).startswith("'")
    assert ";'" in spreadsheet.cell(f"a;{formula}") or formula[0] in "\t\n"


def test_numbers_and_plain_text_are_exported_as_they_are():
    assert [spreadsheet.cell(each) for each in (-1.5, "A-1 = 5")] == [-1.5, "A-1 = 5"]


def test_an_approver_is_cautioned_only_where_there_is_cause():
    assert text.cautions("to", 'C:\\users\\"Ann"\nПривет, Ann') == []
    assert "cannot be seen" in text.cautions("to", {"nested": ["a\u3164"]})[0]
    assert "Cyrillic" in text.cautions("to", "p\u0430ypal")[0]
    assert "Scroll" in text.cautions("to", "ann" + "\n" * 30 + "and eve")[0]


def test_exact_json_is_printable_and_reads_back():
    value = {"\u202e": [*map(chr, range(0x3200)), "\ud800", "\U000e0041", "\U0001f600"]}
    assert json.loads(exact_json(value)) == value
    assert text.visible(exact_json(value)) == exact_json(value)


def test_a_form_follows_references_and_gives_back_only_changes_in_their_types():
    schema = {
        "$defs": {"Size": {"enum": [1, "1"]}},
        "properties": {
            "size": {"anyOf": [{"$ref": "#/$defs/Size"}, {"type": "null"}]},
            "zip": {"type": ["string", "null"]},
            "cents": {"type": "integer"},
            "gift": {"type": "boolean"},
            "anything": True,
        },
    }
    fields = forms.fields_of(schema, {"size": 1, "zip": "01", "cents": 5, "gift": True, "extra": {"a": 1}})
    assert [field.control for field in fields] == ["choice", "text", "number", "choice", "json", "json"]

    def typing(**typed):
        return forms.changes(fields, {field.key: typed.get(field.name, field.text) for field in fields})

    assert typing() == {}
    assert typing(size='"1"', zip="02", cents=str(2**60 + 1), gift="") == {
        "size": "1",
        "zip": "02",
        "cents": 2**60 + 1,
        "gift": None,
    }
    for wrong in ("1,900", "NaN", "1e999", "20.00", "2e3", "$20"):
        with pytest.raises(InvalidRequest, match="cents takes a whole number"):
            typing(cents=wrong)


def test_the_coverage_chart_marks_the_calls_that_ran_and_not_those_that_the_model_was_sure_of():
    model = {
        "version": "v",
        "share": 1,
        "promoted": False,
        "shadowed_tools": [],
        "decisions": 200,
        "routes": 50,
    }
    model["live_error"] = {"labelled": 40, "wrong": 1, "at_most": 0.2}
    model["curve"] = [{"threshold": 0.5, "coverage": 0.9, "error": 0.04}]
    standing = Learning.model_construct(max_error=0.05, champion=Model(**model))
    assert "It took 25%, and 2.5% of those were wrong" in learning._coverage(standing).__html__()
