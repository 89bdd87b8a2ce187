"""Headless Chromium. Playwright is imported late, because `make test` does without it."""

import os
import shutil

import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import expect, sync_playwright

    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if not path:
        pytest.exit("Install Chromium, or name a browser: make test-page CHROMIUM=/path/to/it", 1)
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails if it throws, or asks another site for anything."""
    contexts, faults = [], []

    def open_page(server, **device):
        def guard(route):
            if route.request.url.startswith(server.url):
                return route.fallback()
            faults.append(route.request.url)
            return route.abort()

        contexts.append(browser.new_context(**device))
        contexts[-1].route("**", guard)
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.goto(server.url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
