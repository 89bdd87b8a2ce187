"""The ways to name LoRA adapters."""

from pathlib import Path

import pytest

from slotwise.cli.parse import parse
from slotwise.core.errors import StartupError
from slotwise.core.settings import Settings


def test_adapters_keep_the_order_of_their_flags():
    words = ["--lora-scaled", "a:0.5,b:c:-1", "--lora", "d:e.gguf,7"]
    settings = parse(Settings, words, {}).settings
    assert [str(path) for path, _ in settings.lora] == ["a", "b:c", "d:e.gguf", "7"]
    assert settings.lora_scales == (0.5, -1, 1, 1)
    assert Settings.model_validate_json(settings.model_dump_json()).lora == settings.lora


@pytest.mark.parametrize("value", ['"a:2, ~/b,"', '["a:2", "~/b"]'])
def test_each_path_in_a_config_counts_from_the_file(tmp_path, value):
    (folder := tmp_path / "one, two").mkdir()
    (config := folder / "config.toml").write_text(f"lora = {value}")
    settings = parse(Settings, ["--config", str(config)], {}).settings
    assert settings.lora == ((folder / "a", 2), (Path.home() / "b", 1))


@pytest.mark.parametrize("scale", ["nan", "1e9"])
def test_a_scale_out_of_range_is_refused(scale):
    with pytest.raises(StartupError, match="--lora-scaled"):
        parse(Settings, ["--lora-scaled", f"a:{scale}"], {})
