"""The ledger of writes. It follows the records, and refuses a second claim on its own account."""

from dataclasses import dataclass

from twogear.engine.job.encoding import Record
from twogear.engine.job.records import Answered, CallResult, Checked, Claimed, Ended, LateResult
from twogear.engine.job.state import JobState
from twogear.store.database import Connection

_AFTER_RESULT = {"ok": "done", "failed": "not_done", "unknown": "unknown"}
# A fingerprint has no salt, so it could be matched to a guess at the arguments. Twelve bits of it cannot,
# and still make a person look at one call in 4,096, and at every identical one.
_KEPT_AFTER_ERASURE = 3


@dataclass(frozen=True)
class Duplicates:
    """What other jobs have done with the same call."""

    unresolved: bool
    """An open job has yet to learn its outcome."""
    lost: bool
    """A job has ended without learning it."""
    in_flight: bool
    done_at: float | None


async def project(connection: Connection, state: JobState, record: Record) -> None:
    surprise = None
    match record:
        case Claimed() if record.effect != "read":
            claimed = await connection.fetchval(
                """INSERT INTO effects (tenant, job, step, tool, effect, state, attempts, call)
                   VALUES ($1, $2, $3, $4, $5, 'claimed', $6, $7)
                   ON CONFLICT (job, step) DO UPDATE SET state = 'claimed', attempts = $6, effect = $5, call = $7
                   WHERE effects.state = 'not_done' OR (effects.state, excluded.effect) = ('unknown', 'idempotent')
                   RETURNING true""",
                *(state.tenant, state.uid, record.step, record.tool, record.effect, record.attempt),
                state.sent[record.step].fingerprint,
            )
            if not claimed:
                raise RuntimeError("the ledger refused a second claim on a write")
            return
        case CallResult() if record.effect != "read":
            step, after = (
                record.step,
                _AFTER_RESULT.get(record.outcome, "unknown" if record.doubt else "not_done"),
            )
        case LateResult(outcome="ok"):
            step, after, surprise = record.step, "done", record.surprise
        case Checked(finding="not_done", step=step) | Answered(action="retry", step=int(step)):
            after = "not_done"
        case Ended(unresolved_step=int(step)):
            after = "unknown"
        case _:
            return
    await connection.execute(
        """UPDATE effects SET state = $3, fingerprint = $4, surprise = coalesce($5, surprise), at = clock_timestamp()
           WHERE job = $1 AND step = $2""",
        *(state.uid, step, after, state.sent[step].fingerprint if after == "unknown" else None, surprise),
    )


async def duplicates(
    connection: Connection, job: str, tool: str, fingerprint: str, *, in_turn: bool
) -> Duplicates:
    """With `in_turn`, two jobs that ask at once do not both hear that the other has yet to claim it."""
    if in_turn:
        await connection.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 847202))", fingerprint)
    row = await connection.fetchrow(
        """SELECT coalesce(bool_or(ended_at IS NULL), false), coalesce(bool_or(ended_at IS NOT NULL), false),
               EXISTS (SELECT FROM effects WHERE call = $1 AND state = 'claimed' AND job <> $2),
               (SELECT extract(epoch FROM at)::float8 FROM effects
                WHERE call = $1 AND state = 'done' AND job <> $2 ORDER BY at DESC LIMIT 1)
           FROM effects JOIN jobs ON uid = job WHERE fingerprint = ANY ($3) AND tool = $4 AND job <> $2""",
        *(fingerprint, job, [fingerprint, fingerprint[:_KEPT_AFTER_ERASURE]], tool),
    )
    assert row is not None
    return Duplicates(*row)


async def done_in_family(connection: Connection, job: str, family: str, fingerprint: str) -> bool:
    return bool(
        await connection.fetchval(
            """SELECT EXISTS (SELECT FROM effects JOIN jobs ON uid = job
               WHERE call = $3 AND state = 'done' AND family = $2 AND job <> $1)""",
            *(job, family, fingerprint),
        )
    )


async def dismiss_duplicates(connection: Connection, job: str, fingerprint: str) -> None:
    """A person has approved the call in full knowledge of them. One that is erased may be another call, and stays."""
    await connection.execute(
        "UPDATE effects SET fingerprint = NULL WHERE fingerprint = $1 AND job <> $2", fingerprint, job
    )


async def erase(connection: Connection, jobs: list[str]) -> None:
    update = (
        "UPDATE effects SET call = NULL, fingerprint = left(fingerprint, $2) WHERE job = ANY ($1::uuid[])"
    )
    await connection.execute(update, jobs, _KEPT_AFTER_ERASURE)
