"""The rules of learning from traffic: what certifies a model, what withdraws it, and when the next is due.

All of it is pure. Workers apply it to what Postgres holds, and the stream benchmark to a list.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from twogear.engine.rollout import Assurance, Draw
from twogear.system1.heads.threshold import (
    ASSURANCE,
    Against,
    Certificate,
    Trial,
    calls_needed,
    certify,
    is_shown,
)

WARM_UP_ROWS = 500
FIRST_TRAINING_ROWS = 100
MOST_TRAINING_ROWS = 10_000

_TRAINING_GROWTH = 0.05
_TEST_GROWTH = 1.5
_LARGEST_TEST = 5000
_FIRST_TESTS_SHARE = 0.9
_RISES, _FALL = (1.5, 3.5, 20.0), 0.2
"""The errors that are watched for, as multiples of the bound's odds: at 5%, they are 7, 16, 51 and 1%."""
_TOOL_ALARM, _OVERALL_ALARM = math.log(500), math.log(10_000)
"""A false alarm costs one tool for a while, or else the whole certificate."""
_SUSPICION, _PROBATION = 1.2, 4.5
_CLEARED = math.log(20)
_CLEARLY_WORSE = 0.04
_CHEAP_SHARE, _ROWS_TO_KNOW_SHARE = 0.2, 20


@dataclass(frozen=True)
class Scored:
    """A model's answer to a labelled decision that it was not trained on."""

    number: int
    draw: Draw | None
    """None: a person chose to label it."""
    call: Trial | None
    """What it would call under a certificate. None: nothing."""
    familiar: bool = False
    """Whether it would make that call with no certificate."""
    by_planner: bool = True
    first: bool = True
    """Whether this is its job's first decision."""

    def taken(self, certificate: Certificate | None) -> Trial | None:
        return self.call if self.familiar else self.covered(certificate)

    def covered(self, certificate: Certificate | None) -> Trial | None:
        call = self.call
        if call is None or certificate is None:
            return None
        covers = certificate.covers(
            call.tool, call.confidence, inferred=call.inferred, follow_up=call.follow_up
        )
        return call if covers else None


def certificate_of(assurance: Assurance) -> Certificate | None:
    return Certificate.from_facts(assurance.certificate) if assurance.certificate else None


def taken(scored: Iterable[Scored], assurance: Assurance) -> dict[int, Trial]:
    """By number, the calls that the model makes under this assurance."""
    certificate = certificate_of(assurance)
    calls = ((each.number, each.taken(certificate)) for each in scored)
    return {number: call for number, call in calls if call and call.tool not in assurance.withdrawn}


def sample_of(scored: Iterable[Scored], start: int, end: float = math.inf) -> list[Scored]:
    return [each for each in scored if each.draw == "random" and start < each.number <= end]


def _trials(sample: Iterable[Scored]) -> list[Trial]:
    return [each.call for each in sample if each.call]


def _level(test: int) -> float:
    """These add up to 5% over all of a model's tests, however many there are.

    The first gets most, because a challenger is born with the whole sample so far to be tested on.
    """
    share = (1 - _FIRST_TESTS_SHARE) / (test * (test + 1)) if test else _FIRST_TESTS_SHARE
    return (1 - ASSURANCE) * share


def _against(sample: Sequence[Scored]) -> Against:
    sources = {each.by_planner for each in sample if each.call}
    return "planner_and_people" if len(sources) > 1 else "planner" if True in sources else "people"


def next_test_at(assurance: Assurance, max_error: float) -> int:
    """It depends on the number of calls alone. Testing whenever the results look good would be invalid."""
    earlier = [calls for low, _, calls in assurance.tests if low == assurance.since]
    return math.ceil(max(4 / max_error, _TEST_GROWTH * max(earlier, default=0)))


