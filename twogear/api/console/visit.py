"""Who is at the browser, and whether a form really came from one of the console's pages."""

import hashlib
import hmac
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse

from twogear.api.console.pages import html
from twogear.api.service import Service, Shared
from twogear.engine.errors import Forbidden, InvalidRequest, Unauthenticated
from twogear.engine.policy.roles import Principal
from twogear.store import agents, browsing, sign_ins, switches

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

    async def agents(self, named: str | None) -> tuple[str | None, list[str]]:
        """The agent that a page is about, and all that it could be about."""
        async with self.service.transaction(self.who) as connection:
            names = await agents.names(connection)
        if named:
            return await self.service.agent(named), names
        default = self.service.default_agent
        return default if default in names else next(iter(names), None), names

    def part(self, template: str, **values: Any) -> str:
        return html(template, who=self.who, csrf=self.csrf, **values)

    async def page(self, template: str, **values: Any) -> Response:
        async with self.service.transaction(self.who) as connection:
            waiting, halts = await browsing.waiting(connection), await switches.halts(connection, self.who)
        return HTMLResponse(self.part(template, waiting=waiting, halts=halts, **values))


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


async def _visit(request: Request, service: Shared) -> Visit:
    token = request.cookies.get(await cookie_name(request, service)) if request.cookies else None
    who = await service.signed_in(token) if token else None
    if not (token and who):
        raise Unauthenticated("You are signed out. Load the page again to sign in.")
    service.rate_limiter.admit(who)
    posted = request.method != "GET"
    visit = Visit(request, service, who, token, await own_form(request) if posted else {})
    if posted and not hmac.compare_digest(visit.form.get("csrf", "").encode(), visit.csrf.encode()):
        raise Forbidden(
            "This form is not from your present sign-in, so nothing was done. Load the page again."
        )
    return visit


Visitor = Annotated[Visit, Depends(_visit)]
