"""Two real replicas behind each router that docs/cluster.md recommends."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.cluster.routers import router
from tests.support.random_models import WORDS
from tests.support.server import Server, wait_for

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


def served(replica):
    return sum(value for name, value in replica.metrics().items() if "replies_total" in name)


def accepted(replica):
    metrics = replica.metrics()
    return int(metrics["llamacpp:requests_processing"] + metrics["llamacpp:requests_deferred"])


@pytest.mark.parametrize(
    ("script", "path"),
    [("smg.sh", CHAT), ("smg.sh", MESSAGES), ("sessions.sh", CHAT), ("sessions.sh", RESPONSES)],
)
def test_conversations_stay_on_their_replica(replicas, script, path):
    system = words(random.Random("system"), 60)
    with router(script, replicas) as http, ThreadPoolExecutor(CONVERSATIONS) as clients:
        talks = list(clients.map(lambda n: converse(http, path, n, system), range(CONVERSATIONS)))
    later = [turn for turns in talks for turn in turns[1:]]
    share = sum(cached for _, cached in later) / sum(prompt for prompt, _ in later)
    split = [served(replica) for replica in replicas]
    print(f"\n{script} {path}: {share:.1%} of later prompts from the cache, replies {split}")
    # A replica that has not seen a conversation holds only its system prompt.
    assert all(cached > 500 for _, cached in later)
    assert share > 0.9
    assert all(split)


@pytest.mark.parametrize("script", ["smg.sh", "sessions.sh"])
def test_killing_a_replica_loses_only_what_it_was_running(replicas, script):
    victim, survivor = replicas
    length = 3000

    def stream(number):
        """Whether the reply reached its end."""
        messages = [{"role": "user", "content": words(random.Random(number), 50)}]
        body = COMMON | {"messages": messages, "stream": True, "max_tokens": length}
        headers = {"x-session-id": f"session-{number}"}
        with suppress(httpx.TransportError):
            return '"finish_reason":"length"' in http.post(CHAT, json=body, headers=headers).text
        return False

    with router(script, replicas) as http, ThreadPoolExecutor(2 * SLOTS) as clients:
        streams = []
        while not all(map(accepted, replicas)):
            streams.append(clients.submit(stream, len(streams)))
            wait_for(lambda: sum(map(accepted, replicas)) == len(streams))
        doomed = accepted(victim)
        victim.close()
        # At once, before any health check; the router has sent some of these to the victim before.
        talks = list(clients.map(lambda n: converse(http, CHAT, n, "Go on."), range(CONVERSATIONS)))
        lost = [each.result() for each in streams].count(False)
    print(f"\n{script}: lost {lost} of {len(streams)} streams, and none of the later requests")
    assert lost == doomed
    assert served(survivor) == len(streams) - lost + sum(map(len, talks))


def test_smg_still_refuses_what_responses_clients_send(replicas):
    """The reason for sessions.sh. When this fails, try smg for them again."""
    body = {"model": "tiny", "input": "a", "max_output_tokens": 4, "client_metadata": {"a": "b"}}
    for script, status in (("smg.sh", 400), ("sessions.sh", 200)):
        with router(script, replicas) as http:
            assert http.post(RESPONSES, json=body).status_code == status
