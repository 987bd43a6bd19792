"""The ledger of writes. It follows the records, and refuses a second claim on its own account."""

from twogear.engine.chain import Link
from twogear.engine.state import JobState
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
        fingerprint = (
            state.call.fingerprint if after == "unknown" and state.call and not state.ended else None
        )
        await connection.execute(
            "UPDATE effects SET state = $3, fingerprint = $4 WHERE job = $1 AND step = $2",
            *(link.chain, data["step"], after, fingerprint),
        )
    elif link.kind == "ended" and data["unresolved_step"]:
        await connection.execute(
            "UPDATE effects SET state = 'unknown', fingerprint = NULL WHERE job = $1 AND step = $2",
            *(link.chain, data["unresolved_step"]),
        )


async def unresolved_elsewhere(connection: Connection, job: str, fingerprint: str) -> bool:
    query = "SELECT EXISTS (SELECT FROM effects WHERE fingerprint = $1 AND job <> $2)"
    return bool(await connection.fetchval(query, fingerprint, job))
