"""The certificates that HTTP clients trust."""

import ssl
from functools import cache

import httpx2


@cache
def trusted() -> ssl.SSLContext:
    """Shared, since loading them takes tens of milliseconds, also for a client that never uses TLS."""
    return httpx2.create_ssl_context()
