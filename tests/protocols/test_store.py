import pytest

from slotwise.core.errors import RequestError
from slotwise.protocols.responses.store import ResponseStore


def keep(store, id, previous=None, size=80):
    previous = store.find("", previous) if isinstance(previous, str) else previous
    store.keep("", {"id": id, "output": []}, [{"text": id.ljust(size)}], previous)


def history(store, id):
    return [item["text"].strip() for item in store.find("", id).history()]


def assert_gone(store, *ids):
    for id in ids:
        with pytest.raises(RequestError, match="not found"):
            store.response("", id)


def test_the_store_drops_what_was_used_least_recently():
    store = ResponseStore(capacity=350)
    for id in "abc":
        keep(store, id)
    store.find("", "a")
    keep(store, "d")
    keep(store, "huge", size=400)
    assert [store.response("", id)["id"] for id in "acd"] == list("acd")
    assert_gone(store, "b", "huge")


def test_a_chain_takes_linear_space():
    store, ids = ResponseStore(capacity=200 * 120), [str(number) for number in range(200)]
    keep(store, "other")
    for id, previous in zip(ids, [None, *ids], strict=False):
        keep(store, id, previous)
    assert history(store, ids[-1]) == ids
    assert (history(store, "0"), history(store, "other")) == (["0"], ["other"])


def test_a_chain_is_evicted_from_its_end():
    store = ResponseStore(capacity=350)
    for id, previous in (("a", None), ("b", "a"), ("c", "b"), ("d", None)):
        keep(store, id, previous)
    assert_gone(store, "c")
    assert history(store, "b") == ["a", "b"]


def test_a_link_that_went_during_the_reply_comes_back_and_is_counted():
    store = ResponseStore(capacity=350)
    keep(store, "a")
    first = store.find("", "a")
    for id in "xyz":
        keep(store, id)
    keep(store, "b", first)
    assert history(store, "b") == ["a", "b"]
    assert_gone(store, "x", "y")
