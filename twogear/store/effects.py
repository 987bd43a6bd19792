"""The ledger of writes. It follows the records, and refuses a second claim on its own account."""

from typing import Literal

from twogear.engine.job.encoding import Record
from twogear.engine.job.records import Answered, CallResult, Checked, Claimed, Ended
from twogear.engine.job.state import JobState
from twogear.store.database import Connection

_AFTER_RESULT = {"ok": "done", "failed": "not_done", "unknown": "unknown"}


async def project(connection: Connection, state: JobState, record: Record) -> None:
    match record:
        case Claimed() if record.effect != "read":
            claimed = await connection.fetchval(
                """INSERT INTO effects VALUES ($1, $2, $3, $4, $5, 'claimed', $6)
                   ON CONFLICT (job, step) DO UPDATE SET state = 'claimed', attempts = $6
                   WHERE effects.state = 'not_done' OR (effects.state, effects.effect) = ('unknown', 'idempotent')
                   RETURNING true""",
                *(state.tenant, state.uid, record.step, record.tool, record.effect, record.attempt),
            )
            if not claimed:
                raise RuntimeError("the ledger refused a second claim on a write")
            return
        case CallResult() if record.effect != "read":
            step, after = (
                record.step,
                _AFTER_RESULT.get(record.outcome, "unknown" if record.doubt else "not_done"),
            )
        case Checked(finding="not_done", step=step) | Answered(action="retry", step=int(step)):
            after = "not_done"
        case Ended(unresolved_step=int(step)):
            after = "unknown"
        case _:
            return
    fingerprint = state.call.fingerprint if after == "unknown" and state.call else None
    update = "UPDATE effects SET state = $3, fingerprint = $4 WHERE job = $1 AND step = $2"
    await connection.execute(update, state.uid, step, after, fingerprint)


async def duplicate(connection: Connection, job: str, fingerprint: str) -> Literal["open", "ended"] | None:
    """Whether another job sent this call with no known outcome, and whether it can still resolve that."""
    still_open = await connection.fetchval(
        """SELECT bool_or(ended_at IS NULL) FROM effects JOIN jobs ON uid = job
           WHERE fingerprint = $1 AND job <> $2""",
        *(fingerprint, job),
    )
    return None if still_open is None else "open" if still_open else "ended"


async def dismiss_duplicates(connection: Connection, job: str, fingerprint: str) -> None:
    """A person has approved the call in full knowledge of them."""
    await connection.execute(
        "UPDATE effects SET fingerprint = NULL WHERE fingerprint = $1 AND job <> $2", fingerprint, job
    )
