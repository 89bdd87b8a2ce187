"""Keys, browsers, TLS and what the log may hold."""

import json
import re
import ssl
import subprocess

import httpx
import pytest

from tests.support.command import refusal
from tests.support.server import Server, wait_for

TEXT = "/v1/completions"
KEYS = ("key-from-flag", "key-from-file", "key-from-file-2")
ASK = {"prompt": "a secret recipe " * 20, "max_tokens": 2}


@pytest.fixture(scope="module")
def locked(dense_model, tmp_path_factory):
    """A server as it is run for others: keys, TLS, a path prefix and JSON logs."""
    folder = tmp_path_factory.mktemp("locked")
    keys, key, certificate = folder / "keys", folder / "key.pem", folder / "certificate.pem"
    keys.write_text(f"\ufeff# ours\r\n {KEYS[1]} \r\n\r\n{KEYS[2]}", newline="")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    outputs = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *outputs], check=True, capture_output=True)
    flags = ["--api-key-file", keys, "--ssl-key-file", key, "--ssl-cert-file", certificate]
    flags += ["--api-prefix", "/llm", "--log-jsonl", "--verbose", "-c", 512]
    with Server(dense_model, *flags, env={"LLAMA_API_KEY": KEYS[0]}) as server:
        trust = ssl.create_default_context(cafile=certificate)
        server.http = httpx.Client(base_url=server.url, verify=trust, trust_env=False, timeout=60)
        yield server


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_it_speaks_tls_under_its_prefix(locked):
    assert re.fullmatch(r"https://127\.0\.0\.1:\d+/llm", locked.url)
    assert locked.http.get("/health").status_code == 200
    outside = locked.url.removesuffix("/llm") + "/props"
    assert locked.http.get(outside, headers=bearer(KEYS[0])).status_code == 404


def test_only_health_and_the_page_are_open(locked):
    paths = locked.http.get("/openapi.json", headers=bearer(KEYS[0])).json()["paths"]
    routes = [(method, path.removeprefix("/llm")) for path in paths for method in paths[path]]
    routes += [("get", "/docs"), ("get", "/openapi.json"), ("get", "/absent"), ("post", "/health")]
    opened = {route for route in routes if locked.http.request(*route).status_code != 401}
    assert len(routes) > 15 and ("get", "/health") in opened
    public = r"/|/health|/docs|/static/.*"
    assert all(m == "get" and re.fullmatch(public, path) for m, path in opened)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *[(bearer(key), 200) for key in KEYS],
        ({"x-api-key": KEYS[1]}, 200),
        ({"authorization": KEYS[1]}, 200),
        (bearer("placeholder") | {"x-api-key": KEYS[1]}, 200),
        (bearer(KEYS[0]) | {"origin": "https://example.com", "host": "example.org"}, 200),
        (bearer(KEYS[0][:-1]), 401),
        (bearer(KEYS[0] + "x"), 401),
        (bearer("# ours"), 401),
        ({"authorization": "Bearer"}, 401),
        ({"authorization": b"Bearer \xff"}, 401),
    ],
    ids=str,
)
def test_the_key_decides(locked, headers, status):
    assert locked.http.get("/props", headers=headers).status_code == status


def test_keys_do_not_share_cached_prompts(locked):
    replies = [locked.http.post(TEXT, json=ASK, headers=bearer(KEYS[i])) for i in (1, 2, 1)]
    cached = [reply.json()["timings"]["cache_n"] for reply in replies]
    assert cached[:2] == [0, 0] and cached[2] > 100


def test_the_log_is_json_with_ids_and_without_prompts_or_keys(locked):
    headers = bearer(KEYS[0])
    id = locked.http.post(TEXT, json=ASK, headers=headers).headers["x-request-id"]
    locked.http.post(f"{TEXT}?key={KEYS[1]}", json=ASK | {"samplers": ["secret"]}, headers=headers)
    wait_for(lambda: '"param": "samplers"' in locked.log)
    (line,) = (x for x in map(json.loads, locked.log.splitlines()) if x.get("request_id") == id)
    assert (line["level"], line["status"], line["completion_tokens"]) == ("info", 200, 2)
    shown = [
        locked.http.get(path, headers=headers).text for path in ("/metrics", "/slots", "/props")
    ]
    assert not re.search("secret|key-from", "".join([locked.log, *shown]))


def test_max_tokens_is_clamped_to_the_context(locked):
    body = {"prompt": [70] * 500, "max_tokens": 32_000, "ignore_eos": True}
    reply = locked.http.post(TEXT, json=body, headers=bearer(KEYS[0])).json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["total_tokens"] in (512, 513)  # the last token needs no cell


def test_another_website_cannot_drive_an_open_server(hybrid):
    before = hybrid.metrics()["llamacpp:n_decode_total"]
    response = hybrid.http.post(TEXT, json=ASK, headers={"origin": "https://example.com"})
    assert response.status_code == 403 and "--cors-origins" in response.text
    assert hybrid.metrics()["llamacpp:n_decode_total"] == before
    assert hybrid.http.post(TEXT, json=ASK, headers={"origin": hybrid.url}).status_code == 200


def test_a_certificate_that_is_none_stops_the_start(dense_model, tmp_path):
    pem = tmp_path / "bad.pem"
    pem.write_text("hello")
    flags = ("--port", 0, "--ssl-key-file", pem, "--ssl-cert-file", pem)
    assert "bad.pem" in refusal("-m", dense_model, *flags)
