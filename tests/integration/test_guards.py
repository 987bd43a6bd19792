"""What is refused before a route sees it, and the shape of a refusal."""

import gzip
import json
from unittest.mock import Mock

import httpx2
import pytest

from tests.support.world import KEY, World
from twogear.api.guards import RateLimiter, zstd
from twogear.engine.errors import Unavailable
from twogear.engine.limits import MAX_REQUEST_BYTES

JSON = {"Content-Type": "application/json"}
ENCODINGS = {"gzip": gzip.compress, "zstd": zstd.compress}


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("guards")) as shared:
        shared.start(worker=False)
        yield shared


@pytest.fixture
def http(world):
    with httpx2.Client(
        base_url=world.stack.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60
    ) as client:
        yield client


def refusal(response):
    error = response.json()["error"]
    assert set(error) == {"type", "code", "message", "param", "detail"}
    assert response.headers["UHP-Version"] == "2026-10-19"
    return response.status_code, error["type"], error["code"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_compressed_body_is_read_up_to_the_limit(http, encoding):
    compress, headers = ENCODINGS[encoding], JSON | {"Content-Encoding": encoding}
    body = compress(json.dumps({"name": encoding}).encode())
    assert "api_key" in http.post("/api/keys", content=body, headers=headers).json()

    swollen = http.post("/v1/responses", content=compress(b" " * (MAX_REQUEST_BYTES + 1)), headers=headers)
    assert refusal(swollen) == (413, "invalid_request_error", "file_too_large")
    assert swollen.json()["error"]["detail"] == {"max_bytes": MAX_REQUEST_BYTES}
    for damaged in (body[:-4], b"{}", compress(b"[" * 100_000)):
        assert refusal(http.post("/v1/responses", content=damaged, headers=headers))[::2] == (
            400,
            "invalid_input",
        )


def test_each_refusal_has_the_shape_of_its_side(http):
    for body, headers in (
        (b"[" * 100 + b"]" * 100, JSON),
        (b"nonsense", {"Content-Type": "text/plain"}),
        (b"{}", JSON | {"Content-Encoding": "br"}),
    ):
        assert refusal(http.post("/v1/responses", content=body, headers=headers))[::2] == (
            400,
            "invalid_input",
        )
        native = http.post("/api/jobs", content=body, headers=headers)
        assert (native.status_code, set(native.json()["error"])) == (422, {"code", "message"})
        assert "UHP-Version" not in native.headers
    assert refusal(http.post("/v1/responses", content=b" " * (MAX_REQUEST_BYTES + 1)))[0] == 413
    assert refusal(http.get("/v1/nothing")) == (404, "invalid_request_error", "twogear_not_found")
    assert refusal(http.get("/v1/uhp", headers={"UHP-Version": "1999"}))[2] == "unsupported_protocol_version"


def test_a_flood_is_refused_in_the_protocols_shape(world, http, monkeypatch):
    monkeypatch.setattr(world.stack._service, "rate_limiter", RateLimiter(0.001))
    first, second = http.get("/v1/harnesses"), http.get("/v1/harnesses")

    assert (first.json(), second.headers["Retry-After"]) == ({"harnesses": []}, "1")
    assert refusal(second) == (429, "rate_limit_error", "rate_limited")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (KeyError("db.internal"), (500, "server_error", "twogear_internal_error")),
        (Unavailable("db.internal"), (503, "server_error", "harness_unavailable")),
    ],
)
def test_a_fault_is_reported_without_its_text(http, monkeypatch, fault, expected):
    monkeypatch.setattr("twogear.store.agents.listing", Mock(side_effect=fault))
    response = http.get("/v1/harnesses")

    assert (refusal(response), "db.internal" in response.text) == (expected, False)


def test_a_form_sent_to_a_json_route_is_told_what_to_send(http):
    response = http.post("/api/jobs", data={"goal": "Go"})

    assert response.status_code == 422
    assert "Content-Type: application/json" in response.json()["error"]["message"]
