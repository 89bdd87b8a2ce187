"""Which requests get a draft in this step, from whom, and how long."""

import logging
import time

from slotwise.core.stats import Stats
from slotwise.decoding.costs import Costs
from slotwise.decoding.governor import Governor
from slotwise.engine.loading import Parts
from slotwise.engine.sequence import Sequence

log = logging.getLogger(__name__)

_LEAST_CHANCE = 0.5  # of a lookup's first token; below it, the governor is not even asked
_TRIAL, _BROKEN = 64, 0.05  # drafts, and the share of them that must get a token right


class Drafts:
    def __init__(self, parts: Parts, costs: Costs, totals: Stats) -> None:
        speculation, context = parts.speculation, parts.context
        self._speculation, self._shortest = speculation, max(parts.settings.spec_draft_n_min, 1)
        self._follower, self._prefixes, self._totals = parts.follower, parts.prefixes, totals
        self._longest = min(context.n_ubatch, context.outputs) - 1
        recurrent = context.model.is_recurrent
        self._governor = Governor(costs, speculation.depth, recurrent, context.rollback)
        self._tries = self._hits = 0

    def propose(self, sequences: list[Sequence]) -> None:
        """Set the drafts of requests that have one token left to compute."""
        governor, governed = self._governor, self._speculation.governed
        requests, depth = len(sequences), self._speculation.depth
        if depth and governed:
            depth = governor.depth(requests)
        width, rest = requests * (depth + 1), []
        for sequence in sequences:
            length, lookup = 0, sequence.lookup
            if lookup and lookup.length:
                most = min(self._speculation.lookup, self._room(sequence))
                if not governed:
                    length = min(lookup.length, most)
                elif lookup.chance(0) >= _LEAST_CHANCE:
                    length = governor.length(lookup.chance, most, requests, depth, width)
            if lookup and length >= self._shortest:
                sequence.draft, sequence.from_follower = lookup.draft(length), False
                width += length - depth
            else:
                rest.append(sequence)
        if depth and rest:
            self._ask_follower(rest, depth)

    def verified(self, sequence: Sequence, accepted: int) -> None:
        length, totals = len(sequence.draft), self._totals
        sequence.drafted += length
        sequence.accepted += accepted
        totals.drafts_total += 1
        totals.draft_tokens_total += length
        totals.draft_accepted_total += [0] * (accepted - len(totals.draft_accepted_total))
        for index in range(accepted):
            totals.draft_accepted_total[index] += 1
        if not sequence.from_follower:
            return
        self._governor.verified(length, accepted)
        self._tries, self._hits = self._tries + 1, self._hits + (accepted > 0)
        if self._tries == _TRIAL and self._hits < _BROKEN * _TRIAL:
            source = "MTP head" if self._speculation.drafter == "mtp" else "draft model"
            text = "only %d of the %s's first %d drafts were right; it may not fit this model"
            log.warning(text, self._hits, source, _TRIAL)

    def _ask_follower(self, sequences: list[Sequence], depth: int) -> None:
        assert self._follower is not None
        depth = min(depth, max(map(self._room, sequences)))
        # The follower's pool is as full as the main one.
        if depth < self._shortest or not self._prefixes.make_room(len(sequences) * depth):
            return
        heads = [(each.lane.id, each.lane.length, each.tokens[-1]) for each in sequences]
        started = time.perf_counter()
        drafts = self._follower.propose(heads, depth)
        self._governor.drafted(len(sequences), depth, time.perf_counter() - started)
        for sequence, draft in zip(sequences, drafts, strict=True):
            if len(draft := draft[: self._room(sequence)]) >= self._shortest:
                sequence.draft, sequence.from_follower = draft, True

    def _room(self, sequence: Sequence) -> int:
        return min(sequence.limit - len(sequence.tokens) - 1, self._longest)
