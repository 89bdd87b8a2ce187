"""`make test-agents` gives what `connect` prints to the real agents."""

import json
import socket
import tomllib

import pytest

from slotwise.cli.commands import connect
from slotwise.core.errors import StartupError
from tests.support.weather import KEY


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("LLAMA_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("agent", ["codex", "opencode", "claude", "qwen", "aider"])
def test_it_prints_the_server_s_facts_and_not_its_key(weather, agent, capsys, home):
    assert connect.run([agent, "--url", f"{weather.url}/v1/", "--api-key", KEY]) == 0
    text, advice = capsys.readouterr()
    assert (tomllib if agent == "codex" else json).loads(text)
    assert "4096" in text and "weather" in text
    assert weather.url in text + advice and "/v1/v1" not in text + advice
    assert KEY not in text + advice
    assert "is small for" in advice
    assert list(home.iterdir()) == []


def test_an_open_server_needs_no_variable(hybrid, capsys):
    connect.run(["opencode", "--api", "messages", "--port", hybrid.url.rpartition(":")[2]])
    text, advice = capsys.readouterr()
    assert json.loads(text)["provider"]["slotwise"]["npm"] == "@ai-sdk/anthropic"
    assert "LLAMA_API_KEY" not in text + advice


def test_a_larger_context_is_advised_only_if_the_model_has_one(smol, weather, capsys):
    connect.run(["codex", "--url", smol.url])
    assert "trained on 8192, so choose another" in capsys.readouterr().err
    connect.run(["codex", "--url", weather.url, "--api-key", KEY])
    assert "with -c 32768 or more" in capsys.readouterr().err


def test_agents_are_told_not_to_search_the_web_through_the_server(hybrid, capsys):
    connect.run(["claude", "--url", hybrid.url])
    assert json.loads(capsys.readouterr().out)["permissions"] == {"deny": ["WebSearch"]}
    connect.run(["codex", "--url", hybrid.url])
    assert tomllib.loads(capsys.readouterr().out)["web_search"] == "disabled"


def test_each_failure_names_its_cause(weather):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for words, cause in (
            (["codx", "--url", weather.url], "did you mean codex"),
            (["codex", "--url", weather.url, "--api", "chat"], "speaks only responses"),
            (["codex", "--url", weather.url], "wants a key"),
            (["codex", "--url", f"{weather.url}/else", "--api-key", KEY], "is not slotwise's"),
            (["codex", "--port", str(closed.getsockname()[1])], "no server at"),
        ):
            with pytest.raises(StartupError, match=cause):
                connect.run(words)
