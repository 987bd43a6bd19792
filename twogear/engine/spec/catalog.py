"""The tools that an agent may call, as they describe themselves, and the definition that a job pins."""

import difflib
import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any, get_args

from twogear.engine.canonical import canonical, json_of, version_of
from twogear.engine.redaction import PLACEHOLDER
from twogear.engine.spec.agent import RISKS, Approval, Budget, Check, Effect, ToolRules
from twogear.engine.spec.fields import Spec
from twogear.engine.spec.playbook import Playbook


class Descriptor(Spec):
    """What a tool says about itself."""

    name: str
    description: str = ""
    input_schema: dict[str, Any] = {"type": "object"}

    @property
    def version(self) -> str:
        return version_of(self.model_dump(mode="json"))

    def only(self, parameter: str) -> "Descriptor":
        """The same tool, as if it had this one parameter."""
        schema = self.input_schema
        narrowed: dict[str, Any] = {
            key: schema[key] for key in ("$schema", "$defs", "definitions") if key in schema
        }
        narrowed["properties"] = {parameter: schema.get("properties", {}).get(parameter, {})}
        narrowed["required"] = [parameter] if parameter in schema.get("required", ()) else []
        return Descriptor(name=self.name, input_schema=narrowed)


class Tool(Spec):
    """A descriptor, with what the agent file says about it. The file has the authority."""

    descriptor: Descriptor
    rules: ToolRules = ToolRules()
    server: str | None = None
    """The MCP server's name; None for a Python function."""
    writes: tuple[str, ...] = ()
    """Of a playbook, the tools of its steps that are not reads."""
    built_in: bool = False
    """Only `wait` is."""

    @property
    def name(self) -> str:
        return self.descriptor.name

    @property
    def timeout(self) -> float:
        return self.rules.timeout or 30.0

    @cached_property
    def credentials(self) -> dict[str, Any]:
        """The arguments in which the agent file puts a credential, with their templates."""
        return {name: given for name, given in self.rules.args.items() if PLACEHOLDER.search(str(given))}

    @cached_property
    def offered(self) -> Descriptor:
        """The tool as a model is shown it. Asked for a credential, a model would make one up."""
        if not self.credentials:
            return self.descriptor
        schema = dict(self.descriptor.input_schema)
        properties, required = schema.get("properties", {}), schema.get("required", ())
        schema["properties"] = {name: properties[name] for name in properties if name not in self.credentials}
        schema["required"] = [name for name in required if name not in self.credentials]
        return self.descriptor.model_copy(update={"input_schema": schema})

    def changed(self, **fields: Any) -> "Tool":
        return Tool(**{name: getattr(self, name) for name in Tool.model_fields} | fields)

    @cached_property
    def version(self) -> str:
        # Defaults are left out so that a release that adds a key voids no waiting approval.
        return version_of(json_of(self, exclude_defaults=True))


def catalog_version(tools: Iterable[Tool]) -> str:
    return version_of(sorted(tool.version for tool in tools))


def _stricter_approval(terms: list[Approval]) -> Approval | None:
    """Of two roles the later counts, since the earlier may have no holders left."""
    if not terms:
        return None
    return Approval(
        role=terms[-1].role or terms[0].role,
        expires=min((each.expires for each in terms if each.expires), default=None),
        four_eyes=any(each.four_eyes for each in terms),
        count=max(each.count for each in terms),
        requester=all(each.requester for each in terms),
    )


class Definition(Spec):
    """What a job pins. It is stored, so it holds no address or credential."""

    name: str
    instructions: str = ""
    tools: dict[str, Tool] = {}
    """Playbooks are among them, as they are presented to System 1 and the planner."""
    playbooks: dict[str, Playbook] = {}
    budget: Budget = Budget()
    has_planner: bool = False
    workspace: bool = False
    output: dict[str, Any] | None = None

    def describing(self, descriptor: Descriptor) -> "Definition":
        """The same rules, for a tool that now describes itself differently."""
        return self._with({descriptor.name: self.tools[descriptor.name].changed(descriptor=descriptor)})

    def tightened_by(self, deployed: "Definition") -> "Definition":
        """Each tool under the stricter of its own entry and the deployed one."""
        shared = [
            (tool, deployed.tools[name].rules) for name, tool in self.tools.items() if name in deployed.tools
        ]
        return self._with(
            {tool.name: tool.changed(rules=self._stricter(tool.rules, new)) for tool, new in shared}
        )

    def _stricter(self, old: ToolRules, new: ToolRules) -> ToolRules:
        risk = max(old.risk, new.risk, key=RISKS.index)
        merged = old.model_copy(
            update={
                "risk": risk,
                "effect": max(old.effect, new.effect, key=get_args(Effect).index),
                "scope": old.scope if new.scope == "default" else new.scope,
                "trusted": [path for path in old.trusted if path in new.trusted],
                "harmless_errors": [
                    pattern for pattern in old.harmless_errors if pattern in new.harmless_errors
                ],
                "check": self._stricter_check(old.check, new.check),
                "cost_usd": max(old.cost_usd, new.cost_usd),
                "retries": min(old.retries, new.retries),
            }
        )
        terms = _stricter_approval([rules.approval_terms for rules in (old, new) if rules.needs_approval])
        if terms is None or (
            merged.needs_approval and merged.approval_terms == terms and old.approval != "none"
        ):
            return merged
        return merged.model_copy(update={"approval": terms})

    def _stricter_check(self, old: Check | None, new: Check | None) -> Check | None:
        if old is None or new is None:
            return None
        after = old.resend_after and new.resend_after and max(old.resend_after, new.resend_after)
        return (new if new.tool in self.tools else old).model_copy(update={"resend_after": after})

    def _with(self, tools: dict[str, Tool]) -> "Definition":
        # Not `model_copy`, which would carry the cached versions over.
        fields = {name: getattr(self, name) for name in Definition.model_fields}
        return Definition(**fields | {"tools": self.tools | tools})

    @cached_property
    def catalog_version(self) -> str:
        return catalog_version(self.tools.values())

    @cached_property
    def version(self) -> str:
        return version_of(json_of(self, exclude_defaults=True))


def _lines(descriptor: Descriptor | None) -> list[str]:
    if descriptor is None:
        return []
    schema = json.dumps(descriptor.input_schema, indent=2, sort_keys=True, ensure_ascii=False)
    return [
        "description:",
        *(f"  {line}" for line in descriptor.description.splitlines()),
        *f"schema: {schema}".splitlines(),
    ]


def difference(pinned: Descriptor | None, offered: Descriptor) -> str:
    lines = difflib.unified_diff(_lines(pinned), _lines(offered), "pinned", "offered", lineterm="")
    return "\n".join(lines) or "The descriptor is the pinned one, but it lacks a valid signature."


def signed_bytes(agent: str, descriptor: Descriptor) -> bytes:
    return canonical({"twogear": "tool", "agent": agent, **descriptor.model_dump(mode="json")})
