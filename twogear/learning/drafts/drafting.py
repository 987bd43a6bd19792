"""Drafting playbooks from jobs that made the same calls."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from twogear.agentfile import playbooks
from twogear.engine.errors import ConfigError
from twogear.engine.spec.agent import AgentSpec
from twogear.engine.spec.catalog import Definition
from twogear.engine.spec.playbook import Playbook
from twogear.engine.templates import as_text
from twogear.learning.drafts.sources import Binding, Way, bindings_of, dotted, is_literal
from twogear.learning.drafts.traces import Trace
from twogear.schemas.insights import Draft, Evidence

_JOB_IDS = 20
_SHORTEST_QUOTED_VALUE = 3
_RESERVED = {"inputs", "context", "item", "result"}
_STATE_WORD = re.compile(r"[a-z_]{2,20}")


def drafts(groups: Iterable[list[Trace]], definition: Definition, min_jobs: int) -> list[Draft]:
    """Each group is the jobs of one shape. The draft with the most evidence comes first."""
    found: list[Draft] = []
    taken = set(definition.tools)
    for traces in sorted(groups, key=len, reverse=True):
        if len(traces) >= min_jobs and all(call.tool in definition.tools for call in traces[0].calls):
            draft = _Drafter(traces, definition).draft(taken)
            if draft and draft.evidence.jobs >= min_jobs and _loads(draft, definition):
                found.append(draft)
    return sorted(found, key=lambda draft: -draft.evidence.jobs)


def _loads(draft: Draft, definition: Definition) -> bool:
    """A tool may have changed since those jobs called it."""
    rules = {name: tool.rules for name, tool in definition.tools.items()}
    books = {draft.name: Playbook.model_validate(draft.playbook)}
    try:
        playbooks.check(AgentSpec(name=definition.name, tools=rules, playbooks=books), definition.tools)
    except ConfigError:
        return False
    return True


def _new_name(wanted: str, taken: set[str]) -> str:
    plain = re.sub(r"^(?=\d)|[^A-Za-z0-9]", "_", wanted)[:56]
    name = next(
        name for n in range(1, len(taken) + 2) if (name := f"{plain}_{n}" if n > 1 else plain) not in taken
    )
    taken.add(name)
    return name


class _Drafter:
    def __init__(self, traces: list[Trace], definition: Definition) -> None:
        self._all, self._traces, self._definition = traces, traces, definition
        self._calls, taken = traces[0].calls, set(_RESERVED)
        self._ids = [_new_name(call.tool, taken) for call in self._calls]
        self._inputs: dict[str, str] = {}
        """Their names, by pattern."""
        self._notes: list[str] = []

    def draft(self, taken: set[str]) -> Draft | None:
        steps: list[dict[str, Any]] = []
        for position, call in enumerate(self._calls):
            args = {}
            for name in call.args:
                if (binding := self._bind(position, name)) is None:
                    return None
                args[name] = self._written(binding, call.tool, name)
            steps.append({"id": self._ids[position], "tool": call.tool} | ({"args": args} if args else {}))
        for position, step in enumerate(steps):
            if expectation := self._expectation(position):
                step["expect"] = expectation
        tools = [call.tool for call in self._calls]
        last = next((call.tool for call in reversed(self._calls) if call.writes), tools[-1])
        name = _new_name(f"{tools[0]}_then_{last if last != tools[0] else tools[-1]}", taken)
        playbook: dict[str, Any] = {"description": ", then ".join(tools).replace("_", " ").capitalize()}
        if self._inputs:
            playbook["inputs"] = {named: {"pattern": pattern} for pattern, named in self._inputs.items()}
        playbook["steps"] = steps
        if reply := self._reply():
            playbook["reply"] = reply
        else:
            self._notes.append("The final answers had no wording in common. Write a `reply`.")
        if any(call.writes for call in self._calls):
            self._notes.append(
                "These jobs show only the case in which the write was made. `expect` holds what was the same "
                "in all of them; add any limit or condition that was applied besides."
            )
        self._notes.append("The example rows are these jobs' requests, and nobody has reviewed them.")
        traces = self._traces
        return Draft(
            name=name,
            playbook=playbook,
            examples=[{"text": goal, "tool": name} for goal in dict.fromkeys(trace.goal for trace in traces)],
            evidence=Evidence(
                jobs=len(traces),
                job_ids=[trace.job for trace in traces[-_JOB_IDS:]],
                unexplained=len(self._all) - len(traces),
                llm_calls=sum(trace.llm_calls for trace in traces),
                cost_usd=round(sum(trace.cost_usd for trace in traces), 9),
            ),
            notes=self._notes,
        )

    def _bind(self, position: int, name: str) -> Binding | None:
        """The binding that explains most jobs. Those that it does not explain stop being evidence."""
        each = [bindings_of(name, trace, position, self._ids, self._definition) for trace in self._traces]
        support = Counter(binding for bindings in each for binding in bindings)
        best = min(support, key=lambda binding: (-support[binding], binding), default=None)
        if best is None or support[best] * 2 <= len(self._all):
            return None
        self._traces = [trace for trace, bindings in zip(self._traces, each, strict=True) if best in bindings]
        return best

    def _written(self, binding: Binding, tool: str, name: str) -> Any:
        reference = f"{{{{{binding.source}}}}}"
        match binding.way:
            case Way.INPUT:
                if binding.source not in self._inputs:
                    self._inputs[binding.source] = _new_name(name, set(self._inputs.values()))
                return f"{{{{inputs.{self._inputs[binding.source]}}}}}"
            case Way.PICK:
                self._notes.append(
                    f"{tool}'s `{name}` came from a list, so System 1 picks it. Add a `describe` with what "
                    "users call each element."
                )
                return {"pick": reference} | ({"value": binding.field} if binding.field else {})
            case Way.GENERATED:
                self._notes.append(f"{tool}'s `{name}` was written anew each time. That takes one LLM call.")
                return {"generate": f"Write the `{name}` for a call to {tool}."}
            case Way.FLAG | Way.CONSTANT:
                self._notes.append(f"{tool}'s `{name}` is a constant, since nothing else explains it.")
                return json.loads(binding.source)
            case Way.RESULT:
                self._notes.append(f"{reference} is not among its tool's `trusted` fields.")
        return reference

    def _expectation(self, position: int) -> str:
        """Before a write, the flags and states that never varied. Whoever decided may have relied on them."""
        if not any(call.writes for call in self._calls[position + 1 :]):
            return ""
        results = [trace.calls[position].fields for trace in self._traces]
        return " && ".join(
            f"result.{path[0]} == {as_text(value) if isinstance(value, bool) else repr(value)}"
            for path, value in results[0].items()
            if len(path) == 1
            and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(path[0]))
            and (isinstance(value, bool) or (isinstance(value, str) and _STATE_WORD.fullmatch(value)))
            and all(fields.get(path) == value for fields in results)
        )

    def _reply(self) -> str | None:
        templates = Counter(self._template(trace) for trace in self._traces if is_literal(trace.answer))
        template, count = next(iter(templates.most_common(1)), ("", 0))
        return template if count * 2 > len(self._traces) else None

    def _template(self, trace: Trace) -> str:
        references = dict(reversed(list(self._quotable(trace))))
        if not references:
            return trace.answer
        values = "|".join(map(re.escape, sorted(references, key=len, reverse=True)))
        return re.sub(
            rf"(?<![\w-])(?:{values})(?![\w-])", lambda found: f"{{{{{references[found[0]]}}}}}", trace.answer
        )

    def _quotable(self, trace: Trace) -> Iterator[tuple[str, str]]:
        """Each value's text and its reference. A later result comes first: it says how things ended."""
        sources = [*reversed([*zip(self._ids, (call.fields for call in trace.calls), strict=True)])]
        for root, fields in [*sources, ("context", trace.context)]:
            for path, value in fields.items():
                listed = any(isinstance(key, int) for key in path)
                if not listed and len(text := as_text(value)) >= _SHORTEST_QUOTED_VALUE:
                    yield text, dotted(root, path)
        for pattern, name in self._inputs.items():
            yield re.findall(pattern, trace.goal)[0], f"inputs.{name}"
