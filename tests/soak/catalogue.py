"""The requests of the soak. Each has one right reply, whatever else the server is doing."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from tests.support.random_models import WORDS

SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "maxLength": 12}, "sure": {"type": "boolean"}},
    "required": ["word", "sure"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": SCHEMA}}]
CHAT = "/v1/chat/completions"


class Case(NamedTuple):
    path: str
    body: dict | None  # None: a GET
    status: int = 200

    @property
    def generates(self) -> bool:
        return self.status == 200 and "stream" in (self.body or {})


def catalogue(seed: int, conversations: int, n_ctx: int, longest: int) -> list[Case]:
    """Conversations share system prompts and grow turn by turn, so prompts part at all depths."""
    rng = random.Random(seed)
    systems = [_words(rng, length) for length in (5, 30, 80, 500)]
    cases = []
    for _ in range(conversations):
        system, messages = rng.choices(systems, (8, 8, 4, 1))[0], []
        for _ in range(4):
            messages = [*messages, {"role": "user", "content": _words(rng, rng.randint(2, 24))}]
            cases += rng.sample(list(_replies(rng, system, messages, longest)), 3)
            messages = [*messages, {"role": "assistant", "content": _words(rng, 10)}]
        cases += rng.sample(list(_others(rng, n_ctx)), 2)
    return cases


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=count))


def _replies(rng: random.Random, system: str, messages: list[dict], longest: int) -> Iterator[Case]:
    length = rng.randint(8, longest)
    common = {"model": "soak", "temperature": 0, "stream": rng.random() < 0.7, "max_tokens": length}
    chat = common | {"messages": [{"role": "system", "content": system}, *messages]}
    sampled = {"temperature": 0.8, "seed": rng.randrange(2**31)}
    text = "\n".join([system, *(message["content"] for message in messages)])
    yield Case(CHAT, chat)
    yield Case(CHAT, chat | sampled | {"repeat_penalty": 1.1})
    yield Case(CHAT, chat | sampled | {"n": 3, "stream": False})
    yield Case(CHAT, chat | {"stop": ["the", "q"], "logprobs": True})
    yield Case(CHAT, chat | {"json_schema": SCHEMA})
    # Described byte by byte, a tool takes most of the pool.
    calling = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 80}
    yield Case(CHAT, common | calling | {"messages": messages[-1:]})
    yield Case("/v1/completions", common | {"prompt": text})
    yield Case("/completion", common | {"prompt": text, "grammar": "root ::= [a-z ]{60}"})
    yield Case("/v1/messages", common | {"system": system, "messages": messages})
    responses = {"instructions": system, "input": messages, "max_output_tokens": length}
    yield Case("/v1/responses", common | responses)


def _others(rng: random.Random, n_ctx: int) -> Iterator[Case]:
    yield Case("/health", None)
    yield Case("/metrics", None)
    yield Case("/slots", None)
    yield Case("/detokenize", {"tokens": rng.choices(range(32, 127), k=200)})
    yield Case("/v1/completions", {"prompt": _words(rng, n_ctx)}, 400)
    yield Case("/v1/completions", {"prompt": "a", "grammar": "root ::= ("}, 400)
    yield Case(CHAT, {"messages": "none"}, 400)
