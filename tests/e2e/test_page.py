"""The page's routes. tests/page drives the page itself, in a browser."""

import re

import httpx

from tests.support.server import Server


def test_every_file_that_the_page_names_is_served_without_a_key(dense_model):
    with (
        Server(dense_model, "--api-key", "secret", "--api-prefix", "/llm") as server,
        httpx.Client(trust_env=False, follow_redirects=True) as http,
    ):
        types, unread = {}, [server.url]
        while unread:
            response = http.get(unread.pop()).raise_for_status()
            assert "default-src 'none'" in response.headers["content-security-policy"]
            if response.url.path not in types:
                types[response.url.path] = response.headers["content-type"].partition(";")[0]
                named = re.findall(r'(?:src=|href=|from |import )"([^"$]+)"', response.text)
                unread += [] if "/vendor/" in response.url.path else map(response.url.join, named)
        assert types["/llm/"] == types["/llm/docs"] == "text/html"
        assert types["/llm/static/vendor/temml/temml.mjs"] == "text/javascript"
        assert types["/llm/static/markdown.js"] == "text/javascript"
        assert types["/llm/static/page.css"] == "text/css"
        assert http.get(f"{server.url}/props").status_code == 401


def test_nothing_else_is_served_from_its_folder(hybrid):
    for path in ("/static/", "/static/page.py", "/static/..%2Fpage.py"):
        assert hybrid.http.get(path).status_code == 404


def test_no_ui_removes_it(dense_model):
    with Server(dense_model, "--no-ui") as server:
        assert server.http.get("/").status_code == 404
        assert server.http.get("/static/chat.js").status_code == 404
        assert server.http.get("/props").json()["ui"] is False
