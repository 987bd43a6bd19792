"""Running a playbook: what its next step is, until it ends or is handed over.

A playbook has no authority of its own. It proposes calls, and each passes the gate like any other.
"""

import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any

from twogear.engine.arguments import filling
from twogear.engine.arguments.validation import argument_fault, normalize
from twogear.engine.canonical import digest
from twogear.engine.job import decisions, machine, waits
from twogear.engine.job.records import (
    ChildrenBegun,
    ChildrenEnded,
    ChildStarted,
    LoopBegun,
    PlaybookEnded,
    ProposedCall,
    StepSkipped,
    ValueNeeded,
    WaitBegun,
)
from twogear.engine.job.state import Child, Children, Ending, Expectation, Frame, JobState
from twogear.engine.job.transitions import JobChange
from twogear.engine.limits import MAX_CHILDREN, MAX_NAME_CHARACTERS
from twogear.engine.paths import MissingValue, ThroughNull, look_up
from twogear.engine.policy.origins import least_trusted
from twogear.engine.policy.rules import ConditionError, compiled
from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Definition, Tool
from twogear.engine.spec.fields import Pattern
from twogear.engine.spec.playbook import Generate, Pick, Playbook, Step, WaitFor, form_of
from twogear.engine.templates import as_text, excerpt, references, render
from twogear.schemas.system1 import Origin

MOST_CANDIDATES = 200
_DESCRIPTION_CHARACTERS = 500


