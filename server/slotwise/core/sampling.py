"""How tokens are chosen, and how many. Names and defaults are llama-server's."""

from collections.abc import Iterable

from msgspec import Struct, structs

from slotwise.core.logs import log_once

# In their default order, under llama-server's letters.
_LETTERS = {"e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "y": "typ_p"}
_LETTERS |= {"p": "top_p", "m": "min_p", "x": "xtc", "t": "temperature"}
SAMPLERS = tuple(_LETTERS.values())
_SPELLINGS = _LETTERS | {name.replace("_", ""): name for name in SAMPLERS}
_SPELLINGS |= {"nucleus": "top_p", "temp": "temperature"}
_SPELLINGS |= dict.fromkeys(("a", "adaptivep"), "adaptive_p")  # not among the defaults
_SPELLINGS |= dict.fromkeys(("typ", "typical", "typicalp"), "typ_p")
# Front ends and old guides list these whether or not they are in use.
_ABSENT = {"infill", "i", "tfsz", "tfs", "f", "topa"}


def sampler_order(spellings: Iterable[str]) -> tuple[str, ...]:
    """Samplers by their names or letters, in any case. Raises `ValueError`."""
    names: list[str] = []
    for spelling in spellings:
        key = spelling.lower().replace("_", "").replace("-", "")
        if key in _ABSENT:
            log_once("there is no sampler %r here, so it is left out", spelling)
        elif key in _SPELLINGS:
            names.append(_SPELLINGS[key])
        else:
            raise ValueError(f"{spelling!r} is not one of {', '.join(SAMPLERS)}, adaptive_p")
    return tuple(names)


class Sampling(Struct, frozen=True):
    seed: int | None = None
    temperature: float = 0.8
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    top_k: int = 40  # 0 or less: off
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    min_keep: int = 0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    repeat_last_n: int = 64  # -1: the whole context
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64  # -1: the whole context
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    adaptive_target: float = -1.0  # negative: off
    adaptive_decay: float = 0.9
    samplers: tuple[str, ...] = SAMPLERS
    logit_bias: tuple[tuple[int, float], ...] = ()  # token id, bias; -inf bans the token
    ignore_eos: bool = False

    def nth(self, n: int) -> "Sampling":
        """For one of several replies to a prompt, which a seed must not make all alike."""
        return self if self.seed is None else structs.replace(self, seed=(self.seed + n) % 2**32)

    @property
    def is_adaptive(self) -> bool:
        """Whether adaptive-p draws the token, which it does last, wherever it is listed."""
        return "adaptive_p" in self.samplers and self.adaptive_target >= 0

    @property
    def stages(self) -> list[str]:
        """The samplers before the draw that these values switch on, in order."""
        penalties = self.repeat_penalty != 1 or self.presence_penalty or self.frequency_penalty
        off = {
            "penalties": not (penalties and self.repeat_last_n),
            "dry": not (self.dry_multiplier and self.dry_penalty_last_n),
            "top_n_sigma": self.top_n_sigma <= 0,
            "top_k": self.top_k <= 0,
            "typ_p": self.typical_p >= 1,
            "top_p": self.top_p >= 1,
            "min_p": self.min_p <= 0,
            "xtc": self.xtc_probability <= 0,
            "adaptive_p": True,
        }
        return [name for name in self.samplers if not off.get(name)]


class Lines(Struct, frozen=True):
    """Where a code completion ends."""

    min_indent: int = 0  # at a line that is indented less
    seconds: float | None = None  # at the first line end this long after its first text


class Options(Struct, frozen=True):
    """What a request asks of the engine, apart from its prompt and its sampling."""

    max_tokens: int | None = None  # None: until the context is full; 0: read the prompt only
    min_tokens: int = 0
    logprobs: int | None = None  # how many alternatives to report with each token
    prompt_logprobs: int | None = None  # the same for the prompt's tokens, all but the first
    post_sampling_probs: bool = False  # report what is left after the samplers, not raw logits
    return_tokens: bool = False
    return_progress: bool = False
    cache_prompt: bool = True
    cache_salt: str = ""  # requests with different salts share nothing
    id_slot: int | None = None
