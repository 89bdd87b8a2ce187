"""/v1/completions, and through it the sampling fields that every protocol shares."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

TEXT = "/v1/completions"
PROMPT = "the user and the assistant"
WILD = {"temperature": 4, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 7}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on this route


def choice(server, prompt=PROMPT, **fields):
    fields = {"max_tokens": 16, "temperature": 0, "return_token_ids": True} | fields
    return server.post(TEXT, prompt=prompt, **fields)["choices"][0]


def ids(server, prompt=PROMPT, **fields):
    return choice(server, prompt, **fields)["token_ids"]


def test_the_stream_adds_up_to_the_whole_reply(hybrid):
    ask = {"model": "any", "prompt": PROMPT, "max_tokens": 20, "temperature": 0}
    whole = hybrid.openai.completions.create(**ask)
    chunks = [chunk.choices[0] for chunk in hybrid.openai.completions.create(**ask, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == whole.choices[0].text != ""
    assert chunks[-1].finish_reason == whole.choices[0].finish_reason == "length"
    assert (whole.object, whole.usage.completion_tokens) == ("text_completion", 20)


def test_a_prompt_is_text_or_ids_or_several_of_either(hybrid):
    tokens = hybrid.post("/tokenize", content=PROMPT)["tokens"]
    reply = hybrid.post(TEXT, prompt=[PROMPT, "to be", tokens], max_tokens=16, temperature=0, n=2)
    first, second = choice(hybrid)["text"], choice(hybrid, "to be")["text"]
    assert [c["text"] for c in reply["choices"]] == [first, first, second, second, first, first]
    assert choice(hybrid, tokens, echo=True)["text"] == PROMPT + first


def test_greedy_and_seeded_text_do_not_depend_on_the_neighbours(hybrid):
    requests = [
        {"prompt": f"{i} {PROMPT} " * (1 + 5 * i), "max_tokens": 20 + 3 * i, "cache_prompt": False}
        | (WILD if i % 4 == 3 else {})
        for i in range(10)
    ]
    alone = [ids(hybrid, **request) for request in requests]
    with ThreadPoolExecutor(len(requests)) as pool:
        assert list(pool.map(lambda request: ids(hybrid, **request), requests)) == alone


def test_a_seed_decides_the_text_and_its_absence_does_not(hybrid):
    texts = [ids(hybrid, **WILD | {"seed": seed}) for seed in (7, 7, 8, -1, -1, None, None)]
    assert texts[0] == texts[1] and len(set(map(tuple, texts))) == 6


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": -1},
        {"top_k": 1},
        {"top_p": 0},
        {"min_p": 1},
        {"top_n_sigma": 1e-6},
        {"mirostat": 2, "mirostat_tau": 0, "mirostat_eta": 0},
    ],
    ids=str,
)
def test_a_filter_at_its_tightest_is_greedy(hybrid, fields):
    assert ids(hybrid, **WILD | fields) == ids(hybrid) != ids(hybrid, **WILD)


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, {"typical_p": 0.1}),
        ({}, {"dynatemp_range": 3.9}),
        ({"dynatemp_range": 3.9}, {"dynatemp_exponent": 20}),
        ({"top_p": 0}, {"min_keep": 50}),
        ({}, {"xtc_probability": 1, "xtc_threshold": 0.01}),
        ({"top_k": 1}, {"samplers": ["temperature"]}),
        ({"top_k": 1}, {"samplers": "t"}),
        ({}, {"mirostat": 1, "mirostat_tau": 1}),
    ],
    ids=str,
)
def test_a_field_changes_what_is_sampled(hybrid, base, change):
    assert ids(hybrid, **WILD | base | change) != ids(hybrid, **WILD | base)


@pytest.mark.parametrize(
    ("penalty", "excuse"),
    [
        ({"repeat_penalty": 1000}, {"repeat_last_n": 0}),
        ({"presence_penalty": 1000}, {"repeat_last_n": 0}),
        ({"frequency_penalty": 1000}, {"repeat_last_n": 0}),
        ({"dry_multiplier": 1000}, {"dry_penalty_last_n": 0}),
        ({"dry_multiplier": 1000}, {"dry_allowed_length": 50}),
        ({"dry_multiplier": 1000}, {"dry_sequence_breakers": ["q"]}),
        ({"dry_multiplier": 1, "dry_base": 100}, {"dry_base": 1}),
    ],
    ids=str,
)
def test_a_penalty_breaks_a_loop(hybrid, penalty, excuse):
    loop = {"logit_bias": {"q": 100}, "max_tokens": 10}
    assert choice(hybrid, **loop | penalty)["text"] != "q" * 10
    assert choice(hybrid, **loop | penalty | excuse)["text"] == "q" * 10


def test_logit_bias_comes_in_openais_form_and_in_llama_servers(hybrid):
    usual = ids(hybrid)[0]
    assert ids(hybrid, logit_bias={"65": 100}) == ids(hybrid, logit_bias=[["A", 100]]) == [65] * 16
    assert usual not in ids(hybrid, logit_bias=[[usual, False]])


def test_the_end_token_can_be_put_off(hybrid):
    eager = {"logit_bias": {str(hybrid.post("/tokenize", content="<|im_end|>")["tokens"][0]): 100}}
    ended = choice(hybrid, **eager)
    assert (ended["text"], ended["finish_reason"]) == ("", "stop")
    assert choice(hybrid, **eager, ignore_eos=True)["text"] == choice(hybrid)["text"]
    assert choice(hybrid, **eager, min_tokens=5)["text"] == choice(hybrid, max_tokens=5)["text"]


def test_a_stop_string_is_left_out_even_across_tokens(hybrid):
    text = choice(hybrid)["text"]
    stopped = choice(hybrid, stop=["\0never", text[6:12]])
    assert (stopped["text"], stopped["finish_reason"]) == (text.partition(text[6:12])[0], "stop")


def test_logprobs_are_those_of_the_model_before_sampling(hybrid):
    ask = {"model": "any", "prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 5}
    (whole,) = hybrid.openai.completions.create(**ask).choices
    found = whole.logprobs
    assert "".join(found.tokens) == whole.text
    assert found.text_offset == [len("".join(found.tokens[:at])) for at in range(4)]
    assert found.token_logprobs == [max(top.values()) for top in found.top_logprobs]
    assert all(0.01 < sum(map(math.exp, top.values())) < 1 for top in found.top_logprobs)
    wild = choice(hybrid, **WILD, logprobs=5)["logprobs"]["top_logprobs"][0]
    assert wild == pytest.approx(found.top_logprobs[0], abs=0.02)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_harness_scores_a_batch_of_token_ids(hybrid, max_tokens):
    """As lm-eval asks. Greedy text that is echoed must score as it did when it was generated."""
    start = hybrid.post("/tokenize", content=PROMPT)["tokens"]
    made = choice(hybrid, start, max_tokens=4, logprobs=1)
    prompts = [start + made["token_ids"], start[:1]]
    asked = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    scored = [c["logprobs"] for c in hybrid.post(TEXT, prompt=prompts, **asked)["choices"]]
    for prompt, found in zip(prompts, scored, strict=True):
        assert len(found["token_logprobs"]) == len(found["tokens"]) == len(prompt) + max_tokens
        assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    text = slice(len(start), len(start) + 4)
    logprobs, tops = scored[0]["token_logprobs"][text], scored[0]["top_logprobs"][text]
    assert logprobs == pytest.approx(made["logprobs"]["token_logprobs"], abs=0.02)
    assert logprobs == [max(top.values()) for top in tops]


def test_an_end_token_counts_as_the_one_token_that_a_harness_cuts_off(hybrid):
    [end] = hybrid.post("/tokenize", content="<|im_end|>")["tokens"]
    found = choice(hybrid, [65, 66], echo=True, logprobs=1, logit_bias={end: 100})["logprobs"]
    assert found["tokens"] == ["A", "B", "<|im_end|>"]


def test_a_stream_has_the_same_echo_and_offsets(hybrid):
    asked = {"prompt": "né 🦙", "echo": True, "logprobs": 0, "max_tokens": 3, "temperature": 0}
    [whole] = hybrid.post(TEXT, **asked)["choices"]
    with hybrid.stream(TEXT, **asked) as events:
        *chunks, _ = events
    pieces = [chunk["choices"][0] for chunk in chunks]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    offsets = [at for p in pieces if p["logprobs"] for at in p["logprobs"]["text_offset"]]
    assert offsets == whole["logprobs"]["text_offset"]
    assert offsets[:9] == [0, 1, 1, 2, 3, 3, 3, 3, 4]


def test_post_sampling_probs_are_what_the_samplers_left(hybrid):
    fields = WILD | {"top_k": 2, "n_probs": 5, "post_sampling_probs": True}
    for entry in choice(hybrid, **fields)["logprobs"]["content"]:
        assert len(entry["top_probs"]) == 2
        assert sum(top["prob"] for top in entry["top_probs"]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "n_predict"])
@pytest.mark.parametrize("count", [0, 3])
def test_the_length_has_three_names(hybrid, name, count):
    reply = hybrid.post(TEXT, prompt=PROMPT, ignore_eos=True, **{name: count})
    assert reply["usage"]["completion_tokens"] == count
    assert reply["choices"][0]["finish_reason"] == "length"


def test_a_grammar_or_a_schema_shapes_the_text(hybrid):
    assert choice(hybrid, grammar='root ::= "yes" | "no"')["text"] in ("yes", "no")
    assert json.loads(choice(hybrid, json_schema={"enum": ["a", "b"]})["text"]) in ("a", "b")


def test_a_real_model_continues_a_text(smol):
    assert "Paris" in choice(smol, "The capital of France is", max_tokens=4)["text"]
