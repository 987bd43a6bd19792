"""Sending a workspace's file."""

import mimetypes
from urllib.parse import quote

from fastapi import Response


def download(name: str, body: bytes) -> Response:
    # An agent can be talked into writing anything, and the console is on this origin.
    kind, encoding = mimetypes.guess_type(f"/{name}")
    headers = {
        "Content-Type": kind if kind and not encoding else "application/octet-stream",
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2], safe='')}",
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": "sandbox; default-src 'none'",
    }
    return Response(body, headers=headers)
