"""The ledger of writes. It follows the records, and refuses a second claim on its own account."""

from typing import Literal

from twogear.engine.audit.chain import Link
from twogear.engine.job.state import JobState
from twogear.store.database import Connection

_AFTER_RESULT = {"ok": "done", "failed": "not_done", "unknown": "unknown"}


def _state_after(link: Link) -> str | None:
    data = link.data
    if link.kind == "result" and data["effect"] != "read":
        return _AFTER_RESULT.get(data["outcome"], "unknown" if data.get("doubt") else "not_done")
    found_undone = link.kind == "checked" and data["finding"] == "not_done"
    return "not_done" if found_undone or (link.kind == "answered" and data["action"] == "retry") else None


async def project(connection: Connection, link: Link, state: JobState) -> None:
    data = link.data
    if link.kind == "claimed" and data["effect"] != "read":
        claimed = await connection.fetchval(
            """INSERT INTO effects VALUES ($1, $2, $3, $4, $5, 'claimed', $6)
               ON CONFLICT (job, step) DO UPDATE SET state = 'claimed', attempts = $6
               WHERE effects.state = 'not_done' OR (effects.state, effects.effect) = ('unknown', 'idempotent')
               RETURNING true""",
            *(link.tenant, link.chain, data["step"], data["tool"], data["effect"], data["attempt"]),
        )
        if not claimed:
            raise RuntimeError("the ledger refused a second claim on a write")
    elif after := _state_after(link):
        fingerprint = state.call.fingerprint if after == "unknown" and state.call else None
        await connection.execute(
            "UPDATE effects SET state = $3, fingerprint = $4 WHERE job = $1 AND step = $2",
            *(link.chain, data["step"], after, fingerprint),
        )
    elif link.kind == "ended" and data["unresolved_step"] and state.call:
        await connection.execute(
            "UPDATE effects SET state = 'unknown', fingerprint = $3 WHERE job = $1 AND step = $2",
            *(link.chain, data["unresolved_step"], state.call.fingerprint),
        )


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
