"""Runs replies as the engine does, with a text or a random generator in place of a model."""

import json
import time
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import pytest

from slotwise.chat.parsing.parser import Parser
from slotwise.chat.spec import ReplySpec
from slotwise.core.events import CallEnd, CallStart
from slotwise.core.messages import Thinking, Tool
from slotwise.decoding.matchers import validate_grammar
from slotwise.decoding.reply import ReplyDecoderFactory
from slotwise.protocols.turn import Turn
from tests.support.chats import READ, user

WRITE = Tool("write", "Writes.", {"type": "object", "properties": {"text": {"type": "string"}}})
NOW = Tool("now", "Tells the time.", {"type": "object", "properties": {}})
TOOLS = (READ, WRITE, NOW)


QWEN, CODER, GLM, OSS = "Qwen3.5-4B", "Qwen3-Coder", "GLM-4.7-Flash", "openai-gpt-oss-120b"
NEMOTRON, HERMES = "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Qwen-Qwen2.5-7B-Instruct"
LLAMA, MISTRAL = "meta-llama-Llama-3.1-8B-Instruct", "mistralai-Ministral-3-14B-Reasoning-2512"
OFF = Thinking(enabled=False)


def call(name="read", **values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


A, B = call(path="a.py"), call(path="b.py")
READ_A, READ_B = ("read", {"path": "a.py"}), ("read", {"path": "b.py"})


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def tool(properties, *, strict=False, **more):
    return Tool("f", "test", {"type": "object", "properties": properties, **more}, strict)


class Said(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()  # (name, arguments); those of a call that never ended are still text


def fold(events):
    turn = Turn()
    for event in events:
        turn.add(event)
    calls = tuple(
        (call.name, json.loads(call.text) if call.complete else call.text) for call in turn.calls
    )
    marks = [(type(each), each.index) for each in events if isinstance(each, CallStart | CallEnd)]
    in_order = [(kind, index) for index in range(len(calls)) for kind in (CallStart, CallEnd)]
    assert marks in (in_order, in_order[:-1])
    return Said(turn.reasoning, turn.text, calls)


def parse(spec, pieces, *, cut=False):
    parser = Parser(spec)
    return fold(
        [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut=cut)
    )


def split(text, cuts):
    edges = [0, *sorted(cuts), len(text)]
    return [text[start:end] for start, end in pairwise(edges)]


class Refused(Exception):
    """The reply would not take the next token. Holds the text that it took."""


def taken(run, text):
    """The text that a reply takes before it refuses."""
    with pytest.raises(Refused) as refusal:
        run.write(text).end()
    return refusal.value.args[0]


class Run:
    """One reply, which knows all that it has been given and all that it has said."""

    def __init__(self, reply, vocabulary):
        while not reply.ready:
            time.sleep(0.001)
        self.reply, self.vocabulary = reply, vocabulary
        self.events, self.tokens, self.passes = [], [], 0

    @property
    def said(self):
        return fold(self.events)

    @property
    def written(self):
        return self.vocabulary.detokenize(self.tokens)

    def accept(self, *tokens):
        for token in tokens:
            if not self.reply.allows(token):
                raise Refused(self.written)
            self.tokens.append(token)
            self.events += self.reply.accept(token)
            if self.reply.reason:
                break
        return self

    def write(self, text):
        return self.accept(*self.vocabulary.tokenize(text))

    def spell(self, text):
        """Writes a byte at a time, so that no marker is a token. Needs a test vocabulary."""
        return self.accept(*text.encode())

    def end(self):
        return self if self.reply.reason else self.accept(self.vocabulary.eos)

    def cut(self):
        self.events += self.reply.flush()
        return self

    def step(self, logits):
        """What the engine does with one row of logits."""
        self.passes += 1
        if not self.reply.allows(token := int(logits.argmax())):
            self.reply.mask(logits, token)
            assert np.isfinite(logits.max())
        return self.accept(int(logits.argmax())).obey()

    def obey(self):
        while not self.reply.reason and (forced := self.reply.forced()):
            self.accept(*forced)
        return self

    def babble(self, seed, closer="", limit=2000):
        """Goes on as a model that knows nothing, except how strings, brackets and values close."""
        random = np.random.default_rng(seed)
        bias = np.zeros(self.vocabulary.size, np.float32)
        bias[[*b'"]}),', *self.vocabulary.end_tokens]] = 3.5
        self.obey()
        while not self.reply.reason:
            assert self.passes < limit, ascii(self.written[:500])
            if closer and random.random() < 0.2 and self.reply.allows(0) and self.said.calls:
                self.write(closer).obey()
            self.step(random.gumbel(size=len(bias)).astype(np.float32) + bias)
        return self


class Talker:
    """Plans replies for a `Speaker`, and starts them."""

    def __init__(self, speaker):
        self.speaker, self.vocabulary, self.format = (
            speaker,
            speaker.vocabulary,
            speaker.chat.format,
        )
        self.replies = ReplyDecoderFactory(self.vocabulary)

    def plan(self, *messages, tools=TOOLS, **fields):
        spec = self.speaker.prepare(*messages or [user()], tools=tools, **fields)[1]
        validate_grammar(spec, self.vocabulary)
        return msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=ReplySpec)

    def start(self, *messages, **fields):
        return self.run(self.plan(*messages, **fields))

    def run(self, spec):
        return Run(self.replies.start(spec), self.vocabulary)
