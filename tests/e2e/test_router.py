"""Several models behind one port, with room for one or two."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from slotwise.cli.commands import connect
from slotwise.core.errors import StartupError
from tests.support.engine import Cold
from tests.support.random_models import write_dense, write_hybrid
from tests.support.server import Server, is_gone, wait_for

TEXT = "/v1/completions"
ENDLESS = {"prompt": "to be", "ignore_eos": True, "temperature": 0}
PRESET = """\
version = 1

[*]
c = 32768  ; for all

[a]
alias = first, gpt-4o
stop-timeout = 0
load-on-startup = true

[b]
ctx-size = 2048
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    write_dense(folder / "a.gguf", seed=1)
    write_hybrid(folder / "b.gguf", seed=2)
    write_dense(folder / "c.gguf", seed=3)
    # Its vocabulary can be read, and only llama.cpp finds that it lacks a layer.
    write_dense(folder / "flawed.gguf", metadata={"llama.block_count": 3})
    (folder / "torn.gguf").write_bytes((folder / "a.gguf").read_bytes()[:9999])
    (folder / "models.ini").write_text(PRESET)
    return folder


@pytest.fixture(scope="module")
def router(folder):
    flags = ("--models-dir", folder, "--models-preset", folder / "models.ini", "--models-max", 2)
    with Server(None, *flags, "--cache-ram", 64, "--sse-ping-interval", 0.2) as server:
        yield server


def ask(server, model, prompt="the user"):
    return server.post(TEXT, model=model, prompt=prompt, max_tokens=8, temperature=0)


def statuses(server):
    return {each["id"]: each["status"] for each in server.http.get("/models").json()["data"]}


def loaded(server):
    return {name for name, status in statuses(server).items() if status["value"] == "loaded"}


def test_the_list_has_every_model_and_a_wrong_name_gets_it(router):
    wait_for(lambda: "a" in loaded(router))
    assert [model.id for model in router.openai.models.list()] == ["a", "b", "c", "flawed", "torn"]
    reply = router.http.post(TEXT, json={"model": "d", "prompt": "a"})
    assert reply.status_code == 400 and "the models are a, b, c, flawed, torn" in reply.text
    assert router.http.get("/v1/models/d").status_code == 404
    assert ask(router, "gpt-4o")["model"] == ask(router, None)["model"] == "a"
    props = router.http.get("/props").json()
    assert (props["role"], props["max_instances"], props["model_alias"]) == ("router", 2, "a")


def test_the_least_recently_used_leaves_and_comes_back_warm(router, folder):
    prompt = [40 + index % 50 for index in range(1500)]
    assert ask(router, "b", prompt)["timings"]["cache_n"] == 0
    ask(router, "a")
    ask(router, "c")
    assert loaded(router) == {"a", "c"} and len(router.workers()) == 2
    body = {"model": "b", "prompt": prompt, "n_predict": 1, "temperature": 0, "n_probs": 1}
    back = router.post("/completion", **body)
    assert back["timings"]["cache_n"] > 1400 and loaded(router) == {"b", "c"}
    with Cold(folder / "b.gguf") as cold:
        right = cold.logprobs(prompt, 1).max()
    assert back["completion_probabilities"][0]["logprob"] == pytest.approx(right, abs=0.02)

    metrics = router.metrics()
    assert metrics["slotwise:cache_reused_tokens_total{model=b,tier=disk}"] > 1400
    budgets = [metrics[f"slotwise:cache_budget_bytes{{model={it},tier=ram}}"] for it in "abc"]
    assert budgets == [0, 32 << 20, 32 << 20]
    assert metrics["slotwise:requests_total{model=b,outcome=ok,route=/completion}"] == 1
    assert 'model="c"' not in router.http.get("/metrics?model=b").text
    assert {slot["model"] for slot in router.http.get("/slots").json()} == {"b", "c"}
    assert router.http.get("/props?model=b").json()["default_generation_settings"]["n_ctx"] == 2048
    assert "[b] " in next(line for line in router.log.splitlines() if "POST /completion" in line)


