"""Who is at the browser, and whether a form really came from one of the console's pages."""

import hashlib
import hmac
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote
from zoneinfo import ZoneInfo

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import Field

from twogear.api.console.pages import html
from twogear.api.service import Service, Shared
from twogear.engine.errors import Forbidden, InvalidRequest, Unauthenticated
from twogear.engine.policy.roles import Principal
from twogear.store import agents, sign_ins, switches
from twogear.store.database import Connection
from twogear.store.reporting import waiting

if TYPE_CHECKING:
    from twogear.api.console.oidc import Company

_MOST_FIELDS = 2000


@dataclass(frozen=True)
class Visit:
    request: Request
    service: Service
    who: Principal
    token: str
    form: dict[str, str]

    @property
    def csrf(self) -> str:
        return hmac.new(self.token.encode(), b"form", hashlib.sha256).hexdigest()

    def field(self, name: str) -> str | None:
        """None if it is blank."""
        typed = self.form.get(name, "")
        return typed if typed.strip() else None

    @property
    def zone(self) -> tzinfo:
        return _zone(self.request)

    def query(self, *names: str) -> dict[str, str]:
        return {name: self.request.query_params.get(name, "") for name in names}

    def snapshot(self) -> AbstractAsyncContextManager[Connection]:
        return self.service.database.transaction(self.who.tenant, "snapshot")

    async def agents(self, named: str | None) -> tuple[str | None, list[str]]:
        """The agent that a page is about, and all that it could be about."""
        async with self.service.transaction(self.who) as connection:
            names = await agents.names(connection)
        if named:
            return await self.service.agent(named), names
        default = self.service.default_agent
        return default if default in names else next(iter(names), None), names

    def part(self, template: str, **values: Any) -> str:
        return html(template, who=self.who, csrf=self.csrf, zone=self.zone, **values)

    async def page(self, template: str, **values: Any) -> Response:
        async with self.service.transaction(self.who) as connection:
            mine = await waiting.count(connection, waiting.Filter(self.who))
            halts = await switches.halts(connection, self.who)
        return HTMLResponse(self.part(template, mine=mine, halts=halts, **values))


def _zone(request: Request) -> tzinfo:
    """The page's script leaves the browser's zone in a cookie."""
    try:
        return ZoneInfo(unquote(request.cookies["twogear-zone"]))
    except (KeyError, ValueError, OSError):
        return UTC


_Day = Annotated[date, Field(gt=date(1000, 1, 1), lt=date(9000, 1, 1))] | Literal[""]


async def _days(
    request: Request, since: _Day = "", until: _Day = ""
) -> tuple[datetime | None, datetime | None]:
    """From the start of one of the viewer's days to the end of another."""
    first, last = (
        datetime.combine(day + timedelta(days=later), time(), _zone(request)) if day else None
        for later, day in enumerate((since, until))
    )
    return first, last


Days = Annotated[tuple[datetime | None, datetime | None], Depends(_days)]


async def cookie_name(request: Request, service: Service) -> str:
    """Cookies ignore ports, so under one name two installations on a host would sign each other out."""
    state = request.app.state
    if not hasattr(state, "cookie_name"):
        state.cookie_name = f"twogear-{await sign_ins.installation(service.database)}"
    return str(state.cookie_name)


async def own_form(request: Request) -> dict[str, str]:
    """SameSite would let in another port of this host, and a sibling domain. The browser says which it was."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site != "same-origin" and (
        site or (origin and origin.partition("://")[2] != request.headers.get("host"))
    ):
        raise Forbidden("Another site sent this form, so nothing was done. Use the console's own page.")
    try:
        fields = parse_qsl(
            (await request.body()).decode(), keep_blank_values=True, max_num_fields=_MOST_FIELDS
        )
    except ValueError:
        raise InvalidRequest("The form cannot be read. Load the page again.") from None
    # Browsers send every line break as CRLF.
    return {name: value.replace("\r\n", "\n") for name, value in fields}


def company_of(request: Request) -> "Company | None":
    company: Company | None = request.app.state.company
    return company


async def signed_in(
    request: Request, service: Service, *, confirm: bool = False
) -> tuple[str, Principal] | None:
    """The cookie's token and whom it stands for. With `confirm`, a person's provider is asked just now."""
    token = request.cookies.get(await cookie_name(request, service)) if request.cookies else None
    if not token or not (found := await sign_ins.find(service.database, token)):
        return None
    if found.person is None:
        who = await service.key_holder(found.key_hash, request.scope)
    elif company := company_of(request):
        who = await company.confirm(token) if confirm or found.is_due else found.person
    else:
        who = None
    return (token, who) if who else None


async def _enter(request: Request, service: Service, *, acts: bool) -> Visit:
    if not (found := await signed_in(request, service, confirm=acts)):
        raise Unauthenticated("You are signed out. Load the page again to sign in.")
    token, who = found
    service.rate_limiter.admit(who)
    posted = request.method != "GET"
    visit = Visit(request, service, who, token, await own_form(request) if posted else {})
    if posted and not hmac.compare_digest(visit.form.get("csrf", "").encode(), visit.csrf.encode()):
        raise Forbidden(
            "This form is not from your present sign-in, so nothing was done. Load the page again."
        )
    return visit


async def _visitor(request: Request, service: Shared) -> Visit:
    return await _enter(request, service, acts=request.method != "GET")


async def _reader(request: Request, service: Shared) -> Visit:
    return await _enter(request, service, acts=False)


Visitor = Annotated[Visit, Depends(_visitor)]
Reader = Annotated[Visit, Depends(_reader)]
"""For a form that needs no rights."""
