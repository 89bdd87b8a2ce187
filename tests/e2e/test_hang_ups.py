"""A client that leaves frees what it held, and one that waits hears that the server is alive."""

import pytest

from tests.support.server import wait_for

TEXT = "/v1/completions"
ENDLESS = {"prompt": "Once upon a time", "ignore_eos": True, "max_tokens": 1500}
CANCELLED = f"slotwise:requests_total{{outcome=cancelled,route={TEXT}}}"

streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture(autouse=True)
def idle(smol):
    """Whoever hung up last may still be counted."""
    wait_for(lambda: not smol.busy_slots())


def long_prompt(number):
    return [1000 + number, *range(2000, 5900)]


def growth(server, before, name):
    return server.metrics()[name] - before.get(name, 0)


@streamed_or_not
def test_hanging_up_while_decoding(smol, stream):
    before = smol.metrics()
    with smol.send(TEXT, **ENDLESS, stream=stream):
        wait_for(lambda: any(slot["next_token"][0]["n_decoded"] for slot in smol.busy_slots()))
    wait_for(lambda: not smol.busy_slots())
    assert growth(smol, before, "llamacpp:tokens_predicted_total") < 500
    assert growth(smol, before, CANCELLED) == 1


@streamed_or_not
def test_hanging_up_while_the_prompt_is_read(smol, stream):
    before = smol.metrics()
    with smol.send(TEXT, prompt=long_prompt(stream), stream=stream):
        wait_for(smol.busy_slots)
    wait_for(lambda: not smol.busy_slots())
    assert growth(smol, before, "llamacpp:prompt_tokens_total") < 2000
    assert growth(smol, before, "llamacpp:tokens_predicted_total") == 0


@streamed_or_not
def test_hanging_up_in_the_queue(smol, stream):
    before = smol.metrics()
    with smol.send(TEXT, **ENDLESS, n=2):
        wait_for(lambda: len(smol.busy_slots()) == 2)
        with smol.send(TEXT, prompt=long_prompt(2), stream=stream):
            wait_for(lambda: smol.metrics()["llamacpp:requests_deferred"] == 1)
        wait_for(lambda: smol.metrics()["llamacpp:requests_deferred"] == 0)
    smol.post(TEXT, prompt="Next", max_tokens=1)
    assert growth(smol, before, "llamacpp:prompt_tokens_total") < 20


def test_a_queued_stream_gets_headers_and_real_events(smol):
    messages = [{"role": "user", "content": "Hi"}]
    with smol.send(TEXT, **ENDLESS, n=2):
        wait_for(lambda: len(smol.busy_slots()) == 2)
        with smol.stream("/v1/chat/completions", messages=messages, sse_ping_interval=0.05) as got:
            opening, *pings = (next(got)["choices"][0] for _ in range(3))
    assert opening["delta"]["role"] == "assistant"
    assert pings == [{"index": 0, "delta": {}, "finish_reason": None}] * 2


def test_prompt_progress_comes_on_request(hybrid):
    ask = {"prompt": "progress " * 300, "max_tokens": 1, "cache_prompt": False}
    with hybrid.stream(TEXT, **ask, return_progress=True) as events:
        reports = [chunk["prompt_progress"] for chunk in events if "prompt_progress" in chunk]
    processed = [report["processed"] for report in reports]
    assert len(reports) > 1 and processed == sorted(processed)
    assert reports[-1].keys() == {"total", "cache", "processed", "time_ms"}
    assert reports[-1]["processed"] == reports[-1]["total"] > 2048
