"""What a tool is said to need before System 1 calls it."""

from dataclasses import asdict

import pytest

from twogear.engine.rollout import Assurance, Rollout
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.learning.assessment import Assessed
from twogear.learning.status import _tools
from twogear.store.learning.rollouts import FileModel, Standing
from twogear.system1.heads.threshold import Certificate

CERTIFICATE = asdict(Certificate(0.9, 100, 0, "planner"))
TOOL = Tool(descriptor=Descriptor(name="hours"), rules={"risk": "low", "effect": "read"})


def standing_of(version, assurance, promote="auto", vetoed=None):
    file = FileModel("file", "basis", 0.05, None, False, 0.05, promote, None, [])
    rollout = Rollout("champion", "challenger", vetoed=vetoed)
    standing = Standing(file, rollout, rollout, {})
    (found,) = _tools(Assessed(version, [], assurance), standing, {"hours": TOOL}, {"hours": 10})
    return found.state, found.needs


@pytest.mark.parametrize(("certificate", "state"), [(CERTIFICATE, "certified"), (None, "familiar")])
def test_a_tool_whose_every_call_is_checked_says_so(certificate, state):
    inherited = Assurance(withdrawn=["hours"]).for_successor(certificate, trained_through=10)
    needs = "Checks that agree with it. Until then, each of its calls is checked."
    assert standing_of("champion", inherited) == (state, needs)
    assert standing_of("champion", Assurance(certificate)) != (state, needs)


def test_a_challenger_waits_for_an_admin_only_if_it_cannot_promote_itself():
    certified, by_hand = Assurance(CERTIFICATE), ("shadow", "An admin must promote it.")
    assert "as well as the champion" in standing_of("challenger", certified)[1]
    assert "more sampled requests" in standing_of("challenger", Assurance())[1]
    assert standing_of("challenger", certified, promote="manual") == by_hand
    assert standing_of("challenger", certified, vetoed="challenger") == by_hand
    assert standing_of("challenger", Assurance(), vetoed="challenger") == by_hand


def test_a_tool_that_the_certificate_does_not_cover_is_not_shown_as_certified():
    state, needs = standing_of("champion", Assurance(CERTIFICATE | {"unproven": ["hours"]}))
    assert (state, "older than this tool" in needs) == ("familiar", True)
