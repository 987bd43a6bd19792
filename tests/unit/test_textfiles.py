import os
from pathlib import Path
from unittest import mock

import pytest

from twogear import Agent
from twogear.agentfile.yamlfile import read_yaml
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
    with pytest.raises(ConfigError, match=r"notes\.txt: this is not text"):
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
        ('```json\n{"a": 1}\n```', ":1: this is not JSON .* at '```json'"),
        ('{\n// why\n"a": 1}', ":2: .* at '// why' in line 2.* no comment"),
        ('{"a" 1}', r"not JSON \(Expecting ':' delimiter.* Write an object.$"),
    ],
)
def test_a_mistake_in_json_is_shown(tmp_path, text, said):
    with pytest.raises(ConfigError, match=said):
        read_json(saved(tmp_path, text.encode()), "Write an object.")


def test_numbers_keep_every_digit(tmp_path):
    path = saved(tmp_path, b'{"most": 1.000000000000000001}')
    assert str(read_json(path, "")["most"]) == str(read_yaml(path).data["most"]) == "1.000000000000000001"


@pytest.fixture
def agent_with(tmp_path):
    def load(folder, env):
        (tmp_path / folder).mkdir()
        section = "{model: '${TEST_MODEL:-}', api_key: '${TEST_KEY:-}', base_url: '${TEST_URL:-}'}"
        (tmp_path / folder / "agent.yaml").write_text(f"name: shop\nsystem2: {section}")
        (tmp_path / folder / ".env").write_bytes(env)
        return Agent.load(tmp_path / folder).spec.system2

    with mock.patch.dict(os.environ, TEST_URL="http://set.example/v1"):
        yield load


def test_an_env_file_beside_the_agent_is_read_and_the_environment_wins(agent_with):
    env = '# The LLM\r\nexport TEST_MODEL="big"\r\nTEST_KEY = a#b\r\nTEST_URL=http://file.example'
    first = agent_with("first", env.encode("utf-16"))
    assert (first.model, first.api_key, first.base_url) == ("big", "a#b", "http://set.example/v1")
    assert os.environ["TEST_KEY"] == "a#b"
    second = agent_with("second", b"TEST_MODEL=small")
    assert (second.model, second.api_key) == ("small", None)


@pytest.mark.parametrize(
    "line", ["TEST_KEY: hunter2", 'TEST_KEY="hunter2', "TEST_KEY:hunter2", "$env:K=hunter2", "hunter2"]
)
def test_a_wrong_line_of_an_env_file_is_named_but_not_shown(agent_with, line):
    with pytest.raises(ConfigError, match=r"\.env:3: this line is not NAME=value") as raised:
        agent_with("shop", f"TEST_MODEL=big\n\n{line}\n".encode())
    assert "hunter2" not in str(raised.value)
