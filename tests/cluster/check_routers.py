"""Two real replicas behind each router that docs/cluster.md recommends."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.cluster.routers import router
from tests.support.random_models import WORDS
from tests.support.server import Server

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
CONVERSATIONS, TURNS, SLOTS = 8, 6, 4
COMMON = {"model": "tiny", "temperature": 0, "max_tokens": 16}


@pytest.fixture
def replicas(hybrid_model):
    flags = ("--alias", "tiny", "-np", SLOTS, "-c", 32768)
    with ExitStack() as stack:
        started = [stack.enter_context(Server(hybrid_model, *flags, wait=False)) for _ in range(2)]
        yield [server.wait() for server in started]


def words(rng, count):
    return " ".join(rng.choices(WORDS.split(), k=count))


def exchange(http, path, system, messages, session):
    """The reply's text, and the lengths of its prompt and of the cached part."""
    body = {
        CHAT: COMMON | {"messages": [{"role": "system", "content": system}, *messages]},
        MESSAGES: COMMON | {"system": system, "messages": messages},
        RESPONSES: {"model": "tiny", "max_output_tokens": 16, "instructions": system}
        | {"input": messages},
    }[path]
    response = http.post(path, json=body, headers={"x-session-id": session})
    assert response.status_code == 200, response.text
    reply = response.json()
    usage = reply["usage"]
    if path == CHAT:
        text = reply["choices"][0]["message"]["content"]
        return text, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    if path == MESSAGES:
        cached = usage["cache_read_input_tokens"]
        return reply["content"][0]["text"], usage["input_tokens"] + cached, cached
    text = reply["output"][0]["content"][0]["text"]
    return text, usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def converse(http, path, number, system):
    """The prompt's length and its cached part, in each turn."""
    rng, messages, turns = random.Random(number), [], []
    for turn in range(TURNS):
        messages.append({"role": "user", "content": words(rng, 12 if turn else 500)})
        text, *lengths = exchange(http, path, system, messages, f"session-{number}")
        messages.append({"role": "assistant", "content": text})
        turns.append(lengths)
    return turns


def converse_together(http, path, system):
    with ThreadPoolExecutor(CONVERSATIONS) as clients:
        return list(clients.map(lambda n: converse(http, path, n, system), range(CONVERSATIONS)))


def served(replica):
    return sum(int(value) for name, value in replica.metrics().items() if "replies_total" in name)


def report(title, talks, replicas):
    """The turns after the first, their cached share, and each replica's count of replies."""
    later = [turn for turns in talks for turn in turns[1:]]
    share = sum(cached for _, cached in later) / sum(prompt for prompt, _ in later)
    split = [served(replica) for replica in replicas]
    print(f"\n{title}: {share:.1%} of later prompts from the cache, replies {split}")
    return later, share, split


def stream_on(replica, http):
    """The lines of a long reply that has begun on `replica`. Others are tried and dropped."""
    begun = "slotwise:queue_seconds_count"
    before = replica.metrics()[begun]
    for number in range(64):
        session = f"{replica.url} {number}"
        messages = [{"role": "user", "content": words(random.Random(session), 50)}]
        body = COMMON | {"messages": messages, "stream": True, "max_tokens": 4000}
        request = http.build_request("POST", CHAT, json=body, headers={"x-session-id": session})
        response = http.send(request, stream=True)
        lines = response.iter_lines()
        next(line for line in lines if re.search('"content":"[^"]', line))
        if replica.metrics()[begun] > before:
            return lines
        response.close()
    pytest.fail("the router never chose this replica")


def reaches_its_end(lines):
    with suppress(httpx.TransportError):
        return any('"finish_reason":"length"' in line for line in lines)
    return False


@pytest.mark.parametrize(
    ("script", "path"),
    [("smg.sh", CHAT), ("smg.sh", MESSAGES), ("sessions.sh", CHAT), ("sessions.sh", RESPONSES)],
)
def test_conversations_stay_on_their_replica(replicas, script, path):
    system = words(random.Random("system"), 60)
    with router(script, replicas) as http:
        talks = converse_together(http, path, system)
    later, share, split = report(f"{script} {path}", talks, replicas)
    # A replica that has not seen a conversation holds only its system prompt.
    assert all(cached > 500 for _, cached in later)
    assert share > 0.9
    assert all(split) or script == "sessions.sh"  # a hash of random ports may be one-sided


def test_smg_spreads_conversations_that_share_a_long_system_prompt(replicas):
    """As those of coding agents do. Each of them matches the replica that was asked first."""
    with router("smg.sh", replicas) as http:
        talks = converse_together(http, CHAT, words(random.Random("system"), 2000))
    _, share, split = report("smg.sh, long system prompt", talks, replicas)
    assert share > 0.9
    assert min(split) >= TURNS


@pytest.mark.parametrize("script", ["smg.sh", "sessions.sh"])
def test_killing_a_replica_loses_only_what_it_was_running(replicas, script):
    victim, survivor = replicas
    with router(script, replicas) as http:
        spared, doomed = stream_on(survivor, http), stream_on(victim, http)
        victim.close()
        # At once, before any health check has failed. Each of these asserts its own success.
        talks = converse_together(http, CHAT, "Go on.")
        assert not reaches_its_end(doomed)
        assert reaches_its_end(spared)
    assert served(survivor) >= 1 + sum(map(len, talks))


def test_smg_still_refuses_what_responses_clients_send(replicas):
    """The reason for sessions.sh. When this fails, try smg for them again."""
    body = {"model": "tiny", "input": "a", "max_output_tokens": 4, "client_metadata": {"a": "b"}}
    for script, status in (("smg.sh", 400), ("sessions.sh", 200)):
        with router(script, replicas) as http:
            assert http.post(RESPONSES, json=body).status_code == status