def test_what_cannot_be_loaded_or_need_not_be_evicts_nobody(router):
    ask(router, "b"), ask(router, "c")
    workers = router.workers()
    for name, cause in ("torn", "truncated"), ("flawed", "blk.2"):
        reply = router.http.post(TEXT, json={"model": name, "prompt": "a"})
        assert reply.status_code == 500 and cause in reply.text
        assert statuses(router)[name]["failed"]
    assert router.post("/tokenize", model="a", content="the")["tokens"]
    assert router.http.post(TEXT, json={"model": "a", "prompt": [10**6]}).status_code == 400
    assert router.workers() == workers and router.http.get("/health").status_code == 200


def test_a_busy_model_stays_and_a_waiting_stream_is_kept_alive(router):
    ask(router, "c")
    with router.stream(TEXT, model="c", **ENDLESS) as first:
        with router.stream(TEXT, model="a", **ENDLESS) as second:
            wait_for(lambda: len(router.busy_slots()) == 2)
            workers = router.workers()
            for worker in workers:
                worker.suspend()
            try:
                with router.stream(TEXT, model="b", prompt="the user", max_tokens=8) as waiting:
                    assert [next(waiting)["choices"][0]["text"] for _ in range(3)] == [""] * 3
                    assert loaded(router) == {"a", "c"}
                # Its client has left, so nobody makes way for it.
                wait_for(lambda: statuses(router)["b"]["value"] == "unloaded")
            finally:
                for worker in workers:
                    worker.resume()
            assert "error" not in next(second)
        assert ask(router, "b")["usage"]["completion_tokens"] == 8
        assert loaded(router) == {"b", "c"} and "error" not in next(first)


def test_a_crash_touches_no_other_model(router):
    usual = {name: ask(router, name)["choices"][0]["text"] for name in "bc"}
    victim, bystander = router.workers()
    victim.kill()
    assert {name: ask(router, name)["choices"][0]["text"] for name in "bc"} == usual
    assert bystander in router.workers() and "] restarting the engine" in router.log


def test_connect_names_a_small_model(router, capsys):
    connect.run(["claude", "--url", router.url, "--small-model", "b"])
    config = capsys.readouterr().out
    assert '"ANTHROPIC_MODEL": "a"' in config and '"ANTHROPIC_DEFAULT_HAIKU_MODEL": "b"' in config
    connect.run(["opencode", "--url", router.url, "-m", "c", "--small-model", "b"])
    config = capsys.readouterr().out
    assert '"small_model": "slotwise/b"' in config and '"context": 2048' in config
    with pytest.raises(StartupError, match="the models are a, b"):
        connect.run(["aider", "--url", router.url, "--small-model", "d"])


def test_models_are_loaded_and_unloaded_by_hand_and_all_end_with_the_server(folder, tmp_path):
    (tmp_path / "a.gguf").symlink_to(folder / "a.gguf")
    (tmp_path / "b.gguf").symlink_to(folder / "b.gguf")
    flags = ("--models-dir", tmp_path, "--models-preset", folder / "models.ini")
    with Server(None, *flags, "--no-models-autoload") as server:

        def status(action, model):
            return server.http.post(f"/models/{action}", json={"model": model}).status_code

        refused = server.http.post(TEXT, json={"model": "b", "prompt": "a"})
        assert refused.status_code == 400 and "not loaded" in refused.text
        assert [status("load", it) for it in "bbx"] == [200, 400, 404]
        assert ask(server, "b") and loaded(server) == {"a", "b"}
        with server.stream(TEXT, model="a", **ENDLESS) as events, ThreadPoolExecutor() as pool:
            rest = pool.submit(list, events)
            assert [status("unload", it) for it in "aax"] == [200, 400, 400]
            assert "a was unloaded" in rest.result()[-1]["error"]["message"]
        (tmp_path / "a.gguf").rename(tmp_path / "new.gguf")
        listed = server.http.get("/models?reload=1").json()["data"]
        assert [each["id"] for each in listed] == ["b", "new"] and loaded(server) == {"b"}
        assert status("load", "new") == 200
        children = psutil.Process(server.pid).children(recursive=True)
        server.process.send_signal(signal.SIGINT)
        assert server.exit_code() == 0 and wait_for(lambda: all(map(is_gone, children)))
        assert "Traceback" not in server.log
