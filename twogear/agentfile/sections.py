"""From an agent's document to its `AgentSpec`, following the paths in it."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from twogear.agentfile.document import Document, KeyPath, expand, suggestion
from twogear.agentfile.secrets import refuse_credentials_in_conditions
from twogear.agentfile.validation import conform, validate
from twogear.agentfile.yamlfile import read_yaml
from twogear.engine.errors import SpecError
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.agent import AgentSpec, PolicySpec, ToolRules
from twogear.engine.spec.catalog import Descriptor
from twogear.engine.spec.system1 import System1Spec
from twogear.system2.settings import check_planner

# Nobody here sees what the remote agent does, so a person approves each task unless the file says otherwise.
_DEFAULT_RULES = {"risk": "high", "effect": "idempotent", "timeout": 1800.0}


def harness_descriptor(spec: AgentSpec, name: str) -> Descriptor:
    properties: dict[str, Any] = {
        "task": {"type": "string", "minLength": 1, "description": "All that the other agent needs to know."}
    }
    if spec.workspace:
        about = "Paths of workspace files to send along. The files that it writes come back to the workspace."
        properties["files"] = {"type": "array", "items": {"type": "string"}, "description": about}
    schema = {"type": "object", "properties": properties, "required": ["task"], "additionalProperties": False}
    return Descriptor(name=name, description=spec.harnesses[name].description, input_schema=schema)


def harness_rules(spec: AgentSpec) -> dict[str, ToolRules]:
    allowed = {}
    for name in spec.harnesses:
        listed = spec.tools.get(name, ToolRules())
        unset = {key: value for key, value in _DEFAULT_RULES.items() if key not in listed.model_fields_set}
        allowed[name] = listed.model_copy(update=unset)
        if listed.effect == "read":
            raise SpecError(
                ("tools", name, "effect"), "a remote harness may write. Use `idempotent` or `once`"
            )
    return allowed


def read_mapping(path: Path, example: str = "name: my-agent") -> Document:
    document = read_yaml(path)
    if not isinstance(document.data, dict):
        found = "is empty" if document.data is None else "does not hold keys and values"
        raise document.error((), f"the file {found}. Begin it with a line like `{example}`")
    return document


def _expanded(document: Document, value: Any, path: KeyPath) -> Any:
    # Only files read the environment. Python code has `os.environ`, and its strings stay as they are.
    return expand(document, value, path) if document.lines else value


def _section(document: Document, key: str) -> dict[str, Any]:
    """The document cut down to one key, so that the rest may need what this process lacks."""
    kept = {key: document.data[key]} if key in document.data else {}
    section: dict[str, Any] = _expanded(document, conform(document, AgentSpec, kept, ()), ())
    return section


def name_in(document: Document) -> str:
    return validate(document, AgentSpec, _section(document, "name"), ()).name


def policy_in(document: Document, folder: Path) -> PolicySpec:
    """An agent's policy, whether it is written inline or in a file of its own."""
    # A misspelt `policy` key must not pass for having no rules.
    conform(document, AgentSpec, {key: None for key in document.data if _is_unknown(key)}, ())
    value = document.data.get("policy")
    if not isinstance(value, str):
        return policy_from(document, value, ("policy",))
    file = existing_file(document, ("policy",), folder, _expanded(document, value, ("policy",)))
    own = read_mapping(file, "rules: []")
    return policy_from(own, own.data, ())


def _is_unknown(key: str) -> bool:
    return key not in AgentSpec.model_fields


def policy_from(document: Document, value: Any, path: KeyPath) -> PolicySpec:
    shaped = conform(document, PolicySpec, value, path)
    policy = validate(document, PolicySpec, _expanded(document, shaped, path), path)
    refuse_credentials_in_conditions(document)
    with document.locating(*path):
        Policy(policy)
    return policy


