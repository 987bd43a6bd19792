"""The console over HTTP: who gets in, what each route lets them reach, and what it finds and exports."""

import html
import json
import re
from contextlib import closing

import pytest

from tests.support.browsing import Browser
from tests.support.commands import Shell
from tests.support.post_room import MARKUP, PARCEL, calling, post_room
from tests.support.world import KEY, World, until
from twogear.api import console
from twogear.api.console import jobs as jobs_page
from twogear.engine.job.transitions import JobChange
from twogear.launch.stack import LocalStack
from twogear.store.journal import edit
from twogear.store.reporting import search

OPEN = {
    ("GET", "/static/{name}"),
    ("GET", "/sign-in"),
    ("POST", "/sign-in"),
    ("GET", "/sign-in/company"),
    ("GET", "/sign-in/callback"),
}
ROUTES = {
    (method, route.path) for each in console.ROUTERS for route in each.routes for method in route.methods
}


@pytest.fixture(scope="module")
def room(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("console")) as world:
        yield post_room(world)


def join(room, name, *roles, tenant):
    key = room.client.keys_create(name, roles=roles, tenant=tenant)
    return room.client_with(key), Browser(room.stack.url, key)


def hidden(name, page):
    return re.search(rf'name="{name}" value="([^"]*)"', page.text)[1]


def test_no_route_serves_a_stranger_another_site_or_another_tenant(room):
    client, owner = join(room, "ann", "admin", "finance", tenant="owner")
    _, other = join(room, "sam", "admin", "finance", tenant="other")
    job = client.run(calling("refund", order_id="SECRET-1", cents=5), id="secret-job")
    item, stranger = job.pending[0].id, Browser(room.stack.url)
    client.halt(tool="ship")
    names = {"job_id": job.id, "item_id": item, "decision": job.id}
    form = {"action": "approve", "tool": "", "what": "tool:ship", "tenant": "owner", "goal": "Hello"}
    form["text"] = "Hello"
    as_other = {
        ("GET", "/"): 200,
        ("GET", "/inbox"): 200,
        ("GET", "/live"): 200,
        ("GET", "/calls"): 200,
        ("GET", "/calls.csv"): 200,
        ("GET", "/learning"): 200,
        ("GET", "/labels"): 200,
        ("POST", "/labels/{decision}"): 404,
        ("GET", "/inbox/{item_id}"): 404,
        ("POST", "/inbox/{item_id}"): 404,
        ("GET", "/jobs"): 200,
        ("GET", "/jobs.csv"): 200,
        ("POST", "/jobs"): 303,
        ("GET", "/jobs/{job_id}"): 404,
        ("POST", "/jobs/{job_id}/cancel"): 404,
        ("POST", "/jobs/{job_id}/retry"): 404,
        ("POST", "/jobs/{job_id}/events"): 404,
        ("GET", "/jobs/{job_id}/records.csv"): 404,
        ("GET", "/jobs/{job_id}/audit.jsonl"): 404,
        ("GET", "/review"): 200,
        ("POST", "/review"): 200,
        ("POST", "/review/{decision}"): 404,
        ("GET", "/overview"): 200,
        ("POST", "/overview/halt"): 403,
        ("POST", "/overview/resume"): 403,
        ("POST", "/learning"): 422,
        ("POST", "/sign-out"): 303,
    }
    assert as_other.keys() == ROUTES - OPEN
    before = room.sql("SELECT count(*) FROM audit WHERE tenant = 'owner'")

    for (method, route), status in as_other.items():
        path = route.format(**names) + "?q=job"
        refused = stranger.request(method, path, data=form if method == "POST" else None)
        assert refused.status_code == (200 if route == "/" else 401), route
        assert method == "POST" or 'name="key"' in refused.text
        if method == "POST":
            for csrf, headers in (
                ({}, {}),
                ({"csrf": other.csrf}, {}),
                ({"csrf": owner.csrf}, {"Sec-Fetch-Site": "same-site"}),
                ({"csrf": owner.csrf}, {"Origin": "http://127.0.0.1:1"}),
            ):
                assert owner.post(path, data=form | csrf, headers=headers).status_code == 403, route
            answered = other.submit(path, **form)
        else:
            assert owner.get(path).status_code == 200, route
            answered = other.get(path)
        assert answered.status_code == status, route
        for response in (refused, answered):
            assert "SECRET" not in response.text and "ann" not in re.findall(r"\w+", response.text), route
            assert "default-src 'none'" in response.headers["content-security-policy"]

    assert room.sql("SELECT count(*) FROM audit WHERE tenant = 'owner'") == before
    assert owner.signed_in() and not other.signed_in()
    assert owner.get("/api/jobs").status_code == 401
    assert not {path for _, path in ROUTES} & owner.get("/api/openapi.json").json()["paths"].keys()


