"""A company with an OpenID provider: the npm package oidc-provider, which is installed into the cache."""

import hashlib
import os
import shutil
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.support.browsing import Browser
from tests.support.world import KEY
from twogear.api.app import listen
from twogear.launch.stack import LocalStack

_HERE = Path(__file__).parent


def _installed(cache):
    if not shutil.which("npm"):
        (pytest.fail if os.environ.get("REQUIRE_BROWSER") else pytest.skip)(
            "The OpenID provider needs Node.js."
        )
    files = [_HERE / name for name in ("package.json", "package-lock.json", "server.mjs")]
    folder = cache / f"test-openid-{hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:12]}"
    if not (folder / "node_modules" / ".package-lock.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copy(file, folder)
        subprocess.run(["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=folder, check=True)
    return folder / "server.mjs"


class Company:
    def __init__(self, issuer, url):
        self.issuer, self.url = issuer, url

    def behaves(self, **how):
        Browser(self.issuer).post("/test/behaviour", json=how).raise_for_status()

    def employs(self, subject, **claims):
        usual = {"email": f"{subject}@example.com", "email_verified": True, "tenant": "default"}
        Browser(self.issuer).post("/test/people", json={subject: usual | claims}).raise_for_status()

    def dismisses(self, subject):
        Browser(self.issuer).post("/test/people", json={subject: None}).raise_for_status()

    def visit(self, subject, browser, then="/"):
        """The address that the provider sends the browser back to."""
        there, place = (
            Browser(self.issuer),
            browser.get("/sign-in/company", params={"then": then}).headers["location"],
        )
        while not place.startswith(self.url):
            account = {"account": subject} if "/interaction/" in place else None
            place = there.get(place, params=account).headers["location"]
        return place

    def sign_in(self, subject):
        browser = Browser(self.url)
        assert browser.get(self.visit(subject, browser)).status_code == 303
        browser.read_token()
        return browser


@contextmanager
def company_of(world, **settings):
    """A provider, and a second API process on the world's database that signs people in with it."""
    listener = listen("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    command = ["node", _installed(world.settings.cache), f"{url}/sign-in/callback"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as provider:
        try:
            issuer = provider.stdout.readline().strip()
            settings |= {
                "oidc_issuer": issuer,
                "oidc_client_id": "twogear",
                "oidc_client_secret": "the client's secret",
            }
            with closing(LocalStack(world.settings.model_copy(update=settings), KEY)) as stack:
                stack.serve(listener)
                yield Company(issuer, url)
        finally:
            provider.kill()