class _HandOver(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        self.reason, self.detail = reason, detail


class _Waiting(Exception):
    """A value has been asked of System 1 or System 2."""


def advance(job: JobChange, definition: Definition, policy_version: str) -> bool:
    """Add one record that moves the playbook on. False if it has nothing to do before the next call is judged."""
    frame, call, before = job.state.frame, job.state.calls[0], len(job.new_records)
    if frame is None or call.purpose or call.doubt:
        return False
    try:
        if frame.trouble:
            raise _HandOver(*frame.trouble)
        if call.phase == "playing" or frame.reread or frame.stale:
            _Interpreter(job, frame, definition.playbooks[frame.name], definition, policy_version).play()
    except _Waiting:
        pass
    except (_HandOver, MissingValue, ConditionError) as trouble:
        _hand_over(job, frame, *_cause(trouble))
    return len(job.new_records) > before


def _cause(trouble: _HandOver | MissingValue | ConditionError) -> tuple[str, str]:
    if isinstance(trouble, MissingValue):
        return "missing_value", f"{{{{{trouble}}}}} has no value"
    if isinstance(trouble, ConditionError):
        return "condition_error", f"a condition could not be judged: {trouble}"
    return trouble.reason, trouble.detail


def _told(frame: Frame, headline: str) -> str:
    done = "\n".join(frame.log) or "(none)"
    return excerpt(f"{headline}\nIts calls so far, which must not be repeated:\n{done}")


def _hand_over(job: JobChange, frame: Frame, reason: str, detail: str) -> None:
    told = _told(frame, f"The playbook {frame.name} stopped early: {detail}")
    record = PlaybookEnded(
        playbook=frame.name, position=frame.position, outcome="handed_over", reason=reason, told=told
    )
    # An outside agent is its own planner, and reads how the job ended.
    fails = frame.undoes or any(turn.source == "external" for turn in job.state.turns)
    job.add(
        replace(
            record,
            outcome="failed",
            told=f"The playbook {frame.name} failed: {detail}" if frame.undoes else told,
        )
        if fails
        else record
    )


class _Interpreter:
    def __init__(
        self, job: JobChange, frame: Frame, playbook: Playbook, definition: Definition, policy_version: str
    ) -> None:
        self._job, self._state, self._frame = job, job.state, frame
        self._playbook, self._definition, self._policy_version = playbook, definition, policy_version
        self._fixed = playbook.fixed
        defaults = {
            name: schema["default"] for name, schema in playbook.schemas.items() if "default" in schema
        }
        inputs = defaults | frame.inputs | render(self._fixed, {"context": self._state.context})
        results = {step.id: frame.results.get(index) for index, step in enumerate(playbook.steps) if step.id}
        self._scope: dict[str, Any] = {"inputs": inputs, "context": self._state.context, **results}

    def play(self) -> None:
        frame, steps = self._frame, self._playbook.steps
        if frame.unexamined:
            self._examine(*frame.unexamined)
        if frame.reread:
            read, result = frame.reread
            if not read.baseline or self._is_expected(read.position, *read.baseline):
                self._examine(read.position, result)
        if frame.position == len(steps) and not (frame.retried and frame.stale):
            self._finish()
            return
        if due := frame.stale or self._touched():
            decisions.add_call_for(self._job, "recheck", due[0], due[1].call, self._policy_version)
            return
        if self._state.phase != "playing":
            return
        step = steps[frame.position]
        if step.playbook:
            self._run_children(step, step.playbook)
            return
        if step.for_each is not None:
            if frame.items is None:
                items = self._list(step.for_each, step.most_items)
                self._job.add(LoopBegun(playbook=frame.name, position=frame.position, items=items))
                return
            self._scope["item"] = frame.items[frame.iteration]
        if step.condition is not None and not self._holds(step.condition):
            self._job.add(StepSkipped(playbook=frame.name, position=frame.position))
        elif step.wait is not None:
            self._wait(step.wait)
        elif step.ask:
            options = [[texts] if isinstance(texts, str) else texts for texts in step.ask.options.values()]
            names: list[Any] = list(step.ask.options)
            values = [name == "true" for name in names] if set(names) == {"true", "false"} else names
            need = ValueNeeded(playbook=frame.name, position=frame.position, kind="ask", argument=None)
            self._request(replace(need, question=step.ask.question, options=options, values=values))
        else:
            self._propose(step)

    def _is_expected(self, position: int, result: Any) -> bool:
        expect = self._playbook.steps[position].expect
        return expect is None or self._holds(expect, result=result)

    def _examine(self, position: int, result: Any) -> None:
        if not self._is_expected(position, result):
            raise _HandOver(
                "unexpected_result",
                f"a result is not as expected (`{self._playbook.steps[position].expect}`).",
            )

    def _touched(self) -> tuple[int, Expectation] | None:
        """A read that the playbook's own work may have changed, if a later write could depend on it."""
        tools, frame = self._definition.tools, self._frame
        ahead = self._playbook.steps[frame.position :]
        if not any(
            step.playbook or (step.tool and tools[step.tool].rules.effect != "read") for step in ahead
        ):
            return None
        return next((pair for pair in frame.expectations.items() if pair[1].touched), None)

    def _wait(self, wait: float | WaitFor) -> None:
        now, event = self._job.now, None
        if not isinstance(wait, WaitFor):
            until: float | None = now + wait
        else:
            event = wait.event and as_text(render(wait.event, self._scope))
            if event is not None and not 0 < len(event) <= MAX_NAME_CHARACTERS:
                why = f"an event's name has 1 to {MAX_NAME_CHARACTERS} characters, and {event[:50]!r} could never come."
                raise _HandOver("invalid_argument", why)
            try:
                until = (
                    waits.moment(render(wait.until, self._scope), now)
                    if wait.until
                    else wait.timeout and now + wait.timeout
                )
            except ValueError as error:
                raise _HandOver("invalid_argument", f"{error}.") from None
        self._job.add(
            WaitBegun(playbook=self._frame.name, position=self._frame.position, until=until, event=event)
        )

    def _run_children(self, step: Step, playbook: str) -> None:
        frame, children = self._frame, self._frame.children
        if children is None:
            calls = self._child_calls(step, playbook)
            self._job.add(
                ChildrenBegun(
                    playbook=frame.name, position=frame.position, parallel=step.parallel, calls=calls
                )
            )
        elif children.can_start_one:
            self._job.add(self._next_child(children))
        elif children.exhausted:
            machine.end(self._job, Ending("stopped", children.exhausted))
        elif step.on_error == "fail" and (
            bad := [each for each in children.started if not self._has_succeeded(each, playbook)]
        ):
            listed = ", ".join(f"{each.job} ({each.stop_reason or 'it gave no result'})" for each in bad[:20])
            raise _HandOver("child_failed", f"{len(bad)} of its child jobs did not complete: {listed}.")
        else:
            results = [
                {"job": each.job, "status": each.status, "result": each.result} for each in children.started
            ]
            result = results if step.for_each is not None else next(iter(results), None)
            self._job.add(ChildrenEnded(playbook=frame.name, position=frame.position, result=result))

    def _has_succeeded(self, child: Child, playbook: str) -> bool:
        """A child that was handed over may have ended with no more than an apology."""
        owes_result = self._definition.playbooks[playbook].result is not None
        return child.status == "completed" and not (
            owes_result and child.result is None and child.handed_over
        )

    def _child_calls(self, step: Step, playbook: str) -> list[ProposedCall]:
        """All are worked out first, so that a missing value stops the step before any child has begun.

        Under `on_error: continue` it is null instead, which the gate refuses for that child alone.
        """
        calls, usage = [], self._state.usage
        null_for = MissingValue if step.on_error == "continue" else None
        for item in [None] if step.for_each is None else self._list(step.for_each, step.most_items):
            if step.for_each is not None:
                self._scope["item"] = item
            if step.condition is None or self._holds(step.condition):
                args = normalize(render(step.inputs, self._scope, null_for=null_for))
                origin = {name: self._origin(part) for name, part in step.inputs.items()}
                calls.append(ProposedCall(id="call", tool=playbook, args=args, origin=origin))
        if usage.children + usage.elsewhere.children + len(calls) > MAX_CHILDREN:
            raise _HandOver(
                "too_many_items", f"a job and its descendants may have {MAX_CHILDREN:,} children in all."
            )
        return calls

    def _next_child(self, children: Children) -> ChildStarted:
        if children.to_retry:
            child = children.started[index := children.to_retry[0]]
            return ChildStarted(index=index, uid=child.uid, job=child.job, again=True)
        state, number = self._state, self._state.child_count + 1
        uid = uuid.UUID(digest([state.uid, "child", number])[:32])
        return ChildStarted(index=len(children.started), uid=str(uid), job=f"{state.id}.{number}")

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
                raise self._ask_for(tool, name, form)
            else:
                args[name] = self._frame.supplied[name]
                origin[name] = "generated" if isinstance(form, Generate) else self._traced(args[name])
        state, frame = self._state, self._frame
        record = replace(
            decisions.draft(state, "code", self._policy_version),
            output="step",
            playbook=frame.name,
            position=frame.position,
            tool=tool.name,
            expects=step.expect is not None,
            input_hash=state.salted([frame.name, args]),
            calls=[ProposedCall(id=state.next_id("call"), tool=tool.name, args=args, origin=origin)],
        )
        self._job.add(record)

    def _ask_for(self, tool: Tool, name: str, form: Pick | Generate) -> _Waiting:
        need = ValueNeeded(
            playbook=self._frame.name, position=self._frame.position, kind="pick", argument=name
        )
        if isinstance(form, Generate):
            if not self._state.has_planner:
                raise _HandOver("needs_writing", f"{name} has to be written, and no LLM is configured.")
            prompt = excerpt(as_text(render(form.generate, self._scope)))
            return self._request(replace(need, kind="generate", prompt=prompt, schema=_schema_of(tool, name)))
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
                [
                    "context",
                    *(self._frame.origin.get(name, "context") for name in path[:1] or self._frame.origin),
                ]
            )
        step = next((step for step in self._playbook.steps if step.id == root), None)
        if step is None or step.playbook:
            with suppress(MissingValue):  # The `or` filter may have passed it over.
                return self._traced(look_up(reference, self._scope))
            return "context"
        if step.wait is not None:
            return "context"  # An authenticated caller sent the event.
        if step.tool is None:
            return "user"  # An option from the file, but the user's words chose it.
        field = [key for key in path if not key.isdecimal()]
        trusted = (listed.split(".") for listed in self._definition.tools[step.tool].rules.trusted)
        return (
            "trusted"
            if any(_covers(listed, field) or _covers(listed, path) for listed in trusted)
            else "untrusted"
        )

    def _finish(self) -> None:
        verify, frame = self._playbook.verify, self._frame
        if verify is not None and not self._holds(verify):
            raise _HandOver("postcondition_failed", f"its postcondition does not hold (`{verify}`).")
        try:
            result = self._result()
            reply = as_text(render(self._playbook.reply or f"{frame.name} is done.", self._scope))
        except (_HandOver, MissingValue) as trouble:
            if not frame.undoes:
                raise
            # Every step went well. A fault in telling of it is no reason to take the work back.
            reason, detail = _cause(trouble)
            error = f"The playbook {frame.name} made all of its calls, but {detail.rstrip('.')}."
            machine.end(self._job, Ending("stopped", f"playbook_{reason}", error=error))
            return
        told = _told(
            frame,
            f"The playbook {frame.name} is done: {reply}" + ("" if result is None else f" {as_text(result)}"),
        )
        done = PlaybookEnded(playbook=frame.name, position=frame.position, outcome="done", told=told)
        self._job.add(replace(done, verified=verify is not None, reply=reply, result=result))

    def _result(self) -> Any:
        playbook, state = self._playbook, self._state
        if playbook.result is None:
            return self._frame.results.get(len(playbook.steps) - 1) if playbook.steps[-1].playbook else None
        result = render(playbook.result, self._scope, null_for=ThroughNull)
        ends = state.calls[0].ends_the_job
        schema = playbook.output or (state.output_schema(self._definition) if ends else None)
        # What a skipped step would have given is as good as left out.
        given = (
            {key: part for key, part in result.items() if part is not None}
            if isinstance(result, dict)
            else result
        )
        if schema and argument_fault(given, schema) and (fault := argument_fault(result, schema)):
            raise _HandOver("invalid_result", f"its result does not fit the `output` schema ({fault}).")
        return result


def _covers(listed: list[str], path: list[str]) -> bool:
    return len(listed) <= len(path) and all(
        key in ("*", other) for key, other in zip(listed, path, strict=False)
    )


def _schema_of(tool: Tool, name: str) -> dict[str, Any]:
    schema = tool.descriptor.only(name).input_schema
    own = schema["properties"][name]
    return {key: schema[key] for key in ("$defs", "definitions") if key in schema} | (
        own if isinstance(own, dict) else {}
    )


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
