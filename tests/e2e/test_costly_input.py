"""Small requests that ask for huge work are refused, and hold up nobody."""

import json
from contextlib import suppress

import psutil
import pytest

from tests.support.server import Server, wait_for

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "a", "max_tokens": 60, "temperature": 0}
HELLO = [{"role": "user", "content": "Hi"}]
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
DOUBLING = "".join(f'r{n} ::= r{n + 1} "a" | r{n + 1} "b"\n' for n in range(24)) + 'r24 ::= "c"'
HUGE = "((a{1000}){1000}){10}"


def strict(schema):
    shape = {"name": "shape", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": shape}}


def pattern(regex):
    return strict({"type": "string", "pattern": f"^{regex}$"})


def slow_schema(step):
    return {"type": "integer", "multipleOf": step}  # llguidance tries each remainder


@pytest.fixture(scope="module")
def server(dense_model):
    with Server(dense_model, "-np", 2, "-c", 2048) as server:
        yield server


def refusal(server, **fields):
    body = {"messages": HELLO, "max_tokens": 60} | NO_THOUGHT | fields
    response = server.http.post(CHAT, json=body)
    assert response.status_code == 400, response.text[:500]
    return response.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"grammar": f"root ::= r0\n{DOUBLING}"}, "grammar: it takes too much time or memory"),
        ({"grammar": f'root ::= "So: " r0\n{DOUBLING}'}, "too much time"),
        (pattern(HUGE), "it dictates more than 32768 bytes in a row"),
        (strict(slow_schema(999_983)), "it takes too much time or memory to compile"),
    ],
    ids=["doubling", "behind a literal", "pattern", "schema"],
)
def test_what_is_costly_from_its_start_is_refused_before_the_stream(server, fields, cause):
    assert cause in refusal(server, stream=True, **fields)


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"grammar": 'root ::= [xy] root "a" | [xy] root "b" | [xy] root "c"'}, "too much time"),
        (pattern(f"[xy]{HUGE}"), "it dictates more than"),
    ],
    ids=["tripling", "pattern"],
)
def test_what_turns_costly_later_fails_alone(server, fields, cause):
    worker, letters = server.worker, SHORT | {"max_tokens": 300, "grammar": "root ::= [a-z]{900}"}
    with server.stream(TEXT, **letters) as events:
        first = next(events)
        assert cause in refusal(server, **fields)
        *rest, _ = events
    text = "".join(chunk["choices"][0]["text"] for chunk in (first, *rest))
    assert text == server.post(TEXT, **letters)["choices"][0]["text"]
    assert server.worker == worker


def processes(server):
    web = psutil.Process(server.pid)
    return [web, *web.children(recursive=True)]


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def cpu_seconds(server):
    total = 0
    for process in processes(server):
        with suppress(psutil.NoSuchProcess):
            total += process.cpu_times().user
    return total


def test_work_stops_when_its_client_leaves(server):
    schemas = [{"properties": {"n": slow_schema(900_001 + 2 * n)}} for n in range(1000)]
    tools = [
        {"type": "function", "function": {"name": f"f{n}", "parameters": schema}}
        for n, schema in enumerate(schemas)
    ]
    before = cpu_seconds(server)
    with server.send(f"{CHAT}/input_tokens", messages=HELLO, tools=tools):
        wait_for(lambda: cpu_seconds(server) > before + 0.5)
    assert "cancelled" in wait_for(lambda: server.log.partition("input_tokens")[2])


def test_no_process_outlives_its_request(server):
    def ask():
        assert "expecting" in refusal(server, grammar="root ::= (")
        server.post(TEXT, **SHORT, n=2, grammar='root ::= "ok"')
        server.post(CHAT, messages=HELLO, max_tokens=4, grammar='root ::= "ok"', **NO_THOUGHT)

    ask()
    before = len(processes(server))
    for _ in range(3):
        ask()
    wait_for(lambda: len(processes(server)) <= before, 10)


def test_grammars_work_again_after_their_processes_are_killed(server):
    def ask(word):
        assert server.post(TEXT, **SHORT, grammar='root ::= "ok"')["choices"][0]["text"] == "ok"
        reply = server.post(TEXT, **SHORT, json_schema={"const": word})
        assert json.loads(reply["choices"][0]["text"]) == word

    ask("before")
    sandboxes = set(processes(server)[1:]) - {server.worker}
    for process in sandboxes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: not any(map(is_running, sandboxes)))
    ask("after")
