"""Running a playbook: what its next step is, until it ends or is handed over.

A playbook has no authority of its own. It proposes calls, and each passes the gate like any other.
"""

from dataclasses import replace
from typing import Any

from twogear.engine.arguments import filling
from twogear.engine.job import decisions, machine
from twogear.engine.job.records import LoopBegun, PlaybookEnded, ProposedCall, StepSkipped, ValueNeeded
from twogear.engine.job.state import Ending, Frame, JobState
from twogear.engine.job.transitions import JobChange
from twogear.engine.policy.origins import least_trusted
from twogear.engine.policy.rules import ConditionError, compiled
from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Definition, Tool
from twogear.engine.spec.fields import Pattern
from twogear.engine.spec.playbook import Generate, Pick, Playbook, Step, form_of
from twogear.engine.templates import MissingValue, as_text, excerpt, look_up, references, render
from twogear.schemas.system1 import Origin

MOST_CANDIDATES = 200
_DESCRIPTION_CHARACTERS = 500


class _HandOver(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        self.reason, self.detail = reason, detail


class _Waiting(Exception):
    """A value has been asked of System 1 or System 2."""


def advance(job: JobChange, definition: Definition, policy_version: str) -> None:
    """Add one record that moves the playbook on."""
    frame = job.state.frame
    assert frame is not None
    playbook = definition.playbooks[frame.name]
    try:
        if frame.trouble:
            raise _HandOver(*frame.trouble)
        _Interpreter(job, frame, playbook, definition, policy_version).play()
    except _Waiting:
        pass
    except _HandOver as trouble:
        _hand_over(job, frame, trouble.reason, trouble.detail)
    except MissingValue as missing:
        _hand_over(job, frame, "missing_value", f"{{{{{missing}}}}} has no value")
    except ConditionError as error:
        _hand_over(job, frame, "condition_error", f"a condition could not be judged: {error}")


def _told(frame: Frame, headline: str) -> str:
    done = "\n".join(frame.log) or "(none)"
    return excerpt(f"{headline}\nIts calls so far, which must not be repeated:\n{done}")


def _hand_over(job: JobChange, frame: Frame, reason: str, detail: str) -> None:
    told = _told(frame, f"The playbook {frame.name} stopped early: {detail}")
    job.add(
        PlaybookEnded(
            playbook=frame.name, position=frame.position, outcome="handed_over", reason=reason, told=told
        )
    )


class _Interpreter:
    def __init__(
        self, job: JobChange, frame: Frame, playbook: Playbook, definition: Definition, policy_version: str
    ) -> None:
        self._job, self._state, self._frame = job, job.state, frame
        self._playbook, self._definition, self._policy_version = playbook, definition, policy_version
        # Inputs that the file binds to the context are not the proposer's to choose.
        self._fixed = {
            name: bound for name, bound in playbook.inputs.items() if not isinstance(bound, Pattern)
        }
        inputs = frame.inputs | render(self._fixed, {"context": self._state.context})
        results = {step.id: frame.results.get(index) for index, step in enumerate(playbook.steps) if step.id}
        self._scope: dict[str, Any] = {"inputs": inputs, "context": self._state.context, **results}

    def play(self) -> None:
        frame, steps = self._frame, self._playbook.steps
        position, result = frame.unexamined or (None, None)
        expect = None if position is None else steps[position].expect
        if expect and not self._holds(expect, result=result):
            raise _HandOver("unexpected_result", f"a result is not as expected (`{expect}`).")
        if frame.position == len(steps):
            self._finish()
            return
        step = steps[frame.position]
        if step.for_each is not None:
            if frame.items is None:
                items = self._list(step.for_each, step.max_items)
                self._job.add(LoopBegun(playbook=frame.name, position=frame.position, items=items))
                return
            self._scope["item"] = frame.items[frame.iteration]
        if step.condition is not None and not self._holds(step.condition):
            self._job.add(StepSkipped(playbook=frame.name, position=frame.position))
        elif step.ask:
            options = [[texts] if isinstance(texts, str) else texts for texts in step.ask.options.values()]
            names: list[Any] = list(step.ask.options)
            values = [name == "true" for name in names] if set(names) == {"true", "false"} else names
            need = ValueNeeded(playbook=frame.name, position=frame.position, kind="ask", argument=None)
            self._request(replace(need, question=step.ask.question, options=options, values=values))
        else:
            self._propose(step)

    def _holds(self, source: str, **more: Any) -> bool:
        values = self._scope | more
        return compiled(source, tuple(values)).holds(values)

    def _list(self, source: str, most: int) -> list[Any]:
        if references(source):
            found = render(source, self._scope)
        else:
            found = compiled(source, tuple(self._scope), "LIST").value(self._scope)
        if not isinstance(found, list):
            raise _HandOver("unexpected_result", f"`{source}` is not a list.")
        if len(found) > most:
            raise _HandOver("too_many_items", f"`{source}` has {len(found)} items, and the limit is {most}.")
        return found

    def _request(self, need: ValueNeeded) -> _Waiting:
        if reason := self._state.usage.exceeded(self._state.budget, steps=1):
            machine.end(self._job, Ending("stopped", reason))
        else:
            self._job.add(need)
        return _Waiting()

    def _propose(self, step: Step) -> None:
        tool = self._definition.tools[step.tool or ""]
        args: dict[str, Any] = {}
        origin: dict[str, Origin] = {}
        # What costs nothing comes first, so that no model is asked about a call that cannot be made.
        for name, part in sorted(
            step.args.items(), key=lambda pair: isinstance(form_of(pair[1]), Pick | Generate)
        ):
            form = form_of(part)
            if form is None:
                args[name], origin[name] = render(part, self._scope), self._origin(part)
            elif isinstance(form, Pattern):
                span = _span(self._state, tool, name, form)
                args |= span
                origin |= dict.fromkeys(span, "user")
            elif name not in self._frame.supplied:
                raise self._ask_for(name, form)
            else:
                args[name] = self._frame.supplied[name]
                origin[name] = "generated" if isinstance(form, Generate) else self._traced(args[name])
        state, frame = self._state, self._frame
        job_step = replace(
            decisions.draft(state, "code", self._policy_version),
            output="step",
            playbook=frame.name,
            position=frame.position,
            tool=tool.name,
            input_hash=state.salted([frame.name, args]),
            calls=[ProposedCall(id=state.next_id("call"), tool=tool.name, args=args, origin=origin)],
        )
        self._job.add(job_step)

    def _ask_for(self, name: str, form: Pick | Generate) -> _Waiting:
        need = ValueNeeded(
            playbook=self._frame.name, position=self._frame.position, kind="pick", argument=name
        )
        if isinstance(form, Generate):
            if not self._state.has_planner:
                raise _HandOver("needs_writing", f"{name} has to be written, and no LLM is configured.")
            prompt = excerpt(as_text(render(form.generate, self._scope)))
            return self._request(replace(need, kind="generate", prompt=prompt))
        candidates = self._list(form.pick, MOST_CANDIDATES)
        if not candidates:
            raise _HandOver("no_candidates", f"there is nothing to choose {name} from.")
        values = [
            look_up(form.value or "id", each) if isinstance(each, dict) else each for each in candidates
        ]
        texts = [
            as_text(render(form.describe, {"item": each})) if form.describe else _described(each)
            for each in candidates
        ]
        options = [[text[:_DESCRIPTION_CHARACTERS]] for text in texts]
        return self._request(replace(need, options=options, values=values))

    def _traced(self, value: Any) -> Origin:
        """For an element of a list. Whatever else it is, it came from a tool, not from a model."""
        origin = self._state.provenance.origin_of(value)
        return origin if origin in ("context", "trusted") else "untrusted"

    def _origin(self, template: Any) -> Origin:
        return least_trusted(["context", *map(self._origin_of_reference, references(template))])

    def _origin_of_reference(self, reference: str) -> Origin:
        root, *path = reference.split(".")
        if root == "context" or (root == "inputs" and path and path[0] in self._fixed):
            return "context"
        if root == "inputs":
            return least_trusted(
                ["context", *(self._frame.origin[name] for name in path[:1] or self._frame.origin)]
            )
        if root == "item":
            return self._traced(look_up(reference, self._scope))
        step = next(step for step in self._playbook.steps if step.id == root)
        if step.tool is None:
            return "user"  # An option from the file, but the user's words chose it.
        field = [key for key in path if not key.isdecimal()]
        trusted = (listed.split(".") for listed in self._definition.tools[step.tool].rules.trusted)
        return (
            "trusted"
            if any(listed in (field[: len(listed)], path[: len(listed)]) for listed in trusted)
            else "untrusted"
        )

    def _finish(self) -> None:
        verify, frame = self._playbook.verify, self._frame
        if verify is not None and not self._holds(verify):
            raise _HandOver("postcondition_failed", f"its postcondition does not hold (`{verify}`).")
        reply = as_text(render(self._playbook.reply or f"{frame.name} is done.", self._scope))
        told = _told(frame, f"The playbook {frame.name} is done: {reply}")
        done = PlaybookEnded(playbook=frame.name, position=frame.position, outcome="done", told=told)
        self._job.add(replace(done, verified=verify is not None, reply=reply))


def _described(candidate: Any) -> str:
    return (
        ", ".join(as_text(part) for part in candidate.values())
        if isinstance(candidate, dict)
        else as_text(candidate)
    )


def _span(state: JobState, tool: Tool, name: str, pattern: Pattern) -> dict[str, Any]:
    """One argument from the user's text, or none if it is optional and not there."""
    narrowed = Tool(
        descriptor=tool.descriptor.only(name), rules=ToolRules(effect="read", args={name: pattern})
    )
    bound = filling.bind(narrowed, state.goal, state.context)
    if bound.issues:
        raise _HandOver(bound.issues[0].code, f"the request does not give one clear value for {name}.")
    return bound.values
