"""A credential in the agent file reaches its tool, and nothing else."""

import os
import textwrap
from unittest.mock import patch

import pytest

from twogear import Agent, Context
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.errors import ConfigError
from twogear.tools.toolbox import Toolbox

TOKEN, LOGIN, SESSION = "tok_planted/4711", "hunter2", "9f8e7d6c5b4a39281706f5e4"
TOOLS = """
from typing import Annotated
from pydantic import Field
import twogear

SEEN = []

@twogear.tool(effect="read")
def fetch(url: str, token: Annotated[str, Field(pattern="^tok_")] | None = None, password: str = "",
          session: str = "", region: str = "", project_key: str = "", api_key: str = ""):
    SEEN.append(given := dict(locals()))
    return given
"""
AGENT = """
name: desk
instructions: Use ${BANK_TOKEN} in ${REGION}.
python: [tools.py]
tools:
  fetch:
    args: {token: "${BANK_TOKEN}", password: "${LOGIN}", session: "${SESSION}", region: "${REGION}",
           project_key: PAYMENTS-EU, api_key: written-in-the-file}
playbooks:
  look:
    description: Look a customer up
    steps:
      - {tool: fetch, args: {url: "https://crm.example/{{context.id}}?key=${BANK_TOKEN}"}}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name, value in {"LOGIN": LOGIN, "SESSION": SESSION, "REGION": "eu"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / ".env").write_text(f"BANK_TOKEN={TOKEN}")
    (tmp_path / "tools.py").write_text(TOOLS)

    def load(more=""):
        (tmp_path / "agent.yaml").write_text(AGENT + textwrap.dedent(more))
        return Agent.load(tmp_path)

    with patch.dict(os.environ):  # Loading an agent exports its .env.
        yield load


async def test_a_credential_is_filled_in_only_where_the_file_puts_it(load):
    agent = load()
    seen = agent.functions[0].function.__wrapped__.__globals__["SEEN"]
    async with Toolbox(agent.functions, {}, agent.folder, secrets=agent.secrets) as box:
        definition = agent.define(box.offered())
        fetch = definition.tools["fetch"]

        async def call(**args):
            return await box.call(fetch, args, Context("job-1", "acme", "key-1"))

        args = fetch.rules.args | {"url": "https://crm.example/7?key=[secret:BANK_TOKEN]"}
        assert argument_fault(args, fetch.descriptor.input_schema) is None
        outcome = await call(**args)
        elsewhere = [
            await call(url="https://elsewhere.example/?key=[secret:BANK_TOKEN]"),
            await call(url="https://crm.example/[secret:LOGIN]?key=[secret:BANK_TOKEN]"),
            await call(url="", region="[secret:BANK_TOKEN]"),
        ]
    assert seen == [
        {
            "url": f"https://crm.example/7?key={TOKEN}",
            "token": TOKEN,
            "password": LOGIN,
            "session": SESSION,
            "region": "eu",
            "project_key": "PAYMENTS-EU",
            "api_key": "written-in-the-file",
        }
    ]
    assert [each.status for each in elsewhere] == ["refused"] * 3
    assert (args["region"], args["project_key"]) == ("eu", "PAYMENTS-EU")
    assert definition.instructions == "Use [secret:BANK_TOKEN] in eu."
    stored = definition.model_dump_json() + repr(agent.secrets) + repr(outcome)
    assert not [secret for secret in (TOKEN, LOGIN, SESSION, "written-in-the-file") if secret in stored]


def test_a_rule_can_neither_read_nor_hold_a_credential(load):
    load("policy: {rules: [{if: \"has(args.token) && args.region == 'us'\", then: block}]}")
    with pytest.raises(ConfigError, match="rules cannot read"):
        load("policy: {rules: [{if: \"args.token == 'x'\", then: block}]}")
    with pytest.raises(ConfigError, match="BANK_TOKEN is named like a credential") as refusal:
        load("""policy: {rules: [{if: "context.key != '${BANK_TOKEN}'", then: block}]}""")
    assert TOKEN not in str(refusal.value)
