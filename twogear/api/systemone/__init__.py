"""The System One API."""

from fastapi import FastAPI


def install(app: FastAPI) -> None:
    pass


def served_models() -> list[dict[str, str]]:
    return []
