"""No order of events runs a blocked or unapproved call, repeats a write, loses an answer or overspends."""

import copy
from collections import Counter

import pytest

from tests.support.job_model import Model
from twogear.engine.canonical import dumps, loads
from twogear.engine.job.encoding import Unreadable, decode, encode
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import TRANSITIONS, IllegalRecord, apply

# The runs must go where the promises are at stake.
REACHED = (
    *("pay", "wire", "send", "note", "again", "late", "check beside an item", "paid after a wait", "undone"),
    *("budget_steps", "budget_cost", "budget_tokens", "cancelled", "playbook_unexpected_result"),
    *("LateResult", "Retried", "ChildrenEnded", "WaitEnded", "Steered", "unsent after all"),
)


def test_no_order_of_events_breaks_a_promise():
    seen = Counter()
    for seed in range(800):
        model = Model(seed, seen)
        try:
            model.run()
            model.check_whole_run()
        except Exception as failure:
            failure.add_note(
                "\n".join(
                    [
                        f"seed {seed}:",
                        *(f"{each.KIND} {encode(each)}" for each in model.job.new_records[-25:]),
                    ]
                )
            )
            raise

    assert [what for what in REACHED if seen[what] < 5] == []


def comparable(state):
    return vars(state) | {"provenance": None}


def test_the_stored_records_alone_rebuild_the_state_and_an_illegal_one_changes_nothing():
    refused, samples = Counter(), {}
    for seed in range(60):
        model, rebuilt = Model(seed, Counter()), JobState("t", "uid")
        model.run()
        for record, at in zip(model.job.new_records, model.times, strict=True):
            stored = samples[record.KIND] = decode(record.KIND, *loads(dumps(encode(record))))
            assert stored == record
            apply(rebuilt, stored, at)
        assert comparable(rebuilt) == comparable(model.state)

        before = copy.deepcopy(comparable(rebuilt))
        for record in samples.values():
            if rebuilt.phase not in TRANSITIONS[type(record)][1]:
                with pytest.raises(IllegalRecord):
                    apply(rebuilt, record, 0)
                refused[record.KIND] += 1
        assert comparable(rebuilt) == before

    assert min(refused[kind] for kind in ("started", "claimed", "verdict", "answered", "ended")) > 0


@pytest.mark.parametrize(
    ("kind", "data"), [("teleported", {}), ("held", {"reason": "x", "unless": 1}), ("held", {})]
)
def test_a_record_from_a_newer_release_is_not_half_understood(kind, data):
    with pytest.raises(Unreadable):
        decode(kind, data, {})