def test_roles_apply_and_the_first_answer_counts(room):
    client, clerk = join(room, "clerk", tenant="roles")
    _, finance = join(room, "fay", "finance", tenant="roles")
    job = client.run(calling("refund", order_id="A-7", cents=5))
    path = f"/inbox/{job.pending[0].id}"

    assert "Only someone with the role" in clerk.get(path).text
    assert clerk.submit(path, action="approve").status_code == 403
    assert clerk.submit("/overview/halt", what="everything").status_code == 403
    assert clerk.submit("/learning", action="retrain").status_code == 403
    assert (
        clerk.submit("/review").status_code == clerk.submit(f"/review/{job.id}", tool="").status_code == 403
    )

    assert finance.submit(path, action="reject", reason="No").status_code == 303
    late = finance.submit(path, action="approve")
    assert (late.status_code, "already decided" in late.text) == (409, True)
    assert "Rejected by fay" in finance.get(path).text


def test_a_key_that_only_reads_sees_every_page_and_no_button(room):
    job = room.person("desk", tenant="reader").run(calling("ship", **PARCEL))
    browser = Browser(
        room.stack.url, room.client.keys_create("auditor", roles=["admin"], tenant="reader", only="read")
    )
    for path in ("/", "/jobs", f"/jobs/{job.id}", "/calls", "/learning", "/review", "/labels", "/overview"):
        page = browser.get(path)
        assert page.status_code == 200 and set(re.findall(r'method="post" action="([^"?]+)', page.text)) <= {
            "/sign-out",
            f"/inbox/{job.pending[0].id}",
        }
    assert "<fieldset disabled>" in browser.get("/").text
    assert browser.submit(f"/inbox/{job.pending[0].id}", action="approve").status_code == 403


def test_an_approval_counts_only_for_the_edit_and_the_warnings_that_the_page_showed(room):
    desk, (_, browser) = room.person("desk", tenant="stale"), join(room, "ann", tenant="stale")
    job = desk.run(calling("credit", order_id="A-1"))
    path = f"/inbox/{job.pending[0].id}"
    _, cents = re.findall(r'name="(arg-\w+)"', browser.get(path).text)

    shown = hidden("shown", browser.submit(path, action="draft", **{cents: "20"}))
    for unseen in ({}, {"shown": shown}):
        assert "Credit $20.00 for" in browser.submit(path, action="edit", **{cents: "2000"}, **unseen).text
    desk.run(calling("credit", order_id="A-1"))
    assert "An identical call has come up" in browser.submit(path, action="approve").text
    assert not room.sql("SELECT * FROM audit WHERE tenant = 'stale' AND kind = 'answered'")
    assert browser.submit(path, action="approve", told=hidden("told", browser.get(path))).status_code == 303


@pytest.mark.parametrize(
    ("goal", "form"),
    [(calling("ship", **PARCEL), {"action": "approve"}), ("Ask Which?", {"action": "answer", "text": "A-1"})],
    ids=["approval", "question"],
)
def test_a_card_that_a_message_has_overtaken_is_answered_only_once_that_is_shown(room, goal, form):
    tenant = f"overtaken-{form['action']}"
    desk, (_, browser) = room.person("desk", tenant=tenant), join(room, "ann", tenant=tenant)
    job = desk.run(goal)
    path = f"/inbox/{job.pending[0].id}"

    for message in ("Wait, not that one", "Yes, that one after all"):
        stale = hidden("heard", browser.get(path))
        desk.send(job.id, text=message)
        refused = browser.submit(path, heard=stale, **form)
        assert (refused.status_code, "A message has come" in refused.text) == (422, True)
        assert message in (page := browser.get(path)).text and "A message has come" in page.text
    assert not room.sql("SELECT * FROM audit WHERE tenant = $1 AND kind = 'answered'", tenant)
    assert browser.submit(path, heard=hidden("heard", page), **form).status_code == 303


