"""Where an image may come from. Names go to a fake resolver, and connections to a loopback mock."""

import asyncio
import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from slotwise.core.pixels import BadImage
from slotwise.protocols import limits
from slotwise.web import media_sources
from slotwise.web.media_sources import is_public, read

DATA = bytes(range(256)) * 2 + b"\xff\xfe"
ENCODED = base64.b64encode(DATA).decode()
# Both are the mock's. Tests that need a public address let the first pass for one.
OUTSIDE, INSIDE = "127.0.0.1", "::ffff:127.0.0.1"
HOSTS = {"outside.test": [OUTSIDE], "inside.test": [INSIDE], "both.test": [OUTSIDE, INSIDE]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["host"].partition(":")[0], self.path))
        if self.path == "/slow":
            self.server.ended.wait(5)
            return
        target = {"/loop": "/loop"}.get(self.path) or self.path.partition("?to=")[2]
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        self.send_header("location", target)
        self.end_headers()
        self.wfile.write(DATA)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    async def resolve(host):
        if host not in HOSTS:
            raise OSError("no such host")
        return HOSTS[host]

    monkeypatch.setattr(media_sources, "resolve", resolve)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.ended = [], threading.Event()
        server.url = lambda host, path="/a.png": f"http://{host}.test:{server.server_port}{path}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.ended.set()
        server.shutdown()


@pytest.fixture
def outside(mock, monkeypatch):
    monkeypatch.setattr(media_sources, "is_public", lambda address: address == OUTSIDE)
    return mock


def fetch(url, allow_private=False):
    return asyncio.run(media_sources.fetch(url, allow_private))


@pytest.mark.parametrize(
    "source",
    [
        f"data:image/png;base64,{ENCODED}",
        f"DATA:application/octet-stream;charset=x;BASE64,{ENCODED}",
        f"data:;base64,{ENCODED.replace('+', '%2B').replace('=', '%3D')}",
        ENCODED,
        ENCODED.rstrip("="),
        base64.encodebytes(DATA).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(DATA).decode(),
    ],
    ids=range(7),
)
def test_base64_is_read_however_it_is_written(source):
    assert read(source, None) == DATA


def test_only_files_within_the_folder_are_read(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (folder / "a shot.png").write_bytes(DATA)
    (tmp_path / "secret").write_bytes(DATA)
    (folder / "link").symlink_to(tmp_path / "secret")
    for name in "a shot.png", "a%20shot.png", f"{folder}/a shot.png":
        assert read(f"file://{name}", folder) == DATA
    for name in "../secret", "%2e%2e/secret", f"{tmp_path}/secret", "link", "", "no", "a%00":
        with pytest.raises(BadImage, match="no such file to read under --media-path"):
            read(f"file://{name}", folder)
    with pytest.raises(BadImage, match="started with --media-path"):
        read("file://a shot.png", None)


def test_which_addresses_are_public():
    """A calculation: nothing connects to these."""
    private = ["0.0.0.0", "10.1.2.3", "100.64.0.1", "127.0.0.1", "169.254.0.1", "172.16.0.1"]
    private += ["192.0.0.100", "192.168.0.1", "198.18.0.1", "224.0.0.1", "255.255.255.255"]
    private += ["::", "::1", "::7f00:1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"]
    private += ["fc00::1", "fe80::1%eth0", "fec0::1", "ff0e::1"]
    assert not list(filter(is_public, private))
    assert all(map(is_public, ["11.0.0.1", "::ffff:11.0.0.1", "64:ff9b::b00:1", "2600::1"]))


def test_a_private_address_needs_the_flag(mock):
    with pytest.raises(BadImage, match=r"outside\.test is not a public address; see --media-allow"):
        fetch(mock.url("outside"))
    assert not mock.seen
    assert fetch(mock.url("outside"), allow_private=True) == DATA


def test_an_address_that_refuses_gives_way_to_the_next(mock, monkeypatch):
    get = media_sources._get

    async def refuse_the_first(url, address):
        if address == INSIDE:
            raise httpx.ConnectError("refused")
        return await get(url, address)

    monkeypatch.setattr(media_sources, "_get", refuse_the_first)
    monkeypatch.setitem(HOSTS, "both.test", [INSIDE, OUTSIDE])
    assert fetch(mock.url("both"), allow_private=True) == DATA


def test_the_checked_address_is_asked_under_the_host_s_name(outside):
    assert fetch(outside.url("outside", "/?to=/b.png")) == DATA
    assert outside.seen == [("outside.test", "/?to=/b.png"), ("outside.test", "/b.png")]


@pytest.mark.parametrize("host", ["inside", "both"])
def test_a_redirect_is_checked_again(outside, host):
    with pytest.raises(BadImage, match=rf"{host}\.test is not a public address"):
        fetch(outside.url("outside", f"/?to={outside.url(host)}"))
    assert len(outside.seen) == 1


@pytest.mark.parametrize(
    ("host", "path", "cause"),
    [
        ("outside", "/missing", "answered 404"),
        ("outside", "/loop", "redirects more than 5 times"),
        ("outside", "/?to=file:///a.png", "does not lead to an http"),
        ("unknown", "/", "no such host"),
    ],
)
def test_a_failure_names_its_cause(outside, host, path, cause):
    with pytest.raises(BadImage, match=cause):
        fetch(outside.url(host, path))


def test_size_and_time_are_limited(outside, monkeypatch):
    monkeypatch.setattr(limits, "FETCH_BYTES", len(DATA) - 1)
    with pytest.raises(BadImage, match="from a URL may have"):
        fetch(outside.url("outside"))
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.05)
    with pytest.raises(BadImage, match="did not arrive"):
        fetch(outside.url("outside", "/slow"))
