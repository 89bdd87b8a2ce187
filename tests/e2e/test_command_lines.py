"""From a command line to a first answer, or to one line that says what is wrong."""

import os
import shlex
import signal
import socket
import threading

import pytest

from slotwise.core.settings import Settings
from slotwise.models import locate
from slotwise.models.source import FALLBACK
from tests.cli.test_parse import MODEL_CARD_LINES
from tests.models.checkpoints import write_checkpoint
from tests.models.splitting import split_model
from tests.support.command import refusal, slotwise
from tests.support.random_drafters import write_pair
from tests.support.random_models import CHATML, write_hybrid
from tests.support.server import Server, is_gone, wait_for

CPU_MOE, REASONING, LAYER_SPLIT, MTP = MODEL_CARD_LINES
HELLO = [{"role": "user", "content": "Hello"}]


def start(line, model, *flags):
    """The line as it is, then our own address, which replaces any that it names."""
    words = [model if word == "M" else word for word in shlex.split(line)]
    return Server(None, *words, "--host", "127.0.0.1", "--port", 0, *flags)


def say(server, tokens=8, **fields):
    return server.post("/v1/chat/completions", messages=HELLO, max_tokens=tokens, **fields)


def defaults(server):
    return server.http.get("/props").json()["default_generation_settings"]


@pytest.fixture(scope="module")
def long_moe(model_folder):
    """Trained for the contexts that model cards ask for, and narrow so that they stay small."""
    sizes = {"experts": 8, "ff": 64, "heads": 2, "kv_heads": 1, "head_dim": 32}
    return write_hybrid(model_folder / "long-moe.gguf", ctx=262_144, **sizes)


@pytest.mark.parametrize(("line", "n_ctx"), [(CPU_MOE, 131_072), (LAYER_SPLIT, 262_144)], ids="13")
def test_lines_for_long_contexts(long_moe, line, n_ctx):
    with start(line, long_moe) as server:
        assert defaults(server)["n_ctx"] == n_ctx
        assert say(server)["usage"]["completion_tokens"] == 8


@pytest.mark.parametrize(("slots", "is_capped"), [([], True), (["-np", 4], False)])
def test_more_context_than_the_model_has_gets_a_warning(tmp_path, slots, is_capped):
    with Server(write_hybrid(tmp_path / "m.gguf", ctx=256), "-c", 1024, *slots) as server:
        assert defaults(server)["n_ctx"] == 256
        assert ("-c 1024: a request can hold only 256 tokens" in server.log) == is_capped


def test_a_line_that_sets_sampling_and_a_budget(scripted_model):
    script = {"assistant\n<think>\n": "Hm.\n</think>\n\nSlow.", "</think>\n\n": "Quick.<|im_end|>"}
    with start(REASONING, scripted_model(script)) as server:
        served = defaults(server)
        expected = {"temperature": 0.6, "top_k": 20, "min_p": 0, "repeat_penalty": 1}
        assert {name: served["params"][name] for name in expected} == expected
        assert 1000 <= served["n_ctx"] <= 1024
        assert len(server.http.get("/slots").json()) == 4
        message = say(server, 32)["choices"][0]["message"]
        assert (message["content"], message.get("reasoning_content") or "") == ("Quick.", "")


