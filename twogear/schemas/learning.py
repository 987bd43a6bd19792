"""What the API returns of reviews, labels and models."""

from datetime import datetime
from typing import Any, Literal

from twogear.engine.audit.feedback import Signal
from twogear.engine.job.records import Source
from twogear.schemas.api import View
from twogear.schemas.system1 import Candidate, Event

Against = Literal["calibration", "planner", "people", "planner_and_people"]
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
    """Whether it is in the random sample, which tests models and never trains one."""
    job: str = ""
    goal: str = ""
    args: dict[str, Any] | None = None
    after: list[str] = []
    """The tools that had answered by then."""
    by_planner: bool = False
    labelled_at: datetime | None = None


class LabelPage(View):
    labels: list[Label]
    """Newest first."""
    next: int | None
    """The `before` of the next page."""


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


class Certified(View):
    """With 95% confidence, at most `max_error` of the calls from `threshold` up differ from `against`."""

    threshold: float
    calls: int
    wrong: int
    against: Against


class ToolStanding(View):
    tool: str
    state: Literal["shadow", "familiar", "certified", "withdrawn"]
    """Which calls of this tool the model makes while it acts. `shadow` and `withdrawn`: none."""
    training_rows: int
    """The tenant's labels that teach this tool."""
    checked: int
    """Calls that it would have made, and that the planner or a person has decided instead."""
    wrong: int
    needs: str | None
    """What it takes to get further, in a sentence. None: nothing."""


class CoveragePoint(View):
    """What a model would do with the random sample under this threshold."""

    threshold: float
    coverage: float
    error: float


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
    """How often its call then went ahead."""
    certificate: Certified | None = None
    assurance: str = ""
    """Which assurance applies, and against whom, in a sentence."""
    tools: list[ToolStanding] = []
    curve: list[CoveragePoint] = []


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
    pending: int = 0
    """Labels that a worker has yet to try the two models on."""


class Training(View):
    by: str
    started_at: datetime
    step: str
    """What it is doing now, in words."""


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
    """Given by people."""
    champion: Model | None
    """None if System 1 is off."""
    challenger: Model | None
    judgement: Judgement | None
    feedback: dict[Signal, int]
    """Decisions of recent jobs that each signal followed."""
    alerts: list[Alert]
    planner_labels: int = 0
    sample: int = 0
    """Labelled decisions in the random sample."""
    sample_rate: float = 0.0
    promote: Literal["manual", "auto"] = "manual"
    rows_until_training: int = 0
    """How many more labels start the next training."""
    training: Training | None = None
    """Set while a challenger is being trained."""
    rollback_to: str | None = None
    """The model that a rollback would restore. None: there is nothing to roll back."""
