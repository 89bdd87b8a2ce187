"""The page in a browser, against real servers."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.server import Server, wait_for

THOUGHT = "Seventeen twenties make 340, and three more seventeens add 51."
HOSTILE = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'
OPENING = "<|im_end|>\n<|im_start|>assistant\n<think>\n"
SCRIPT = {
    f"17*23?{OPENING}": f"{THOUGHT}\n</think>\n\nIt is **391**. 你好\n\n```\n17*23\n```<|im_end|>",
    f"HTML{OPENING}": f"<b>So</b>\n</think>\n\n{HOSTILE} ![a](https://a.test/b.png)<|im_end|>",
    "</think>\n\n": "About 400.<|im_end|>",
}
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def thinker_model(scripted_model):
    return scripted_model(SCRIPT)


@pytest.fixture(scope="module")
def thinker(thinker_model):
    with Server(thinker_model, "-c", 2048, "--alias", "<i>thinker</i>") as server:
        yield server


@pytest.fixture
def talker(hybrid_model):
    """One slot, and replies that do not end."""
    with Server(hybrid_model, "-np", 1, "-c", 32768, "--temp", 0) as server:
        yield server


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def ask(page, text):
    """The finished reply."""
    replies = page.locator(".assistant[aria-busy=false]")
    before = replies.count()
    say(page, text)
    expect(replies).to_have_count(before + 1)
    return replies.last


def test_a_reply_has_markdown_a_folded_thought_and_its_speed(visit, thinker):
    reply = ask(visit(thinker), "17*23?")
    expect(reply.locator("> .prose p")).to_have_text("It is 391. 你好")
    expect(reply.locator("strong")).to_have_text("391")
    expect(reply.locator("pre")).to_have_text("17*23")
    expect(reply.locator("footer")).to_contain_text(re.compile(r"[\d.]+ tokens/s"))
    expect(reply.get_by_text(THOUGHT)).to_be_hidden()
    reply.get_by_text(re.compile(r"Thought for \d+ tokens")).click()
    expect(reply.get_by_text(THOUGHT)).to_be_visible()


def test_the_budget_shortens_or_removes_the_thought(visit, thinker):
    page = visit(thinker)
    page.get_by_label("Thinking").select_option("32")
    reply = ask(page, "17*23?")
    thought = reply.locator("details .prose").text_content()
    assert THOUGHT.startswith(thought) and 25 < len(thought) <= 32
    page.get_by_label("Thinking").select_option(label="Think: off")
    reply = ask(page, "17*23?")
    expect(reply.locator("details")).to_be_hidden()
    expect(reply).to_contain_text("About 400.")


def test_html_stays_text_whoever_wrote_it(visit, thinker):
    page = visit(thinker)
    expect(ask(page, f"{HOSTILE} HTML")).to_contain_text(HOSTILE)
    expect(page.locator(".user")).to_contain_text(HOSTILE)
    expect(page.locator("#model")).to_contain_text("<i>thinker</i>")
    expect(page.locator("#turns :is(img, script, b)")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_a_conversation_survives_a_reload_and_comes_from_the_cache(visit, thinker):
    page = visit(thinker)
    ask(page, "Take your time, and check the result twice. 17*23?")
    page.reload()
    expect(page.locator("article")).to_have_count(2)
    expect(ask(page, "Again, 17*23?")).to_contain_text(re.compile(r", [1-9]\d* cached"))
    expect(page.locator("#cache b")).to_have_text(re.compile(r"[1-9]\d*%"))
    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("article")).to_have_count(0)


def test_a_refused_message_comes_back_with_the_cause(visit, thinker):
    page = visit(thinker)
    say(page, "long " * 1000)
    expect(page.get_by_role("alert")).to_contain_text("2048")
    expect(page.get_by_label("Message")).to_have_value("long " * 1000)
    expect(page.locator("article")).to_have_count(0)


def test_the_live_view_follows_a_reply_a_queue_and_a_stop(visit, talker):
    first, second = visit(talker), visit(talker)
    say(first, "Go on")
    expect(first.locator("#slots .writing")).to_have_count(1)
    expect(first.locator("#writing")).to_have_text(re.compile("[1-9]"))
    expect(first.locator("#pool p")).to_have_text(re.compile("^[1-9].* running"))
    expect(first.locator("#drafts p")).to_have_text(re.compile("of [1-9]"))
    say(second, "Me too")
    expect(second.locator("#queue")).to_have_text("1 waiting")
    expect(second.locator("footer")).to_have_text("waiting for a slot")
    for page in (second, first):
        page.get_by_role("button", name="Stop").click()
    expect(second.get_by_label("Message")).to_have_value("Me too")
    expect(first.locator("footer")).to_contain_text("stopped")
    expect(first.locator("#slots .idle")).to_have_count(1)


def test_a_reply_that_breaks_off_is_kept_and_marked(visit, talker):
    page = visit(talker)
    for victim, cause in ((talker.worker, "worker"), (talker.process, "connection")):
        say(page, "Go on")
        expect(page.locator("[aria-busy=true] footer")).to_contain_text("tokens/s")
        victim.kill()
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(page.locator("footer").last).to_contain_text("incomplete")
    expect(page.get_by_role("status")).to_have_text("offline")


def test_it_asks_for_the_key_and_works_under_a_prefix(visit, thinker_model):
    with Server(thinker_model, "--api-key", "secret", "--api-prefix", "/llm") as server:
        page = visit(server)
        for key, hint in (("wrong", "this tab"), (" secret ", "refused")):
            expect(page.locator("dialog[open]")).to_contain_text(hint)
            page.get_by_label("API key", exact=True).fill(key)
            page.keyboard.press("Enter")
        expect(ask(page, "17*23?")).to_contain_text("391")
        page.reload()
        expect(page.get_by_role("status")).to_have_text("ready")


def test_it_says_what_was_turned_off(visit, thinker_model):
    with Server(thinker_model, "--no-metrics", "--no-slots") as server:
        page = visit(server)
        expect(page.locator("aside")).to_have_text(re.compile("--no-metrics.*--no-slots"))
        expect(page.locator("aside section:visible")).to_have_count(0)
        expect(ask(page, "17*23?")).to_contain_text("391")


def test_watching_lets_the_server_sleep(visit, thinker_model):
    with Server(thinker_model, "--sleep-idle-seconds", 3) as server:
        page = visit(server)
        expect(page.get_by_role("status")).to_have_text("sleeping")
        expect(ask(page, "17*23?")).to_contain_text("391")
        wait_for(lambda: page.get_by_role("status").text_content() == "sleeping")


def test_a_phone_shows_one_view_at_a_time_and_nothing_overflows(visit, thinker):
    page = visit(thinker, **PHONE)
    ask(page, "w" * 200 + " 17*23?")
    widths = "[document.documentElement, scroller].map((box) => box.scrollWidth)"
    assert max(page.evaluate(widths)) <= 360
    expect(page.locator("aside")).to_be_hidden()
    page.locator("nav").get_by_text("Server").tap()
    expect(page.locator("#pool")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()


@pytest.mark.parametrize(("scheme", "bright"), [("light", True), ("dark", False)])
def test_colours_follow_the_system(visit, thinker, scheme, bright):
    page = visit(thinker, color_scheme=scheme)
    colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(re.search(r"\d+", colour)[0]) > 128) == bright
