"""The page at more length, and when its server is busy, locked, asleep, hung or gone."""

import json
import re
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from tests.page.chat import ANSWER, THOUGHT
from tests.support.server import Server


@pytest.fixture
def talker(hybrid_model):
    """One slot, and replies that do not end."""
    with Server(hybrid_model, "-np", 1, "-c", 65536, "--temp", 0) as server:
        yield server


@contextmanager
def suspended(server):
    process = psutil.Process(server.pid)
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def enter_key(page, key, hint):
    expect(page.locator("#lock[open]")).to_contain_text(hint)
    page.get_by_label("API key", exact=True).fill(key)
    page.keyboard.press("Enter")


def test_the_budget_shortens_or_removes_the_reasoning(visit, router):
    chat = visit(router)
    chat.page.get_by_label("Thinking").select_option("32")
    thought = chat.ask("17*23?").locator("details .prose").text_content()
    assert THOUGHT.startswith(thought) and 25 < len(thought) <= 32
    chat.page.get_by_label("Thinking").select_option(label="Think: off")
    reply = chat.ask("17*23?")
    expect(reply.locator("details")).to_be_hidden()
    expect(reply).to_contain_text("About 400.")


def test_a_model_is_loaded_and_unloaded_from_the_picker(visit, router):
    chat = visit(router)
    chat.pick("talker")
    for action, state in (("Load", "ready"), ("Unload", "unloaded")):
        chat.click(action)
        expect(chat.state).to_have_text(state)


def test_the_keyboard_alone_chats_and_finds_a_conversation_again(visit, router):
    chat = visit(router)
    keyboard = chat.page.keyboard
    expect(chat.box).to_be_focused()
    keyboard.type("Sums")
    keyboard.press("Shift+Enter")
    keyboard.type("17*23?\n")
    expect(chat.finished()).to_contain_text("391")
    assert chat.questions.text_content() == "Sums\n17*23?"
    keyboard.press("Control+Shift+O")
    expect(chat.questions).to_have_count(0)
    keyboard.press("Control+K")
    keyboard.type("391")
    keyboard.press("Tab")
    expect(chat.titles).to_be_focused()
    keyboard.press("Enter")
    expect(chat.questions).to_have_count(1)
    expect(chat.box).to_be_focused()


def test_an_edit_stays_with_its_message_when_another_version_is_shown(visit, router):
    chat = visit(router)
    chat.ask("17*23?")
    chat.click("Retry", chat.finished())
    expect(chat.replies.locator(".versions")).to_have_text("2/2")
    chat.click("Edit", chat.finished())
    expect(chat.box).to_have_value(ANSWER)
    chat.box.fill("It is 392.")
    chat.page.set_input_files("#files", {"name": "a.txt", "mimeType": "", "buffer": b"Proof"})
    expect(chat.page.locator("#attached")).to_have_text("a.txt")
    chat.click("Previous version")
    expect(chat.replies.locator(".versions")).to_have_text("1/2")
    chat.click("Send")
    expect(chat.replies).to_have_text([re.compile("a.txt.*It is 392.*3/3.*edited", re.S)])
    expect(chat.questions).to_have_text(["17*23?"])


def test_a_draft_that_escape_or_another_tab_replaces_can_be_brought_back(visit, router):
    chat = visit(router)
    chat.box.fill("A long question")
    other = chat.second_tab()
    expect(other.box).to_have_value("A long question")
    other.box.fill("Something else")
    expect(chat.box).to_have_value("Something else")
    chat.click("Undo")
    expect(chat.box).to_have_value("A long question")
    expect(other.button("Undo")).to_be_visible()

    chat.click("Send")
    chat.click("Edit", chat.page.locator(".user"))
    expect(chat.box).to_have_value("A long question")
    chat.box.fill("A longer question")
    chat.box.press("Escape")
    expect(chat.box).to_have_value("")
    expect(chat.box).to_be_focused()
    chat.click("Undo")
    expect(chat.box).to_have_value("A longer question")
    expect(chat.page.locator("#editing")).to_be_visible()


def test_a_reply_that_is_replaced_gives_up_its_slot(visit, talker):
    chat = visit(talker)
    chat.say("Go on")
    expect(chat.replies).to_contain_text("tokens/s")
    chat.click("Retry", chat.page.locator(".user"))
    expect(chat.replies).to_contain_text(re.compile("2/2.*tokens/s", re.S))
    chat.click("Stop")
    chat.click("Previous version", chat.finished())
    expect(chat.replies).to_contain_text(re.compile("1/2.*stopped", re.S))


def test_a_reply_that_found_the_storage_full_is_stored_once_there_is_room(visit, talker):
    chat = visit(talker)
    chat.say("Go on")
    expect(chat.replies).to_contain_text("tokens/s")
    chat.page.evaluate("""() => {
      window.put = IDBObjectStore.prototype.put;
      IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError"); };
    }""")
    expect(chat.page.get_by_role("alert")).to_contain_text("storage is full")
    chat.click("Stop")
    facts = chat.finished().locator(".facts").text_content()
    with chat.page.expect_console_message(lambda line: line.text == "stored"):
        chat.page.evaluate("""async () => {
          const { events } = await import("./static/store.js");
          events.addEventListener("change", () => console.log("stored"));
          IDBObjectStore.prototype.put = put;
        }""")
    chat.page.reload()
    expect(chat.replies.locator(".facts")).to_have_text(facts)


