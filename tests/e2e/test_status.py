"""The routes that describe the server, and what it logs."""

import re
import shlex
import time

import psutil
import pytest

from tests.support.server import events, wait_for

TEXT = "/v1/completions"


def test_models_give_the_context_that_is_served(hybrid):
    (model,) = hybrid.openai.models.list()
    assert (model.id, model.meta["n_ctx"], model.meta["n_ctx_train"]) == (
        "hybrid.gguf",
        8192,
        32768,
    )
    assert hybrid.openai.models.retrieve("some/name").id == "hybrid.gguf"


def test_props_show_the_defaults_in_force(hybrid):
    props = hybrid.http.get("/props").json()
    defaults = props["default_generation_settings"]
    assert (props["total_slots"], defaults["n_ctx"], defaults["params"]["top_k"]) == (4, 8192, 40)
    assert props["eos_token"] == "<|im_end|>" and "<|im_start|>" in props["chat_template"]


@pytest.mark.parametrize("path", ["/health", "/v1/health"])
def test_health(hybrid, path):
    assert hybrid.http.get(path).json() == {"status": "ok"}
    assert hybrid.http.head(path).status_code == 200


def test_tokens_go_there_and_back(smol):
    text = "Grüße 🦙<|im_end|>"
    tokens = smol.post("/tokenize", content=text)["tokens"]
    assert smol.post("/detokenize", tokens=tokens)["content"] == text
    assert len(smol.post("/tokenize", content=text, parse_special=False)["tokens"]) > len(tokens)
    pieces = [t["piece"] for t in smol.post("/tokenize", content=text, with_pieces=True)["tokens"]]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == text.encode()


def test_the_template_and_the_count_are_those_of_a_real_request(hybrid):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 0}
    prompt = hybrid.post("/apply-template", **body)["prompt"]
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    count = hybrid.post("/v1/chat/completions/input_tokens", **body)["input_tokens"]
    assert count == len(hybrid.post("/tokenize", content=prompt)["tokens"])
    assert count == hybrid.post("/v1/chat/completions", **body)["usage"]["prompt_tokens"]


def test_every_series_that_llama_server_documents_is_exported(hybrid, llama_source):
    manual = (llama_source / "tools/server/README.md").read_text()
    documented = set(re.findall(r"`(llamacpp:\w+)`", manual))
    exported = set(re.findall(r"# TYPE (\S+)", hybrid.http.get("/metrics").text))
    assert len(documented) >= 15 and documented <= exported


def test_metrics_say_when_their_counters_began(hybrid):
    started = int(hybrid.http.get("/metrics").headers["Process-Start-Time-Unix"])
    assert psutil.Process(hybrid.pid).create_time() - 2 <= started <= time.time()


def test_a_request_moves_the_metrics(hybrid):
    before = hybrid.metrics()
    hybrid.post(TEXT, prompt=[70] * 30, max_tokens=40, ignore_eos=True, cache_prompt=False)
    hybrid.http.post(TEXT, json={})
    hybrid.http.get("/a/path/of/the/clients/choosing")
    grown = {name: value - before.get(name, 0) for name, value in hybrid.metrics().items()}
    expected = {
        "llamacpp:prompt_tokens_total": 30,
        "llamacpp:tokens_predicted_total": 40,
        "slotwise:queue_seconds_count": 1,
        "slotwise:time_to_first_token_seconds_count": 1,
        "slotwise:request_prompt_tokens_sum": 30,
        "slotwise:request_completion_tokens_sum": 40,
        "slotwise:replies_total{reason=length}": 1,
        f"slotwise:requests_total{{outcome=ok,route={TEXT}}}": 1,
        f"slotwise:requests_total{{outcome=refused,route={TEXT}}}": 1,
        "slotwise:requests_total{outcome=refused,route=other}": 1,
    }
    assert {name: grown[name] for name in expected} == expected


def test_status_routes_do_not_wait_for_the_worker(hybrid):
    worker = hybrid.worker
    worker.suspend()
    try:
        for path in ("/health", "/slots", "/metrics", "/props", "/v1/models"):
            assert hybrid.http.get(path).status_code == 200
    finally:
        worker.resume()


def test_openapi_describes_the_bodies(hybrid):
    spec = hybrid.http.get("/openapi.json").json()
    body = spec["paths"]["/v1/chat/completions"]["post"]["requestBody"]
    name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    assert {"messages", "top_k"} <= spec["components"]["schemas"][name]["properties"].keys()


def test_the_summary_says_what_is_served_and_its_curl_line_works(smol):
    summary = dict(re.findall(r"^  (\w+) +(.*)$", smol.log, re.MULTILINE))
    assert {"model", "device", "context", "slots", "template", "url"} <= summary.keys()
    assert summary["context"].startswith("4096 tokens") and summary["slots"] == "2"
    _, url, _, data = shlex.split(summary["try"])
    form = {"content-type": "application/x-www-form-urlencoded"}  # what curl -d sends
    with smol.http.stream("POST", url, content=data, headers=form) as response:
        assert next(events(response))["choices"][0]["delta"]["role"] == "assistant"


def test_each_request_gets_one_line_under_its_id(hybrid):
    body = {"prompt": [71] * 5, "max_tokens": 3, "ignore_eos": True, "cache_prompt": False}
    response = hybrid.http.post(TEXT, json=body, headers={"x-request-id": "trace-1"})
    assert response.headers["x-request-id"] == "trace-1"
    (line,) = wait_for(lambda: re.findall(r"trace-1 .*", hybrid.log))
    assert re.match(
        rf"trace-1 POST {TEXT} 200 ok in .*: prompt 5 \(0 cached.*reply 3 .*length", line
    )


def test_a_client_cannot_write_lines_into_the_log(hybrid):
    response = hybrid.http.post("/x%0Aforged%1B", headers={"x-request-id": "forged too"})
    id = response.headers["x-request-id"]
    (line,) = wait_for(lambda: re.findall(rf"{id} .*", hybrid.log))
    assert line.startswith(f"{id} POST /x%0Aforged%1B 404") and "forged too" not in hybrid.log


def test_names_from_a_request_stay_on_their_line_of_the_log(hybrid):
    name = "x\n00:00:00 error: forged"
    schema = {"type": "object", "properties": {name: {"$ref": "#/missing"}}}
    tool = {"type": "function", "function": {"name": name, "strict": True, "parameters": schema}}
    body = {"messages": [{"role": "user", "content": "Hi", name: 1}], "tools": [tool], name: 1}
    response = hybrid.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    wait_for(lambda: response.headers["x-request-id"] in hybrid.log)
    assert "\n00:00:00" not in hybrid.log and r"x\n00:00:00 error: forged" in hybrid.log


def test_the_web_process_stays_under_200_mb(smol):
    smol.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
    assert psutil.Process(smol.pid).memory_info().rss < 200e6
