"""The console in real Chromium, judged from Postgres."""

import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.support.post_room import MARKUP, PARCEL, calling


def sql(room, query, *values):
    with ThreadPoolExecutor(1) as elsewhere:  # This thread's event loop is Playwright's.
        return [tuple(row) for row in elsewhere.submit(room.sql, query, *values).result()]


def answers(room, job):
    """The data and the content of each answer on the job's chain."""
    rows = sql(
        room,
        """SELECT data, body FROM jobs JOIN audit ON chain = uid LEFT JOIN content USING (chain, seq)
           WHERE id = $1 AND kind = 'answered' ORDER BY seq""",
        job.id,
    )
    return [json.loads(data) | json.loads(body or "{}") for data, body in rows]


@pytest.fixture
def desk(room, page):
    """A client in a tenant of the test's own, whose admin is signed in on the page."""
    tenant = f"t{uuid.uuid4().hex[:8]}"
    page.goto("/")
    page.keyboard.type(room.client.keys_create("ann", roles=["admin", "finance"], tenant=tenant))
    page.keyboard.press("Enter")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    return room.person("desk", "finance", tenant=tenant)


def card_of(page, job):
    return page.locator(f'[id="{job.pending[0].id}"]')


def press(within, button):
    within.get_by_role("button", name=button, exact=True).click()


