"""What replies and metrics say about the prompt cache and drafts, and the slot actions."""

import pytest

TEXT = "/v1/completions"


def ask(server, topic, **fields):
    messages = [{"role": "system", "content": f"{topic} " * 40}, {"role": "user", "content": "Go"}]
    fields = {"max_tokens": 8, "temperature": 0} | fields
    return server.post("/v1/chat/completions", messages=messages, **fields)


def reused(reply):
    """The share of the prompt that came from the cache, to one digit."""
    usage, timings = reply["usage"], reply["timings"]
    assert timings["cache_n"] == usage["prompt_tokens_details"]["cached_tokens"]
    assert timings["cache_n"] + timings["prompt_n"] == usage["prompt_tokens"]
    return round(timings["cache_n"] / usage["prompt_tokens"], 1)


def test_reuse_shows_in_usage_timings_and_metrics(hybrid):
    cold, before = ask(hybrid, "plums"), hybrid.metrics()
    warm, after = ask(hybrid, "plums"), hybrid.metrics()
    assert reused(cold) == 0 and reused(warm) >= 0.9
    assert warm["choices"] == cold["choices"]
    tiers = [f"slotwise:cache_reused_tokens_total{{tier={tier}}}" for tier in ("kv", "ram", "disk")]
    assert sum(after[tier] - before[tier] for tier in tiers) == warm["timings"]["cache_n"]
    assert reused(ask(hybrid, "plums", cache_prompt=False)) == 0


def test_salts_share_nothing(hybrid):
    shares = [reused(ask(hybrid, "figs", cache_salt=salt)) for salt in ("a", "b", None, "a")]
    assert shares[:3] == [0, 0, 0] and shares[3] >= 0.9


def test_drafts_show_in_timings_and_metrics(hybrid):
    before = hybrid.metrics()
    loop = {"prompt": "q" * 50, "logit_bias": {"q": 100}, "max_tokens": 200}
    timings, after = hybrid.post(TEXT, **loop)["timings"], hybrid.metrics()
    assert 0 < timings["draft_n_accepted"] <= timings["draft_n"]
    for series, field in [("draft", "draft_n"), ("accepted", "draft_n_accepted")]:
        name = f"llamacpp:spec_decode_num_{series}_tokens_total"
        assert after[name] - before[name] == timings[field]
    assert after["llamacpp:spec_decode_num_accepted_tokens_per_pos_total{position=0}"] > 0


def test_a_saved_slot_comes_back_with_its_prompt(hybrid):
    first = ask(hybrid, "quince", id_slot=2)
    saved = hybrid.post("/slots/2?action=save", filename="my chat é.bin")
    assert saved["n_saved"] >= first["usage"]["prompt_tokens"]
    assert saved["n_written"] == (hybrid.saved_slots / "my chat é.bin").stat().st_size
    assert hybrid.post("/slots/2?action=erase") == {"id_slot": 2, "n_erased": saved["n_saved"]}
    restored = hybrid.post("/slots/1?action=restore", filename="my chat é.bin")
    assert (restored["id_slot"], restored["n_restored"]) == (1, saved["n_saved"])
    again = ask(hybrid, "quince")
    assert reused(again) >= 0.9 and again["choices"] == first["choices"]


@pytest.mark.parametrize(
    "name", ["../up", "a/b", "a\\b", "..", ".hidden", "", None, "a\0b", "a\n", "é" * 101, "c:x"]
)
@pytest.mark.parametrize("action", ["save", "restore"])
def test_a_file_name_cannot_leave_its_folder(hybrid, action, name):
    response = hybrid.http.post(f"/slots/0?action={action}", json={"filename": name})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "filename")


@pytest.mark.parametrize("name", ["absent.bin", "junk.bin", "folder"])
def test_restoring_what_is_no_saved_slot_is_refused(hybrid, name):
    (hybrid.saved_slots / "junk.bin").write_bytes(b"junk" * 100)
    (hybrid.saved_slots / "folder").mkdir(exist_ok=True)
    assert hybrid.http.post("/slots/0?action=restore", json={"filename": name}).status_code == 400


@pytest.mark.parametrize(
    ("path", "param"),
    [("4?action=erase", "id_slot"), ("x?action=erase", "id_slot"), ("0?action=eat", "action")],
)
def test_a_bad_slot_action_names_its_part(hybrid, path, param):
    response = hybrid.http.post(f"/slots/{path}")
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_saving_needs_a_folder(smol):
    response = smol.http.post("/slots/0?action=save", json={"filename": "a"})
    assert response.status_code == 501 and "--slot-save-path" in response.text
