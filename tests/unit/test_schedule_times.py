from datetime import UTC, datetime

import pytest
from pydantic import ValidationError

from twogear.engine.spec.schedules import Schedule
from twogear.worker.calendars import cron_time


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"cron": "0 25 * * *"}, "bad hour"),
        ({"cron": "nightly"}, "wrong number of fields"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "*/0 * * * *"}, "bad minute"),
        ({"timezone": "Oslo"}, "not a time zone"),
        ({"timezone": "Europe"}, "not a time zone"),
        ({"playbook": "pay_all"}, "exactly one"),
        ({"goal": " "}, "exactly one"),
        ({"inputs": {"a": 1}}, "are for a playbook"),
    ],
)
def test_a_wrong_schedule_is_refused_with_its_cause(fields, cause):
    with pytest.raises(ValidationError, match=cause):
        Schedule(**{"cron": "@daily", "goal": "Pay"} | fields)


def test_a_tick_that_a_person_triggers_is_kept():
    now = datetime(2030, 5, 5, 10, 17, 3, tzinfo=UTC)

    assert cron_time(Schedule(cron="@daily", goal="Pay"), now) == now