def test_a_call_that_arrives_is_shown_in_full_and_approved_by_keyboard(room, page, desk):
    job = desk.run(calling("refund", order_id="A-1", cents=1900))
    card = card_of(page, job)
    expect(card.get_by_role("row", name="cents")).to_contain_text(
        re.compile("1900.*Written by a person", re.S)
    )
    expect(card).to_contain_text("its risk is high")
    expect(card).to_contain_text(re.compile(r"47 h 5\d min left"))

    for key in ("j", "Tab", "Tab", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type("Chipped, just so")
    page.keyboard.press("Enter")  # In a text box this must approve nothing.
    page.keyboard.type("!")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")

    expect(card.get_by_role("status")).to_have_text("Approved by ann")
    assert desk.wait(job.id).status == "completed"
    (given,) = answers(room, job)
    assert (given["action"], given["by"], given["reason"]) == ("approve", "ann", "Chipped, just so!")
    assert sql(room, "SELECT state FROM effects JOIN jobs ON uid = job WHERE id = $1", job.id) == [("done",)]


def test_an_edit_keeps_every_type_and_all_that_was_not_touched(room, page, desk):
    note = "\nRing twice,\r\nthen\u200b wait\u202e "
    job = desk.run(calling("ship", **PARCEL, note=note))
    page.reload()
    card = card_of(page, job)
    expect(card.locator("mark")).to_have_text(["U+000D", "U+200B", "U+202E"])

    card.get_by_text("Edit the arguments").click()
    card.get_by_label("boxes").fill("2.5")
    card.get_by_label("kilos").fill("4.25")
    card.get_by_label("insured").select_option("true")
    card.get_by_label("speed").select_option(label="fast")
    card.get_by_label("tags").fill('["a", "7"]')
    press(card, "Approve with changes")
    expect(card.get_by_role("alert")).to_contain_text("boxes: 2.5 is not of type 'integer'")

    card.get_by_label("boxes").fill("3")
    card.get_by_text("Edit the arguments").click()
    press(card, "Approve")
    expect(card.get_by_role("alert")).to_contain_text("so nothing was approved")
    card.get_by_text("Edit the arguments").click()
    press(card, "Approve with changes")

    expect(card.get_by_role("status")).to_have_text("Approved by ann, with changes")
    desk.wait(job.id)
    wanted = ["007", 3, 4.25, True, "fast", ["a", "7"], note]
    (given,) = answers(room, job)
    assert given["edited"]
    assert json.dumps([given["args"][name] for name in (*PARCEL, "note")]) == json.dumps(wanted)
    assert json.dumps(room.shipped[-1]) == json.dumps(wanted)


def test_the_live_inbox_moves_no_button_and_keeps_what_was_typed(room, page, desk):
    refund, question = desk.run(calling("refund", order_id="A-2", cents=5)), desk.run("Ask Which colour?")
    page.reload()
    text, button = page.get_by_label("Your answer"), page.get_by_role("button", name="Send answer")
    text.fill("Blue,")
    place = button.bounding_box()

    desk.reject(refund.pending[0].id)
    later = desk.run(calling("refund", order_id="A-3", cents=5))
    expect(card_of(page, refund).get_by_role("status")).to_have_text("Rejected by desk")
    expect(card_of(page, later)).to_be_visible()

    assert button.bounding_box() == place
    page.keyboard.type("\nplease")
    button.click()
    press(card_of(page, later), "Reject")
    expect(page.locator(".outcome")).to_have_text(["Rejected by desk", "Answered by ann", "Rejected by ann"])
    assert answers(room, question)[0]["text"] == "Blue,\nplease"
    assert answers(room, later)[0]["action"] == "reject"


def test_decisions_are_labelled_by_keyboard_then_plotted_and_trained_on(room, page, desk):
    words = (
        "apples",
        "boats",
        "chairs",
        "drums",
        "easels",
        "flutes",
        "gloves",
        "hats",
        "irons",
        "jars",
        "kites",
    )
    for started in [desk.run(f"Where are my {word}?", detach=True) for word in words]:
        desk.wait(started.id)
    page.goto("/overview")
    expect(page.get_by_text("This plot needs 10 labels")).to_have_count(2)
    page.goto("/review")
    shown, wanted = page.locator("form.decision:visible"), {}

    def label(place, *keys, tool=None):
        expect(shown).to_have_attribute("aria-label", f"Decision {place} of 11")
        picked = (
            shown.locator(f'[data-key="{keys[0]}"]').get_attribute("value") if keys[0].isdigit() else tool
        )
        wanted[shown.get_by_role("link").inner_text()] = picked
        for key in keys:
            page.keyboard.press(key)

    label(1, "Enter")  # The LLM used no tool.
    label(2, "t", *"ship", "Enter", tool="ship")
    label(3, "s")
    expect(shown).to_have_attribute("aria-label", "Decision 4 of 11")
    page.keyboard.press("b")
    label(3, "n")
    for place in range(4, 12):
        label(place, "12"[place % 2])
    expect(page.get_by_text("That is this batch")).to_be_visible()

    stored = "SELECT id, tool FROM labels JOIN jobs ON uid = job WHERE labelled_by = 'ann'"
    assert dict(sql(room, stored)) == wanted
    page.goto("/overview")
    expect(page.get_by_text("From 11 labelled decisions of the champion")).to_have_count(2)
    dots = page.get_by_role("img", name="Reliability").locator("circle title").all_text_contents()
    assert sum(int(dot.split()[0]) for dot in dots) == 9  # Those whose label names a tool.

    press(page, "Train a challenger")
    expect(page.get_by_text("It may not be promoted yet")).to_be_visible(timeout=120_000)
    press(page, "Promote it")
    expect(page.locator("#models").get_by_role("alert")).to_contain_text("is refused")
    assert sql(room, "SELECT champion, challenger IS NOT NULL FROM rollouts WHERE judgement IS NOT NULL") == [
        (None, True)
    ]


def test_a_job_is_held_by_the_kill_switch_followed_live_and_cancelled(room, page, desk):
    page.goto("/overview")
    page.get_by_label("What").select_option("tool:get_order")
    press(page, "Halt now")
    expect(page.get_by_text("The kill switch is on")).to_be_visible()

    page.goto("/jobs")
    page.get_by_label("Request").fill(calling("get_order", order_id="A-9"))
    page.get_by_label("Context").fill("email=ann@example.com")
    page.get_by_label("Id (optional)").fill("ticket #9?")
    press(page, "Start")
    expect(page.locator("#standing")).to_contain_text("Held")
    expect(page.locator("#chain")).to_contain_text("Verified")
    expect(page.get_by_role("list", name="System 1's candidates")).to_contain_text("get_order")

    page.get_by_text("Cancel this job").click()
    press(page, "Cancel the job")
    expect(page.get_by_text("Cancelled by ann")).to_be_visible()
    page.goto("/overview")
    press(page, "Resume")
    expect(page.get_by_text("The kill switch is on")).to_be_hidden()
    assert sql(room, "SELECT status FROM jobs WHERE id = 'ticket #9?'") == [("cancelled",)]
    assert (sql(room, "SELECT * FROM halts"), "A-9" in room.bank.lookups) == ([], False)


def test_planted_markup_stays_text_and_every_page_fits_a_phone_in_light_and_dark(room, page, desk):
    planted = MARKUP + "w" * 200
    room.bank.note = planted
    asked = desk.run(f"Ask {planted}", id='"><img src=x onerror=alert(1)>', context={planted: planted})
    looked = desk.run(calling("get_order", order_id="A-1"))
    desk.run(calling("ship", **PARCEL | {"order_id": MARKUP, "tags": [planted]}, note=planted))
    expect(page.locator(".card")).to_have_count(2)  # These two came by script, the rest come with their page.
    assert page.locator("main img, main script").count() == 0
    page.set_viewport_size({"width": 360, "height": 700})

    backgrounds = set()
    for scheme, path in zip(
        ["light", "dark"] * 3,
        ["/", "/jobs", f"/jobs/{asked.id}", f"/jobs/{looked.id}", "/review", "/overview"],
        strict=True,
    ):
        page.emulate_media(color_scheme=scheme)
        page.goto(path)
        if path != "/overview":
            expect(page.locator("main")).to_contain_text("<script>alert(1)</script>")
        if path == "/jobs":
            assert page.locator("tbody td").first.bounding_box()["width"] > 150
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        assert page.locator("main img, main script, [style]").count() == 0, path
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_a_link_signs_in_once(room, page):
    link = room.stack.sign_in_link()
    page.goto(link)
    assert page.evaluate("document.cookie") == ""
    press(page, "Sign out")
    expect(page.get_by_label("Your key")).to_be_visible()
    page.goto(link)
    expect(page.get_by_role("alert")).to_contain_text("This link has been used")
