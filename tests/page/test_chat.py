"""The page's everyday jobs, in a browser. check_page.py has the slower checks."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.page.chat import ANSWER, HOSTILE, PHONE, THOUGHT

# Users hold conversations like these. Never change the files: add one for a new version.
STORED = Path(__file__).parent / "stored"
FILL_VERSION_1 = """({ conversations }) => new Promise((done) => {
  const opening = indexedDB.open("slotwise", 1);
  opening.onupgradeneeded = ({ target: { result: db } }) => {
    const [all, messages, drafts] = ["conversations", "messages", "drafts"].map((name) =>
      db.createObjectStore(name, { keyPath: "id" }));
    for (const store of [messages, drafts]) store.createIndex("conversation", "conversation");
    for (const { messages: own, ...conversation } of conversations) {
      all.add(conversation);
      for (const message of own) messages.add(message);
      const { id } = conversation;
      drafts.add({ id: `${id}//text`, conversation: id, value: "Unsent" });
    }
  };
  opening.onsuccess = () => done(opening.result.close());
})"""
HAND_OVER = """([event, name, type, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  message.dispatchEvent(new (event === "paste" ? ClipboardEvent : DragEvent)(event, options));
}"""


@pytest.fixture
def chat(visit, router):
    chat = visit(router)
    chat.pick("thinker")
    return chat


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_a_reply_is_shown_measured_and_copied(chat):
    question = "Take your time, and check the result twice. 17*23?"  # long enough to be cached
    chat.box.fill(question)
    chat.button("Send").dblclick()
    reply = chat.finished()
    expect(chat.questions).to_have_text([question])
    expect(reply.locator("> .prose > p")).to_have_text("It is 391. 你好")
    expect(reply.locator("pre .hljs-number")).to_have_text(["17", "23"])
    expect(reply.get_by_text(THOUGHT)).to_be_hidden()
    reply.get_by_text(re.compile(r"Thought for \d+ tokens")).click()
    expect(reply.get_by_text(THOUGHT)).to_be_visible()
    for name, text in (("Copy code", "print(17*23)"), ("Copy", ANSWER)):
        chat.click(name, reply)
        assert chat.clipboard() == text

    reply = chat.ask(f"{HOSTILE} HTML")
    facts = r"tokens/s(\d+) tokensprompt (\d+), [1-9]\d* cachedcontext (\d+) of 1,024.*thinker"
    expect(reply).to_contain_text(re.compile(facts))
    written, prompt, used = map(int, re.search(facts, reply.text_content()).groups())
    assert written + prompt == used
    for text in (reply, chat.questions.last):
        expect(text).to_contain_text(HOSTILE)
    expect(chat.page.locator("#turns :is(img, script, b)")).to_have_count(0)


def test_editing_and_retrying_keep_each_version(chat):
    chat.ask("First")
    chat.ask("Second")
    chat.box.fill("A draft")
    question = chat.page.locator(".user").first
    chat.click("Edit", question)
    expect(chat.box).to_have_value("First")
    chat.box.fill("17*23?")
    assert contents(chat.sent_by(lambda: chat.box.press("Enter"))) == ["17*23?"]
    expect(chat.box).to_have_value("A draft")
    assert contents(chat.sent_by(lambda: chat.click("Retry", chat.finished()))) == ["17*23?"]
    expect(chat.replies.locator(".versions")).to_have_text("2/2")
    chat.click("Previous version", question)
    expect(chat.questions).to_have_text(["First", "Second"])

    chat.click("Delete from here", chat.page.locator(".user").last)
    expect(chat.questions).to_have_text(["First"])
    chat.page.keyboard.press("Enter")  # Undo has the focus
    expect(chat.replies).to_have_count(2)


def test_conversations_are_listed_renamed_found_deleted_and_exported(chat):
    chat.ask("17*23?")
    chat.click("New chat")
    expect(chat.questions).to_have_count(0)
    chat.ask("Crème brûlée")
    chat.click("Rename", chat.row("17*23?"))
    chat.page.get_by_label("Title").fill("<b>Sums</b>")
    chat.page.keyboard.press("Enter")
    for query, found in (("CREME", ["Crème brûlée"]), ("391", ["<b>Sums</b>"]), ("soup", [])):
        chat.page.get_by_label("Search").fill(query)
        expect(chat.titles).to_have_text(found)
    chat.page.get_by_label("Search").fill("")
    text = chat.download("Export as Markdown", chat.row("Sums"))
    assert text == f"# <b>Sums</b>\n\n## User\n\n17*23?\n\n## thinker\n\n> {THOUGHT}\n\n{ANSWER}\n"

    before = chat.download("Export all")
    chat.button("Delete conversation", chat.row("Crème")).dblclick(delay=100)
    expect(chat.titles).to_have_text(["<b>Sums</b>"])
    expect(chat.questions).to_have_count(0)
    assert "Crème" not in chat.download("Export all")
    chat.click("Undo")
    expect(chat.questions).to_have_text(["Crème brûlée"])
    assert chat.download("Export all") == before


def test_a_reload_and_a_second_tab_lose_nothing(chat):
    chat.pick("talker")
    expect(chat.state).to_have_text("unloaded")
    chat.page.get_by_label("Thinking").select_option("0")
    chat.say("Go on")
    expect(chat.replies).to_contain_text("tokens/s")
    chat.box.fill("Half a thou")
    seen = int(re.search(r"s([\d,]+) tok", chat.page.text_content(".facts"))[1].replace(",", ""))
    chat.page.reload()
    expect(chat.finished()).to_contain_text("interrupted")
    expect(chat.box).to_have_value("Half a thou")
    expect(chat.page.get_by_label("Thinking")).to_have_value("0")
    expect(chat.page.locator("#model [label=loaded] option")).to_have_text(["thinker", "talker"])
    (stored,) = json.loads(chat.download("Export all"))["conversations"]
    assert max(it.get("timings", {}).get("predicted_n", 0) for it in stored["messages"]) >= seen

    other = chat.second_tab()
    expect(other.box).to_have_value("Half a thou")
    other.click("Send")
    expect(chat.questions).to_have_text(["Go on", "Half a thou"])
    expect(chat.box).to_have_value("")
    chat.click("Stop")
    expect(other.finished()).to_contain_text("stopped")


def test_settings_reach_the_request_and_a_cut_reply_goes_on(chat):
    expect(chat.state).to_have_text("ready")
    chat.set(system="Be brief.", top_k=7, max_tokens=12)
    expect(chat.page.locator("[name=temperature]")).to_have_attribute("placeholder", "0.25")
    body = chat.sent_by(lambda: chat.say("Hello"))
    assert contents(body) == ["Be brief.", "Hello"] and body["messages"][0]["role"] == "system"
    assert (body["model"], body["top_k"], "temperature" in body) == ("thinker", 7, False)
    expect(chat.finished()).to_contain_text("cut off")
    chat.set(max_tokens="")
    chat.click("Continue")
    expect(chat.replies.locator("> .prose")).to_have_text("I see. Tell me more.")


def test_a_full_context_is_no_dead_end(chat):
    chat.ask("a" * 600)
    reply = chat.ask("b" * 600)
    said = r"^This conversation has 1,\d{3} tokens, and the context holds 1,024\.$"
    expect(reply.get_by_role("alert")).to_have_text(re.compile(said))
    assert contents(chat.sent_by(lambda: chat.click("Leave out earlier messages"))) == ["b" * 600]
    expect(chat.replies.last).to_contain_text("Tell me more.")
    expect(chat.page.locator(".omitted")).to_have_count(2)
    assert contents(chat.sent_by(lambda: chat.say("c")))[0] == "b" * 600


def test_files_are_pasted_and_dropped(chat):
    picture = chat.page.screenshot(clip={"x": 0, "y": 0, "width": 32, "height": 32})
    for event, name, type, data in (
        ("paste", "shot.png", "image/png", picture),
        ("drop", "notes.txt", "text/plain", "café\r\n```\r\n".encode("utf-16")),
        ("drop", "a.zip", "application/zip", b"PK\3\4\0\0"),
    ):
        chat.page.evaluate(HAND_OVER, [event, name, type, list(data)])
    expect(chat.page.get_by_role("alert")).to_contain_text("a.zip is neither text nor an image")
    expect(chat.page.locator("#attached li")).to_have_count(2)
    expect(chat.page.get_by_text("This model cannot see images.")).to_be_visible()
    ((image, text),) = contents(chat.sent_by(lambda: chat.say("Look")))
    assert image["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert text["text"] == "notes.txt:\n``````\ncafé\n```\n``````\n\nLook"
    expect(chat.finished()).to_contain_text("Tell me more.")
    expect(chat.page.locator(".user").get_by_alt_text("shot.png")).to_be_visible()


def test_what_earlier_versions_stored_opens_whole(visit, router):
    version_1 = json.loads((STORED / "version-1.json").read_text())
    chat = visit(router, "/static/icon.svg")  # the page's origin, before the page has run
    chat.page.evaluate(FILL_VERSION_1, version_1)
    turns = (STORED / "session-turns.json").read_text()
    chat.page.evaluate("turns => sessionStorage.setItem('turns', turns)", turns)
    chat.page.goto(router.url)
    expect(chat.questions).to_have_text(["17*23?", "And again?"])
    expect(chat.replies.first).to_contain_text(
        re.compile(f"{THOUGHT}.*It is 391.*52.5 tokens/s", re.S)
    )
    expect(chat.replies.last).to_contain_text(re.compile("About.*stopped", re.S))
    assert chat.page.evaluate("sessionStorage.length") == 0

    chat.titles.last.click()
    expect(chat.box).to_have_value("Unsent")
    expect(chat.questions).to_have_text(["What is in these?", "Thanks"])
    expect(chat.page.locator(".assistant .versions:visible")).to_have_text("1/2")
    expect(chat.page.locator(".omitted :is(img, .file)")).to_have_count(2)

    exported = chat.download("Export all")
    assert json.loads(exported)["conversations"][1:] == version_1["conversations"]
    chat.click("Delete conversation", chat.row("Two files"))
    expect(chat.titles).to_have_count(1)
    chat.page.set_input_files("#imported", STORED / "version-1.json")
    expect(chat.titles).to_have_count(2)
    assert chat.download("Export all") == exported


def test_a_phone_shows_one_view_at_a_time_and_nothing_overflows(visit, router):
    chat = visit(router, color_scheme="dark", **PHONE)
    chat.ask("w" * 200 + " 17*23?")
    widths = "[document.documentElement, scroller].map((box) => box.scrollWidth)"
    assert max(chat.page.evaluate(widths)) <= 360
    expect(chat.page.locator("body")).to_have_css("background-color", "rgb(21, 24, 27)")
    views = chat.page.locator("body > :is(nav, main, aside):visible")
    for name, tag in (("Server", "ASIDE"), ("Conversations", "NAV")):
        chat.button(name).tap()
        expect(views).to_have_js_property("tagName", tag)
    chat.titles.tap(position={"x": 9, "y": 9})
    expect(views).to_have_js_property("tagName", "MAIN")
