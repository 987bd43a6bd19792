"""The entries of a tenant's register. Like a job's records, they are a stored format. They hold no content."""

from typing import ClassVar, Literal

from pydantic import ConfigDict, TypeAdapter

from twogear.engine.job.encoding import Json, Part
from twogear.engine.job.records import Status


class Entry(Part):
    KIND: ClassVar[str]
    # No job's course rests on an entry, so a field from a newer release does no harm.
    __pydantic_config__ = ConfigDict(extra="ignore")

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind:
            cls.KIND = kind


# Jobs.


class AboutJob(Entry):
    uid: str
    job: str


class JobStarted(AboutJob, kind="job_started"):
    head: str


class JobEnded(AboutJob, kind="job_ended"):
    head: str
    records: int
    status: Status


class JobRetried(AboutJob, kind="job_retried"):
    pass


class JobErased(AboutJob, kind="job_erased"):
    by: str


class QuestionsAnswered(Entry, kind="questions_answered"):
    batch: str
    requests: list[Json]


# Who may do what.


class ByPerson(Entry):
    by: str
    by_tenant: str


class KeyCreated(ByPerson, kind="key_created"):
    tenant: str
    name: str
    roles: list[str]
    only: Literal["read", "calls"] | None = None


class KeyRevoked(ByPerson, kind="key_revoked"):
    name: str


class ScopeSet(ByPerson, kind="scope_set"):
    scope: str


class Switched(ByPerson):
    tenant: str | None
    tool: str | None
    system1: bool


class Halted(Switched, kind="halted"):
    pass


class Resumed(Switched, kind="resumed"):
    pass


class SignedIn(Entry, kind="signed_in"):
    name: str
    issuer: str
    subject: str
    roles: list[str]


class PolicyPublished(Entry, kind="policy_published"):
    agent: str
    version: str
    by: str


class ToolAccepted(Entry, kind="tool_accepted"):
    agent: str
    tool: str
    descriptor: str
    signature: str | None
    by: str


# System 1.


class Labelled(AboutJob, kind="labelled"):
    agent: str
    seq: int
    tool: str | None
    by: str


class AboutModel(Entry):
    agent: str
    model_version: str | None


class ChallengerTrained(AboutModel, kind="challenger_trained"):
    by: str
    labels: int
    planner_rows: int


class Assured(AboutModel):
    """The figures of the model's certificate, if it has one, and the tools that it has lost."""

    threshold: float | None
    against: str | None
    calls: int | None
    wrong: int | None
    withdrawn: list[str]


class AssuranceChanged(Assured, kind="assurance_changed"):
    pass


class Promoted(Assured, kind="promoted"):
    replaces: str | None
    by: str
    canary: float | None


class PromotionRefused(AboutModel, kind="promotion_refused"):
    replaces: str | None
    by: str
    canary: float | None
    rows: int
    routed: int
    wrong: int
    regressions: int


class RolledBack(AboutModel, kind="rolled_back"):
    to: str | None
    by: str


class AlertRaised(AboutModel, kind="alert_raised"):
    alert: str
    message: str


class AlertCleared(AboutModel, kind="alert_cleared"):
    alert: str


_LISTINGS: dict[str, TypeAdapter[Entry]] = {
    cls.KIND: TypeAdapter(cls) for cls in (JobStarted, JobEnded, JobRetried, JobErased, KeyCreated)
}


def listing(kind: str, data: Json) -> Entry | None:
    """The entry, if it is one that vouches for a job or a tenant. Raises `ValidationError`."""
    return _LISTINGS[kind].validate_python(data) if kind in _LISTINGS else None
