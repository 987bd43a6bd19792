"""An agent: its tools, examples, policy and budget, from a file or from Python."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel

from twogear.agentfile import allowlist, in_python, playbooks, sections
from twogear.agentfile.document import Document
from twogear.agentfile.finding import find_agent_file
from twogear.agentfile.secrets import conceal
from twogear.agentfile.validation import conform, validate
from twogear.engine.spec.agent import AgentSpec, PolicySpec, ToolRules
from twogear.engine.spec.catalog import Definition, Tool
from twogear.system1.data.examples import Example, read_examples
from twogear.textfiles import check_python_encoding
from twogear.tools.python.declaration import PythonTool, load_tools
from twogear.tools.secrets import Secrets
from twogear.tools.workspace import described as workspace_tools

if TYPE_CHECKING:
    from twogear.tools.toolbox import Offer

StrPath = str | os.PathLike[str]
Section = Mapping[str, Any]


class Agent:
    """An agent, checked as far as it can be without starting its MCP servers.

    The arguments are the keys of the agent file. `tools` may also be a list of functions, each of which
    is thereby allowed, and of mappings like the file's. `system1["examples"]` may also be a list of rows.
    Paths are relative to `folder`. Any mistake raises a `ConfigError` that names its cause and remedy.
    """

    spec: AgentSpec
    """With absolute paths, the policy read, and each tool's rules merged with its decorator's."""
    secrets: Secrets
    """The credentials that `spec` has placeholders for."""
    folder: Path
    source: Path | None
    """The file that `load` read."""
    functions: list[PythonTool]
    """The Python tools that are allowed, the workspace's among them."""

    def __init__(
        self,
        name: str,
        *,
        instructions: str = "",
        tools: Section | Sequence[Callable[..., Any] | Section] | None = None,
        system1: Section | None = None,
        system2: Section | None = None,
        mcp: Section | None = None,
        python: Sequence[StrPath] = (),
        workspace: bool = False,
        harnesses: Section | None = None,
        playbooks: Section | None = None,
        output: Section | type[BaseModel] | None = None,
        schedules: Section | None = None,
        policy: Section | StrPath | None = None,
        budget: Section | None = None,
        webhook: Section | None = None,
        retention: str | float | None = None,
        folder: StrPath = ".",
    ) -> None:
        document = in_python.document_of(
            {
                "name": name,
                "instructions": instructions,
                "tools": tools,
                "system1": system1,
                "system2": system2,
                "mcp": mcp,
                "python": python,
                "workspace": workspace,
                "harnesses": harnesses,
                "playbooks": playbooks,
                "output": output.model_json_schema() if isinstance(output, type) else output,
                "schedules": schedules,
                "policy": policy,
                "budget": budget,
                "webhook": webhook,
                "retention": retention,
            }
        )
        self.source = None
        self._build(
            document,
            in_python.base_folder() / Path(folder).expanduser(),
            in_python.take_functions(document),
            in_python.take_example_rows(document),
        )

    @classmethod
    def load(cls, path: StrPath = ".") -> Self:
        """Read an agent file, a folder that holds agent.yaml, or a Python file that defines one agent."""
        file = find_agent_file(Path(path))
        if file.suffix == ".py":
            agent = in_python.only_instance(file, cls)
        else:
            agent = cls.__new__(cls)
            agent._build(sections.read_mapping(file), file.parent, [], None)
        agent.source = file.parent.resolve() / file.name
        return agent

    @property
    def name(self) -> str:
        return self.spec.name

    def examples(self) -> list[Example]:
        return list(self._examples)

    def define(self, offered: Sequence["Offer"]) -> Definition:
        """What a job pins: the allowlist, joined with what the functions and servers offer."""
        tools = self._join([(offer.descriptor, offer.server) for offer in offered], partial=False)
        routable = {name: playbooks.as_tool(name, self.spec.playbooks, tools) for name in self.spec.playbooks}
        return Definition(
            name=self.name,
            instructions=self.spec.instructions,
            tools=tools | routable,
            playbooks=self.spec.playbooks,
            budget=self.spec.budget,
            has_planner=self.spec.system2 is not None,
            workspace=self.spec.workspace,
            output=self.spec.output,
        )

    def __repr__(self) -> str:
        return f"Agent({self.name!r}, tools={list(self.spec.tools)})"

    def _build(
        self, document: Document, folder: Path, given: list[PythonTool], rows: list[Any] | None
    ) -> None:
        self._document, self.folder = document, folder.resolve()
        spec = sections.spec_in(document, self.folder)
        for path in spec.python:
            check_python_encoding(Path(path))
        declared = _distinct([*given, *(tool for path in spec.python for tool in load_tools(Path(path)))])
        built_in = workspace_tools() if spec.workspace else []
        declared += built_in
        by_name = {function.descriptor.name: function for function in declared}
        listed = spec.tools if "tools" in document.data else dict.fromkeys(by_name, ToolRules())
        listed = listed | {
            name: ToolRules() for each in built_in if (name := each.descriptor.name) not in listed
        }
        allowed = {name: _merged(document, by_name.get(name), rules) for name, rules in listed.items()}
        with document.locating():
            allowed |= sections.harness_rules(spec)
        self.spec, self.secrets = conceal(document, spec.model_copy(update={"tools": allowed}))
        self.functions = [function for function in declared if function.descriptor.name in allowed]
        self._unlisted = [name for name in by_name if name not in allowed]
        with document.locating():
            allowlist.check_rules(allowed)
        self._join([(function.descriptor, None) for function in self.functions], partial=bool(spec.mcp))
        routable = [*allowed, *spec.playbooks]
        if spec.system1.examples is not None:
            self._examples = read_examples(
                Path(spec.system1.examples),
                routable,
                columns=spec.system1.columns,
                encoding=spec.system1.encoding,
            )
        else:
            self._examples = in_python.examples_from(document, rows or [], routable)

    def _join(self, offered: allowlist.Offered, *, partial: bool) -> dict[str, Tool]:
        remote = [(sections.harness_descriptor(self.spec, name), None) for name in self.spec.harnesses]
        with self._document.locating():
            tools = allowlist.join(self.spec, [*offered, *remote], unlisted=self._unlisted, partial=partial)
            playbooks.check(self.spec, tools)
            allowlist.check_agent(self.spec)
            return tools


def _distinct(tools: list[PythonTool]) -> list[PythonTool]:
    """One function is one tool, however many modules import it."""
    return list({(tool.descriptor.name, id(tool.function)): tool for tool in tools}.values())


def _merged(document: Document, function: PythonTool | None, listed: ToolRules) -> ToolRules:
    if function is None:
        return listed
    path = ("tools", function.descriptor.name)
    overrides = listed.model_dump(exclude_unset=True)
    kept = {key: value for key, value in function.rules.items() if key not in overrides}
    return validate(
        document, ToolRules, conform(document, ToolRules, in_python.plain(kept), path) | overrides, path
    )


def read_policy(path: StrPath) -> PolicySpec:
    """A policy file's policy, or an agent's. No tool is imported, unless the agent is a Python file."""
    file = find_agent_file(Path(path))
    if file.suffix == ".py":
        return Agent.load(file).spec.policy
    document = sections.read_mapping(file, "rules: []")
    if document.data.keys() & {"name", "policy"}:
        return sections.policy_in(document, file.parent.resolve())
    return sections.policy_from(document, document.data, ())


def read_agent_name(path: StrPath) -> str:
    """An agent's name. No tool is imported, unless the agent is a Python file."""
    file = find_agent_file(Path(path))
    return Agent.load(file).name if file.suffix == ".py" else sections.name_in(sections.read_mapping(file))