def spec_in(document: Document, folder: Path) -> AgentSpec:
    data = {key: value for key, value in document.data.items() if key != "policy"}
    if isinstance(data.get("tools"), list):
        raise document.error(
            ("tools",), "a list does not fit here. Write `name:` for each tool, with no dash"
        )
    data = conform(document, AgentSpec, data, ())
    planner = data.pop("system2", None)
    data = _expanded(document, data, ()) | {"system2": _planner(document, planner)}
    spec = validate(document, AgentSpec, data, ())
    _check_addresses(document, spec)
    with document.locating():
        check_planner(spec)
    modules = [
        str(existing_file(document, ("python", index), folder, module))
        for index, module in enumerate(spec.python)
    ]
    return spec.model_copy(
        update={
            "system1": _with_absolute_paths(document, spec.system1, folder),
            "python": list(dict.fromkeys(modules)),
            "policy": policy_in(document, folder),
        }
    )


def _check_addresses(document: Document, spec: AgentSpec) -> None:
    """HTTP clients fail on these only at the first request, and not with an error of their own."""
    urls: dict[KeyPath, str | None] = {
        ("system1", "remote", "url"): spec.system1.remote.url if spec.system1.remote else None,
        ("system2", "base_url"): spec.system2.base_url if spec.system2 else None,
        ("webhook", "url"): spec.webhook.url if spec.webhook else None,
    }
    urls |= {("harnesses", name, "url"): harness.url for name, harness in spec.harnesses.items()}
    for path, url in urls.items():
        if url and not _has_host(url):
            raise document.error(
                path,
                "this URL's host or port is missing or malformed. Write it like https://example.com:8443",
            )


def _has_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _planner(document: Document, section: dict[str, Any] | None) -> dict[str, Any] | None:
    if section is None:
        return None
    # The model comes first: with no LLM, the section's other variables need not be set.
    if "model" in section and not _expanded(document, section["model"], ("system2", "model")).strip():
        return None
    expanded: dict[str, Any] = _expanded(document, section, ("system2",))
    given = {
        key: value for key, value in expanded.items() if value != "" or key not in ("base_url", "api_key")
    }
    if given.get("base_url") and not given["base_url"].lower().startswith(("http://", "https://")):
        raise document.error(("system2", "base_url"), "this is not a URL. Begin it with https:// or http://")
    return given


def _with_absolute_paths(document: Document, system1: System1Spec, folder: Path) -> System1Spec:
    paths: dict[str, Any] = {}
    for key in ("examples", "calibration"):
        if (name := getattr(system1, key)) is not None:
            paths[key] = str(existing_file(document, ("system1", key), folder, name))
    for key in ("encoder", "entailment"):
        if name := getattr(system1, key):
            paths[key] = _folder_or_name(document, ("system1", key), folder, name)
    if system1.model is not None:
        paths["model"] = _trained_folder(document, ("system1", "model"), folder, system1.model)
    if system1.questions:
        paths["questions"] = {
            name: _trained_folder(document, ("system1", "questions", name), folder, given)
            for name, given in system1.questions.items()
        }
    return system1.model_copy(update=paths)


def _folder_or_name(document: Document, path: KeyPath, folder: Path, name: str) -> str:
    if (local := _beside(folder, name)).is_dir():
        return str(local.resolve())
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise document.error(
            path, f"there is no folder {local}. Correct the path, or give a model's name, like owner/model"
        )
    return name


def _trained_folder(document: Document, path: KeyPath, folder: Path, name: str) -> str:
    if not name.strip() or not (found := _beside(folder, name)).is_dir():
        raise document.error(
            path, f"there is no folder {name!r}. Correct the path, or make it with `twogear train --out`"
        )
    return str(found.resolve())


def _beside(folder: Path, name: str) -> Path:
    # A file written on Windows is often run elsewhere.
    return folder / os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111 (`Path` raises at `~nobody-here`)


def existing_file(document: Document, path: KeyPath, folder: Path, name: str) -> Path:
    if not name.strip():
        raise document.error(path, "the path is empty. Name a file, or remove the key")
    try:
        file = _beside(folder, name)
        if file.is_file():
            return file.resolve()
        siblings = sorted(other.name for other in file.parent.glob(f"*{file.suffix}") if other.is_file())
    except (OSError, ValueError):
        raise document.error(path, f"{name!r} cannot be opened. Check the path and its permissions") from None
    if file.is_dir():
        raise document.error(path, f"{file} is a folder. Name a file in it")
    remedy = suggestion(file.name, siblings, otherwise="Create it (paths are relative to the agent file)")
    raise document.error(path, f"there is no file {file}. {remedy}")