def test_a_line_with_mtp_and_a_template_file(long_moe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(f"Mine: {CHATML}")
    with start(MTP, long_moe, "-t", 1) as server:  # 64 threads would crawl on a small machine
        assert defaults(server)["n_ctx"] == 262_144
        assert len(server.http.get("/slots").json()) == 5
        prompt = server.http.post("/apply-template", json={"messages": HELLO}).json()["prompt"]
        assert prompt.startswith("Mine: ")
        assert say(server, 32)["timings"]["draft_n"] > 0


def test_a_line_with_a_drafters_file_and_adaptive_p(tmp_path):
    model, draft, _ = write_pair("dflash", tmp_path)
    line = f"-m M -md {draft} --spec-type draft-dflash --spec-draft-n-max 15 -ngld 99 -ctkd q8_0"
    line += " -np 2 --kv-unified-per-slot 256 --samplers 'min_p;adaptive_p' --adaptive-target 0.4"
    with start(line, model) as server:
        served = defaults(server)
        assert (served["n_ctx"], served["params"]["adaptive_target"]) == (256, 0.4)
        first, again, other = (
            say(server, 32, seed=1, **fields) for fields in ({}, {}, {"adaptive_target": 0.01})
        )
        assert first["choices"] == again["choices"] != other["choices"]
        assert first["timings"]["draft_n"] > 0


def test_a_split_model_says_what_the_whole_one_does(hybrid, hybrid_model, tmp_path):
    first, *_ = split_model(hybrid_model, tmp_path / "m.gguf")
    with Server(first, "-c", 512) as split:
        assert say(split, temperature=0)["choices"] == say(hybrid, temperature=0)["choices"]


def test_variables_and_a_config_file_reach_the_server(dense_model, tmp_path):
    config = tmp_path / "server.toml"
    metadata = "general.sampling.top_k=int:7,general.sampling.temp=float:2"
    text = (
        f"model = '{dense_model}'\nalias = 'mine'\nn = 5\noverride-kv = '{metadata}'\ntemp = 0.25"
    )
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    env = {"LLAMA_ARG_CTX_SIZE": "768", "LLAMA_ARG_CACHE_REUSE": "256"}
    with Server(None, "--config", config, env=env) as server:
        served, reply = defaults(server), say(server, None)
        assert served["n_ctx"] == 768
        assert (served["params"]["top_k"], served["params"]["temperature"]) == (7, 0.25)
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("mine", 5)
        assert server.log.count("LLAMA_ARG_CACHE_REUSE has no effect") == 1


def test_a_key_file_may_be_a_pipe(dense_model, tmp_path):
    os.mkfifo(pipe := tmp_path / "keys")
    threading.Thread(target=pipe.write_text, args=["secret\n"], daemon=True).start()
    with Server(dense_model, "-c", 256, "--api-key-file", pipe, key="secret") as server:
        assert server.http.get("/props").status_code == 200
        assert server.http.get("/props", headers={"Authorization": "Bearer x"}).status_code == 401


def test_without_the_starter_its_fallback_is_converted_and_works_offline(hub):
    write_checkpoint(hub.root / FALLBACK)
    with Server(None, "-c", 256) as server:
        assert server.log.count("the starter model is not available") == 1
        online = say(server, temperature=0)
    hub.requests.clear()
    with Server(None, "-c", 256, "-hf", FALLBACK, "--offline") as server:
        offline = say(server, temperature=0)
    assert (offline["model"], offline["choices"]) == (FALLBACK, online["choices"])
    assert hub.requests == []


@pytest.mark.parametrize("killed", [False, True], ids=["ctrl-c", "kill -9"])
def test_an_interrupted_download_resumes(hub, draft_model, tmp_path, killed):
    size = hub.publish("a/b", "m.gguf", draft_model).stat().st_size
    hub.stalls = True

    def unfinished():
        return [path.stat().st_size for path in tmp_path.rglob("*.downloadInProgress")]

    with Server(None, "-hf", "a/b", wait=False) as server:
        wait_for(lambda: any(unfinished()))
        (fetcher,) = server.children("slotwise.models.hub")
        if killed:
            fetcher.kill()
        server.process.send_signal(signal.SIGKILL if killed else signal.SIGINT)
        wait_for(lambda: is_gone(fetcher))
    (kept,) = unfinished()
    hub.stalls = False
    assert locate(Settings(hf_repo="a/b")).read_bytes() == draft_model.read_bytes()
    assert hub.ranges == [(0, size), (kept, size)]
    assert 0 < kept <= size // 2
    assert not unfinished()


def test_offline_without_the_model(hub):
    line = refusal("-hf", "a/b", "--offline", "--port", 0)
    assert (line, hub.requests) == ("a/b is not downloaded, and --offline is set", [])


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (None, "No such file"),
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: b"<!doctype html>", "is not a GGUF file"),
        (lambda data: data.replace(b"llama", b"lxxxa"), "unknown model architecture: 'lxxxa'"),
        (lambda data: data.replace(b"attn_q.", b"attn_x."), "blk.0.attn_q.weight"),
    ],
    ids=["missing", "truncated", "web page", "architecture", "tensor"],
)
def test_a_bad_file(draft_model, tmp_path, harm, reason):
    path = tmp_path / "m.gguf"
    if harm:
        path.write_bytes(harm(draft_model.read_bytes()))
    line = refusal("-m", path, "--port", 0, "--cache-disk", 0)
    assert str(path) in line
    assert reason in line


def test_a_busy_port_is_found_before_any_download(hub):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal("--port", port).startswith(f"127.0.0.1:{port} is already in use")
    assert hub.requests == []


def test_a_misspelt_command():
    assert refusal("chta") == "unknown command chta; did you mean chat?"


def test_ctrl_c_during_the_imports_is_quiet(tmp_path):
    (tmp_path / "pydantic.py").write_text("raise KeyboardInterrupt")
    done = slotwise("--version", env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, done.stderr) == (130, "")


def test_a_schema_from_a_flag_shapes_answers_that_ask_for_no_other(dense_model, tmp_path):
    (tmp_path / "schema").write_text('{"const": 17}', encoding="utf-8-sig")
    with Server(dense_model, "-c", 256, "-jf", tmp_path / "schema") as server:
        for fields, expected in ({}, "17"), ({"grammar": 'root ::= "own"'}, "own"):
            assert say(server, **fields)["choices"][0]["message"]["content"] == expected


def test_a_bad_grammar_stops_the_start(draft_model):
    flags = ["--port", 0, "--cache-disk", 0, "--no-warmup", "--grammar", "root ::= ("]
    assert refusal("-m", draft_model, *flags).startswith("--grammar: ")
