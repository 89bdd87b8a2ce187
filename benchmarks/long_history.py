"""How long a 100,000-token history holds up the server: `python -m benchmarks.long_history`.

One reply streams and /health is polled, first in peace and then while such histories are rendered
and tokenized, for a token count. The slowest poll bounds the event loop's longest stall.
"""

import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from benchmarks import inputs
from benchmarks.client import Json
from benchmarks.server import Server

RUNS = 5
STREAM = {
    "messages": [{"role": "user", "content": "Tell a story."}],
    "max_tokens": 200,
    "ignore_eos": True,
    "enable_thinking": False,
}


def history(rounds: int = 250, characters: int = 1000) -> Json:
    messages: list[Json] = [{"role": "user", "content": "Read the source."}]
    for number in range(rounds):
        function = {"name": "read", "arguments": json.dumps({"part": number})}
        text = inputs.code(number * 500, characters)
        messages.append({"role": "assistant", "tool_calls": [{"id": "c", "function": function}]})
        messages.append({"role": "tool", "tool_call_id": "c", "content": text})
    return {"messages": messages}


def run(server: Server, body: Json | None) -> tuple[float, float]:
    """The slowest poll and the stream's longest gap, in seconds, while `body` is counted."""
    polls = []
    with ThreadPoolExecutor(1) as pool, server.meanwhile(STREAM, after_chunks=5) as reply:
        began = time.perf_counter()
        if body:
            work = pool.submit(server.call, "/v1/chat/completions/input_tokens", body)
        else:
            work = pool.submit(time.sleep, 0.5)
        while not work.done():
            sent = time.perf_counter()
            server.call("/health")
            polls.append(time.perf_counter() - sent)
            time.sleep(0.001)
        ended = time.perf_counter()
        work.result()
    arrivals = pairwise(arrived for arrived, _ in reply.pieces)
    return max(polls), max(b - a for a, b in arrivals if b > began and a < ended)


def main() -> None:
    template = inputs.llama_cpp_tree() / "models/templates/Qwen3.5-4B.jinja"
    flags = ["-m", inputs.smol_135m(), "--chat-template-file", template, "-c", "2048", "-t", "1"]
    body = history()
    with tempfile.TemporaryDirectory() as folder:
        server = Server([*inputs.SLOTWISE, *flags], {}, Path(folder))
        try:
            server.start()
            tokens = server.call("/v1/chat/completions/input_tokens", body)["input_tokens"]
            runs = [(run(server, None), run(server, body)) for _ in range(RUNS)]
        finally:
            server.stop()
    print(f"{tokens:,} tokens in {len(body['messages'])} messages; median and worst of {RUNS} runs")
    for name, results in zip(("in peace", "meanwhile"), zip(*runs, strict=True), strict=True):
        polls, gaps = (
            f"{1000 * statistics.median(seconds):.0f} and {1000 * max(seconds):.0f} ms"
            for seconds in zip(*results, strict=True)
        )
        print(f"{name:10} slowest poll {polls}; longest gap {gaps}")


if __name__ == "__main__":
    main()
