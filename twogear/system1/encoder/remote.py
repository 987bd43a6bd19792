"""A back end that sends its batches to decision workers, and reads them itself whenever they fail it."""

import http.client
import json
import random
import ssl
import threading
from collections import deque
from collections.abc import Sequence

import numpy as np

from twogear.faults import log
from twogear.system1.encoder.interface import GPU_BATCH, Backend, Reading, Texts, concatenated
from twogear.system1.tensors import pack, unpack

# About three times what a CPU takes, so that a slow decision worker costs little more than having none.
_PATIENCE_SECONDS, _SECONDS_A_TOKEN = 0.05, 0.001
_PROBE_SECONDS = 1.0
_PROBE = [[0] * 8]


def to_bytes(reading: Reading) -> bytes:
    ends = np.cumsum([len(text) for text in reading.tokens])
    return pack({"pooled": reading.pooled, "tokens": np.concatenate(reading.tokens), "ends": ends}, {})


def from_bytes(data: bytes) -> Reading:
    arrays = unpack(data)[0]
    return Reading(arrays["pooled"], np.split(arrays["tokens"], arrays["ends"][:-1]))


class Link:
    """To one decision worker. It must show this certificate, and is shown this token."""

    def __init__(
        self, host: str, port: int, certificate: str, token: str, device: str, precision: str
    ) -> None:
        self.device, self.precision = device, precision
        self.answers: bool | None = None
        """None until it has been tried. After a failure it gets no batch until a probe succeeds."""
        self._host, self._port, self._headers = host, port, {"Authorization": f"Bearer {token}"}
        self._trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._trust.load_verify_locations(cadata=certificate)
        self._trust.check_hostname = False  # The certificate is of this one process, whatever its address.
        self._idle: deque[http.client.HTTPSConnection] = deque()

    def probe(self) -> None:
        if self.read(_PROBE, _PROBE_SECONDS):
            log.info("The decision worker at %s:%s is in use.", self._host, self._port)
            self.answers = True

    def read(self, texts: Texts, seconds: float) -> Reading | None:
        try:
            connection = self._idle.pop()
            connection.sock.settimeout(seconds)
        except IndexError:
            connection = http.client.HTTPSConnection(
                self._host, self._port, timeout=seconds, context=self._trust
            )
        try:
            connection.request("POST", "/", json.dumps(texts).encode(), self._headers)
            response = connection.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise ValueError(f"HTTP {response.status}")
            reading = from_bytes(response.read())
        except (OSError, http.client.HTTPException, ValueError, KeyError) as error:
            connection.close()
            self._give_up(error)
            return None
        if connection.sock:
            self._idle.append(connection)
        return reading

    def _give_up(self, error: Exception) -> None:
        if self.answers is not False:
            log.warning(
                "The decision worker at %s:%s gave no answer (%s), so this worker decides without it. "
                "If that address cannot be reached from here, set TWOGEAR_DECISIONS_ADVERTISE there.",
                *(self._host, self._port, error),
            )
        self.answers, self._idle = False, deque()


class Offloading:
    """`device` and `precision` are those of this thread's latest pass."""

    def __init__(self, local: Backend, longest_wait: float) -> None:
        self.local, self.name, self._longest_wait = local, local.name, longest_wait
        self.links: Sequence[Link] = ()
        self._latest = threading.local()

    @property
    def device(self) -> str:
        return getattr(self._latest, "reader", self.local).device

    @property
    def precision(self) -> str:
        return getattr(self._latest, "reader", self.local).precision

    @property
    def batch_size(self) -> int:
        on_gpu = any(link.answers and link.device == "cuda" for link in self.links)
        return GPU_BATCH if on_gpu else self.local.batch_size

    def read(self, texts: Texts) -> Reading:
        if len(texts) > GPU_BATCH:
            return concatenated(
                [self.read(texts[at : at + GPU_BATCH]) for at in range(0, len(texts), GPU_BATCH)]
            )
        if answering := [link for link in self.links if link.answers]:
            self._latest.reader = link = random.choice(answering)
            seconds = _PATIENCE_SECONDS + _SECONDS_A_TOKEN * sum(map(len, texts))
            if reading := link.read(texts, min(seconds, self._longest_wait)):
                return reading
        self._latest.reader = self.local
        return self.local.read(texts)
