"""The auditor's page: calls by tool, approver, source, outcome and dates."""

from typing import Annotated, Literal, get_args

from fastapi import Depends, Query, Response

from twogear.api.console.pages import page_router
from twogear.api.console.visit import Days, Visitor
from twogear.api.native import audit
from twogear.engine.job.records import Source
from twogear.schemas.insights import CallOutcome
from twogear.store.reporting import calls

router = page_router()

_PAGE = 50
_LARGEST_CONTENT = 64 * 2**10
_SOURCES = get_args(Source)


async def _filter(
    days: Days,
    tool: str = "",
    approved_by: str = "",
    source: str = "",
    outcome: CallOutcome | Literal[""] = "",
) -> calls.Filter:
    return calls.Filter(tool or None, approved_by.strip() or None, source or None, outcome or None, *days)


Wanted = Annotated[calls.Filter, Depends(_filter)]


@router.get("/calls")
async def list_calls(
    visit: Visitor, wanted: Wanted, job: str | None = None, seq: Annotated[int, Query(ge=0, lt=2**31)] = 0
) -> Response:
    """`job` and `seq` name the last call of the page before."""
    async with visit.snapshot() as connection:
        before = await calls.position(connection, job, seq) if job else None
        found = await calls.newest(connection, wanted, before, _PAGE + 1, _LARGEST_CONTENT)
        tools = await calls.tools(connection, "calls")
    return await visit.page(
        "calls",
        calls=found[:_PAGE],
        more=len(found) > _PAGE,
        paged=before is not None,
        query=visit.query("tool", "approved_by", "source", "outcome", "since", "until"),
        tools=tools,
        sources=_SOURCES,
        outcomes=get_args(CallOutcome),
    )


@router.get("/calls.csv")
async def export_calls(visit: Visitor, wanted: Wanted) -> Response:
    return audit.calls_as_csv(visit.who, visit.service, wanted)
