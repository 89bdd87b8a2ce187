"""Prompts that were computed before, in whole or in part, and what it costs to keep them."""

import statistics
import time
from collections.abc import Iterator
from itertools import pairwise, takewhile
from operator import eq

from benchmarks.client import Json
from benchmarks.inputs import (
    agent_hybrid,
    code,
    headless_hybrid,
    hybrid,
    manual,
    smol_135m,
    tall_hybrid,
)
from benchmarks.workload import NOISY, Metric, elapsed, exactly, message, workload

QUESTIONS = ("What is this about?", "How do I start?", "Which tools do I need?", "Is it free?")
READ_FILE = {
    "name": "read_file",
    "description": "Read one file of the project.",
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string"}},
        "required": ["path"],
    },
}


def long_system_prompt(server) -> Json:
    return message("system", server.cut(manual(0, 8000), 1280))


@workload(smol_135m, "-c 8192 -np 4 -t 2", Metric("all done", "s", goal=3), tuned=["-kvu", "-np 1"])
def shared_prefix(server):
    """Four requests at once share a cold system prompt of 1,300 tokens, and get 8 tokens each.
    With `-np 1`, llama-server reuses the prompt, at the price of serving one request at a time.
    """
    system = long_system_prompt(server)
    requests = [exactly(8, system, message("user", question)) for question in QUESTIONS]
    return [elapsed(server.together(requests))]


@workload(
    smol_135m,
    "-c 8192 -np 4 -t 2",
    Metric("first token", "s", goal=10),
    Metric("first token, from launch", "s"),
)
def restart(server):
    """A prompt of 1,300 tokens is answered, the server is stopped with SIGTERM and started again,
    and the prompt is sent again. No flag makes llama-server keep it, though a client can save and
    restore a slot by hand. The files are still in the operating system's cache.
    """
    request = exactly(4, long_system_prompt(server), message("user", QUESTIONS[0]))
    server.chat(request)
    server.stop()
    launched = time.perf_counter()
    server.start()
    reply = server.chat(request)
    return reply.first_token - reply.sent, reply.first_token - launched


@workload(
    smol_135m,
    "-c 8192 -np 1 -t 2 --models-max 1",
    Metric("first token", "s", goal=5),
    Metric("the swap away", "s"),
    second=hybrid,
)
def swap(server):
    """A router with room for one model answers a prompt of 5,000 tokens, then a short one with
    another model, then the first again. Both times count from the request to its first token, so
    they hold one model's exit and the other's load. The files are in the system's cache.
    """
    system = message("system", manual(0, 16_000))
    request = exactly(4, system, message("user", QUESTIONS[0]), model="first")
    server.chat(request)
    away = server.chat(exactly(4, message("user", "Hello."), model="second"))
    back = server.chat(request)
    return back.first_token - back.sent, away.first_token - away.sent


@workload(
    hybrid,
    "-c 32768 -np 4 -t 2",
    Metric("time per history", "s", goal=0.95),
    tuned=["--ctx-checkpoints 0 --cache-ram 0"],
    rounds=NOISY,
)
def cold_history(server):
    """Three unrelated histories of 100 short messages (about 5,000 tokens), one after the other.
    Nothing can be reused, so every checkpoint is pure cost.
    """
    replies = []
    for start in (0, 6000, 12_000):
        turns = [
            message("user" if i % 2 else "assistant", manual(start + 60 * i, 60))
            for i in range(1, 100)
        ]
        replies.append(server.chat(exactly(4, message("system", manual(start, 60)), *turns)))
    return [elapsed(replies) / len(replies)]


@workload(
    headless_hybrid,
    cold_history.flags,
    *cold_history.metrics,
    tuned=cold_history.tuned,
    rounds=NOISY,
)
def cold_headless(server):
    """The same histories. Above, slotwise also reads them into the MTP head, which llama-server
    does not load by default; here the cache is all that differs.
    """
    return cold_history.run(server)


@workload(
    tall_hybrid, cold_history.flags, *cold_history.metrics, tuned=cold_history.tuned, rounds=5
)
def cold_tall(server):
    """The same histories, with the head as small a share of the model as in a real one."""
    return cold_history.run(server)


