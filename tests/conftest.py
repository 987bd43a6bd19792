import gc
import os

import pytest
from hypothesis import settings as hypothesis_settings

from tests.support.servers import throwaway_services
from tests.support.shortcuts import EncoderMemory
from tests.support.world import World

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")
gc.set_threshold(20_000)  # As the command does.


@pytest.fixture(scope="session", autouse=True)
def _own_settings():
    """A developer's own server, key or LLM must never be reached by a test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("TWOGEAR_", "LLM_", "SHOP_", "OTEL_")) and name != "TWOGEAR_CACHE":
                patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    """TEST_SERVICES_HOME names a home whose servers several runs share, as the workers of one run do."""
    run = tmp_path_factory.getbasetemp()
    run = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run
    home = os.environ.get("TEST_SERVICES_HOME") or run / "services"
    with throwaway_services(home) as running:
        yield running


@pytest.fixture
def world(services, tmp_path):
    with World(services, tmp_path) as fresh:
        yield fresh


@pytest.fixture(scope="module")
def module_world(services, tmp_path_factory):
    """Start it once, and give each test `new_tenant()`."""
    with World(services, tmp_path_factory.mktemp("world")) as shared:
        yield shared


@pytest.fixture(scope="session", autouse=True)
def _encoder_memory():
    with EncoderMemory() as memory:
        yield memory


@pytest.fixture
def forgetful_encoder(_encoder_memory, monkeypatch):
    """For tests that a second pass of the encoder gives what the first did."""
    monkeypatch.setattr(_encoder_memory, "on", False)
