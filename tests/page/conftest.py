"""Headless Chromium, and a router with the models that the page's tests talk to."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.page.chat import SCRIPT, Chat
from tests.support.server import Server

# The first takes half the CPU time of a whole browser.
NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome", "chrome")
OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PRESET = """\
[thinker]
model = {thinker}
c = 1024
temp = 0.25
load-on-startup = true

[talker]
; One slot, and replies that do not end.
model = {talker}
np = 1
c = 65536
temp = 0
"""


@pytest.fixture(scope="session")
def chromium():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if not path:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("install Chromium, or name a browser with CHROMIUM=/path/to/it")
    return path


@pytest.fixture(scope="module")  # no longer: Playwright leaves an event loop running in this thread
def browser(chromium):
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture(scope="session")
def thinker_model(scripted_model):
    return scripted_model(SCRIPT)


@pytest.fixture(scope="module")
def router(chromium, thinker_model, hybrid_model, tmp_path_factory):
    preset = tmp_path_factory.mktemp("page") / "models.ini"
    preset.write_text(PRESET.format(thinker=thinker_model, talker=hybrid_model))
    with Server(None, "--models-preset", preset) as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens a server's page in a new profile.

    The test fails if a page throws, breaks its policy or asks another site for anything.
    """
    contexts, faults = [], []

    def open_page(server, path="/", **device):
        def watch(page):
            page.on("pageerror", faults.append)
            page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))

        def is_foreign(url):
            return not url.startswith((server.url, f"blob:{server.url}"))

        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **device)
        contexts.append(context)
        context.on("page", watch)
        context.on("request", lambda sent: is_foreign(sent.url) and faults.append(sent.url))
        page = context.new_page()
        page.goto(server.url + path)
        return Chat(page)

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
