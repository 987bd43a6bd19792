"""Where a tenant's learning stands."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from twogear.engine.audit.feedback import Observation, Signal
from twogear.learning import live_error
from twogear.schemas.learning import Alert, Judgement, Learning, Model
from twogear.store import alerts, labels, rollouts
from twogear.store.database import Connection
from twogear.store.rollouts import Standing


def current_judgement(standing: Standing) -> Judgement | None:
    """The stored one, if it compared today's two models. A bound that broke in a canary counts against it."""
    if standing.judgement is None:
        return None
    judged, rollout = Judgement(**standing.judgement), standing.in_force
    champion = rollout.champion or (standing.file.version if standing.file.acts else None)
    if (judged.challenger, judged.champion) != (rollout.challenger, champion):
        return None
    if tools := rollout.shadowed.get(judged.challenger):
        broke = f"It broke the error bound in live traffic, for {', '.join(tools)}. Run `twogear retrain`."
        return judged.model_copy(update={"refusals": [broke, *judged.refusals]})
    return judged


async def _model(
    connection: Connection, agent: str, standing: Standing, version: str | None, recent: Sequence[Observation]
) -> Model | None:
    if version is None:
        return None
    answers = (answer for each in recent for answer in (each.data, each.data.get("beside", {})))
    routes = [answer.get("tool") for answer in answers if answer.get("model_version") == version]
    return Model(
        version=version,
        share=round(standing.shares.get(version, 0.0), 6),
        promoted=version == standing.in_force.champion,
        shadowed_tools=standing.stored.shadowed.get(version, []),
        live_error=live_error.estimate(await labels.sampled(connection, agent, version)),
        decisions=len(routes),
        routes=sum(route is not None for route in routes),
    )


async def status(connection: Connection, agent: str) -> Learning:
    standing = await rollouts.standing(connection, agent)
    recent = [each.decision for each in await labels.observed(connection, agent, goals=False)]
    on = standing.file.version is not None
    versions = [standing.champion, standing.in_force.challenger] if on else [None, None]
    raised = [Alert(**row) for row in await alerts.standing(connection, agent, list(filter(None, versions)))]
    if on and standing.stored.champion and not standing.in_force.champion:
        message = (
            "The agent's tools or bound have changed since the promoted model was trained, so the agent file's "
            "model decides. Run `twogear retrain`, then `twogear promote`."
        )
        raised.append(
            Alert(kind="outdated", model_version=standing.stored.champion, message=message, raised_at=None)
        )
    signals = Counter(signal for each in recent for signal in each.signals)
    return Learning(
        agent=agent,
        max_error=standing.file.max_error,
        labels=await labels.count(connection, agent),
        champion=await _model(connection, agent, standing, versions[0], recent),
        challenger=await _model(connection, agent, standing, versions[1], recent),
        judgement=current_judgement(standing) if on else None,
        feedback={signal: signals[signal] for signal in get_args(Signal)},
        alerts=raised,
    )
