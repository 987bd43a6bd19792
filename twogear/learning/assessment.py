"""Holding a tenant's models against today's labels, and acting on the result."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from twogear.engine.audit import register
from twogear.engine.rollout import Assurance, Rollout
from twogear.learning import evidence, topics
from twogear.learning.evidence import Scored
from twogear.schemas.learning import Judgement
from twogear.store import links
from twogear.store.database import Connection
from twogear.store.learning import alerts, calibrations, labels, predictions, rollouts, unmatched
from twogear.store.learning.predictions import StoredPrediction
from twogear.store.learning.rollouts import FileModel, Standing
from twogear.system1.heads.threshold import Certificate, Trial

AUTOMATIC = "automatic"
"""Who is on record for what nobody asked for."""
_NAMED = 5


@dataclass(frozen=True)
class Assessed:
    version: str
    scored: Sequence[Scored]
    assurance: Assurance


def _scored(stored: StoredPrediction) -> Scored:
    call = None
    if stored.tool is not None and stored.right is not None:
        call = Trial(stored.tool, stored.confidence, stored.right, stored.inferred, stored.follow_up)
    return Scored(stored.label, stored.draw, call, stored.familiar, stored.by_planner, stored.first)


async def _load_one(connection: Connection, agent: str, standing: Standing, version: str) -> Assessed:
    assurance = standing.assurance(version)
    stored = await predictions.of_model(connection, agent, version, assurance)
    return Assessed(version, [_scored(each) for each in stored], assurance)


async def load(
    connection: Connection, agent: str, standing: Standing
) -> tuple[Assessed | None, Assessed | None]:
    """The champion and the challenger, under the assurance that is in force."""
    champion, challenger = [
        await _load_one(connection, agent, standing, version) if version and standing.file.version else None
        for version in (standing.champion, standing.in_force.challenger)
    ]
    return champion, challenger


async def _assess(
    connection: Connection,
    agent: str,
    standing: Standing,
    loaded: Iterable[Assessed | None],
    *,
    as_of: int,
    may_test: bool,
    new_tools: Collection[str],
    shifted_at: int = 0,
) -> tuple[Rollout, list[Assessed], bool]:
    """The rollout to store; the models, assessed anew; and whether that changed any."""
    rollout, file, models, changed = standing.stored, standing.file, [], False
    if shifted_at:  # A rollback must not bring back a certificate for the old traffic.
        for version in filter(None, {*rollout.assurances, file.version}):
            rollout = rollout.assuring(version, standing.assurance(version).shifted(shifted_at))
    for model in filter(None, loaded):
        facts = standing.calibrated.get(model.version)
        calibrated = Certificate.from_facts(facts) if facts else None
        before = model.assurance.shifted(shifted_at) if shifted_at else model.assurance
        before = replace(before, new_tools=sorted({*before.new_tools, *new_tools}))
        now = evidence.assess(model.scored, before, file.max_error, calibrated, may_test=may_test)
        now = replace(now, as_of=max(as_of, before.as_of))
        models.append(replace(model, assurance=now))
        rollout = rollout.assuring(model.version, now)
        if _facts(now) != _facts(model.assurance):
            changed = True
            entry = register.AssuranceChanged(agent=agent, model_version=model.version, **_facts(now))
            await links.enter(connection, entry)
        if model.version == standing.champion and now.changed_at != model.assurance.changed_at:
            voids = {**rollout.voids, str(await calibrations.newest(connection, agent)): now.since}
            rollout = replace(rollout, voids={newest: at for newest, at in voids.items() if at})
    return rollout, models, changed


async def reassess_one(
    connection: Connection,
    agent: str,
    file: FileModel,
    version: str,
    *,
    as_of: int,
    new_tools: Collection[str],
) -> Assurance:
    """For a model that was scored on every label after the assessment `as_of`. It gets no new test or promotion."""
    standing = await rollouts.standing(connection, agent, to_change=True, file=file)
    loaded = [await _load_one(connection, agent, standing, version)]
    rollout, (model,), changed = await _assess(
        connection, agent, standing, loaded, as_of=as_of, may_test=False, new_tools=new_tools
    )
    await rollouts.change(connection, agent, rollout)
    if changed:
        await rollouts.mark_stale(connection, agent)  # For its alert.
    return model.assurance


async def reassess_some(
    connection: Connection, agent: str, versions: Iterable[str], new_tools: Collection[str]
) -> None:
    """Ends an assessment in which only these models were scored on every label. The next goes on with the rest."""
    standing = await rollouts.standing(connection, agent, to_change=True)
    loaded, as_of = (
        [await _load_one(connection, agent, standing, each) for each in versions],
        standing.assessments,
    )
    rollout, _, _ = await _assess(
        connection, agent, standing, loaded, as_of=as_of, may_test=False, new_tools=new_tools
    )
    await rollouts.change(connection, agent, replace(rollout, assessed=as_of))
    await rollouts.mark_stale(connection, agent)


async def reassess(
    connection: Connection,
    agent: str,
    *,
    scored_all: bool = False,
    shifted: bool = False,
    new_tools: Collection[str] = (),
) -> bool:
    """Certify, withdraw and promote as the evidence now stands. True if that changes who may call what.

    Only a worker that has `scored_all` of the labels starts a new test, or promotes. `shifted` says that new
    topics have just been seen to appear.
    """
    standing = await rollouts.standing(connection, agent, to_change=True)
    shifted_at = max(await labels.newest(connection, agent), 1) if shifted else 0  # There may be no label.
    rollout, models, changed = await _assess(
        connection,
        agent,
        standing,
        await load(connection, agent, standing),
        as_of=standing.assessments if scored_all else 0,
        may_test=scored_all,
        new_tools=new_tools,
        shifted_at=shifted_at,
    )
    if not models:
        return False
    champion, challenger, file = models[0], models[1] if len(models) > 1 else None, standing.file
    for model in models:
        await _keep_alert(connection, agent, model, file.max_error, acts=model.version in standing.shares)
    await alerts.clear_others(connection, agent, [model.version for model in models])

    acts = champion.version in standing.shares
    from_file = acts and not standing.in_force.champion
    size = await labels.sampled_jobs(connection, agent, champion.assurance.since, evidence.WARM_UP_ROWS)
    warming_up = evidence.is_warming_up(size, champion.scored, champion.assurance, acts_from_file=from_file)
    assessed = standing.assessments if scored_all else rollout.assessed
    rollout = replace(rollout, warming_up=warming_up, assessed=assessed)
    await rollouts.change(connection, agent, rollout)
    if (
        scored_all
        and challenger
        and file.promote == "auto"
        and not (rollout.canary or rollout.vetoed == challenger.version)
        and evidence.may_take_over(
            challenger.scored, challenger.assurance, champion.scored if acts else [], champion.assurance
        )
    ):
        await promote(connection, agent, rollout, champion.version, challenger, by=AUTOMATIC)
        return True
    return changed


async def look_for_new_topics(connection: Connection, agent: str) -> None:
    standing = await rollouts.standing(connection, agent, to_change=True)
    blocks = await unmatched.in_blocks(connection, agent, topics.BLOCK, topics.BLOCKS)
    if standing.file.version and topics.have_appeared(blocks, standing.file.max_error):
        await unmatched.count_anew(connection, agent)
        await reassess(connection, agent, shifted=True)


async def promote(
    connection: Connection,
    agent: str,
    rollout: Rollout,
    replaces: str | None,
    challenger: Assessed,
    *,
    by: str,
    canary: float | None = None,
) -> None:
    await rollouts.change(
        connection, agent, replace(rollout, canary=canary) if canary else rollout.promoted()
    )
    await rollouts.keep_for_replay(connection, agent, challenger.version)
    await rollouts.mark_stale(connection, agent)
    promoted = register.Promoted(
        agent=agent,
        model_version=challenger.version,
        replaces=replaces,
        by=by,
        canary=canary,
        **_facts(challenger.assurance),
    )
    await links.enter(connection, promoted)


def _facts(assurance: Assurance) -> dict[str, Any]:
    certificate = assurance.certificate or {}
    figures = {key: certificate.get(key) for key in ("threshold", "against", "calls", "wrong")}
    return figures | {"withdrawn": assurance.withdrawn}


def why_void(assurance: Assurance, max_error: float) -> str:
    if assurance.revoked_for_new_topics:
        return "Requests that no tool fits have become more common, and earlier evidence is void"
    return f"The live sample showed more than {max_error * 100:g}% wrong calls, and the certificate is void"


async def _keep_alert(
    connection: Connection, agent: str, model: Assessed, max_error: float, *, acts: bool
) -> None:
    assurance, bound, lines = model.assurance, f"{max_error * 100:g}%", []
    if assurance.withdrawn:
        tools = ", ".join(assurance.withdrawn)
        lines.append(
            f"Checks showed more than {bound} wrong calls of {tools}, so System 1 no longer makes them."
        )
    if assurance.revoked:
        lines.append(f"{why_void(assurance, max_error)}, so System 1 takes only familiar requests, if any.")
    if assurance.revoked_for_new_topics:
        lines.append("If users now ask for something new, give the agent a tool for it.")
    if lines and acts:
        message = " ".join(
            [*lines, "It takes the work back once new checks agree with it, or with a new model."]
        )
        await alerts.sound(connection, agent, model.version, "error_bound", message, update=True)
    else:
        await alerts.clear(connection, agent, model.version, "error_bound")


async def judge(
    connection: Connection, agent: str, standing: Standing, champion: Assessed | None, challenger: Assessed
) -> Judgement:
    """For a person who thinks of promoting it. It compares the two on the sample and on people's labels."""
    if champion and not (standing.in_force.champion or standing.file.acts):
        champion = None
    since, max_error = challenger.assurance.since, standing.file.max_error
    rows = {
        each.number: each
        for each in challenger.scored
        if not each.by_planner or (each.draw == "random" and each.number > since)
    }
    new = evidence.taken(rows.values(), challenger.assurance)
    old = (
        evidence.taken((each for each in champion.scored if each.number in rows), champion.assurance)
        if champion
        else {}
    )
    mistakes = [number for number, call in new.items() if not call.right]
    names = await labels.names(connection, mistakes)
    regressions = [
        names[each] for each in mistakes if each in old and old[each].right and not rows[each].by_planner
    ]

    refusals, certified = [], challenger.assurance.certificate is not None
    if not certified:
        if len(mistakes) > max_error * len(new):
            refusals.append(
                f"It breaks the error bound of {max_error * 100:g}%: {len(mistakes)} of its {len(new)} calls on "
                f"unseen labels are wrong ({_some(list(names.values()))}). Check those labels, and train again."
            )
        elif regressions:
            refusals.append(
                f"It is wrong where the champion is right, by people's labels ({_some(regressions)}). "
                "Check those labels, and train again."
            )
        if champion and champion.assurance.certificate:
            refusals.append(
                "The champion is certified, and the challenger is not yet. Wait for more of the sample."
            )
    pending = [
        await predictions.count_unscored(connection, agent, each.version)
        for each in (champion, challenger)
        if each
    ]
    return Judgement(
        challenger=challenger.version,
        champion=champion.version if champion else None,
        rows=len(rows),
        routed=len(new),
        wrong=len(mistakes),
        champion_routed=len(old),
        champion_wrong=sum(not call.right for call in old.values()),
        certified=certified,
        regressions=regressions,
        refusals=refusals,
        pending=max(pending),
    )


def _some(decisions: list[str]) -> str:
    return ", ".join(decisions[:_NAMED]) + (", ..." if len(decisions) > _NAMED else "")
