import os

import pytest

from slotwise.core.errors import StartupError
from slotwise.core.sampling import Sampling
from slotwise.core.settings import Settings


def test_sampling_takes_the_flag_then_the_model_then_the_default():
    metadata = {
        "general.sampling.temp": "0.600000",
        "general.sampling.top_k": "20",
        "general.sampling.min_p": "0.200000",
        "general.sampling.penalty_repeat": "1.100000",
        "general.sampling.sequence": "top_k;temperature",
    }
    assert Settings(min_p=0).sampling(metadata) == Sampling(
        temperature=0.6, top_k=20, min_p=0, repeat_penalty=1.1, samplers=("top_k", "temperature")
    )


def test_a_bad_hint_in_the_model_is_passed_over():
    metadata = {"general.sampling.top_p": "7", "general.sampling.unheard_of": "1"}
    assert Settings().sampling(metadata) == Sampling()


def test_every_sampling_flag_has_a_place_to_go():
    assert set(Sampling.__struct_fields__) - set(Settings.model_fields) == {"min_keep"}


def test_types_survive_the_trip_to_the_worker():
    sent = Settings(override_kv="a=int:1,b=float:1,c=bool:true,d=str:1", logit_bias=["3-inf"])
    received = Settings.model_validate_json(sent.model_dump_json())
    assert [type(value) for _, value in received.override_kv] == [int, float, bool, str]
    assert received.sampling({}).logit_bias == ((3, float("-inf")),)


def test_threads_default_to_what_this_process_may_use():
    assert 1 <= Settings(threads=-1).n_threads <= os.cpu_count()
    assert Settings(threads=3).n_threads_batch == 3


def test_rope_scale_is_the_inverse_of_the_frequency_scale():
    assert Settings(rope_scale=4).frequency_scale == Settings(rope_freq_scale=0.25).frequency_scale


def test_a_context_stretches_from_its_original_length_and_never_shrinks():
    assert Settings(rope_scale=4).stretched(1000) == 4000
    assert Settings(rope_scale=4, yarn_orig_ctx=500).stretched(1000) == 2000
    assert Settings(rope_scale=0.5).stretched(1000) == 1000


def test_secrets_stay_out_of_the_repr():
    assert "secret" not in repr(Settings(api_key="secret", hf_token="secret"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n\t"])
def test_a_key_file_as_any_editor_saves_it(tmp_path, encoding, newline):
    path = tmp_path / "keys"
    path.write_bytes(newline.join(["one", "# café", "two"]).encode(encoding))
    assert Settings(api_key="flag", api_key_file=path).api_keys() == ("flag", "one", "two")


@pytest.mark.parametrize("text", ["\"one\"\n'two'", '"one","two",', "one, two"])
def test_keys_may_be_quoted_or_listed(tmp_path, text):
    (path := tmp_path / "keys").write_text(text)
    assert Settings(api_key_file=path).api_keys() == ("one", "two")


def test_a_bare_comma_does_not_cut_a_key_into_weaker_ones(tmp_path, caplog):
    (path := tmp_path / "keys").write_text("a,secret")
    assert Settings(api_key_file=path).api_keys() == ("a,secret",)
    assert "line 1 is one key, commas and all" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# none yet\n", "holds no key"),
        ("one\nsecret # mine\n", "line 2: a key is one word"),
        ("\n\nsecret\u200b", "line 3: a key is one word"),
    ],
)
def test_a_key_file_that_would_not_work_is_refused(tmp_path, text, message):
    path = tmp_path / "keys"
    path.write_text(text)
    with pytest.raises(StartupError, match=message) as error:
        Settings(api_key_file=path).api_keys()
    assert "secret" not in str(error.value).removeprefix(str(path))


@pytest.mark.parametrize(
    ("text", "others", "message"),
    [
        ('{\n"type": }', {}, "is not valid JSON: .* line 2"),
        ("[]", {}, "holds no JSON object"),
        ("{}", {"grammar": "root ::= [a]"}, "--grammar and .*schema cannot be used together"),
    ],
)
def test_a_schema_file_that_would_not_work_is_refused(tmp_path, text, others, message):
    (tmp_path / "schema").write_text(text)
    with pytest.raises(StartupError, match=message):
        Settings(json_schema_file=tmp_path / "schema", **others).constraint()