def test_an_event_or_a_retry_counts_only_for_the_job_as_its_page_showed_it(world, monkeypatch):
    waits = [{"id": name, "wait": {"event": "go", "timeout": "3d"}} for name in ("first", "second")]
    lost = {"tool": "get_order", "args": {"order_id": "A-404"}}
    client = world.start(
        planner=False,
        playbooks={"twice": {"description": "Wait", "steps": [*waits, lost], "on_failure": "undo"}},
    )
    browser, job = Browser(world.stack.url, KEY), client.run(playbook="twice", id="job")

    def send(route, shown, **form):
        return browser.submit(f"/jobs/job/{route}", shown=shown, **form).status_code

    def shown():
        client.wait("job")
        return hidden("shown", browser.get("/jobs/job"))

    first = shown()
    with monkeypatch.context() as later:  # The wait's time is up, and no worker has recorded that yet.
        later.setattr(edit, "JobChange", lambda state, now: JobChange(state, now + 4 * 86_400))
        assert send("events", first, name="go") == 409

    for kind, route, form in (("event", "events", {"name": "go"}), ("retried", "retry", {})):
        stale = shown()
        assert send(route, stale, attempt="a", **form) == 303
        fresh = shown()
        assert send(route, stale, attempt="b", **form) == 409
        assert len(world.records(job, kind)) == 1
        assert send(route, fresh, attempt="c", **form) == 303
        assert len(world.records(job, kind)) == 2


def test_an_edit_that_needs_a_new_preview_comes_back_before_it_runs(room):
    desk, (_, browser) = room.person("desk", tenant="anew"), join(room, "ann", tenant="anew")
    job = desk.run(calling("credit", order_id="A-1"))
    path = f"/inbox/{job.pending[0].id}"
    order, _ = re.findall(r'name="(arg-\w+)"', browser.get(path).text)
    draft = browser.submit(path, action="draft", **{order: "B-2"}).text
    assert "asked again" in draft
    browser.submit(
        path, action="edit", shown=re.search(r'name="shown" value="(\w+)"', draft)[1], **{order: "B-2"}
    )

    assert desk.wait(job.id).pending and ("B-2", None) not in room.bank.payments
    assert re.search(r"needs a person again.*Credit \$649.00 for order B-2", browser.get(path).text, re.S)


def test_a_quorum_children_waits_and_a_result_show_on_the_pages_and_in_the_report(world):
    pay = {"tool": "refund", "args": {"order_id": "{{inputs.order}}", "cents": 5}}
    each = {"id": "paid", "playbook": "pay", "for_each": "{{inputs.orders}}", "inputs": {"order": "{{item}}"}}
    playbooks = {
        "pay": {"description": "Pay", "inputs": {"order": {"type": "string"}}, "steps": [pay]},
        "pay_all": {
            "description": "Pay all",
            "inputs": {"orders": {"type": "array"}},
            "steps": [{"id": "go", "wait": {"event": "go", "timeout": "3d"}}, each],
            "result": {"note": "{{go.note}}"},
        },
    }
    world.start(refund={"approval": {"count": 2}}, playbooks=playbooks)
    desk = world.person("desk")
    ann, bob = (join(world, name, tenant="default")[1] for name in ("ann", "bob"))
    desk.run(playbook="pay_all", inputs={"orders": ["A-1"]}, id="all")
    assert "Waits for an event" in ann.get("/jobs", params={"status": "held"}).text
    assert desk.report().held == {"event": 1}
    desk.send("all", "go", data={"note": "Fine"})
    (item,) = until(desk.inbox)

    ann.submit(f"/inbox/{item.id}", action="approve")
    assert "Approved so far by ann" in bob.get("/").text and ann.listed("/")[0] == []
    bob.submit(f"/inbox/{item.id}", action="approve")
    desk.wait("all", until="ended")

    page = html.unescape(ann.get("/jobs/all").text)
    assert all(
        text in page for text in ('Waits for the event "go"', '"note": "Fine"', f'href="/jobs/{item.job}"')
    )
    assert '<dt>Parent</dt><dd><a href="/jobs/all">' in ann.get(f"/jobs/{item.job}").text
    assert [(call.approved_by, call.outcome) for call in desk.audit_calls(approved_by="ann")] == [
        (["ann", "bob"], "ok")
    ]
    assert desk.report().events == {"wait_begun": 1, "event": 1, "child_started": 1}


def test_a_browser_gets_a_page_in_plain_words_where_a_program_gets_json(room):
    browser = Browser(room.stack.url, KEY)
    for path in ("/nowhere", "/jobs/none", "/inbox/none", "/calls?since=soon", "/overview?agent=none"):
        page = browser.get(path, headers={"Accept": "text/html"})
        assert page.status_code in (404, 422) and "Go to the" in page.text and "twogear " not in page.text, (
            path
        )
    assert (
        browser.get("/nowhere").json() == browser.get("/api/nowhere", headers={"Accept": "text/html"}).json()
    )


