"""The test models keep the promises that other tests rely on. Only llama.cpp is involved."""

import contextlib

import llama_cpp as llama
import numpy as np
import pytest

from tests.support.random_models import read_weights, write_hybrid

RANDOM = ["hybrid_model", "moe_model", "dense_model", "swa_model"]


class Plain:
    """One sequence in a bare llama.cpp context."""

    def __init__(self, model, context):
        self.context = context
        self.memory = llama.llama_get_memory(context)
        self.vocab = llama.llama_model_get_vocab(model)

    def feed(self, tokens, chunk=512):
        for start in range(0, len(tokens), chunk):
            part = tokens[start : start + chunk]
            array = (llama.llama_token * len(part))(*part)
            assert (
                llama.llama_decode(self.context, llama.llama_batch_get_one(array, len(part))) == 0
            )
        row = llama.llama_get_logits_ith(self.context, -1)
        return int(np.ctypeslib.as_array(row, [llama.llama_vocab_n_tokens(self.vocab)]).argmax())

    def greedy(self, prompt, count=48, chunk=512):
        llama.llama_memory_clear(self.memory, False)
        output = [self.feed(prompt, chunk)]
        while len(output) < count and not llama.llama_vocab_is_eog(self.vocab, output[-1]):
            output.append(self.feed(output[-1:]))
        return output

    def tokenize(self, text):
        data = text.encode()
        tokens = (llama.llama_token * len(data))()
        count = llama.llama_tokenize(self.vocab, data, len(data), tokens, len(data), False, True)
        return tokens[:count]


@contextlib.contextmanager
def load(path):
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    params = llama.llama_context_default_params()
    params.n_ctx, params.n_ubatch, params.swa_full = 4096, 128, False
    params.n_threads = params.n_threads_batch = 1
    context = llama.llama_init_from_model(model, params)
    try:
        yield Plain(model, context)
    finally:
        llama.llama_free(context)
        llama.llama_model_free(model)


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(32, 127, length).tolist()


@pytest.mark.parametrize("name", RANDOM)
def test_output_depends_on_far_context_and_not_on_batching(name, request):
    prompt = prompt_of(500)
    with load(request.getfixturevalue(name)) as model:
        output = model.greedy(prompt)
        assert len(output) == 48
        assert all(token == ord("\n") or 32 <= token < 127 or token >= 256 for token in output)
        assert model.greedy(prompt, chunk=7) == output
        assert model.greedy(prompt_of(8, seed=1) + prompt[8:]) != output


def test_the_sliding_window_drops_old_cells(swa_model):
    with load(swa_model) as model:
        model.feed(prompt_of(600))
        assert llama.llama_memory_seq_pos_min(model.memory, 0) > 300


@pytest.mark.parametrize("name", RANDOM)
def test_the_draft_model_is_right_part_of_the_time(name, request, draft_model):
    prompt = prompt_of(50)
    with load(request.getfixturevalue(name)) as target, load(draft_model) as draft:
        output = target.greedy(prompt, count=100)
        guesses = [draft.feed(prompt), *(draft.feed([token]) for token in output[:-1])]
    assert 0.2 < np.mean(np.equal(guesses, output)) < 0.8


def test_the_mtp_block_is_optional_and_readable(hybrid_model, tmp_path):
    assert read_weights(hybrid_model, "blk.4.")["nextn.eh_proj.weight"].shape == (128, 256)
    assert not read_weights(write_hybrid(tmp_path / "plain.gguf", mtp=False), "blk.4.")


def test_a_weightless_model_has_the_size_of_a_full_one(hybrid_model, tmp_path):
    weightless = write_hybrid(tmp_path / "weightless.gguf", weightless=True)
    assert weightless.stat().st_size == hybrid_model.stat().st_size


@pytest.mark.parametrize(
    ("template", "cue", "reply"),
    [
        ("Qwen3.5-4B", "assistant\n<think>\n", "Easy.\n</think>\n\n391 €<|im_end|>"),
        ("openai-gpt-oss-120b", "<|start|>assistant", "<|channel|>a<|end|><|start|>b<|call|>"),
        ("google-gemma-4-31B-it", "<|turn>model\n", "<|channel>thought<channel|>Hi<turn|>"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "[/INST]", "[TOOL_CALLS]f[ARGS]{}</s>"),
    ],
)
def test_a_scripted_model_says_its_reply_and_ends(scripted_model, template, cue, reply):
    with load(scripted_model({cue: reply}, template)) as model:
        assert model.greedy(model.tokenize("Any text. " * 20 + cue)) == model.tokenize(reply)
