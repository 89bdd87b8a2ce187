"""One request's reply: from rows of logits to tokens and events. It only reads the request."""

import time
from collections import deque
from collections.abc import Sequence

from slotwise.backend.context import Rows
from slotwise.core.events import Event, Finished, Progress, PromptToken, Started, Token, Usage
from slotwise.decoding.sampler import Sampler, score
from slotwise.engine.loading import LoadedModel
from slotwise.engine.request import Request


class TokenGenerator:
    """Made when its request is admitted, since a sampler can take milliseconds to build."""

    def __init__(self, request: Request, loaded: LoadedModel) -> None:
        job, vocabulary = request.job, loaded.context.model.vocabulary
        self._admitted = self._first_token = time.monotonic()
        self._request, self._options = request, job.options
        self.reply = loaded.replies.start(job.reply)
        text, n_ctx = job.prompt.text_tokens, loaded.served.n_ctx
        self._sampler = Sampler(vocabulary, job.sampling, job.options, text, n_ctx)
        self._max_tokens = request.max_length - request.n_prompt
        self._forced: deque[int] = deque()
        self._scored = job.options.logprobs is not None
        # A forced token's probability needs its own row of logits.
        self._eager = loaded.drafts.forced and not self._scored
        self.tokens: list[int] = []
        self.events: list[Event] = []  # for the caller to take
        self.has_started = False
        self.n_cached = self._n_drafted = self._n_accepted = 0

    @property
    def has_stopped(self) -> bool:
        return self.reply.reason is not None or len(self.tokens) >= self._max_tokens

    def start(self, n_cached: int) -> None:
        request, self.n_cached, self.has_started = self._request, n_cached, True
        queued = self._admitted - request.arrived
        self.events.append(Started(request.slot, request.n_prompt, n_cached, queued))
        self.report_progress(n_cached)

    def report_progress(self, processed: int) -> None:
        if self._options.return_progress:
            seconds = time.monotonic() - self._admitted
            self.events.append(Progress(self._request.n_prompt, self.n_cached, processed, seconds))

    def score_prompt(self, position: int, logits: Rows) -> None:
        """Each row scores the token after its own. A preempted request may compute some twice."""
        request, count = self._request, self._options.prompt_logprobs or 0
        end = min(position + len(logits), request.n_prompt - 1)
        for at in range(max(position, request.n_scored), end):
            token = request.tokens[at + 1]
            self.events.append(PromptToken(token, *score(token, logits[at - position], count)))

    def generate(self, logits: Rows, draft: Sequence[int]) -> int:
        """Generate for as long as the draft agrees with what is generated. Returns how long."""
        tokens, first, accepted = self.tokens, len(self.tokens), 0
        if not tokens:
            self.report_progress(self._request.n_prompt)
            self._first_token = time.monotonic()
            self._forced += self.reply.forced()
        while True:
            if len(tokens) == first + accepted:  # or else this token was forced, and is there
                if self.has_stopped:
                    break
                self._extend(logits[accepted])
            if accepted == len(draft) or tokens[first + accepted] != draft[accepted]:
                break
            accepted += 1
        self._n_drafted += len(draft)
        self._n_accepted += accepted
        return accepted

    def finish(self) -> None:
        now, reason, wanted = time.monotonic(), self.reply.reason, self._options.max_tokens
        if not reason:
            self.events += self.reply.flush()
        first_token = self._first_token if self.tokens else now
        usage = Usage(
            prompt_tokens=self._request.n_prompt,
            cached_tokens=self.n_cached,
            completion_tokens=len(self.tokens),
            reasoning_tokens=self.reply.reasoning_tokens,
            prompt_seconds=first_token - self._admitted,
            completion_seconds=now - first_token,
            draft_tokens=self._n_drafted,
            draft_accepted=self._n_accepted,
        )
        context_full = not reason and wanted != self._max_tokens
        self.events.append(Finished(reason or "length", usage, self.reply.stop, context_full))

    def _extend(self, logits: Rows) -> None:
        """Add the token that these logits predict, and any that must follow it."""
        raw = logits.copy() if self._scored else logits
        drawn = not self._forced
        token = self._draw(logits) if drawn else self._forced.popleft()
        if self._scored:
            self.events.append(self._sampler.report(token, raw, drawn=drawn))
        self._add(token)
        while self._eager and self._forced and not self.has_stopped:
            self._add(self._forced.popleft())

    def _draw(self, logits: Rows) -> int:
        """Masking costs a hundred times more than asking, and most tokens are allowed."""
        self._sampler.adjust(logits)
        token = self._sampler.choose(logits)
        if not self.reply.allows(token):
            self.reply.mask(logits, token)
            token = self._sampler.choose(logits)
        return token

    def _add(self, token: int) -> None:
        self.tokens.append(token)
        self._sampler.accept(token)
        if self._options.return_tokens and not self._scored:
            self.events.append(Token(token))
        self.events += self.reply.accept(token)
        if not self._forced and self.reply.reason is None:
            self._forced += self.reply.forced()
