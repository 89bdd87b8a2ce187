"""What is wrong gets a 4xx that names the field; what is merely untidy is served."""

import json
import select

import openai
import pytest

from slotwise.protocols import limits
from tests.support.server import wait_for

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
DANGLING = {"type": "object", "properties": {"d": {"$ref": "#/$defs/Gone"}}}


def refusal(response, status=400):
    assert response.status_code == status, response.text[:500]
    error = response.json()["error"]
    assert error.keys() >= {"message", "type", "param", "code"}
    return error


def reply_on(sock):
    """All that arrives until the server closes the connection."""
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


WRONG = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": [USER, {"content": "x"}]}, "messages[1].role"),
    ({"messages": [{"role": "robot"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
    ({"temperature": "warm"}, "temperature"),
    ({"temperature": "nan"}, "temperature"),
    ({"top_k": 2**40}, "top_k"),
    ({"max_tokens": -2}, "max_tokens"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"n": 0}, "n"),
    ({"repeat_penalty": 0}, "repeat_penalty"),
    ({"logit_bias": {"999999": 1}}, "logit_bias"),
    ({"samplers": ["top_q"]}, "samplers"),
    ({"samplers": "d" * 1024, "dry_multiplier": 1}, "samplers"),
    ({"guided_regex": "a+"}, "guided_regex"),
    ({"web_search_options": {}}, "web_search_options"),
    ({"tools": [{"type": "web_search"}]}, "tools[0]"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"id_slot": 4}, "id_slot"),
    ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"response_format": {"type": "json_object", "schema": DANGLING}}, "response_format"),
    ({"grammar": "root ::= missing"}, "grammar"),
    ({"grammar": 'root ::= "a"', "json_schema": {}}, "grammar"),
    ({"messages": [USER] * (limits.MESSAGES + 1)}, "messages"),
    ({"tools": [TOOL] * (limits.TOOLS + 1)}, "tools"),
    ({"stop": ["x"] * (limits.STOP_STRINGS + 1)}, "stop"),
    ({"stop": ["x" * (limits.STOP_LENGTH + 1)]}, "stop[0]"),
    ({"n": limits.CHOICES + 1}, "n"),
    ({"logprobs": True, "top_logprobs": limits.TOP_LOGPROBS + 1}, "top_logprobs"),
]


@pytest.mark.parametrize(("fields", "param"), WRONG, ids=[param for _, param in WRONG])
def test_a_wrong_field_is_named_before_any_stream(hybrid, fields, param):
    error = refusal(hybrid.http.post(CHAT, json={"messages": [USER], "stream": True} | fields))
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert param in error["message"]


@pytest.mark.parametrize(
    "prompt", [None, "", [], [-1], [10**30], [[]], 7, ["a"] * (limits.CHOICES + 1)], ids=range(8)
)
def test_a_wrong_prompt_is_named(hybrid, prompt):
    assert refusal(hybrid.http.post(TEXT, json={"prompt": prompt}))["param"] == "prompt"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe{", b'{"seed": NaN}'])
def test_a_body_that_is_no_json_object_is_refused(hybrid, body):
    assert refusal(hybrid.http.post(CHAT, content=body))["type"] == "invalid_request_error"


def test_unknown_fields_and_nulls_are_ignored(hybrid):
    schemas = hybrid.http.get("/openapi.json").json()["components"]["schemas"]
    nulls = dict.fromkeys(schemas["ChatBody"]["properties"])
    message = dict.fromkeys(schemas["ChatMessage"]["properties"]) | USER | {"mood": 1}
    plain = {"messages": [USER], "max_tokens": 4, "temperature": 0}
    untidy = nulls | plain | {"messages": [message], "store": {"x": [None]}}
    assert hybrid.post(CHAT, **untidy)["choices"] == hybrid.post(CHAT, **plain)["choices"]


@pytest.mark.parametrize(
    ("written", "read"),
    [(rb"a\ud83e", "a\ufffd"), (rb"\udd99\ud83e\udd99", "\ufffd🦙"), (b"a\xff\tb", "a\ufffd\tb")],
)
def test_half_a_character_becomes_the_replacement_character(hybrid, written, read):
    body = b'{"messages": [{"role": "user", "content": "%b"}]}' % written
    assert (
        f"\n{read}<|im_end|>" in hybrid.http.post("/apply-template", content=body).json()["prompt"]
    )


@pytest.mark.parametrize("later", [[], [{"role": "assistant", "content": "?"}, USER]])
def test_an_image_does_not_end_the_conversation(hybrid, later):
    assert "[image omitted" in hybrid.post("/apply-template", messages=[IMAGE, *later])["prompt"]
    assert "a note in place of each 'image'" in hybrid.log


@pytest.mark.parametrize("size", [9_000, 10_000_000])
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_does_not_fit_tells_agents_to_compact(hybrid, size, stream):
    messages = [{"role": "user", "content": "#" * size}]
    with pytest.raises(openai.BadRequestError) as caught:
        hybrid.openai.chat.completions.create(model="any", messages=messages, stream=stream)
    raw = refusal(hybrid.http.post(TEXT, json={"prompt": "#" * size, "stream": stream}))
    for error in (caught.value.body, raw):
        assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", 8192)
        assert error["code"] == "context_length_exceeded"
        assert f"prompt is too long: {error['n_prompt_tokens']} tokens > 8192" in error["message"]
        assert "exceeds the available context size" in error["message"]


@pytest.mark.parametrize(("method", "path", "status"), [("GET", "/v2", 404), ("GET", CHAT, 405)])
def test_a_wrong_route_gets_the_same_error_shape(hybrid, method, path, status):
    assert path in refusal(hybrid.http.request(method, path), status)["message"]


def test_ollamas_routes_name_the_base_url(hybrid):
    assert "base URL ending in /v1" in refusal(hybrid.http.get("/api/tags"), 404)["message"]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"[" * 100_000, 400, "nested deeper"),
        (b"[" + b"0," * limits.JSON_VALUES + b"0]", 413, "JSON values"),
        (iter([b" " * limits.BODY_BYTES, b"{}"]), 413, "MiB"),  # chunked: no length announced
    ],
    ids=["depth", "values", "bytes"],
)
def test_a_body_past_a_limit_is_refused(hybrid, body, status, words):
    assert words in refusal(hybrid.http.post(CHAT, content=body), status)["message"]


