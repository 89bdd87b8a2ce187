"""A converted tokenizer against Hugging Face's, which llguidance carries."""

import json
import random
from pathlib import Path

import gguf
import huggingface_hub
import llama_cpp
import llguidance
import pytest

from slotwise.models.convert_tokenizer import LLAMA_3, add_tokenizer

PIECES = [
    *["Hello", "the", "don't", "WE'LL", "naïve", "日本語", "привет", "🦙", "e\u0301", "x_1"],
    *["12345", "3.14", "²", " ", " ", "  ", "\t", "\n", "\n\n", "\r\n", "\u00a0"],
    *[".", "(", "):", "...", "->", '"', "<|im_start|>", "<|im_end|>"],
]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=30)) for seed in range(100)]


def tokenizer_of(path):
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return lambda text: model.tokenize(text.encode(), add_bos=False, special=True)


def converted(folder, tokenizer):
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", "llama")
    add_tokenizer(writer, folder, len(tokenizer["model"]["vocab"]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return tokenizer_of(folder / "vocabulary.gguf")


def assert_same(ours, tokenizer):
    theirs = llguidance.LLTokenizer(json.dumps(tokenizer), eos_token=0)
    for text in TEXTS:
        assert ours(text) == theirs.tokenize_str(text, parse_special=True), text


@pytest.fixture
def smol_tokenizer():
    path = huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    return json.loads(Path(path).read_bytes())


def test_smollm2_tokenizes_as_its_tokenizer_json_does(smol_model, smol_tokenizer):
    assert_same(tokenizer_of(smol_model), smol_tokenizer)


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return [split | {"invert": False}]


@pytest.mark.parametrize(
    "steps",
    [[], split_by(LLAMA_3), split_by(LLAMA_3.replace("{1,3}", ""))],
    ids=["gpt-2", "llama-3", "qwen2"],
)
def test_other_ways_to_split_text(tmp_path, smol_tokenizer, steps):
    to_bytes = smol_tokenizer["pre_tokenizer"]["pretokenizers"][-1] | {"use_regex": not steps}
    smol_tokenizer["pre_tokenizer"]["pretokenizers"] = [*steps, to_bytes]
    assert_same(converted(tmp_path, smol_tokenizer), smol_tokenizer)


def test_an_unknown_way_is_refused(tmp_path, smol_tokenizer):
    smol_tokenizer["pre_tokenizer"] = {"type": "Whitespace"}
    with pytest.raises(ValueError, match="splits text in an unknown way"):
        converted(tmp_path, smol_tokenizer)


def test_llama_2_tokenizes_as_llama_cpp_expects(tmp_path, llama_source):
    """Its tokenizer.json is rebuilt from llama.cpp's vocabulary: every pair, best score first."""
    path = llama_source / "models" / "ggml-vocab-llama-spm.gguf"
    llama = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    model = llama._model
    vocab = {model.token_get_text(token): token for token in range(model.n_vocab())}
    merges = [
        [text[:cut], text[cut:]]
        for text in sorted(vocab, key=lambda text: -model.token_get_score(vocab[text]))
        for cut in range(1, len(text))
        if text[:cut] in vocab and text[cut:] in vocab
    ]
    ours = converted(
        tmp_path,
        {
            "added_tokens": [],
            "normalizer": {"type": "Sequence", "normalizers": [{"prepend": "▁"}]},
            "pre_tokenizer": None,
            "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": merges},
        },
    )
    texts = Path(f"{path}.inp").read_text().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    assert [ours(text) for text in texts] == [list(map(int, line.split())) for line in lines]
