"""Takes credentials out of the parts of an agent that are stored, and leaves placeholders in their stead."""

import re
from typing import Any

from pydantic import BaseModel

from twogear.agentfile.document import Document
from twogear.engine.redaction import (
    PLACEHOLDER,
    is_credential,
    names_a_credential,
    placeholder,
    takes_a_credential,
)
from twogear.engine.spec.agent import AgentSpec
from twogear.tools.secrets import Place, Secrets

_STORED = ("instructions", "tools", "playbooks", "schedules")
_TEMPLATE = re.compile(r"\{\{[^{}]*\}\}")
_CONDITIONS = {"if", "condition", "expect", "done_if", "verify"}
_MIN_LITERAL = 8
"""A shorter constant, such as `token: USDC`, is a setting."""


def _variables(document: Document, written: str) -> dict[str, str]:
    names = re.findall(r"(?<!\$)\$\{(\w+)", written)
    return {name: document.variables[name] for name in names if document.variables.get(name)}


def refuse_credentials_in_conditions(document: Document) -> None:
    """A condition is stored so that it can be replayed, and a placeholder would change what it means."""
    for path, (written, _) in document.expanded.items():
        for name, value in _variables(document, written).items():
            is_condition = "args" not in path and _CONDITIONS.intersection(path[-2:])
            if is_condition and names_a_credential(name) and len(value) >= _MIN_LITERAL:
                raise document.error(
                    path,
                    f"conditions are stored, and {name} is named like a credential. Remove it. "
                    "If the value is no secret, give its variable a name without KEY or TOKEN",
                )


def conceal(document: Document, spec: AgentSpec) -> tuple[AgentSpec, Secrets]:
    refuse_credentials_in_conditions(document)
    concealer = _Concealer(document)
    stored = {key: getattr(spec, key) for key in _STORED if key in spec.model_fields_set}
    tools = {name: concealer.walk(rules, tool=name) for name, rules in stored.pop("tools", {}).items()}
    concealed = spec.model_copy(update=concealer.walk(stored) | {"tools": tools})
    for tool, parameter in {place[:2] for place in concealer.uses}:
        compared = re.compile(rf"(?<!has\()\bargs\.{re.escape(parameter)}\b")
        for index, rule in enumerate(spec.policy.rules):
            if compared.search(rule.condition):
                raise document.error(
                    ("policy", "rules", index, "if"),
                    f"`{parameter}` of {tool} is given a credential, which rules cannot read. Remove the "
                    "comparison. If the value is no secret, give its variable a name without KEY or TOKEN",
                )
    return concealed, Secrets(concealer.values, concealer.uses)


class _Concealer:
    def __init__(self, document: Document) -> None:
        self.values: dict[str, str] = {}
        self.uses: dict[Place, list[list[str]]] = {}
        self._variables: dict[str, dict[str, str]] = {}
        """For each text that read the environment, the variables that it read."""
        for written, text in document.expanded.values():
            self._variables.setdefault(text, {}).update(_variables(document, written))

    def walk(self, part: Any, *, tool: str | None = None, place: Place | None = None) -> Any:
        """A copy without credentials. `place` is set within the `args` of a call."""
        if isinstance(part, BaseModel):
            tool = getattr(part, "tool", tool)
            fields = {
                name: self.walk(
                    getattr(part, name), tool=tool, place=(tool,) if name == "args" and tool else None
                )
                for name in sorted(part.model_fields_set - _CONDITIONS)
            }
            return part.model_copy(update=fields)
        if isinstance(part, dict):
            return {
                key: self.walk(each, tool=tool, place=place and (*place, key)) for key, each in part.items()
            }
        if isinstance(part, list):
            return [self.walk(each, tool=tool, place=place) for each in part]
        return self._text(part, place) if isinstance(part, str) else part

    def _text(self, text: str, place: Place | None) -> str:
        wants_one = place is not None and takes_a_credential(place[-1])
        found = self._variables.get(text, {})
        for name, value in sorted(found.items(), key=lambda pair: (-len(pair[1]), pair[0])):
            if wants_one or (is_credential(name, value) if place else names_a_credential(name)):
                text = text.replace(value, self._keep(name, value))
        is_constant = len(text) >= _MIN_LITERAL and not (_TEMPLATE.search(text) or PLACEHOLDER.search(text))
        is_prose = " " in re.sub(r"^(?:Bearer|Basic|Token) ", "", text)
        if place and wants_one and is_constant and not is_prose:
            text = self._keep(".".join(place), text)
        if place and PLACEHOLDER.search(text):
            self.uses.setdefault(place, []).append(_TEMPLATE.split(text))
        return text

    def _keep(self, name: str, value: str) -> str:
        shown, count = placeholder(name), 1
        while self.values.setdefault(shown, value) != value:
            count += 1
            shown = placeholder(f"{name}#{count}")
        return shown
