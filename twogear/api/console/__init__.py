"""The console: pages for approvers and auditors. Its routes are no public contract."""

from fastapi import FastAPI

from twogear.api.console import assets, inbox, jobs, overview, review, sign_in

ROUTERS = [part.router for part in (assets, sign_in, inbox, jobs, review, overview)]


def install(app: FastAPI) -> None:
    for router in ROUTERS:
        app.include_router(router, include_in_schema=False)
