"""GBNF on a real vocabulary: its sandbox allows what llama.cpp does, and has time to say so."""

import random

import numpy as np
import pytest

from slotwise.backend.grammar import Gbnf
from slotwise.backend.vocabulary import Vocabulary
from slotwise.chat.spec import Grammar
from slotwise.decoding.gbnf import compile_gbnf


@pytest.fixture(scope="module")
def vocabulary(llama_source):
    return Vocabulary.load(llama_source / "models" / "ggml-vocab-gpt-2.gguf")


@pytest.mark.parametrize(
    "text",
    [
        'root ::= "the" "re"? | " é中文🦙"',
        "root ::= [^é中a-m]{1,9}",
        r'root ::= "\"<" [^"\]<]* "\""  # <a comment>',
        'root ::= "[" <[262]> "]" <[262]>',
        'root ::= "#" !<[83]>+',
    ],
)
def test_the_allowed_tokens_are_llama_cpps(vocabulary, text):
    ours = compile_gbnf(Grammar(text, root="root"), vocabulary)()
    theirs, choices = Gbnf.parse(vocabulary, text, "root"), random.Random(0)
    for _ in range(8):
        allowed = theirs.allowed(np.arange(vocabulary.size))
        assert np.array_equal(ours.allowed(), allowed)
        token = int(choices.choice(np.flatnonzero(allowed)))
        if token in vocabulary.end_tokens:
            break
        assert ours.accept(token) and theirs.accept(token)


def test_a_choice_among_thousands_of_labels_is_not_too_costly(vocabulary):
    choices = random.Random(0)
    labels = ["".join(choices.choices("abcdefghijklmnop", k=9)) for _ in range(3000)]
    text = "root ::= " + " | ".join(f'"{label}"' for label in labels)
    allowed = compile_gbnf(Grammar(text, root="root"), vocabulary)().allowed()
    assert allowed[vocabulary.tokenize(labels[0])[0]]
