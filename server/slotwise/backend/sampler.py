"""llama.cpp's chain of samplers, applied to candidates that the caller has chosen."""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import llama_cpp as c
import numpy as np
from numpy.typing import NDArray

from slotwise.backend.vocabulary import Vocabulary
from slotwise.core.errors import RequestError
from slotwise.core.logs import log_once
from slotwise.core.sampling import Sampling

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_RANDOM_SEED = 0xFFFFFFFF


class Chain:
    """It has its own random numbers. `history` caps how far back the penalties look."""

    def __init__(self, vocabulary: Vocabulary, sampling: Sampling, history: int) -> None:
        params = c.llama_sampler_chain_default_params()
        params.no_perf = True
        self._chain = c.llama_sampler_chain_init(params)
        weakref.finalize(self, c.llama_sampler_free, self._chain).atexit = False
        for stage in _stages(vocabulary, sampling, history):
            c.llama_sampler_chain_add(self._chain, stage)
        self._array = c.llama_token_data_array()
        self._reference: Any = ctypes.pointer(self._array)
        self._allocate(1024)

    def choose(self, ids: NDArray[np.intp], logits: NDArray[np.float32]) -> int:
        count, array = len(ids), self._array
        if not count:
            raise ValueError("there is no candidate to choose from")
        if count > len(self._ids):
            self._allocate(count)
        self._ids[:count], self._logits[:count] = ids, logits
        array.data, array.size, array.selected, array.sorted = self._data, count, -1, False
        c.llama_sampler_apply(self._chain, self._reference)
        chosen = array.data[array.selected]
        if math.isnan(chosen.p):  # llama.cpp has then picked an arbitrary token
            raise RequestError(
                "the temperature or a penalty is so extreme that the logits overflow"
            )
        return int(chosen.id)

    def survivors(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The candidates that the last choice was drawn from, and their probabilities."""
        size = self._array.size
        left = np.frombuffer(ctypes.string_at(self._array.data, size * 12), CANDIDATE)
        return left["id"], left["p"]

    def accept(self, token: int) -> None:
        c.llama_sampler_accept(self._chain, token)

    def _allocate(self, size: int) -> None:
        candidates = np.zeros(size, CANDIDATE)
        self._ids, self._logits = candidates["id"], candidates["logit"]
        self._data: Any = candidates.ctypes.data_as(c.llama_token_data_p)


def _stages(vocabulary: Vocabulary, s: Sampling, history: int) -> Iterator[Any]:
    # llama.cpp reads the highest seed as "random".
    seed = _RANDOM_SEED if s.seed is None else s.seed % _RANDOM_SEED
    if s.mirostat:
        yield c.llama_sampler_init_temp(s.temperature)
        tuning = seed, s.mirostat_tau, s.mirostat_eta
        if s.mirostat == 1:
            yield c.llama_sampler_init_mirostat(vocabulary.size, *tuning, 100)
        else:
            yield c.llama_sampler_init_mirostat_v2(*tuning)
        return

    def window(last_n: int) -> int:
        return history if last_n < 0 else min(last_n, history)

    def penalties() -> Any:
        strengths = s.repeat_penalty, s.frequency_penalty, s.presence_penalty
        return c.llama_sampler_init_penalties(vocabulary.size, window(s.repeat_last_n), *strengths)

    def dry() -> Any:
        texts = [text.encode() for text in s.dry_sequence_breakers]
        breakers: Any = (ctypes.c_char_p * len(texts))(*texts)
        shape = s.dry_multiplier, s.dry_base, s.dry_allowed_length, window(s.dry_penalty_last_n)
        return c.llama_sampler_init_dry(vocabulary.pointer, *shape, breakers, len(texts))

    xtc, dynatemp = (s.xtc_probability, s.xtc_threshold), (s.dynatemp_range, s.dynatemp_exponent)
    makers: dict[str, Callable[[], Any]] = {
        "penalties": penalties,
        "dry": dry,
        "top_n_sigma": lambda: c.llama_sampler_init_top_n_sigma(s.top_n_sigma),
        "top_k": lambda: c.llama_sampler_init_top_k(s.top_k),
        "typ_p": lambda: c.llama_sampler_init_typical(s.typical_p, s.min_keep),
        "top_p": lambda: c.llama_sampler_init_top_p(s.top_p, s.min_keep),
        "min_p": lambda: c.llama_sampler_init_min_p(s.min_p, s.min_keep),
        "xtc": lambda: c.llama_sampler_init_xtc(*xtc, s.min_keep, seed),
        "temperature": lambda: c.llama_sampler_init_temp_ext(s.temperature, *dynatemp),
    }
    yield from (makers[name]() for name in s.stages)
    if s.is_adaptive:
        yield c.llama_sampler_init_adaptive_p(s.adaptive_target, s.adaptive_decay, seed)
        return
    if s.adaptive_target >= 0:
        log_once("adaptive_target has no effect unless the samplers include %r", "adaptive_p")
    yield c.llama_sampler_init_dist(seed)
