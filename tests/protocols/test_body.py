"""The reader of request bodies, against Python's own JSON."""

import json
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.core.errors import RequestError
from slotwise.protocols import limits
from slotwise.protocols.body import convert, decode
from slotwise.protocols.embeddings import EmbeddingsBody

texts = st.text('"\\[]{},:u0é🦙\n', max_size=8)  # what could fool a count of brackets
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
seeded = settings(derandomize=True, deadline=None, database=None)


def depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@seeded
@given(values, st.booleans())
def test_nesting_is_measured_exactly_whatever_the_strings_hold(value, escaped):
    for _ in range(limits.NESTING - depth(value)):
        value = [value]
    data = json.dumps(value, ensure_ascii=escaped).encode()
    assert decode(data, Any) == decode(b"\xef\xbb\xbf" + data, Any) == value
    with pytest.raises(RequestError, match="nested deeper"):
        decode(b"[%b]" % data, Any)


@pytest.mark.parametrize("opening", [b"]" * 5000, b'"\\\\\\"', b"\xff"])
def test_broken_json_cannot_hide_its_depth(opening):
    with pytest.raises(RequestError):
        decode(opening + b"[" * 5000, Any)


def test_source_code_in_a_string_is_one_value():
    code = 'x = {"a": [1, 2]},\\' * limits.JSON_VALUES
    assert decode(json.dumps([code]).encode(), list[str]) == [code]


def test_media_to_embed_is_refused_under_the_field_s_own_name():
    body = convert({"input": {"prompt_string": "a", "multimodal_data": ["AA=="]}}, EmbeddingsBody)
    with pytest.raises(RequestError, match=r"^input: multimodal_data") as refusal:
        body.inputs()
    assert refusal.value.param == "input"
