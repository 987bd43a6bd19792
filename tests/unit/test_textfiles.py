from pathlib import Path

import pytest

from twogear.engine.errors import ConfigError
from twogear.textfiles import read_json, read_text

TEXT = "name: café\nnote: 注文 🙂\n"


def saved(tmp_path: Path, data: bytes) -> Path:
    path = tmp_path / "notes.txt"
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding_reads_the_same(tmp_path, encoding, mark):
    assert read_text(saved(tmp_path, (mark + TEXT).encode(encoding))) == TEXT


@pytest.mark.parametrize("ending", ["\r\n", "\r", "\r\r\n"])
def test_every_line_ending_reads_the_same(tmp_path, ending):
    assert read_text(saved(tmp_path, TEXT.replace("\n", ending).encode())) == TEXT


def test_joined_files_lose_each_byte_order_mark(tmp_path):
    assert read_text(saved(tmp_path, TEXT.encode("utf-8-sig") * 2)) == TEXT * 2


def test_an_empty_file_is_empty_text(tmp_path):
    assert read_text(saved(tmp_path, b"")) == ""


def test_a_legacy_encoding_is_refused_at_its_line(tmp_path):
    with pytest.raises(ConfigError, match=r"notes\.txt:2: the byte 0xE9 .* Save it as UTF-8\.$"):
        read_text(saved(tmp_path, "a\r\ncafé\r\n".encode("cp1252")))


def test_a_binary_file_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"notes\.txt:1: this is not text"):
        read_text(saved(tmp_path, b"PK\x03\x04\x14\x00\x06\x00"))


def test_a_missing_file_and_a_folder_are_told_apart(tmp_path):
    with pytest.raises(ConfigError, match="no such file"):
        read_text(tmp_path / "absent.txt")
    with pytest.raises(ConfigError, match="is a folder"):
        read_text(tmp_path)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (" \n", "txt: the file is empty"),
        ('```json\n{"a": 1}\n```', ":1: this is a Markdown fence"),
        ('{\n// why\n"a": 1}', ":2: JSON has no comments"),
        ('{\n"a": [1, ]}', ":2: JSON allows no comma"),
        ("{“a”: 1}", "straight double quotes"),
        ('{"a": None}', "Python's spelling"),
        ('{"a":\u00a01}', "special space"),
        ('{"a" 1}', r"not JSON \(Expecting ':' delimiter\). Write an object.$"),
    ],
)
def test_a_slip_in_json_is_named(tmp_path, text, said):
    with pytest.raises(ConfigError, match=said):
        read_json(saved(tmp_path, text.encode()), "Write an object.")
