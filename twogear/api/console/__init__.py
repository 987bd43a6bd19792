"""The console: pages for approvers and auditors. Its routes are no public contract."""

from fastapi import FastAPI

from twogear.api.console import assets, calls, inbox, jobs, learning, overview, pages, sign_in

ROUTERS = [part.router for part in (assets, sign_in, inbox, jobs, calls, learning, overview)]


def install(app: FastAPI) -> None:
    service, app.state.company = app.state.service, None
    if service.settings.oidc_issuer:
        from twogear.api.console.oidc import Company  # Authlib is slow to import.

        app.state.company = Company(service.settings, service.database)
    for router in ROUTERS:
        app.include_router(router, include_in_schema=False)
    app.router.default = pages.or_no_such_page(app.router.default)
