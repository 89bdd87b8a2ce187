import json
import random
import re
import subprocess
import sys

import pytest

from slotwise.backend.vocabulary import Vocabulary
from slotwise.core.errors import StartupError

# Each is one match of some pre-tokenizer's pattern.
RUNS = ["ACGT", "7", " ", "-/\n", "字", "a\u0301", "to be "]
TOKENIZE_RUNS = """
import json, sys, threading
from concurrent.futures import ThreadPoolExecutor
from slotwise.backend.vocabulary import Vocabulary

path, names, runs = json.load(sys.stdin)
threading.stack_size(2 << 20)  # a quarter of the usual, so that shorter runs overflow it
thread = ThreadPoolExecutor(1)
for name in names:
    keys = {"pre": name, "model": name if name == "whitespace" else "gpt2", "unknown_token_id": 0}
    vocabulary = Vocabulary.load(path, [(f"tokenizer.ggml.{k}", v) for k, v in keys.items()])
    for run in runs:
        print(name, ascii(run), flush=True)
        text = "x" + run * (10_000 // len(run)) + "x"
        spelt = vocabulary.detokenize(thread.submit(vocabulary.tokenize, text).result())
        is_lossless = vocabulary.detokenize(vocabulary.tokenize(text[:9])) == text[:9]
        assert spelt == text or not is_lossless
"""


@pytest.fixture(scope="module")
def path(llama_source):
    return llama_source / "models" / "ggml-vocab-llama-spm.gguf"


@pytest.fixture(scope="module")
def vocabulary(path):
    return Vocabulary.load(path)


def test_ids_are_those_in_llama_cpps_own_test(vocabulary, path):
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        assert vocabulary.tokenize(text, parse_special=False) == list(map(int, line.split()))


def test_no_run_is_too_long_for_any_pre_tokenizer(llama_source, dense_model):
    source = (llama_source / "src" / "llama-vocab.cpp").read_text()
    named = re.findall(r'tokenizer_pre == "([^"]+)"\s*\) \{[^}]*?pre_type\s*= (\w+);', source)
    names = list({kind: name for name, kind in named}.values())
    assert len(names) > 40
    order = json.dumps([str(dense_model), names, RUNS])
    command = [sys.executable, "-c", TOKENIZE_RUNS]  # a failure is a segfault
    done = subprocess.run(command, input=order, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout.splitlines()[-1:], done.stderr)


@pytest.mark.parametrize(
    ("name", "pre"), [("gpt-2", "gpt-4o"), ("llama-spm", "default"), ("bert-bge", "default")]
)
def test_long_text_has_the_tokens_of_one_call(llama_source, name, pre):
    path = llama_source / "models" / f"ggml-vocab-{name}.gguf"
    vocabulary, pick = (
        Vocabulary.load(path, [("tokenizer.ggml.pre", pre)]),
        random.Random(1).choices,
    )
    alphabets = ["ACGT", "A", "0123456789", "我们在这里学习中文。🦙", ['{"a":', "1", "],", "it's"]]
    texts = ["x" + "".join(pick(alphabet, k=7000)) for alphabet in alphabets]
    texts.append("".join(pick([*vocabulary.specials, " a", "\n"], k=900)))
    texts.append((llama_source / "tools" / "server" / "README.md").read_text())
    for text in texts:
        assert vocabulary.tokenize(text, add_special=True) == vocabulary._tokenize(text, True, True)


def test_special_tokens_are_known(vocabulary):
    assert (vocabulary.bos, vocabulary.eos, vocabulary.end_tokens) == (1, 2, {2})
    assert vocabulary.specials == {"<unk>": 0, "<s>": 1, "</s>": 2}
    assert vocabulary.tokenize("</s>", add_special=True) == [1, 2]
    assert 2 not in vocabulary.tokenize("</s>", parse_special=False)
    assert [vocabulary.is_control(token) for token in (2, 300)] == [True, False]


def test_pieces_spell_the_text_again(vocabulary):
    text = " a , b\0\n🦙<s>"
    assert vocabulary.detokenize(vocabulary.tokenize(text[1:])) == text
    assert vocabulary.longest_piece == max(map(len, map(vocabulary.piece, range(vocabulary.size))))


@pytest.mark.parametrize("token", [-1, 32_000, 2**32])
def test_an_id_that_would_abort_the_process_is_refused(vocabulary, token):
    for call in (vocabulary.piece, vocabulary.is_control, lambda t: vocabulary.check([5, t])):
        with pytest.raises(ValueError, match=f"from 0 to 31999, got {token}"):
            call(token)


def test_overrides_reach_llama_cpp_and_the_metadata(path):
    flag, eos = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.eos_token_id"
    vocabulary = Vocabulary.load(path, [(eos, 5), (flag, False), (eos, 7), ("a.b", "é")])
    assert (vocabulary.adds_bos, vocabulary.eos) == (False, 7)
    assert [vocabulary.metadata[key] for key in (flag, eos, "a.b")] == ["false", "7", "é"]
    assert vocabulary.metadata["general.architecture"] == "llama"


def test_an_override_that_does_not_fit_is_refused(path):
    with pytest.raises(StartupError, match="127 bytes"):
        Vocabulary.load(path, [("general.name", "é" * 64)])


def test_a_bad_file_is_named_with_its_fault(tmp_path):
    (path := tmp_path / "page.gguf").write_text("<html>Not found</html>")
    with pytest.raises(StartupError, match=r"page\.gguf.*magic"):
        Vocabulary.load(path)
