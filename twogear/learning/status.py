"""Where a tenant's learning stands, in figures and in words."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from twogear.engine.audit.feedback import Observation, Signal
from twogear.engine.spec.catalog import Tool
from twogear.learning import assessment, evidence
from twogear.learning.assessment import Assessed
from twogear.schemas.learning import Alert, Certified, CoveragePoint, Learning, LiveError, Model, ToolStanding
from twogear.store import agents
from twogear.store.database import Connection
from twogear.store.learning import alerts, decisions, labels, rollouts
from twogear.store.learning.rollouts import Standing
from twogear.system1.heads.threshold import error_at_most

_THRESHOLDS = (*(step / 50 for step in range(25, 50)), 0.99, 0.999)


def _assurance(model: Assessed, standing: Standing) -> str:
    max_error, certificate = standing.file.max_error, evidence.certificate_of(model.assurance)
    if max_error >= 1:
        return "No assurance: `max_error` is 1, so it makes its best guess."
    if certificate:
        return f"This model {certificate.explain(max_error)}"
    why = "This model has no certificate"
    if model.assurance.revoked:
        why = assessment.why_void(model.assurance, max_error)
    elif model.assurance.start:
        why += " (the traffic has changed, and no sample or calibration file from before that counts)"
    return f"{why}, so it may take familiar requests only, and no error rate is claimed."


def _tools(
    model: Assessed, standing: Standing, tools: Mapping[str, Tool], taught: Mapping[str | None, int]
) -> list[ToolStanding]:
    file, assurance = standing.file, model.assurance
    certificate, acts = evidence.certificate_of(assurance), model.version in standing.shares
    checks = (each for each in model.scored if each.draw and each.number > assurance.start)
    calls = Counter((call.tool, call.right) for each in checks if (call := each.taken(certificate)))
    inferred = {each.call.tool for each in model.scored if each.call and each.call.inferred}
    to_clear = evidence.calls_to_clear(model.scored, assurance, file.max_error)
    to_certify = None
    if certificate is None and file.max_error < 1:
        which = "that is drawn anew from today's traffic" if assurance.since else "of real requests"
        to_certify = f"A calibration file {which}, or a `system1.sample` above 0."
        if file.sample:
            needed = evidence.calls_to_certify(model.scored, assurance, file.max_error)
            to_certify = f"The model must be right on at least {needed} more sampled requests, for any tools."

    def state_of(tool: Tool) -> tuple[Literal["shadow", "familiar", "certified", "withdrawn"], str | None]:
        if not acts:
            if file.mode == "shadow":
                return "shadow", "The agent file must no longer say `mode: shadow`."
            if model.version == standing.champion:
                return "shadow", "A challenger must be trained and promoted."
            if file.promote == "manual" or model.version == standing.stored.vetoed or file.max_error >= 1:
                return "shadow", "An admin must promote it."
            return (
                "shadow",
                to_certify or "It must do about as well as the champion, or an admin must promote it.",
            )
        if tool.name in to_clear:
            return (
                "withdrawn",
                f"{to_clear[tool.name]} right calls in a row in checks, or a new model that passes its own.",
            )
        # No certificate lets an unfamiliar request write unattended.
        unattended = tool.rules.effect != "read" and not tool.rules.needs_approval
        learned = model.version != file.version and taught.get(tool.name)
        is_unproven = certificate is not None and tool.name in certificate.unproven
        if (unattended or certificate is None or is_unproven) and not (
            learned or tool.name in file.exemplified or file.max_error >= 1
        ):
            return "shadow", "Examples or labels that call it."
        if tool.name in assurance.suspect:
            state: Literal["familiar", "certified"] = (
                "familiar" if unattended or is_unproven or not certificate else "certified"
            )
            return state, "Checks that agree with it. Until then, each of its calls is checked."
        if unattended:
            return "familiar", None
        if certificate is None:
            return "familiar", to_certify
        if is_unproven:
            return "familiar", "More right calls in the sample, part of which is older than this tool."
        if tool.name in inferred and tool.name not in certificate.inferred:
            return "certified", "More right calls in the sample, before it infers this tool's arguments."
        return "certified", None

    return [
        ToolStanding(
            tool=name,
            state=state,
            training_rows=taught.get(name, 0),
            checked=calls[name, True] + calls[name, False],
            wrong=calls[name, False],
            needs=needs,
        )
        for name, tool in sorted(tools.items())
        for state, needs in [state_of(tool)]
    ]


def _curve(model: Assessed) -> list[CoveragePoint]:
    sample = [each for each in evidence.sample_of(model.scored, model.assurance.since) if each.first]
    points = []
    for threshold in _THRESHOLDS:
        if calls := [each.call.right for each in sample if each.call and each.call.confidence >= threshold]:
            coverage, error = len(calls) / len(sample), calls.count(False) / len(calls)
            points.append(
                CoveragePoint(threshold=threshold, coverage=round(coverage, 4), error=round(error, 4))
            )
    return points


def _live_error(model: Assessed) -> LiveError | None:
    """Of the calls that it makes, by checks that were drawn without a look at the answer."""
    since = model.assurance.since
    checks = evidence.sample_of(model.scored, since)
    checks += [
        each for each in model.scored if each.draw == "check" and each.number > since and not each.by_planner
    ]
    calls = [call.right for call in evidence.taken(checks, model.assurance).values()]
    if not calls:
        return None
    wrong = calls.count(False)
    return LiveError(labelled=len(calls), wrong=wrong, at_most=round(error_at_most(wrong, len(calls)), 4))


def _model(
    model: Assessed,
    standing: Standing,
    recent: Sequence[Observation],
    tools: Mapping[str, Tool],
    taught: Mapping[str | None, int],
) -> Model:
    own = [each for each in recent if each.record.model_version == model.version]
    held = evidence.certificate_of(model.assurance)
    return Model(
        version=model.version,
        share=round(standing.shares.get(model.version, 0.0), 6),
        promoted=model.version == standing.in_force.champion,
        shadowed_tools=model.assurance.withdrawn,
        live_error=_live_error(model),
        decisions=len(own),
        routes=sum(each.taken for each in own),
        certificate=Certified(
            threshold=held.threshold, calls=held.calls, wrong=held.wrong, against=held.against
        )
        if held
        else None,
        assurance=_assurance(model, standing),
        tools=_tools(model, standing, tools, taught),
        curve=_curve(model),
    )


async def status(connection: Connection, agent: str) -> Learning:
    standing = await rollouts.standing(connection, agent)
    file, rollout = standing.file, standing.in_force
    recent = [each.decision for each in await decisions.observed(connection, agent, goals=False)]
    champion, challenger = await assessment.load(connection, agent, standing)
    versions = [each.version for each in (champion, challenger) if each]
    raised = [Alert(**row) for row in await alerts.standing(connection, agent, versions)]
    if champion and standing.stored.champion and not rollout.champion:
        message = (
            "The agent's tools or bound have changed since the promoted model was trained, so the agent file's "
            "model decides until a new challenger is promoted."
        )
        raised.append(
            Alert(kind="outdated", model_version=standing.stored.champion, message=message, raised_at=None)
        )
    definition = await agents.registered(connection, agent)
    tools, tally = (
        definition.tools if definition else {},
        await labels.tally(connection, agent, standing.trained_through),
    )
    signals = Counter(signal for each in recent for signal in each.signals)
    former = standing.champion if rollout.canary else (file.version, *rollout.earlier)[-1]
    return Learning(
        agent=agent,
        max_error=file.max_error,
        labels=tally.by_people,
        champion=_model(champion, standing, recent, tools, tally.teaching) if champion else None,
        challenger=_model(challenger, standing, recent, tools, tally.teaching) if challenger else None,
        judgement=await assessment.judge(connection, agent, standing, champion, challenger)
        if challenger
        else None,
        feedback={signal: signals[signal] for signal in get_args(Signal)},
        alerts=raised,
        planner_labels=tally.by_planner,
        sample=tally.sampled,
        sample_rate=standing.sample_rate,
        promote=file.promote,
        rows_until_training=evidence.rows_until_training(
            tally.teaching.total(), tally.new, standing.assurance(standing.champion)
        ),
        training=standing.training,
        rollback_to=former if rollout.canary or rollout.champion else None,
    )