def test_an_unknown_outcome_is_resolved(room, monkeypatch):
    client, (_, browser) = room.person("desk", tenant="doubt"), join(room, "fay", "finance", tenant="doubt")
    monkeypatch.setattr(room.bank, "after", lambda: 1 / 0)
    job = client.run(calling("refund", order_id="A-8", cents=5))
    room.person("gus", "finance", tenant="doubt").approve(job.pending[0].id)
    (item,) = client.wait(job.id).pending

    assert item.idempotency_key in browser.get("/").text
    assert browser.submit(f"/inbox/{item.id}", action="done", result="{paid").status_code == 422
    browser.submit(f"/inbox/{item.id}", action="done", result='{"paid": 5}')
    assert '{"paid": 5}' in client.wait(job.id).output


def test_an_escalation_is_answered_with_a_call_from_the_tools_form(world):
    client, browser = join(post_room(world, planner=False), "ann", tenant="default")
    job = client.run("Where is it?")
    path = f"/inbox/{job.pending[0].id}"
    (field,) = re.findall(r'name="(arg-\w+)"', browser.get(path, params={"call": "find_refund"}).text)

    assert browser.submit(path, action="call", tool="get_order", **{field: "12"}).status_code == 303
    (sequel,) = client.wait(job.id).pending
    page = browser.get(path).text
    assert f'action="/inbox/{sequel.id}"' in page and "What is the final answer?" in page
    assert '<option value="get_order" selected' not in page
    browser.submit(f"/inbox/{sequel.id}", action="answer", text="Here.")
    assert (client.wait(job.id).output, world.bank.lookups) == ("Here.", ["12"])


def test_a_sign_in_spans_processes_and_ends_with_its_key_its_time_or_its_holder(room):
    key = room.client.keys_create("leaver")
    revoked, expired, left, local = (Browser(room.stack.url, each) for each in (key, KEY, KEY, KEY))
    (cookie,) = revoked.cookies.jar
    assert key not in cookie.value
    assert cookie.value not in str(room.sql("SELECT *, encode(hash, 'escape') FROM sign_ins"))

    for local_key in (KEY, "a-new-local-key"):
        with closing(LocalStack(room.settings, local_key)) as second:
            second.serve()
            assert revoked.get(f"{second.url}/jobs").status_code == 200
            assert local.get(f"{second.url}/jobs").status_code == (200 if local_key == KEY else 401)

    room.client.keys_revoke("leaver")
    room.client.keys_create("leaver")
    token = expired.cookies[cookie.name].encode()
    room.sql("UPDATE sign_ins SET expires_at = now() WHERE hash = sha256($1)", token)
    copied = dict(left.cookies)
    left.submit("/sign-out")
    left.cookies.update(copied)
    assert [each.signed_in() for each in (revoked, expired, left, local)] == [False, False, False, True]

    unused = Browser(room.stack.url)
    for token in (room.stack.sign_in_link().partition("=")[2], "no tenant'.x"):
        unused.cookies.set(cookie.name, token)
        assert not unused.signed_in()


