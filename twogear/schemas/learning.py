"""What the API returns of reviews, labels and models."""

from datetime import datetime
from typing import Any, Literal

from twogear.engine.audit.feedback import Signal
from twogear.engine.job.records import Source
from twogear.schemas.api import View
from twogear.schemas.system1 import Candidate, Event

Why = Literal["sample", "disputed", "rare", "unsure"]
AlertKind = Literal["inputs", "confidence", "escalations", "overrides", "error_bound", "outdated"]


class ReviewItem(View):
    """A decision that waits for a label: which tool should have come next?"""

    id: str
    job: str
    why: Why
    goal: str
    events: list[Event]
    """What had happened in the job by then. Long texts are cut."""
    suggested: str | None
    """None: no tool."""
    suggested_by: Source
    candidates: list[Candidate]
    signals: list[Signal]


class Label(View):
    id: str
    tool: str | None
    labelled_by: str
    held_out: bool
    """Whether it is in the regression suite, and so never trained on."""


class LabelExport(View):
    """In the formats that `twogear train` and `twogear eval` read."""

    tools: list[dict[str, Any]]
    examples: list[dict[str, Any]]
    regression: list[dict[str, Any]]


class LiveError(View):
    """From the random sample alone."""

    labelled: int
    wrong: int
    at_most: float
    """With 95% confidence."""


class Model(View):
    version: str
    share: float
    """Of jobs, the share in which it acts. 0: it only shadows."""
    promoted: bool
    shadowed_tools: list[str]
    live_error: LiveError | None
    decisions: int
    """How often it was asked in recent jobs, in shadow too."""
    routes: int
    """How often it was then sure of a call."""


class Judgement(View):
    """A challenger's results on labels that it was not trained on."""

    challenger: str
    champion: str | None
    """None if no model acts."""
    rows: int
    routed: int
    wrong: int
    champion_routed: int
    champion_wrong: int
    certified: bool
    regressions: list[str]
    """Decisions that the champion routes rightly, and the challenger wrongly."""
    refusals: list[str]
    """Empty if it may be promoted."""


class Alert(View):
    kind: AlertKind
    model_version: str
    message: str
    raised_at: datetime | None


class Learning(View):
    """Where one tenant's learning stands, for one agent."""

    agent: str
    max_error: float
    labels: int
    champion: Model | None
    """None if System 1 is off."""
    challenger: Model | None
    judgement: Judgement | None
    feedback: dict[Signal, int]
    """Decisions of recent jobs that each signal followed."""
    alerts: list[Alert]
