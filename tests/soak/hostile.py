"""Small grammars and schemas that ask for huge work. Each must cost its own reply and no other."""

import random
from contextlib import suppress

import httpx

from tests.soak.catalogue import CHAT, Case
from tests.soak.client import send

NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
ASK = Case(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60} | NO_THOUGHT)
DOUBLING = "".join(f'r{n} ::= r{n + 1} "a" | r{n + 1} "b"\n' for n in range(24))
TRIPLING = 'root ::= [xy] root "a" | [xy] root "b" | [xy] root'
HUGE = "((a{1000}){1000}){10}"


def attempt(http: httpx.Client, rng: random.Random) -> str:
    """Returns the outcome. Raises AssertionError unless it is refused, with the cause."""
    fields, cause = rng.choice(_costly(rng.randrange(900_000, 1_000_000)))
    fields |= {"stream": rng.random() < 0.5}
    if rng.random() < 0.3:
        with suppress(httpx.ReadTimeout):
            send(http, ASK, fields, seconds=rng.uniform(0.01, 1))
        return "hostile, abandoned"
    _expect_refusal(http, fields, cause)
    return "hostile, refused"


def send_each(http: httpx.Client) -> None:
    for fields, cause in _costly(899_999):
        _expect_refusal(http, fields, cause)


def _expect_refusal(http: httpx.Client, fields: dict, cause: str) -> None:
    reply = send(http, ASK, fields)
    refusals = [(error["code"], cause in error["message"]) for error in reply.errors]
    assert refusals == [(400, True)], f"got {reply} for {fields}"


def _costly(number: int) -> list[tuple[dict, str]]:
    """The number makes each new to the server. The last two turn costly only during the reply."""
    doubling = f'{DOUBLING}r24 ::= "{number}"'
    return [
        ({"grammar": f"root ::= r0\n{doubling}"}, "too much time"),
        ({"grammar": f'root ::= "So: " r0\n{doubling}'}, "too much time"),
        (_strict({"type": "integer", "multipleOf": number}), "too much time"),
        (_strict({"type": "string", "pattern": f"^{HUGE}{number}$"}), "it dictates more than"),
        (_strict({"type": "string", "pattern": f"^[xy]{HUGE}{number}$"}), "it dictates more than"),
        ({"grammar": f'{TRIPLING} "{number}"'}, "too much time"),
    ]


def _strict(schema: dict) -> dict:
    shape = {"name": "shape", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": shape}}