def test_signing_in_sets_a_guarded_cookie_and_leads_only_to_the_console(room):
    def sign_in(key=KEY, then="/", **headers):
        return Browser(room.stack.url).post("/sign-in", data={"key": key, "then": then}, headers=headers)

    assert re.search("HttpOnly;.* SameSite=lax$", sign_in().headers["set-cookie"])
    assert "Secure" in sign_in(Host="twogear.example").headers["set-cookie"]
    assert "needs HTTPS" in sign_in(Host="twogear.example", Origin="http://twogear.example").text
    assert sign_in(**{"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert sign_in("tg_wrong").status_code == 401
    assert sign_in(then="/jobs?q=a").headers["location"] == "/jobs?q=a"
    for elsewhere in (
        "//twogear.example",
        "/\\twogear.example",
        "/\t/twogear.example",
        "https://twogear.example",
    ):
        assert sign_in(then=elsewhere).headers["location"] == "/"


def test_jobs_are_found_paged_and_exported_as_text(room, monkeypatch):
    client, browser = join(room, "ann", "admin", tenant="search")
    goals = ['=HYPERLINK("x")', "ÉCLAIR 50% off; @home", "back\\slash \x1b[2J\0\ud800", MARKUP, "Forget me"]
    for place, goal in enumerate(goals):
        client.run(goal, id=f"j{place}", context={"email": f"c{place}@example.com"})
    client.run(calling("ship", **PARCEL), id="j5")
    client.audit_erase("j4")

    for words, found in {
        "off éclair": ["j1"],
        "%": ["j1"],
        "K\\S": ["j2"],
        '("x")': ["j0"],
        "c3@example": ["j3"],
        "J4": ["j4"],
        "forget": [],
        "goal": [],
        ".*": [],
    }.items():
        assert browser.listed(q=words) == (found, None), words
    assert browser.listed(status="waiting") == (["j5"], None)
    assert browser.listed(until="2020-01-01") == ([], None)
    assert browser.get("/jobs?until=soon").status_code == 422
    assert "<img src=x" not in browser.get("/jobs", params={"q": MARKUP}).text
    assert all(browser.get(f"/jobs/j{place}").status_code == 200 for place in range(6))

    monkeypatch.setattr(jobs_page, "_PAGE", 4)
    monkeypatch.setattr(jobs_page, "_EXPORTED_AT_ONCE", 4)
    monkeypatch.setattr(search, "SEARCHED_AT_ONCE", 4)
    newest, older = browser.listed()
    assert (newest, browser.listed(older)) == (["j5", "j4", "j3", "j2"], (["j1", "j0"], None))
    nothing, older = browser.listed(q="hyperlink")
    assert (nothing, browser.listed(older)) == ([], (["j0"], None))
    assert browser.listed(q="j0")[0] == ["j0"]

    assert [row["request"] for row in browser.table("/jobs.csv")][:0:-1] == [
        '\'=HYPERLINK("x")',
        "ÉCLAIR 50% off;' @home",
        "back\\slash [U+001B][2J[U+0000][U+D800]",
        MARKUP,
        "",
    ]
    assert [row["hash"] for row in browser.table("/jobs/j0/records.csv")] == [
        record.hash for record in client.audit_show("j0")
    ]


def test_a_job_in_a_conversation_is_found_by_its_own_request(room):
    key = room.client.keys_create("app", tenant="talk")
    browser, signed = Browser(room.stack.url, key), {"Authorization": f"Bearer {key}"}
    first = browser.post("/v1/responses", json={"input": 'Say "goal":"apples"'}, headers=signed).json()
    browser.post(
        "/v1/responses", json={"input": "And pears", "previous_response_id": first["id"]}, headers=signed
    )

    assert [row["request"] for row in browser.table("/jobs.csv")] == ["And pears", 'Say "goal":"apples"']
    assert len(browser.listed(q="apples")[0]) == 1
    assert "apples" in browser.get(f"/jobs/{browser.listed(q='pears')[0][0]}").text


def test_a_form_sent_twice_starts_one_job_whose_page_names_a_record_that_was_altered(room):
    client, browser = join(room, "ann", tenant="tamper")
    paths = {browser.submit("/jobs", goal="Hello", attempt="once").headers["location"] for _ in range(2)}
    ((path,), (job,)) = paths, client.jobs()
    client.wait(job.id)
    assert browser.submit("/jobs", goal="Another", id=job.id).status_code == 409
    assert browser.submit("/jobs", goal="Another", context="no pair").status_code == 422
    assert ">Verified<" in browser.get(path).text

    room.sql("UPDATE audit SET at = now() WHERE tenant = 'tamper' AND kind = 'job_ended'")
    assert "the record has been altered" in browser.get(path).text
    room.sql("DELETE FROM audit WHERE tenant = 'tamper' AND kind = 'job_ended'")
    assert "the register does not bear out" in browser.get(path).text
    room.sql("UPDATE audit SET data = '{}' WHERE tenant = 'tamper' AND kind = 'decision' AND seq = 2")
    assert "record 2: the record has been altered" in browser.get(path).text
    assert ">Broken<" in browser.get(path, params={"verify": "yes"}).text


def test_dev_prints_a_link_that_signs_in_and_keeps_it_out_of_its_json(world):
    (world.folder / "agent.yaml").write_text(f"name: {world.name}\nsystem1: {{mode: off}}\n")
    shell = Shell(
        world.folder,
        TWOGEAR_DATABASE_URL=world.settings.database_url,
        TWOGEAR_TEMPORAL_ADDRESS=world.settings.temporal_address,
    )
    dev = shell.start("dev", "--port", "0", "--json")
    try:
        ready = json.loads(dev.stdout.readline())
        link = next(line for line in dev.stderr if line.startswith("Console")).split()[-1]
        page = Browser(ready["url"]).get(link, follow_redirects=True)
    finally:
        dev.terminate()
        dev.communicate()
    assert ready.keys() == {"url", "agent"}
    assert "Nothing waits for you" in page.text