def assess(
    scored: Sequence[Scored],
    before: Assurance,
    max_error: float,
    calibrated: Certificate | None = None,
    *,
    may_test: bool = True,
) -> Assurance:
    """Takes a model's evidence in order of number, and its calibration file's certificate.

    Of `before`, only the positions count. The tests' results are worked out again, so that a corrected label
    changes the outcome. `may_test` says that no evidence is still to be scored.
    """
    if max_error >= 1:
        return Assurance(start=before.start)
    if before.start or before.shifted_at:  # The traffic has changed since the file was drawn.
        calibrated = None
    now = _under_tests(scored, before, max_error, calibrated)
    sample = sample_of(scored, now.since)
    calls, on_file = len(_trials(sample)), calibrated and not now.changed_at
    if may_test and not on_file and next_test_at(now, max_error) <= min(calls, _LARGEST_TEST):
        tests = [*now.tests, [now.since, sample[-1].number, calls]]
        return _under_tests(scored, replace(before, tests=tests), max_error, calibrated)
    return now


def _under_tests(
    scored: Sequence[Scored], before: Assurance, max_error: float, calibrated: Certificate | None
) -> Assurance:
    start, tests, probation = before.start, before.tests, before.probation
    since, held = max(tests[-1][0] if tests else start, before.shifted_at), None if tests else calibrated
    for index, (low, high, _) in enumerate(tests):
        sample = sample_of(scored, low, high) if low == since else []
        found = certify(_trials(sample), max_error, _against(sample), _level(index))
        if found and (held is None or found.threshold <= held.threshold):
            held = found

    if held and held.against != "calibration" and before.new_tools:
        calls = [call for each in sample_of(scored, since) if (call := each.covered(held))]
        own = {tool: [call for call in calls if call.tool == tool] for tool in before.new_tools}
        held = replace(held, unproven=tuple(tool for tool in own if not is_shown(own[tool], max_error)))

    checked = [each for each in scored if each.draw and each.number > start]
    changed_at, watches = since if since > start else 0, _watch_tools(checked, held, probation, max_error)
    # Tools that failed by themselves are dealt with. This catches an error that is spread over many.
    overall = _Cusum(_OVERALL_ALARM)
    for each in sample_of(checked, since):
        call = each.covered(held)
        if call and not watches[call.tool].has_failed and overall.add(call.right, max_error):
            held, changed_at, watches = None, each.number, _watch_tools(checked, None, probation, max_error)
            break
    withdrawn = sorted(tool for tool, watch in watches.items() if watch.withdrawn)
    suspect = sorted(tool for tool, watch in watches.items() if watch.suspect)
    failing = [tool for tool in suspect if watches[tool].failing]
    now = replace(before, withdrawn=withdrawn, suspect=suspect, failing=failing, changed_at=changed_at)
    return replace(now, certificate=asdict(held) if held else None)


def _evidence_for(odds: float, allowed: float, *, right: bool) -> float:
    """The log-likelihood ratio of one call, for an error with `odds` times the odds of the `allowed` one."""
    return math.log((1 if right else odds) / (1 - allowed + allowed * odds))


class _Cusum:
    """Page's test for a rise in the error, which is made to be looked at after every call."""

    def __init__(self, alarm: float) -> None:
        self._alarm, self.sums = alarm, [0.0] * len(_RISES)

    def add(self, right: bool, allowed: float) -> bool:
        """Whether it sounds the alarm."""
        if right and not any(self.sums):
            return False
        steps = (_evidence_for(odds, allowed, right=right) for odds in _RISES)
        self.sums = [max(0.0, old + step) for old, step in zip(self.sums, steps, strict=True)]
        return max(self.sums) >= self._alarm


