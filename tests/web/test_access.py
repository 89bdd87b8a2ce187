"""Which browsers' requests get in. Keys are tested on a real server."""

from pathlib import Path

import pytest
from starlette.testclient import TestClient

from slotwise.core.settings import Settings
from slotwise.web.app import create_app
from slotwise.web.state import AppState

APP = "https://app.example"
REBOUND = {"host": "localhost.example.com:8080"}
BROWSER = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/140.0"}
PREFLIGHT = {"access-control-request-method": "POST"}


def request(headers, method="GET", **settings):
    """To a route that needs no model."""
    app = create_app(AppState(Settings(**settings), Path("never-loaded.gguf")))
    headers = {"host": "localhost:8080"} | headers
    return TestClient(app).request(method, "/openapi.json", headers=headers)


@pytest.mark.parametrize(
    ("headers", "origins", "allowed"),
    [
        ({"host": "llm.internal"}, "", True),  # Prometheus, a router, a proxy
        ({"host": "llm.internal", "sec-fetch-mode": "cors"}, "", True),  # Node's fetch
        ({"origin": "http://localhost:8080"}, "", True),
        ({"origin": "http://10.0.0.2:80", "host": "10.0.0.2:80"}, "", True),
        ({"origin": "http://[::1]:8080", "host": "[::1]:8080"}, "", True),
        ({"sec-fetch-site": "same-origin"}, "", True),
        ({"sec-fetch-site": "none"}, "", True),  # typed into the address bar
        ({"origin": APP}, "", False),
        ({"origin": "null"}, "", False),
        ({"origin": "http://localhost:3000"}, "", False),
        ({"origin": "http://localhost:3000"}, "localhost", False),
        ({"sec-fetch-site": "cross-site"}, "", False),  # an <img> sends no Origin
        ({"sec-fetch-site": "same-site"}, "", False),
        ({"origin": "http://rebound.example", "host": "rebound.example"}, "", False),
        ({"origin": "http://127.0.0.1.example", "host": "127.0.0.1.example"}, "", False),
        ({"origin": APP}, f"https://other.example, {APP.upper()}/", True),
        ({"origin": f"{APP}.evil.example"}, APP, False),
        ({"sec-fetch-site": "same-origin", "host": "app.example"}, APP, True),  # behind a proxy
        ({"origin": APP}, "*", True),
        (REBOUND | BROWSER, "", False),  # a page's GET to its own origin, over plain HTTP
        (REBOUND | BROWSER, "http://localhost.example.com:8080", True),
        (REBOUND | {"user-agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4"}, "", True),
        (REBOUND, "localhost", False),
        (BROWSER, "localhost", True),
        ({"host": "10.0.0.2:8080"} | BROWSER, "", True),
    ],
    ids=str,
)
def test_who_may_call_a_server_without_keys(headers, origins, allowed):
    response = request(headers, cors_origins=origins)
    assert response.status_code == (200 if allowed else 403)
    echoed = response.headers.get("access-control-allow-origin")
    assert echoed == (headers.get("origin") if allowed else None)


@pytest.mark.parametrize("settings", [{"cors_origins": APP}, {"api_key": "k"}], ids=str)
def test_a_preflight_needs_no_key_and_allows_sending_one(settings):
    asked = {"origin": APP, "access-control-request-headers": "authorization"}
    response = request(asked | PREFLIGHT, "OPTIONS", **settings)
    assert response.status_code == 200
    assert response.headers["access-control-allow-headers"] == "authorization"
    assert ("access-control-allow-credentials" in response.headers) == ("cors_origins" in settings)


def test_a_strangers_preflight_fails():
    assert request({"origin": APP} | PREFLIGHT, "OPTIONS").status_code == 403


@pytest.mark.parametrize("origin", ["localhost:3000", "https://*.example", f"{APP}/chat"])
def test_an_origin_that_no_browser_sends_is_refused(origin):
    with pytest.raises(ValueError, match="an origin as browsers send it"):
        Settings(cors_origins=f"{APP},{origin}")
