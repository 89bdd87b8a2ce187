"""The engine's core in this process, so that a test decides what happens between its steps."""

import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import count

import numpy as np
import pytest

from slotwise.backend.context import BatchItem, Context, ContextShape
from slotwise.backend.memory import Memory
from slotwise.backend.model import Model
from slotwise.chat.spec import Grammar, Region, ReplySpec
from slotwise.core.errors import RequestError
from slotwise.core.events import Failed, Finished, PromptToken, Started, Token
from slotwise.core.messages import Prompt
from slotwise.core.sampling import Options, Sampling
from slotwise.core.settings import Settings
from slotwise.decoding.reply import ReplyDecoderFactory
from slotwise.engine.core import EngineCore
from slotwise.engine.loading import load
from slotwise.engine.messages import Job, SlotAction
from slotwise.engine.slots import SlotActions

DEFAULTS = {"threads": 1, "ctx_size": 2048, "cache_disk": 0, "fit": "off", "warmup": False}
# Without rounding in the cache, the shape of a batch cannot tip a near tie.
EXACT = {"flash_attn": "off", "cache_type_k": "f32", "cache_type_v": "f32"}
EXACT |= {"spec_draft_type_k": "f32", "spec_draft_type_v": "f32"}
TOLERANCE = 0.02  # of a logit: rounding errs by less, and a wrong cell or state by more


def text(rng, length):
    """Printable tokens of the test models' vocabulary."""
    return [rng.randrange(33, 127) for _ in range(length)]


def chat(*messages):
    """A prompt of (role, tokens) pairs, followed by a short generation prompt."""
    tokens, starts = [], []
    for role, content in messages:
        starts.append((len(tokens), role))
        tokens += content
    return Prompt([*tokens, 60, 61, 62], tuple(starts), len(tokens))


def job(prompt, max_tokens=12, sampling=None, grammar=None, **options):
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(list(prompt))
    options = Options(max_tokens=max_tokens, return_tokens=True, **options)
    reply = ReplySpec()
    if grammar:
        grammars = {Region.ANSWER: Grammar(grammar)}
        reply = ReplySpec(start=Region.ANSWER, grammars=grammars, constrained=True)
    return Job(prompt, sampling or Sampling(temperature=0), options, reply)


class Outcome:
    def __init__(self):
        self.events, self.tokens, self.logprobs = [], [], []
        self.started = self.end = None

    @property
    def cached(self):
        return self.end.usage.cached_tokens


class Cold:
    """Bare llama.cpp, which reads a prompt and its reply from scratch, in one batch.

    Texts could differ at a near tie, so it compares each token's probability instead.
    """

    def __init__(self, model):
        settings = Settings(threads=1, batch_size=4096)
        self._model = Model(model, settings)
        self._context = Context(self._model, settings, ContextShape(4096, 2, 512))
        self._memory = Memory(self._context)
        self._replies = ReplyDecoderFactory(self._model.vocabulary)

    def logprobs(self, tokens, outputs):
        self._memory.clear(0)
        rows = self._context.decode([BatchItem(0, 0, tokens, outputs)])
        return rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))

    def check_prompt(self, job, outcome):
        """A reply that was cancelled has only the first of its prompt's scores."""
        scored = [event for event in outcome.events if isinstance(event, PromptToken)]
        prompt = job.prompt.tokens if outcome.end else job.prompt.tokens[: len(scored) + 1]
        assert [event.id for event in scored] == prompt[1:]
        for event, row in zip(scored, self.logprobs(prompt, len(prompt)), strict=False):
            best = sorted(row, reverse=True)[: job.options.prompt_logprobs]
            assert event.logprob == pytest.approx(row[event.id], abs=TOLERANCE)
            assert [logprob for _, logprob in event.top] == pytest.approx(best, abs=TOLERANCE)
            assert [row[id] for id, _ in event.top] == pytest.approx(best, abs=2 * TOLERANCE)

    def check(self, job, outcome):
        """The job must be greedy, or have asked for logprobs."""
        if job.options.prompt_logprobs is not None:
            self.check_prompt(job, outcome)
        if not (reply := outcome.tokens):
            return
        rows = self.logprobs(job.prompt.tokens + reply[:-1], len(reply))
        expected = rows[range(len(reply)), reply]
        if job.options.logprobs is not None or job.sampling.temperature:
            assert outcome.logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)
        if job.reply.grammars:
            self._mask(job.reply, reply, rows)
        assert np.isfinite(rows[range(len(reply)), reply]).all(), "a token broke the grammar"
        if job.sampling.temperature == 0:
            assert (rows.max(axis=1) - expected).max() < TOLERANCE

    def _mask(self, spec, tokens, rows):
        """Leave in each row what the grammar allows, or the one token that it forces."""
        reply, forced = self._replies.start(spec), []
        for token, row in zip(tokens, rows, strict=True):
            if forced := forced or reply.forced():
                row[np.arange(len(row)) != forced.pop(0)] = -np.inf
            else:
                reply.mask(row, token)
            reply.accept(token)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._replies.close()
        self._context.close()
        self._model.close()


class Rig:
    def __init__(self, model, **settings):
        self._stack = ExitStack()
        self.loaded = load(Settings(**DEFAULTS | settings), model, self._stack)
        self.core, self.cache = EngineCore(self.loaded), self.loaded.cache
        self.slots = SlotActions(self.loaded, self.core.scheduler, {})
        self.outcomes = defaultdict(Outcome)
        self._ids = count(1)

    def submit(self, job):
        self.core.add(id := next(self._ids), job)
        return id

    def step(self):
        worked = self.core.step()
        if not worked:
            time.sleep(0.001)
        for id, event in self.core.events:
            outcome = self.outcomes[id]
            assert outcome.end is None, "an event came after the end"
            outcome.events.append(event)
            if isinstance(event, Token):
                outcome.tokens.append(event.id)
                outcome.logprobs.append(event.logprob)
            elif isinstance(event, Started):
                outcome.started = event
            elif isinstance(event, Finished | Failed):
                outcome.end = event
        self.core.events.clear()
        return worked

    def settle(self):
        while self.step() or self.core.is_busy or self.cache.is_writing:
            pass
        self.cache.check_integrity()

    def together(self, jobs):
        ids = [self.submit(job) for job in jobs]
        self.settle()
        return [self.outcomes[id] for id in ids]

    def run(self, job):
        return self.together([job])[0]

    def slot(self, action, slot, path=b""):
        task = self.slots.perform(SlotAction(next(self._ids), action, slot, bytes(path)))
        try:
            while True:
                next(task)
                self.step()
        except StopIteration as done:
            return done.value
        except RequestError as error:
            return error

    @property
    def stats(self):
        return self.core.stats()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Shut down as the worker does."""
        self.core.cancel_all()
        self.cache.save_all(time.monotonic() + 30)
        self._stack.close()
