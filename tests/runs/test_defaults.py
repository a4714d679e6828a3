"""A later version has more settings. With a line each in `DEFAULTS`, what is stored stays valid."""

import dataclasses

import pytest

from llm_quant.config import schema
from llm_quant.experiments.compare import compare
from llm_quant.models import GPTSpec
from llm_quant.run_setup.check import layout
from llm_quant.runs.defaults import DEFAULTS
from llm_quant.runs.identity import differences
from tests.experiments.sweeps import sweep
from tests.train import TINY, train


def add_to_model(patch, value):
    arguments = GPTSpec.to_arguments
    patch.setattr(GPTSpec, "to_arguments", lambda spec: {**arguments(spec), "window": value})


def add_to_optimizer(patch, value):
    """Only what is stored has it: the optimizer itself could not be built with it."""
    read = schema.read_optimizer

    class Arguments(dict):
        def items(self):
            return [*super().items(), ("window", value)]

    def reading(*settings):
        config = read(*settings)
        return dataclasses.replace(config, arguments=Arguments(config.arguments))

    patch.setattr(schema, "read_optimizer", reading)


def add_to_layout(patch, value):
    stored = layout.Layout.to_json
    patch.setattr(layout.Layout, "to_json", lambda own: {**stored(own), "window": value})


@pytest.mark.parametrize(
    ("key", "add"),
    [
        ("model.window", add_to_model),
        ("optimizer.window", add_to_optimizer),
        ("layout.window", add_to_layout),
    ],
)
def test_a_new_field_breaks_no_run_and_no_sweep_and_splits_no_variant(
    tmp_path, monkeypatch, capsys, key, add
):
    out, short = tmp_path / "out", {"MAX_STEPS": 1}

    def signature():
        return sweep(TINY, tmp_path / "plan", "--dry-run").points["tiny"].signature

    stored = signature()
    train(out / "tiny-seed1", {**short, "SEED": 1})
    monkeypatch.setitem(DEFAULTS, key, 0)
    with monkeypatch.context() as patch:
        add(patch, 0)
        assert signature() == stored
        train(out / "tiny-seed1", {**short, "SEED": 1})
        assert "already finished" in capsys.readouterr().out
        train(out / "tiny-seed2", {**short, "SEED": 2})
    assert [len(result.variant.runs) for result in compare(out).results] == [2]

    add(monkeypatch, 64)
    assert signature() != stored
    train(out / "tiny-seed1", {**short, "SEED": 1}, code=2)
    assert ("(layout)" if add is add_to_layout else f"{key} was 0, and is now 64") in capsys.readouterr().err
    train(out / "tiny-seed3", {**short, "SEED": 3})
    assert sorted(len(result.variant.runs) for result in compare(out).results) == [1, 2]


def test_a_refusal_names_the_default_of_a_setting_that_was_not_stored(tmp_path, capsys):
    assert "DECAY_VECTORS" not in train(tmp_path, {"MAX_STEPS": 1}).config["identity"]
    train(tmp_path, {"DECAY_VECTORS": False}, code=2)
    assert "DECAY_VECTORS was True, and is now False" in capsys.readouterr().err


def test_a_value_that_was_stored_as_a_secret_keeps_no_run_from_resuming():
    stored = {"quantization": {"*.key": "<redacted>", "head": "int8"}}
    assert not differences(stored, {"quantization": {"*.key": "nvfp4", "head": "int8"}})
    assert differences(stored, {"quantization": {"*.key": "nvfp4", "head": "fp8"}})