def tool_round(number: int) -> list[Json]:
    function = {"name": "read_file", "arguments": f'{{"path": "src/part{number}.cpp"}}'}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return [
        message("assistant", "", reasoning_content=f"Next is part {number}.", tool_calls=[call]),
        message("tool", code(1000 * number, 300), tool_call_id=call["id"]),
    ]


def agent_session() -> Iterator[list[Json]]:
    """The requests of a coding agent. Those in one list are sent at once."""

    def step(*messages: Json) -> Json:
        # llama-server refuses ignore_eos beside tools. This model never ends a reply anyway.
        tools = [{"type": "function", "function": READ_FILE}]
        return exactly(16, *messages, tools=tools, ignore_eos=False)

    history = [message("system", manual(0, 3000)), message("user", "Find the bug.")]
    for number in range(1, 21):
        yield [step(*history)]
        if number % 5 == 0:  # a side request, such as a title for the conversation
            yield [exactly(16, message("system", "Name this."), message("user", code(number, 200)))]
        if number in (7, 14):
            system = message("system", manual(10_000, 2000))
            tasks = [message("user", f"Look into part {number}.{i}.") for i in range(3)]
            yield [step(system, task) for task in tasks]
            yield [step(system, task, *tool_round(30 + i)) for i, task in enumerate(tasks)]
        if number in (10, 18):
            history[-1] = history[-1] | {"content": "[This output was removed to save space.]"}
            yield [step(*history)]
        history += tool_round(number)


def fewest_tokens(prompts: list[list[int]]) -> int:
    """The size of the prompts' prefix tree: what a server with perfect recall would compute."""
    shared = (sum(takewhile(bool, map(eq, *pair))) for pair in pairwise(sorted(prompts)))
    return sum(map(len, prompts)) - sum(shared)


@workload(
    agent_hybrid,
    "-c 65536 -np 4 -t 2",
    Metric("tokens computed", "x the fewest", limit=1.1),
    Metric("all done", "s"),
    tuned=["-kvu", "-sps 0.9", "-kvu -sps 0.9"],
)
def agent(server):
    """An agent takes 20 steps with one tool. On the way come four side requests, two fans of three
    sub-agents with two steps each, and two edits of the last tool result. The history is fixed
    beforehand, so both servers get the same requests. The fewest tokens possible is the size of
    the prefix tree of all prompts.
    """
    replies = [reply for requests in agent_session() for reply in server.together(requests)]
    prompts = [server.call("/apply-template", reply.request)["prompt"] for reply in replies]
    fewest = fewest_tokens([server.tokenize(prompt) for prompt in prompts])
    return server.total("prompt_n") / fewest, elapsed(replies)


@workload(
    hybrid,
    "-c 8192 -np 4 -t 1 --cache-ram 16",
    Metric("a hit among 300", "ms"),
    Metric("a hit among 300", "x among 30", limit=1.2),
    Metric("growth in RAM", "MiB", limit=16),
    Metric("on disk", "MiB", limit=16),
    tuned=["--ctx-checkpoints 0"],
    env={"LLAMA_ARG_CACHE_DISK": "16"},
    rounds=NOISY,
)
def many_conversations(server):
    """Short conversations fill the cache until there are 30, then 300, which overflow its
    budgets of 16 MiB in RAM and on disk (llama-server has no disk cache). At each size, the latest
    20 get a second turn, and the median time to answer is taken. Growth is that of all the
    server's processes between the two sizes.
    """

    def fill(numbers: range) -> tuple[float, float]:
        firsts = [message("user", f"{number}: {code(200 * number, 200)}") for number in numbers]
        for first in firsts:
            server.chat(exactly(1, first))
        more = message("assistant", "I see."), message("user", "Go on.")
        times = [elapsed([server.chat(exactly(1, first, *more))]) for first in firsts[-20:]]
        return 1000 * statistics.median(times), sum(server.resident())

    few, before = fill(range(30))
    many, after = fill(range(30, 300))
    return many, many / few, after - before, server.on_disk()