def test_a_bad_import_names_its_cause_and_adds_nothing(visit, router):
    chat = visit(router)
    whole = {"id": "a", "title": "Whole", "updated": 1, "messages": []}
    export = {"format": "slotwise-conversations", "version": 1, "conversations": [whole]}

    def load(text, encoding="utf-8"):
        file = {"name": "a.json", "mimeType": "text/plain", "buffer": text.encode(encoding)}
        chat.page.set_input_files("#imported", file)

    for text, cause in (
        ("{", "not JSON"),
        ("[]", "not an export"),
        (json.dumps(export | {"version": 2}), "version 1 only"),
        (json.dumps(export | {"conversations": [whole, {"id": "b"}]}), "conversation 2 is damaged"),
    ):
        load(text)
        expect(chat.page.get_by_role("alert").last).to_contain_text(cause)
    expect(chat.titles).to_have_count(0)
    load(json.dumps(export, indent=1).replace("\n", "\r\n"), "utf-8-sig")
    expect(chat.titles).to_have_text(["Whole"])


def test_a_model_that_sees_is_sent_the_image(visit, hybrid_model, projector):
    with Server(hybrid_model, "--mmproj", projector, "-n", 2) as server:
        chat = visit(server)
        picture = chat.page.screenshot(clip={"x": 0, "y": 0, "width": 256, "height": 256})
        chat.page.set_input_files("#files", {"name": "a", "mimeType": "", "buffer": picture})
        expect(chat.page.locator("#attached img")).to_be_visible()
        expect(chat.state).to_have_text("ready")
        expect(chat.page.locator("#blind")).to_be_hidden()
        expect(chat.ask("Look")).to_contain_text("cut off")
        assert server.metrics()["slotwise:images_encoded_total"] == 1


def test_the_live_view_follows_a_reply_a_queue_and_a_stop(visit, talker):
    first, second = visit(talker), visit(talker)
    first.say("Go on")
    expect(first.page.locator("#slots .writing")).to_have_count(1)
    expect(first.page.locator("#writing")).to_have_text(re.compile("[1-9]"))
    expect(first.page.locator("#pool p")).to_have_text(re.compile("^[1-9].* running"))
    expect(first.page.locator("#drafts p")).to_have_text(re.compile("of [1-9]"))
    second.say("Me too")
    expect(second.page.locator("#queue")).to_have_text("1 waiting")
    expect(second.replies.locator(".facts")).to_have_text("waiting for the model")
    for chat in (second, first):
        chat.click("Stop")
        expect(chat.finished()).to_contain_text("stopped")
    expect(second.questions).to_have_text(["Me too"])
    expect(first.page.locator("#slots .idle")).to_have_count(1)


def test_what_a_dying_server_leaves_is_kept_for_its_successor(visit, talker, thinker_model):
    chat = visit(talker)
    for victim, cause in ((talker.worker, "worker"), (talker.process, "connection")):
        chat.say("Go on")
        expect(chat.page.locator("[aria-busy=true] .facts")).to_contain_text("tokens/s")
        victim.kill()
        expect(chat.finished().get_by_role("alert")).to_contain_text(cause)
        expect(chat.finished()).to_contain_text("incomplete")
    expect(chat.state).to_have_text("offline")
    chat.click("New chat")
    expect(chat.ask("17*23?").get_by_role("alert")).to_contain_text("connection")

    port = talker.url.rpartition(":")[2]
    with Server(thinker_model, "--port", port, "--alias", "<i>next</i>"):
        expect(chat.page.get_by_label("Model")).to_have_text("<i>next</i>")
        chat.click("Try again")
        expect(chat.replies).to_contain_text("391")
        chat.page.reload()
        chat.titles.last.click()
        expect(chat.replies.filter(has_text="incomplete")).to_have_count(2)


def test_a_hung_server_is_not_shown_as_ready(visit, talker):
    chat = visit(talker)
    expect(chat.state).to_have_text("ready")
    with suspended(talker):
        expect(chat.state).to_have_text("not answering")
    expect(chat.state).to_have_text("ready")


def test_it_asks_for_the_key_and_works_under_a_prefix(visit, thinker_model):
    with Server(thinker_model, "--api-key", "secret", "--api-prefix", "/llm") as server:
        chat = visit(server, "")
        enter_key(chat.page, "wrong", "this tab")
        enter_key(chat.page, " secret ", "refused")
        expect(chat.ask("17*23?")).to_contain_text("391")
        chat.page.reload()
        expect(chat.state).to_have_text("ready")


def test_the_api_can_be_browsed_and_tried_with_a_key_and_no_ui(visit, thinker_model):
    with Server(thinker_model, "--api-key", "secret", "--api-prefix", "/llm", "--no-ui") as server:
        page = visit(server, "/docs").page
        enter_key(page, "secret", "this tab")
        expect(page).to_have_title("slotwise API")
        page.get_by_text("List the models").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text("owned_by")


def test_it_says_what_was_turned_off(visit, thinker_model):
    with Server(thinker_model, "--no-metrics", "--no-slots") as server:
        chat = visit(server)
        expect(chat.page.locator("aside")).to_have_text(re.compile("--no-metrics.*--no-slots"))
        expect(chat.page.locator("aside section:visible")).to_have_count(0)
        expect(chat.ask("17*23?")).to_contain_text("391")


def test_watching_lets_the_server_sleep(visit, thinker_model):
    with Server(thinker_model, "--sleep-idle-seconds", 3) as server:
        chat = visit(server)
        expect(chat.state).to_have_text("sleeping")
        expect(chat.ask("17*23?")).to_contain_text("391")
        expect(chat.state).to_have_text("ready")
        expect(chat.state).to_have_text("sleeping")
