"""Postgres: plain SQL through asyncpg."""
