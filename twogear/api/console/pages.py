"""What every page shares: its headers, its templates, and how a refusal looks."""

from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from functools import cache, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from twogear.api.console import assets, text
from twogear.api.refusals import Refused, refusal
from twogear.engine.audit import words
from twogear.engine.errors import InvalidRequest, NotFound, TwogearError, Unauthenticated
from twogear.faults import log_fault

if TYPE_CHECKING:
    from jinja2 import Environment

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_NOT_PAGES = ("/api/", "/v1/", "/mcp/")
_HELP = {
    "inbox": ("/", "the inbox"),
    "jobs": ("/jobs", "the list of jobs"),
    "calls": ("/calls", "the list of calls"),
    "learning": ("/learning", "the learning page"),
    "review": ("/review", "review"),
    "labels": ("/labels", "the labels"),
    "overview": ("/overview", "the overview"),
}


def address(path: str, **query: Any) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


@cache
def _templates() -> "Environment":
    # Most processes that serve the API are one command's, and never show a page.
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=text.visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters.update(text.FILTERS)
    templates.globals.update(
        asset=assets.address, address=address, cautions=text.cautions, now=partial(datetime.now, UTC)
    )
    return templates


def html(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.html").render(values)


def by_script(request: Request) -> bool:
    """The page's script shows an answer in place, so that what was typed stays."""
    return request.headers.get("x-requested-with") == "fetch"


def go_to(request: Request, path: str) -> Response:
    if by_script(request):
        return Response(status_code=204, headers={"Location": path})
    return RedirectResponse(path, 303)


def sign_in_page(request: Request, status: int, *, then: str = "/", problem: str | None = None) -> Response:
    company = request.app.state.company is not None
    return HTMLResponse(html("sign_in", then=then, problem=problem, company=company), status)


def plainly(error: TwogearError) -> str:
    return words.plain(str(error))


def _refused(request: Request, error: TwogearError) -> Response:
    status, message = refusal(request.scope, error).status_code, plainly(error)
    if by_script(request):
        return PlainTextResponse(text.visible(message), status)
    if isinstance(error, Unauthenticated) and request.method == "GET":
        wanted = text.segment(request.scope["path"]).replace("%2F", "/")
        query = request.scope["query_string"].decode("latin-1")
        return sign_in_page(
            request, 200 if wanted == "/" else status, then=f"{wanted}?{query}".removesuffix("?")
        )
    helps = _HELP.get(request.scope["path"].split("/")[1], _HELP["inbox"])
    return HTMLResponse(html("refused", status=status, message=message, helps=helps), status)


def or_no_such_page(fallback: ASGIApp) -> ASGIApp:
    """A browser that asks for an address that nothing serves gets a page. A program gets `fallback`."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        is_page = scope["type"] == "http" and not f"{scope['path']}/".startswith(_NOT_PAGES)
        if not (is_page and "text/html" in Request(scope).headers.get("accept", "")):
            await fallback(scope, receive, send)
            return
        response = _refused(Request(scope), NotFound("There is no page at this address."))
        response.headers.update(_HEADERS)
        await response(scope, receive, send)

    return answer


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def as_page(request: Request) -> Response:
            try:
                response = await handle(request)
            except TwogearError as error:
                response = _refused(request, error)
            except (RequestValidationError, ValidationError) as error:
                first = error.errors()[0]
                name = words.say(
                    "".join(map(str, first["loc"][1:2] or first["loc"])) or "form", "field"
                ).lower()
                cause = first["msg"].removeprefix("Value error, ") if first["type"] == "value_error" else ""
                message = f"The {name} cannot be used{cause and f': {cause}'}. Correct it, and try again."
                response = _refused(request, InvalidRequest(message))
            except Exception as error:
                log_fault("A page", error)
                message = "Twogear itself failed, and has logged why. Load the page again to see what stands."
                response = _refused(request, Refused(500, "internal_error", message))
            response.headers.update(_HEADERS)
            return response

        return as_page


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute)
