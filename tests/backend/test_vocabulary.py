import pytest

from slotwise.backend.vocabulary import Vocabulary
from slotwise.core.errors import StartupError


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
