"""A run whose recipes are for a server is refused at once if that server could not take the model."""

import pytest

from llm_quant.cli.main import main
from tests.train import arguments, write_config

ROTARY = {"model.rotary_pct": 0.25}


def plan(settings, **options):
    _, config, _, *overrides = arguments(None, settings, **options)
    return main(["plan", config, *overrides])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quantization": "tq2_0"}, "256"),
        ({"quantization_schedule": {5: "q4_0"}, "model.hidden_size": 48}, "48"),
        ({"quantization": "w4a16", "model.hidden_size": 36}, "rows of 144"),
        ({"quantization": "q8_0", "model.apply_post_layernorm": True}, "no counterpart"),
        ({"quantization": dict(type="fp8_dynamic", group_size=16), **ROTARY}, "no scheme"),
        ({"quantization": "w8a8", "model.mup_base_width": 16, "model.mup_attention_multiplier": 3}, "μP"),
    ],
)
def test_it_is_refused_before_anything_is_written(settings, reason, tmp_path, capsys):
    assert main(arguments(tmp_path / "run", settings)) == 2
    message = capsys.readouterr().err
    assert "cannot hold this model" in message and reason in message and "server=None" in message
    assert not (tmp_path / "run").exists()


def test_an_activation_of_ones_own_is_refused(tmp_path, capsys):
    config = write_config(tmp_path, 'import torch\nmodel["activation"] = torch.tanh')
    assert plan({"quantization": "q4_0"}, config=config) == 2
    assert "your own model.activation" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": dict(type="tq2_0", server=None)},
        {"quantization": "tq2_0", "quantization_schedule": {5: "q4_0"}},
        {"quantization": {"decoder": "w4a16", "head": "q8_0"}, **ROTARY},
    ],
)
def test_only_what_would_be_exported_counts(settings, capsys):
    assert plan(settings) == 0
    assert "cannot" not in capsys.readouterr().err


def test_gpt_2_trains_on_a_grid_of_compressed_tensors_with_a_warning(tmp_path, capsys):
    assert main(arguments(tmp_path / "run", {"quantization": "w8a8", "MAX_STEPS": 1})) == 0
    assert "cannot be exported as compressed-tensors" in "".join(capsys.readouterr())


@pytest.mark.parametrize(("stored", "warns"), [("w4a16", False), ("int8", True)])
def test_rounding_stored_weights_to_another_grid_gets_a_warning(stored, warns, tmp_path, capsys):
    settings = {"STORED_WEIGHTS": stored, "quantization": "w4a16", "model.hidden_size": 128, "MAX_STEPS": 1}
    assert main(arguments(tmp_path / "run", settings)) == 0
    assert ("w4a16 rounds weights again" in " ".join("".join(capsys.readouterr()).split())) == warns
