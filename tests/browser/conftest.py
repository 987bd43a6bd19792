"""Real Chromium. CHROMIUM names its program, if that is not on PATH under a usual name."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.post_room import post_room
from tests.support.world import with_system1

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def chromium():
    names = [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else _NAMES
    if program := next(filter(None, map(shutil.which, names)), None):
        return program
    give_up = pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip
    return give_up(f"No browser: none of {', '.join(names)} is on PATH. Install Chromium, or set CHROMIUM.")


@pytest.fixture(scope="module")
def room(chromium, module_world):
    return post_room(module_world, system1=with_system1()["system1"])


# Playwright keeps an event loop running in this thread, so it starts after the world and ends before it.
@pytest.fixture(scope="module")
def browser(chromium, room):
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_NO_BACKGROUND_TRAFFIC)


@pytest.fixture
def page(browser, room):
    """Fails its test if a script throws, the content security policy is broken, or another site is asked."""
    context, faults = browser.new_context(base_url=room.stack.url, timezone_id="America/Los_Angeles"), []
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on(
        "request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url)
    )
    yield page
    context.close()
    assert faults == []
