"""An agent file from an MCP server's tool list. Only the user can let a server's hints loosen it."""

import asyncio
import json
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twogear.agentfile.document import Document, expand
from twogear.engine.arguments.validation import schema_fault
from twogear.engine.errors import ConfigError
from twogear.engine.job.transcript import ASK_USER
from twogear.engine.spec.servers import McpSpec
from twogear.tools.secrets import credentials_of
from twogear.tools.toolbox import Offer, Toolbox

_DESCRIPTION_CHARACTERS = 100
_TEMPLATE = """\
name: {name}
instructions: You handle requests with the tools that you are given. Answer briefly.

# System 1 only watches until it has examples: rows like {{"text": "a request", "tool": "its tool"}}.
# system1:
#   examples: examples.jsonl

# System 2 is an LLM on any OpenAI-compatible server.
# While LLM_MODEL is unset, requests wait for a person: see `twogear inbox`.
system2:
  model: ${{LLM_MODEL:-}}
  base_url: ${{LLM_URL:-}}
  api_key: ${{LLM_KEY:-}}

mcp:
  {name}:
{connection}

# The allowlist: delete what this agent does not need. A call with a high or critical risk waits for a person's
# approval. For a tool that you know changes nothing, write `risk: low` and `effect: read`.
# A write that answers with an error may have done part of its work, so a person is asked what happened.
# List the errors that mean that nothing changed, like `harmless_errors: ["^Could not find"]`.
tools:
{tools}
# The calls of one MCP client's session share this budget. Each is a step.
budget: {{steps: 1000, time: 1h}}
"""


def agent_file(
    folder: Path, server: str, variables: Sequence[str], headers: Sequence[str], *, trust_reads: bool
) -> str:
    """`server` is a command line or a URL. It is started or asked once, from `folder`, and no tool is called."""
    connection = _connection(folder, server.strip(), variables, headers)
    spec = McpSpec(**expand(Document("--mcp", connection, variables=os.environ), connection, ()))
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", folder.resolve().name).strip("_.-")[:64] or "agent"
    offers = asyncio.run(_list_tools(name, spec, folder))
    if not offers:
        raise ConfigError("This MCP server offers no tools. Check its arguments, or name another with --mcp.")
    return _TEMPLATE.format(
        name=_scalar(name),
        connection="\n".join(f"    {key}: {_flow(value)}" for key, value in connection.items()),
        tools="\n".join(_entry(offer, trust_reads) for offer in offers),
    )


async def _list_tools(name: str, spec: McpSpec, folder: Path) -> list[Offer]:
    async with Toolbox([], {name: spec}, folder) as toolbox:
        return toolbox.offered()


def _connection(
    folder: Path, server: str, variables: Sequence[str], headers: Sequence[str]
) -> dict[str, Any]:
    is_url = server.lower().startswith(("http://", "https://"))
    if variables if is_url else headers:
        raise ConfigError("--env is for a server's command, and --header for its URL. Use the other one.")
    if is_url:
        if "@" in (place := server.partition("//")[2].partition("/")[0]) and "${" not in place:
            raise ConfigError("The URL's password would be saved in the agent file. Write it as ${NAME}.")
        if secret := re.search(r"[?&]([\w-]*(?:key|token|secret|password))=(?!\$\{)", server, re.IGNORECASE):
            raise ConfigError(
                f"The URL's `{secret[1]}` would be saved in the agent file. Write its value as ${{NAME}}."
            )
        return {"url": server} | ({"headers": dict(map(_header, headers))} if headers else {})
    try:
        words = shlex.split(server)
    except ValueError as error:
        raise ConfigError(f"--mcp is not a command line: {error}. Correct its quotes.") from None
    if not words:
        raise ConfigError("--mcp is empty. Give a server's command in quotes, or its URL.")
    if not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in variables):
        raise ConfigError(
            "--env takes only a variable's name, so that no secret is saved. Export its value first."
        )
    if any("${" not in secret for secret in credentials_of(McpSpec(command=words))):
        raise ConfigError(
            "The command holds a key or a password, which would be saved in the agent file. "
            "Write it as ${NAME}, and put the command in single quotes."
        )
    command = [_seen_from(folder, word) for word in words]
    return {"command": command} | ({"env": {name: f"${{{name}}}" for name in variables}} if variables else {})


def _header(line: str) -> tuple[str, str]:
    name, _, value = line.partition(":")
    if not name.strip() or "${" not in value:
        raise ConfigError(
            "A --header must read its value from the environment, so that no secret is saved. "
            "Write it in single quotes, like 'Authorization: Bearer ${TOKEN}'."
        )
    return name.strip(), value.strip()


def _seen_from(folder: Path, word: str) -> str:
    """A server runs in the agent's folder, so a path that was typed here has to be said from there."""
    if option := re.fullmatch(r"(--?[\w-]+=)(.+)", word):
        return option[1] + _seen_from(folder, option[2])
    if word.startswith("~/"):  # The quotes around the command kept it from the shell.
        return f"${{HOME}}{word[1:]}"
    if Path(word).is_absolute() or not re.search(r"[./]", word) or not os.path.lexists(word):
        return word
    path = os.path.relpath(word, folder.resolve())
    return path if "/" in path or "/" not in word else f"./{path}"  # A bare program is looked for on PATH.


def _scalar(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", text) and text.lower() not in ("null", "true", "false")
    return text if plain else _flow(text)


def _flow(value: Any) -> str:
    """JSON is YAML, but for the way that it splits characters beyond U+FFFF in two."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)


def _comment(text: str) -> str:
    """The server wrote this. It must stay on its line, or it could add rules to the file."""
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return line if len(line) <= _DESCRIPTION_CHARACTERS else f"{line[: _DESCRIPTION_CHARACTERS - 3]}..."


def _entry(offer: Offer, trust_reads: bool) -> str:
    descriptor, hints = offer.descriptor, offer.hints
    if descriptor.name == ASK_USER:
        return f"  # {ASK_USER} is left out: the planner asks its questions under this name.\n"
    if fault := schema_fault(descriptor.input_schema):
        return f"  # {_comment(descriptor.name)} is left out. Its schema is unusable: {_comment(fault)}\n"
    risk, effect = "high", "once"
    if hints.get("readOnlyHint") and trust_reads:
        risk, effect = "low", "read  # The server says that it only reads, and you took its word."
    elif hints.get("readOnlyHint"):
        effect += "  # The server says that it only reads. Twogear does not take its word."
    elif hints.get("destructiveHint"):
        risk = "critical  # The server says that it may destroy data."
    about = f"  # {_comment(descriptor.description)}\n" if descriptor.description.strip() else ""
    return f"{about}  {_scalar(descriptor.name)}:\n    risk: {risk}\n    effect: {effect}\n"
