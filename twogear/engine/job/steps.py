"""The steps of a job that need nothing from outside: playbooks, verdicts, requests for approval and undoing."""

from twogear.engine.job import decisions, effects, inbox, interpreter, machine
from twogear.engine.job.gate import Terms, judge_call
from twogear.engine.job.records import UndoBegun
from twogear.engine.job.state import Call
from twogear.engine.job.transitions import JobChange


def take(job: JobChange, terms: Terms) -> bool:
    """Take one such step. False if none is due."""
    machine.settle(job)
    if job.pause or machine.due(job.state, job.now) != "gate":
        return False
    if machine.undo_is_next(job.state):
        _undo(job, terms)
        return True
    call = job.state.calls[0]
    if call.phase != "asking" and interpreter.advance(job, terms.definition, terms.policy.version):
        return True
    if _preview(job, call, terms):
        return True
    if call.phase == "asking":
        inbox.ask_for_approval(job, call, terms.definition.tools[call.exchange.tool])
    else:
        judge_call(job, terms)
    return True


def _preview(job: JobChange, call: Call, terms: Terms) -> bool:
    """Read what the summary needs: before asking, and again after the answer, to see that it still holds."""
    if not call.sent_for_approval or call.doubt:
        return False
    read = inbox.preview_of(job.state, call, terms.definition.tools[call.exchange.tool], call.exchange.args)
    if read is None or call.previewed == inbox.fingerprint(read):
        return False
    decisions.add_call_for(job, "preview", call.id, read, terms.policy.version)
    return True


def _undo(job: JobChange, terms: Terms) -> None:
    """Newest first. One that fails does not stop the others."""
    state, call = job.state, job.state.call
    assert state.ending is not None
    if call and call.doubt:
        effects.give_up(job, terms.definition.tools[call.exchange.tool])
    elif state.set_aside is None:
        machine.abandon_request(job)
        job.add(UndoBegun())
    else:
        for step, write in reversed(state.sent.items()):
            if write.undo and not (write.undoes or write.undone or write.undo_failure):
                decisions.add_call_for(job, "undo", step, write.undo, terms.policy.version)
                return
        machine.end(job, state.ending)
