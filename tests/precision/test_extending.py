"""A recipe and a scaling rule each take one file: a user's config, or the table of built-in ones."""

import json

import pytest
import torch
from safetensors.torch import load_file

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.precision import RECIPES, Quantizer, Recipe, apply_quantization
from llm_quant.precision.formats.scaling import SCALINGS
from tests.models.tools import tiny_gpt, tokens
from tests.precision.tools import gradients
from tests.train import TEXT, assert_same_weights, train, write_config

pytestmark = pytest.mark.slow

OWN_RECIPE = """
from llm_quant.precision import Quantizer, Recipe

_int4, _int8 = Quantizer("int4", block=32), Quantizer("int8")
quantization = Recipe("w4a8", weights=_int4, activations=_int8, gradients=_int8, weights_for_grad_input=_int8)
"""
OWN_RULE = """
from llm_quant.precision import Quantizer, Recipe

_SIGMAS = 2.5


def clipped(blocks, number_format):
    return _SIGMAS * blocks.mean(blocks.values.square()).sqrt() / number_format.largest


_int4 = Quantizer("int4", block=32, scaling=clipped)
quantization = Recipe("clipped_qat", weights=_int4)
"""
SHORT = {"MAX_STEPS": 3}


def clipped(blocks, number_format):
    return 2.5 * blocks.mean(blocks.values.square()).sqrt() / number_format.largest


def score(run, capsys, *flags):
    capsys.readouterr()
    assert main(["eval", str(run.path), f"--data={TEXT}", "--max-windows=4", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)["loss"]


def test_a_recipe_in_a_config_trains_as_it_does_built_in(tmp_path, monkeypatch, capsys):
    config = write_config(tmp_path, OWN_RECIPE)
    own = train(tmp_path / "own", SHORT, config=config)
    as_trained = score(own, capsys, "--as-trained")

    int4, int8 = Quantizer("int4", block=32), Quantizer("int8")
    monkeypatch.setitem(RECIPES, "w4a8", Recipe("w4a8", int4, int8, int8, weights_for_grad_input=int8))
    assert_same_weights(own, train(tmp_path / "built-in", {**SHORT, "quantization": "w4a8"}))
    assert as_trained == score(own, capsys, "--quantization=w4a8") != score(own, capsys)


def test_a_scaling_rule_in_a_config_trains_as_it_does_built_in(tmp_path, monkeypatch, capsys):
    config = write_config(tmp_path, OWN_RULE)
    own = train(tmp_path / "own", SHORT, config=config)
    monkeypatch.setitem(SCALINGS, "clipped", clipped)
    monkeypatch.setitem(RECIPES, "clipped", Recipe("clipped", Quantizer("int4", 32, "clipped")))
    built_in = train(tmp_path / "built-in", {**SHORT, "quantization": "clipped"})
    assert_same_weights(own, built_in)
    assert score(own, capsys) == score(built_in, capsys)

    assert main(["export", str(own.path), str(tmp_path / "packed"), "--packed"]) == 0
    name = "blocks.0.attn.dense.weight"
    scales = load_file(tmp_path / "packed" / "packed.safetensors")[f"{name}/scales"]
    torch.testing.assert_close(scales.flatten(), own.weights[name].norm(dim=1) / 32**0.5 * 2.5 / 7)


def test_a_run_resumes_only_with_its_own_rule_and_gives_no_result_without(tmp_path, monkeypatch, capsys):
    config, out = write_config(tmp_path, OWN_RULE), tmp_path / "own"
    train(out, SHORT, config=config)
    train(out, {"MAX_STEPS": 4}, config=write_config(tmp_path, OWN_RULE.replace("2.5", "3")), code=2)
    assert "quantization differs" in capsys.readouterr().err
    config = write_config(tmp_path, OWN_RULE)
    assert train(out, {"MAX_STEPS": 4}, config=config).column("step") == [1, 2, 3, 4]
    train(tmp_path / "next", {"MAX_STEPS": 1, "INIT_FROM": out})

    monkeypatch.setitem(SCALINGS, "clipped", SCALINGS["absmax"])  # another rule of that name
    scoring, exporting = ["eval", str(out), f"--data={TEXT}"], ["export", str(out), str(tmp_path / "export")]
    for command in scoring, [*scoring, "--as-trained"], exporting, [*exporting, "--packed"]:
        capsys.readouterr()
        assert main(command) == 2
        assert "needs the scaling rule clipped" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(
    "more", ["", "quantization = Recipe('all', _int4, _int4, _int4)"], ids=["qat", "all"]
)
def test_a_rule_that_reads_its_configs_names_works_in_a_compiled_block(more, tmp_path):
    quantization = load_config(write_config(tmp_path, OWN_RULE + more)).quantization
    models = []
    for is_compiled in False, True:
        torch.manual_seed(0)
        models.append(model := tiny_gpt(depth=1))
        apply_quantization(model, quantization)
        if is_compiled:
            model.blocks[0].compile(backend="aot_eager")
        model(tokens(), tokens()).backward()
    torch.compiler.reset()
    torch.testing.assert_close(*map(gradients, models))
