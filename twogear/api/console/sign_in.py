"""Signing in with a company account, a key or a one-time link, and signing out."""

import hmac
import ipaddress
import re
from urllib.parse import parse_qsl, urlencode

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from twogear.api.console.pages import address, page_router, plainly, sign_in_page
from twogear.api.console.visit import Reader, company_of, cookie_name, own_form, signed_in
from twogear.api.service import Service, Shared
from twogear.engine.errors import Forbidden, Unauthenticated, Unavailable
from twogear.store import sign_ins
from twogear.store.keys import hash_of

router = page_router()

_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")
_CALLBACK = "/sign-in/callback"
_ATTEMPT_SECONDS = 900


async def _for_key(service: Service, key: str, request: Request | None) -> str:
    """With no request, the token is a link's."""
    who = await service.authenticate(key, request.scope if request else None)
    async with service.transaction(who) as connection:
        return await sign_ins.begin(connection, who.tenant, hash_of(key), is_link=request is None)


async def link(service: Service, key: str) -> str:
    return address("/sign-in", link=await _for_key(service, key, None))


def _own_path(then: str) -> str:
    return then if _OWN_PATH.fullmatch(then) else "/"


def _on_loopback(request: Request) -> bool:
    host = request.url.hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _uses_tls(request: Request) -> bool:
    """Behind a proxy that rewrites Host, only these headers show it."""
    told = (
        request.url.scheme,
        request.headers.get("origin", ""),
        request.headers.get("x-forwarded-proto", ""),
    )
    return any(each.startswith("https") for each in told) or not _on_loopback(request)


async def _enter(request: Request, service: Service, token: str, then: str) -> Response:
    name = await cookie_name(request, service)
    if former := request.cookies.get(name):
        await sign_ins.end(service.database, former)
    response = RedirectResponse(then, 303)
    # Lax, so that a link to an item in a chat message opens it. No GET changes a job.
    response.set_cookie(
        name,
        token,
        max_age=int(sign_ins.LIFETIME.total_seconds()),
        secure=_uses_tls(request),
        httponly=True,
        samesite="lax",
    )
    return response


@router.get("/sign-in")
async def follow_link(request: Request, service: Shared, link: str = "") -> Response:
    if token := await sign_ins.redeem(service.database, link):
        return await _enter(request, service, token, "/")
    if not link or await signed_in(request, service):
        return RedirectResponse("/", 303)
    problem = "This link has been used, or has expired. Sign in here, or ask for a new link."
    return sign_in_page(request, 401, problem=problem)


@router.post("/sign-in")
async def sign_in(request: Request, service: Shared) -> Response:
    form = await own_form(request)
    key, then = form.get("key", "").strip(), _own_path(form.get("then", ""))
    if request.headers.get("origin", "").startswith("http:") and not _on_loopback(request):
        # The browser would drop the cookie, and show this page again with no reason given.
        problem = "Away from its own machine the console needs HTTPS. Put a proxy with TLS in front of it."
        return sign_in_page(request, 403, then=then, problem=problem)
    try:
        token = await _for_key(service, key, request)
    except Unauthenticated as error:
        return sign_in_page(
            request, 401, then=then, problem=f"{plainly(error)} Check it, or ask for a new one."
        )
    return await _enter(request, service, token, then)


@router.get("/sign-in/company")
async def go_to_provider(request: Request, service: Shared, then: str = "/") -> Response:
    if (company := company_of(request)) is None:
        return RedirectResponse("/", 303)
    # The provider sends a browser back only to an address that is registered there, whatever these headers say.
    host = request.headers.get("x-forwarded-host", request.url.netloc).partition(",")[0].strip()
    redirect_uri = f"{'https' if _uses_tls(request) else 'http'}://{host}{_CALLBACK}"
    try:
        attempt = await company.begin(redirect_uri)
    except (Unauthenticated, Unavailable) as error:
        return sign_in_page(request, 503, then=_own_path(then), problem=str(error))
    response = RedirectResponse(attempt.pop("url"), 303)
    response.set_cookie(
        f"{await cookie_name(request, service)}-attempt",
        urlencode(attempt | {"redirect_uri": redirect_uri, "then": then[:2000]}),
        max_age=_ATTEMPT_SECONDS,
        path=_CALLBACK,
        secure=_uses_tls(request),
        httponly=True,
        samesite="lax",
    )
    return response


async def _redeem(request: Request, service: Service, attempt: dict[str, str]) -> Response:
    company, query = company_of(request), request.query_params
    kept = {name: attempt.get(name, "") for name in ("redirect_uri", "nonce", "code_verifier")}
    same_browser = hmac.compare_digest(attempt.get("state", "").encode(), query.get("state", "").encode())
    if not (company and same_browser and attempt.get("state") and all(kept.values())):
        raise Unauthenticated("This sign-in was not begun in this browser, or took too long. Sign in again.")
    if "code" not in query:
        raise Unauthenticated("Your company's sign-in service did not let you in. Ask whoever manages it.")
    token = await company.finish(query["code"], **kept)
    return await _enter(request, service, token, _own_path(attempt.get("then", "")))


@router.get(_CALLBACK)
async def come_back(request: Request, service: Shared) -> Response:
    cookie = f"{await cookie_name(request, service)}-attempt"
    attempt = dict(parse_qsl(request.cookies.get(cookie, "")))
    try:
        response = await _redeem(request, service, attempt)
    except (Unauthenticated, Forbidden, Unavailable) as error:
        status = 403 if isinstance(error, Forbidden) else 503 if isinstance(error, Unavailable) else 401
        response = sign_in_page(request, status, then=_own_path(attempt.get("then", "")), problem=str(error))
    response.delete_cookie(cookie, path=_CALLBACK)
    return response


@router.post("/sign-out")
async def sign_out(visit: Reader) -> Response:
    await sign_ins.end(visit.service.database, visit.token)
    response = RedirectResponse("/", 303)
    response.delete_cookie(await cookie_name(visit.request, visit.service))
    return response
