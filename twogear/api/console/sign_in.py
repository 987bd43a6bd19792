"""Signing in with a key or a one-time link, and signing out."""

import ipaddress
import re

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from twogear.api.console.pages import address, page_router, plainly, sign_in_page
from twogear.api.console.visit import Visitor, cookie_name, own_form
from twogear.api.service import Service, Shared
from twogear.engine.errors import Unauthenticated
from twogear.store import sign_ins
from twogear.store.keys import hash_of

router = page_router()

_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


async def link(service: Service, key: str) -> str:
    who = await service.authenticate(key)
    token = await sign_ins.begin(service.database, who.tenant, hash_of(key), is_link=True)
    return address("/sign-in", link=token)


def _on_loopback(request: Request) -> bool:
    host = request.url.hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


async def _enter(request: Request, service: Service, token: str, then: str) -> Response:
    name = await cookie_name(request, service)
    if former := request.cookies.get(name):
        await sign_ins.end(service.database, former)
    # Behind a proxy that rewrites Host, only Origin shows that the browser uses TLS.
    tls = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    response = RedirectResponse(then, 303)
    # Lax, so that a link to an item in a chat message opens it. No GET changes a job.
    response.set_cookie(
        name,
        token,
        max_age=int(sign_ins.LIFETIME.total_seconds()),
        secure=tls or not _on_loopback(request),
        httponly=True,
        samesite="lax",
    )
    return response


@router.get("/sign-in")
async def follow_link(request: Request, service: Shared, link: str = "") -> Response:
    if token := await sign_ins.redeem(service.database, link):
        return await _enter(request, service, token, "/")
    if not link or await service.signed_in(request.cookies.get(await cookie_name(request, service), "")):
        return RedirectResponse("/", 303)
    problem = "This link has been used, or has expired. Sign in with a key, or restart `twogear dev` for a new link."
    return sign_in_page(401, problem=problem)


@router.post("/sign-in")
async def sign_in(request: Request, service: Shared) -> Response:
    form = await own_form(request)
    key, then = form.get("key", "").strip(), form.get("then", "")
    then = then if _OWN_PATH.fullmatch(then) else "/"
    if request.headers.get("origin", "").startswith("http:") and not _on_loopback(request):
        # The browser would drop the cookie, and show this page again with no reason given.
        problem = "Away from its own machine the console needs HTTPS. Put a proxy with TLS in front of it."
        return sign_in_page(403, then=then, problem=problem)
    try:
        who = await service.authenticate(key)
    except Unauthenticated as error:
        return sign_in_page(401, then=then, problem=f"{plainly(error)} Check it, or ask for a new one.")
    return await _enter(
        request, service, await sign_ins.begin(service.database, who.tenant, hash_of(key)), then
    )


@router.post("/sign-out")
async def sign_out(visit: Visitor) -> Response:
    await sign_ins.end(visit.service.database, visit.token)
    response = RedirectResponse("/", 303)
    response.delete_cookie(await cookie_name(visit.request, visit.service))
    return response
