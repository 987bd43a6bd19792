"""Free loopback ports."""

import secrets
import socket

from twogear.engine.errors import Unavailable

LOOPBACK = "127.0.0.1"

# Below the ephemeral range, so that no outgoing connection takes the port of a server that is down.
_CANDIDATES = range(15000, 32000)


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def pick(count: int) -> list[int]:
    ports: set[int] = set()
    for _ in range(1000):
        if is_free(port := secrets.choice(_CANDIDATES)):
            ports.add(port)
        if len(ports) == count:
            return list(ports)
    raise Unavailable(f"No port on {LOOPBACK} can be opened. Check that the loopback interface is up.")
