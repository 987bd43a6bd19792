"""Company sign-in, against a certified OpenID provider on loopback that requires PKCE."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest

from tests.support.browsing import Browser
from tests.support.openid import company_of
from tests.support.post_room import calling, post_room
from tests.support.world import KEY
from twogear.api.console import oidc
from twogear.engine.errors import ConfigError, InvalidRequest


@pytest.fixture(scope="module")
def room(module_world):
    return post_room(module_world)


@pytest.fixture(scope="module")
def _company(room):
    room.sql("INSERT INTO tenants (id) VALUES ('second')")
    with company_of(room) as running:
        yield running


@pytest.fixture
def company(_company):
    _company.behaves(idTokenSeconds=3600, refresh=True, userinfo=True, down=False)
    return _company


def waiting_refund(room, order):
    job = room.client.run(calling("refund", order_id=order, cents=5))
    return job, f"/inbox/{job.pending[0].id}"


def test_a_person_approves_under_a_name_that_no_key_can_have(room, company):
    company.employs("ann", roles=["finance", "*"])
    job, item = waiting_refund(room, "A-1")
    browser = Browser(company.url)
    assert "/sign-in/company?then=%2Finbox%2F" in browser.get(item).text
    assert browser.get(company.visit("ann", browser, then=item)).headers["location"] == item
    browser.read_token()

    assert browser.submit("/overview/halt", what="everything", tenant="default").status_code == 403
    assert browser.submit(item, action="approve").status_code == 303
    assert [each.data["by"] for each in room.records(job, "answered")] == ["sso/ann@example.com"]
    (entry,) = (each.data for each in room.client.audit_show() if each.kind == "signed_in")
    assert entry == {
        "name": "sso/ann@example.com",
        "issuer": company.issuer,
        "subject": "ann",
        "roles": ["finance"],
    }
    with pytest.raises(InvalidRequest):
        room.client.keys_create("sso/ann@example.com")
    assert Browser(company.url, KEY).signed_in()


def test_a_name_stays_with_its_person_and_so_does_the_four_eyes_rule(room, company):
    company.employs("bob", roles=["finance"])
    started = company.sign_in("bob").submit(
        "/jobs", goal=calling("refund", order_id="A-2", cents=5), id="bobs"
    )
    assert started.status_code == 303
    job = room.client.wait("bobs")
    item = f"/inbox/{job.pending[0].id}"

    company.employs("bob", roles=["finance"], email="robert@example.com")
    company.employs("heir", roles=["finance"], email="bob@example.com")
    company.employs("claimant", email="cfo@example.com", email_verified=False)
    assert company.sign_in("bob").submit(item, action="approve").status_code == 403
    assert company.sign_in("heir").submit(item, action="approve").status_code == 303
    assert room.records(job, "answered")[0].data["by"].startswith("sso/bob@example.com#")
    assert "cfo@" not in company.sign_in("claimant").get("/").text


@pytest.mark.parametrize("tenant", [None, "nowhere", "*", 7, [], ["default", "second"]])
def test_someone_with_no_single_tenant_gets_nothing(room, company, tenant):
    company.employs("stray", tenant=tenant, roles=["admin"])
    browser = Browser(company.url)
    refused = browser.get(company.visit("stray", browser))

    assert (refused.status_code, "tenant here" in refused.text, browser.signed_in()) == (403, True, False)
    assert not room.sql("SELECT * FROM people WHERE subject = 'stray'")


def test_a_wrong_state_another_browser_and_a_reused_code_sign_nobody_in(company):
    company.employs("cy")
    browser, other = Browser(company.url), Browser(company.url)
    back = company.visit("cy", browser)
    attempt = dict(browser.cookies)

    assert other.get(back).status_code == other.get(back.partition("&state")[0]).status_code == 401
    other.cookies.update(attempt)
    assert other.get(back.replace("state=", "state=x")).status_code == 401
    assert browser.get(back).status_code == 303 and browser.signed_in()
    other.cookies.update(attempt)
    again = other.get(back)
    assert (again.status_code, "did not confirm who you are" in again.text) == (401, True)
    assert not other.signed_in()


def test_an_expired_token_signs_nobody_in(company, caplog):
    company.employs("late")
    company.behaves(idTokenSeconds=-300)
    browser = Browser(company.url)
    assert browser.get(company.visit("late", browser)).status_code == 401
    assert "expired" in caplog.text and not browser.signed_in()


@pytest.mark.parametrize("how", [{}, {"refresh": False}, {"userinfo": False}])
def test_a_lost_role_counts_at_once_and_a_lost_tenant_or_account_ends_the_sign_in(
    room, company, monkeypatch, how
):
    company.behaves(**how)
    name = "dee" + "".join(how)
    for subject in (name, "mover", "leaver"):
        company.employs(subject, roles=["finance"])
    dee = company.sign_in(name)
    job, item = waiting_refund(room, f"A-3{name}")
    company.employs(name)
    assert dee.submit(item, action="approve").status_code == 403
    assert dee.signed_in() and not room.records(job, "answered")
    noted = [each.data for each in room.client.audit_show() if each.kind == "signed_in"]
    assert [each["roles"] for each in noted if each["subject"] == name] == [["finance"], []]

    monkeypatch.setattr(oidc, "CHECK_EVERY", timedelta(0))
    mover, leaver = company.sign_in("mover"), company.sign_in("leaver")
    with ThreadPoolExecutor(4) as tabs:  # The provider ends a sign-in whose refresh token is used twice.
        assert all(tabs.map(lambda _: mover.signed_in(), range(4)))
    company.employs("mover", tenant="second")
    company.dismisses("leaver")
    assert (mover.signed_in(), leaver.signed_in()) == (False, False)


def test_claims_may_be_nested_and_those_of_an_id_token_alone_last_no_longer_than_it(room, monkeypatch):
    names = {"oidc_roles_claim": "realm_access.roles", "oidc_tenant_claim": "https://example.com/groups"}
    with company_of(room, **names) as company:
        company.behaves(refresh=False, userinfo=False)
        claims = {"realm_access": {"roles": ["finance"]}, "https://example.com/groups": ["staff", "default"]}
        company.employs("eve", tenant=None, **claims)
        browser = company.sign_in("eve")
        assert browser.submit(waiting_refund(room, "A-4")[1], action="approve").status_code == 303

        monkeypatch.setattr(oidc, "time", SimpleNamespace(time=lambda: time.time() + 3700))
        assert browser.submit(waiting_refund(room, "A-5")[1], action="approve").status_code == 401


def test_while_the_provider_is_down_people_change_nothing_and_keys_work(room, company):
    company.employs("flo", roles=["finance"])
    browser, (job, item) = company.sign_in("flo"), waiting_refund(room, "A-6")
    company.behaves(down=True)
    assert browser.submit(item, action="approve").status_code == 503
    assert browser.signed_in() and Browser(company.url, KEY).signed_in()
    company.behaves(down=False)
    assert browser.submit(item, action="approve").status_code == 303
    assert len(room.records(job, "answered")) == 1


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"oidc_issuer": "https://login.example.com"}, "TWOGEAR_OIDC_CLIENT_ID"),
        ({"oidc_issuer": "login.example.com", "oidc_client_id": "x"}, "no https address"),
    ],
)
def test_half_a_configuration_is_refused_at_start_up(room, given, cause):
    with pytest.raises(ConfigError, match=cause):
        oidc.Company(room.settings.model_copy(update=given), None)
