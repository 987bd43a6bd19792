import zipfile

import pytest

from twogear.engine.errors import ConfigError
from twogear.schemas.system1 import AgentState
from twogear.system1.data.examples import Example, example_from, read_examples, state_from
from twogear.system1.data.rows import BadRow, read_rows
from twogear.system1.data.toolsfile import read_tools, tools_from
from twogear.system1.data.training_set import same_arguments
from twogear.system1.questions.files import read_labelled
from twogear.system1.questions.trained import QUESTION

TOOLS = ["get_order", "refund"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.jsonl",
            '{"text": "Où, ça?", "tool": "get_order", "by": "model"}\n\n{"text": "hi", "tool": null}\n',
        ),
        ("a.txt", '\ufeff{"Text": "Où, ça?", "Tool": "get_order"}\r\n{"text": "hi", "tool": null}'),
        ("a.csv", 'text,tool\n"Où, ça?", get_order\nhi,\n'),
        ("a.csv", '\ufeff"Tool";"TEXT";note\r\n\r\nget_order;Où, ça?;x\r\n;;\r\nnull;hi;\r\n'),
        ("a.csv", "sep=;\ntext;tool\nOù, ça?;get_order;;\nhi;None\n"),
        ("a.csv", 'Requests, May 2025\nExported by "Ann\n\ntext;tool\nOù, ça?;get_order\ntext;tool\nhi;\n'),
        ("a.json", '[\n {"text": "Où, ça?",\n  "tool": "get_order"},\n {"text": "hi", "tool": null}\n]\n'),
        ("a.csv", '```csv\ntext,tool\n"Où, ça?",get_order\nhi,\n```\n'),
        ("a.csv", 'utterance,intent\n"Où, ça?",get_order\nhi,\n'),
        ("a.csv", 'label,text,notes\nget_order,"Où, ça?", mine\n,hi,mine\n'),
        ("a.jsonl", '{"query": "Où, ça?", "label": "get_order"}\n{"text": "hi", "tool": null, "label": "x"}'),
        ("a.tsv", "\n text \ttool\nOù, ça?\tget_order\nhi\t\n"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_files_load_as_people_save_them(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert read_examples(tmp_path / name, TOOLS) == [Example("Où, ça?", "get_order"), Example("hi", None)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "x", "tool": "refund", "args": {"cents": 5}}'),
        ("a.csv", 'text,tool,args\nx,refund,"{""cents"": 5}"'),
    ],
)
def test_labelled_arguments_are_kept(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_examples(tmp_path / name, TOOLS) == [Example("x", "refund", {"cents": 5})]


@pytest.mark.parametrize(
    ("name", "content", "line", "words"),
    [
        ("a.jsonl", '\n{"text": "x", "tool": "refnud"}', 2, "The nearest is 'refund'"),
        ("a.csv", 'text,tool\n"two\nlines",refund\n\nx,Get_Order', 5, "The nearest is 'get_order'"),
        ("a.jsonl", '{"text": "x", "tool": null}\n{"text": ', 2, "not JSON"),
        ("a.jsonl", '{"text": "x",\n"tool": null,}', 1, "line 2"),
        ("a.csv", "tool,text,notes\nget_order,Hello, where is A-1", 2, "go on in the column `notes`"),
        ("a.csv", "tool;text;notes;by\n\nrefund;Thanks; now pay;", 3, "Put quotes"),
        ("a.csv", "tool,text,notes\nrefund,Send 1,000 dollars", 2, "Put quotes"),
        ("a.csv", "Id,Subject,Description,Category\n1,x,y,refund", 1, "'Subject', 'Description', 'Category'"),
        ("a.csv", "text,intent,category\nx,refund,money", 1, "system1.columns"),
        ("a.jsonl", "[1]", 1, "not an object"),
        ("a.jsonl", '{"text": "x"}', 1, "names no `tool`"),
        ("a.jsonl", '{"text": " ", "tool": null}', 1, "no `text`"),
        ("a.jsonl", '{"text": "x", "tool": null, "args": 3}', 1, "`args` is not an object"),
        ("a.json", '[{"text": "x", "tool": null},\n\n{"text": "x",\n"tool": "refnud"}]', 3, "'refund'"),
        ("a.csv", "Title\ntext,tool\nx,refnud", 3, "'refund'"),
        ("a.jsonl", '{"objective": "x", "polcy": {}, "tool": null}', 1, "`polcy` is wrong"),
        ("a.jsonl", '{"text": "x", "tool": null, "risk": "huge"}', 1, "none of low"),
        ("a.jsonl", '{"text": "x", "tool": null, "after": ["get_ordr"]}', 1, "'get_order'"),
        ("a.csv", "x,refund", 1, "header"),
        ("a.csv", "text,tool\nplease, now,refund", 2, "Put quotes"),
        ("a.csv", 'text,tool\n"open,refund\nx,refund', 2, "quotes"),
    ],
)
def test_a_wrong_row_gets_its_file_line_and_cause(tmp_path, name, content, line, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError) as raised:
        read_examples(tmp_path / name, TOOLS)
    assert str(raised.value).startswith(f"{tmp_path / name}:{line}: ")
    assert words in str(raised.value)


STATE = {"objective": "x", "recent_events": [{"type": "tool_result", "name": "get_order", "status": "ok"}]}


@pytest.mark.parametrize("row", [{"state": STATE}, STATE | {"id": 7}, {"text": "x", "after": ["get_order"]}])
def test_a_row_may_be_a_whole_state(row):
    example = example_from(row | {"tool": "refund", "risk": "High"}, TOOLS)
    assert example == Example("x", "refund", None, AgentState(**STATE), "high")
    assert example_from(example.row(), TOOLS) == example


def test_a_comma_in_a_file_of_one_column_is_text(tmp_path):
    (path := tmp_path / "a.csv").write_text('text\nWhere is it, please?\n"Yes; thanks, bye"\n')
    states = read_rows(path, ("text",), state_from)
    assert [state.objective for state in states] == ["Where is it, please?", "Yes; thanks, bye"]


def test_limits_beside_a_request_are_not_dropped():
    limits = {"policy": {"forbidden_tools": ["refund"]}, "context": {"email": "a@example.com"}}
    for request in ({"text": "x", "notes": ["mine"]}, {"state": {"objective": "x"}}, {"objective": "x"}):
        assert state_from(request | limits) == AgentState(objective="x", **limits)
    assert state_from({"text": "x", "context": "A cell of a spreadsheet"}) == AgentState(objective="x")
    with pytest.raises(BadRow, match="`polcy` is wrong"):
        state_from({"text": "x", "polcy": {}})
    with pytest.raises(BadRow, match="`policy` is given both"):
        state_from({"state": {"objective": "x", **limits}, "policy": {}})


def test_a_misspelt_risk_does_not_pass_for_the_default():
    assert (
        tools_from([{"name": "a", "title": "A", "strict": True, "tags": []}], "tools")[0].rules.risk
        == "medium"
    )
    with pytest.raises(ConfigError, match="Did you mean `risk`"):
        tools_from([{"name": "refund", "risks": "high"}], "tools")


@pytest.mark.parametrize(
    ("question", "labels", "meant"),
    [
        ({"type": "score", "criteria": ["bad", "fair", "good"]}, ["2.0", "0E+00", "Fair"], ["2", "0", "1"]),
        ({"type": "noul"}, ["1.0", "No", "TRUE"], ["true", "false", "true"]),
        ({"type": "choice", "criteria": {"café": None, "tea": None}}, ["Cafe\u0301"], ["café"]),
    ],
)
def test_labels_load_as_spreadsheets_write_them(tmp_path, question, labels, meant):
    (path := tmp_path / "a.csv").write_text(
        "text,label\n" + "".join(f"x,{each}\n" for each in labels), "utf-8"
    )
    assert [label for _, label in read_labelled(path, QUESTION.validate_python(question))] == meant


def test_an_export_is_read_with_the_columns_and_the_encoding_that_the_user_names(tmp_path):
    export = 'Id;Subject;Text;Macro\r\n1;Café;"Dear shop,\r\nit’s late";get_order\r\n'
    (path := tmp_path / "tickets.csv").write_bytes(export.encode("cp1252"))
    with pytest.raises(ConfigError, match=r"csv:2: the byte 0xE9 .* cp1252.* `system1.encoding`"):
        read_examples(path, TOOLS)
    for text, read in (("subject", "Café"), ("Text", "Dear shop,\nit’s late")):
        rows = read_examples(path, TOOLS, columns={"text": text, "tool": "Macro"}, encoding="windows-1252")
        assert rows == [Example(read, "get_order")]
    with pytest.raises(ConfigError, match="'ansi-ish' is no encoding"):
        read_examples(path, TOOLS, encoding="ansi-ish")


def save_workbook(path, sheets, merged=""):
    def cell(value):
        return (
            f'<c t="inlineStr"><is><t>{value}</t></is></c>'
            if isinstance(value, str)
            else f"<c><v>{value}</v></c>"
        )

    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    listed = "".join(f'<sheet name="{name}" sheetId="1" r:id="{name}"/>' for name in sheets)
    links = "".join(
        f'<Relationship Id="{n}" Type="{kind}/worksheet" Target="worksheets/{n}.xml"/>' for n in sheets
    )
    root = f'<Relationship Id="book" Type="{kind}/officeDocument" Target="xl/workbook.xml"/>'
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{kind}"><sheets>{listed}</sheets></workbook>')
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        for name, rows in sheets.items():
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(
                f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{data}</sheetData>{merged}</worksheet>"
            )


def test_a_workbook_is_read_from_the_one_sheet_that_has_the_columns(tmp_path):
    rows = [["Requests"], ["Text", "Intent"], ["Où, ça?", "get_order"], [1042, ""], ["hi", ""]]
    merged = '<mergeCells><mergeCell ref="B3:B4"/></mergeCells>'
    save_workbook(path := tmp_path / "a.xlsx", {"About": [["Made in May"]], "Rows": rows}, merged)
    meant = [Example("Où, ça?", "get_order"), Example("1042", "get_order"), Example("hi", None)]
    assert read_examples(path, TOOLS) == meant
    with pytest.raises(ConfigError, match=r"a\.xlsx:3: there is no tool named 'get_order'"):
        read_examples(path, ["refund"])
    save_workbook(path, {"Train": rows, "Test": rows})
    with pytest.raises(ConfigError, match="'Train' and 'Test'"):
        read_examples(path, TOOLS)
    path.write_text("text,tool")
    with pytest.raises(ConfigError, match="workbook cannot be read"):
        read_examples(path, TOOLS)


def test_a_tool_list_in_geminis_dialect_and_a_label_with_a_number_as_text_are_understood(tmp_path):
    schema = '{"type": "OBJECT", "properties": {"cents": {"type": "INTEGER"}, "code": {"type": "STRING"}}}'
    (path := tmp_path / "tools.json").write_text(f'[{{"name": "pay", "parameters": {schema}}}]')
    (pay,) = read_tools(path)

    assert same_arguments(pay, {"cents": 1999}, {"cents": "1999"})
    assert not same_arguments(pay, {"cents": 1999}, {"cents": "19.99"})
    assert not same_arguments(pay, {"code": "007"}, {"code": 7})
