"""The embedded Postgres and Temporal servers, shared by every process that holds the same home."""

from twogear.launch.embedded.stack import Services

__all__ = ["Services"]