class _Watch:
    """One tool: withdrawn at an alarm, and let back once the calls since then show a low error."""

    def __init__(self) -> None:
        self._rise, self._fall = _Cusum(_TOOL_ALARM), 0.0
        self.withdrawn = self.has_failed = False

    def add(self, right: bool, allowed: float) -> None:
        if self.withdrawn:
            self._fall = max(0.0, self._fall + _evidence_for(_FALL, allowed, right=right))
            self.withdrawn = self._fall < _CLEARED
        elif self._rise.add(right, allowed):
            self._rise, self._fall = _Cusum(_TOOL_ALARM), 0.0
            self.withdrawn = self.has_failed = True

    def put_on_probation(self) -> None:
        """A head start for the test of a large error: one wrong call sounds it, and five right ones undo it."""
        self._rise.sums[-1] = max(self._rise.sums[-1], _PROBATION)

    @property
    def suspect(self) -> bool:
        return self._rise.sums[-1] > _SUSPICION

    @property
    def failing(self) -> bool:
        return self._rise.sums[-1] > 2 * _SUSPICION

    def calls_to_clear(self, max_error: float) -> int:
        return math.ceil((_CLEARED - self._fall) / _evidence_for(_FALL, max_error, right=True))


def _watch_tools(
    checked: Iterable[Scored], certificate: Certificate | None, probation: Mapping[str, int], max_error: float
) -> dict[str, _Watch]:
    watches: dict[str, _Watch] = defaultdict(_Watch)
    pending = dict(probation)
    for each in checked:
        if call := each.taken(certificate):
            if each.number > pending.get(call.tool, math.inf):
                watches[call.tool].put_on_probation()
                del pending[call.tool]
            # A certificate has already counted the mistakes that a low confidence foretells. Familiarity has not.
            allowed = max_error if each.familiar else max(max_error, 1 - call.confidence)
            watches[call.tool].add(call.right, allowed)
    for tool in pending:
        watches[tool].put_on_probation()
    return watches


def calls_to_clear(scored: Sequence[Scored], assurance: Assurance, max_error: float) -> dict[str, int]:
    """For each withdrawn tool, how many right calls in a row would let it back."""
    if not assurance.withdrawn:
        return {}
    checked = (each for each in scored if each.draw and each.number > assurance.start)
    watches = _watch_tools(checked, certificate_of(assurance), assurance.probation, max_error)
    return {tool: watches[tool].calls_to_clear(max_error) for tool in assurance.withdrawn}


def calls_to_certify(scored: Sequence[Scored], assurance: Assurance, max_error: float) -> int:
    """The fewest further sampled calls that could certify this model."""
    trials = _trials(sample_of(scored, assurance.since))
    until_test = next_test_at(assurance, max_error) - len(trials)
    return max(until_test, calls_needed(trials, max_error, _level(len(assurance.tests))), 1)


def is_warming_up(size: int, scored: Sequence[Scored], champion: Assurance, *, acts_from_file: bool) -> bool:
    """`size` counts the sampled jobs since the traffic last changed.

    A faster sample gets to a certificate sooner, but it must not take much from the model that the user built.
    """
    sample = [each for each in sample_of(scored, champion.since) if each.first]
    if acts_from_file and (
        len(sample) < _ROWS_TO_KNOW_SHARE or len(taken(sample, champion)) > _CHEAP_SHARE * len(sample)
    ):
        return False
    return size < WARM_UP_ROWS


def rows_until_training(total: int, new: int, champion: Assurance) -> int:
    """Of `total` training rows, `new` came since the last training. A champion in trouble is relieved sooner."""
    old = total - new
    if champion.withdrawn or champion.revoked:
        old = min(old, MOST_TRAINING_ROWS)
    return max(math.ceil(max(FIRST_TRAINING_ROWS, _TRAINING_GROWTH * old)) - new, 0)


def may_take_over(
    challenger: Sequence[Scored], its: Assurance, champion: Sequence[Scored], champions: Assurance
) -> bool:
    """Under `promote: auto`: it is certified, and not clearly worse on the same sample, in right calls less wrong ones.

    Were it asked to win, the model that the sample flatters most would stay, and its certificate would be
    the likeliest of all to be false.
    """
    both = {each.number for each in sample_of(challenger, its.since)} & {each.number for each in champion}

    def worth(scored: Sequence[Scored], assurance: Assurance) -> int:
        calls = taken(scored, assurance)
        return sum(1 if call.right else -1 for number, call in calls.items() if number in both)

    behind = worth(champion, champions) - worth(challenger, its)
    return its.certificate is not None and behind <= _CLEARLY_WORSE * len(both)