def test_a_huge_body_is_refused_before_it_is_sent(hybrid):
    with hybrid.connect() as sock:
        sock.sendall(b"POST /tokenize HTTP/1.1\r\ncontent-length: 99999999999\r\n\r\n")
        assert sock.recv(12) == b"HTTP/1.1 413"


def test_large_bodies_share_one_budget(hybrid):
    def upload():
        sock = hybrid.connect()
        sock.sendall(b"POST /tokenize HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % limits.BODY_BYTES)
        sock.sendall(bytes(limits.BODY_BYTES - 1))
        return sock

    def is_full():
        # An upload that is still being read may be refused in place of the probe.
        for refused in select.select(socks, [], [], 0)[0]:
            refused.close()
            socks[socks.index(refused)] = upload()
        return hybrid.http.post("/tokenize", json=large).headers.get("retry-after")

    socks = [upload() for _ in range(limits.BODIES_BYTES // limits.BODY_BYTES)]
    large = {"content": "x", "padding": " " * 200_000}
    wait_for(is_full)
    assert hybrid.post("/tokenize", content="x") == {"tokens": [ord("x")]}
    for sock in socks:
        sock.close()
    wait_for(lambda: hybrid.http.post("/tokenize", json=large).status_code == 200)


def test_endless_headers_are_refused(hybrid):
    with hybrid.connect() as sock:
        sock.sendall(b"GET /health HTTP/1.1\r\nx: ".ljust(limits.HEAD_BYTES + 1, b"x"))
        assert reply_on(sock).startswith(b"HTTP/1.1 431")


def test_an_offer_to_upgrade_to_http2_does_not_lose_the_body(hybrid):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMA"}
    response = hybrid.http.post("/tokenize", content=json.dumps({"content": "x"}), headers=offer)
    assert response.json() == {"tokens": [ord("x")]}


def test_a_full_queue_says_when_to_come_back(hybrid):
    wait_for(lambda: not hybrid.busy_slots())
    worker, many = hybrid.worker, {"prompt": "x", "n": limits.CHOICES}
    worker.suspend()
    try:
        socks = [hybrid.send(TEXT, **many) for _ in range(limits.QUEUE // limits.CHOICES)]
        wait_for(lambda: hybrid.metrics()["llamacpp:requests_deferred"] == limits.QUEUE)
        response = hybrid.http.post(TEXT, json={"prompt": "x"})
        for sock in socks:
            sock.close()
        wait_for(lambda: hybrid.metrics()["llamacpp:requests_deferred"] == 0)
    finally:
        worker.resume()
    assert refusal(response, 429)["type"] == "rate_limit_error" and response.headers["retry-after"]
    assert hybrid.post(TEXT, prompt="x", max_tokens=1)["usage"]["completion_tokens"] == 1
