"""The steps of a job that need nothing from outside: playbooks, verdicts and requests for approval."""

from twogear.engine.job import inbox, interpreter, machine
from twogear.engine.job.gate import Terms, judge_call
from twogear.engine.job.transitions import JobChange


def take(job: JobChange, terms: Terms) -> bool:
    """Take one such step. False if none is due."""
    machine.settle(job)
    if machine.due(job.state, job.now) != "gate":
        return False
    call = job.state.calls[0]
    if call.phase == "playing":
        interpreter.advance(job, terms.definition, terms.policy.version)
    elif call.phase == "asking":
        inbox.ask_for_approval(job, call, terms.definition.tools[call.exchange.tool])
    else:
        judge_call(job, terms)
    return True
