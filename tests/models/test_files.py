import gguf
import pytest

from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings
from slotwise.models import locate, locate_draft
from slotwise.models.header import read_header
from tests.models.splitting import split_model


def refusal(path):
    with pytest.raises(StartupError) as error:
        locate(Settings(model=path))
    assert "\n" not in str(error.value)
    return str(error.value)


def test_the_header_is_what_gguf_reads(moe_model):
    header, reader = read_header(moe_model), gguf.GGUFReader(moe_model)
    assert header.metadata["general.architecture"] == "qwen35moe"
    assert [(t.name, t.size) for t in header.tensors] == [
        (t.name, t.n_bytes) for t in reader.tensors
    ]
    assert header.size == max(tensor.data_offset + tensor.n_bytes for tensor in reader.tensors)


def test_a_missing_file(tmp_path):
    path = tmp_path / "m.gguf"
    assert refusal(path) == f"cannot read {path}: No such file or directory"


def test_a_folder_names_a_file_in_it(tmp_path):
    (tmp_path / "m.gguf").touch()
    assert refusal(tmp_path).endswith(f"as in {tmp_path}/m.gguf")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"hello", "it does not start with GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "it is a web page"),
        (b'\n\0\0\0\0\0\0\0{"a":', "it holds safetensors"),
        (b"GGUF\1\0\0\0", "GGUF version 1"),
        (b"GGUF", "truncated"),
    ],
)
def test_another_kind_of_file(tmp_path, content, reason):
    (tmp_path / "m.gguf").write_bytes(content)
    assert reason in refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize("length", [20, 300, 5000, 100_000, -1])
def test_a_truncated_file(tmp_path, draft_model, length):
    (tmp_path / "m.gguf").write_bytes(draft_model.read_bytes()[:length])
    assert "is truncated" in refusal(tmp_path / "m.gguf")


def test_an_override_of_the_wrong_type_is_refused(dense_model):
    assert locate(Settings(model=dense_model, override_kv="llama.context_length=int:64,a=str:b"))
    with pytest.raises(StartupError, match=r"llama\.context_length: expected int"):
        locate(Settings(model=dense_model, override_kv="llama.context_length=float:1e6"))


def test_a_bias_for_a_token_that_the_model_lacks_is_refused(dense_model):
    size = len(gguf.GGUFReader(dense_model).fields["tokenizer.ggml.tokens"].data)
    assert locate(Settings(model=dense_model, logit_bias=[f"{size - 1}+1"]))
    with pytest.raises(StartupError, match=f"--logit-bias: .* 0 to {size - 1}, got {size}"):
        locate(Settings(model=dense_model, logit_bias=[f"{size}-inf"]))


def test_a_draft_model_is_checked_too(tmp_path, draft_model):
    assert locate_draft(Settings(spec_draft_model=draft_model), draft_model) == draft_model
    with pytest.raises(StartupError, match="No such file"):
        locate_draft(Settings(spec_draft_model=tmp_path / "d.gguf"), draft_model)


def test_any_part_of_a_split_model_leads_to_the_first(tmp_path, dense_model):
    files = split_model(dense_model, tmp_path / "m.gguf")
    assert [locate(Settings(model=file)) for file in files] == [files[0]] * 3


def test_a_missing_or_renamed_part_is_named(tmp_path, dense_model):
    first, _, last = split_model(dense_model, tmp_path / "m.gguf")
    last.unlink()
    assert "m-00003-of-00003.gguf: No such file" in refusal(first)
    assert "is one of 3 parts" in refusal(first.rename(tmp_path / "m.gguf"))
