"""A compressed-tensors folder is a MODEL: with its very codes and scales, or refused with one message."""

import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.checkpoints.rounding import final_weights, trained_value
from llm_quant.cli.main import main
from llm_quant.data import load_tokenizer
from llm_quant.inference.load import load_model
from llm_quant.precision import RECIPES
from tests.serving.compressed_tensors.tools import (
    IDS,
    SERVED,
    config_of,
    decoded,
    exported,
    import_package,
    saved,
    with_recipes,
)
from tests.train import TEXT, train, write_config

LAYER = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its rows are shorter than w4a16's groups, as long, and no multiple of them."""
    torch.manual_seed(0)
    return saved(tmp_path_factory.mktemp("llama"), hidden_size=64, intermediate_size=192)


@pytest.fixture(scope="module")
def w4a16(llama, tmp_path_factory):
    return exported(with_recipes(llama, "w4a16"), tmp_path_factory.mktemp("export") / "w4a16")


@pytest.mark.parametrize("name", SERVED)
def test_an_export_is_read_with_its_recipe_codes_and_scales(name, llama, tmp_path):
    source = with_recipes(llama, name)
    folder = exported(source, tmp_path / "out")
    back, trained = open_pretrained(str(folder)), trained_value(source)
    assert back.kind == "served" and back.quantization == {"decoder": RECIPES[name]}
    for key in filter(lambda key: key.endswith("proj.weight"), source.spec.shapes()):
        torch.testing.assert_close(back.rounded(key).rounded, trained(key)[1], rtol=0, atol=0)
    again = exported(back, tmp_path / "again")
    assert (again / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("model_type", [None, "QuantGPT"])
def test_a_mixed_export_computes_what_its_source_does(model_type, llama, tmp_path):
    source = with_recipes(llama, {"decoder": "int4_qat", "blocks.1.*": "ternary", "head": "fp8_dynamic"})
    back = open_pretrained(str(exported(source, tmp_path / "out")), model_type=model_type)
    torch.testing.assert_close(load_model(back)(IDS), load_model(source)(IDS), rtol=0, atol=1e-4)


def test_a_gpt_2_with_a_quantized_head_is_read(tmp_path):
    source = with_recipes(saved(tmp_path / "model", "gpt2"), {"head": "w4a16"})
    back = open_pretrained(str(exported(source, tmp_path / "out")))
    assert back.quantization == source.quantization and load_model(back)(IDS).equal(load_model(source)(IDS))


def test_it_can_be_sampled(w4a16, capsys):
    assert main(["generate", str(w4a16), "--prompt=a", "--max-tokens=3"]) == 0
    assert "holds no tokenizer" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_starts_as_the_export(w4a16, tmp_path, capsys):
    config = write_config(tmp_path, 'model = dict(type="TransformersLM")\nTOKENIZER = None\nMAX_STEPS = 1')
    recipe = dict(type="w4a16", learn_scales=True)
    settings = {"INIT_FROM": w4a16, "quantization": recipe, "optimizer.lr": 1e-20}
    run = train(tmp_path / "run", settings, config=config)
    assert "rounded again" not in capsys.readouterr().err
    before, after = (final_weights(open_pretrained(str(each))) for each in (w4a16, run.path))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.each_torch
@pytest.mark.slow
@pytest.mark.parametrize("preset", ["W4A16", "W8A8", "FP8_DYNAMIC"])
def test_a_folder_that_the_package_wrote_is_read_as_it_decodes_it(preset, tmp_path):
    package = import_package()
    model = hf.AutoModelForCausalLM.from_pretrained(saved(tmp_path / "model", "qwen2"))
    config = package.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    package.quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.uniform_(0.001, 0.05)
            module.quantization_status = package.QuantizationStatus.FROZEN
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder := tmp_path / "theirs")
    compressor.update_config(folder)
    load_tokenizer("bytes").save(folder)
    found = final_weights(open_pretrained(str(folder)))
    torch.testing.assert_close(found, decoded(folder), rtol=0, atol=0)


def in_config(change):
    def damage(folder):
        config = config_of(folder)
        change(
            config, config["quantization_config"], config["quantization_config"]["config_groups"]["group_0"]
        )
        (folder / "config.json").write_text(json.dumps(config))

    return damage


def in_tensors(change):
    def damage(folder):
        tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


def cut_off(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


DAMAGES = {
    "is cut off": cut_off,
    "model.safetensors is missing": lambda folder: (folder / "model.safetensors").unlink(),
    "weights.symmetric = False": in_config(lambda _, __, group: group["weights"].update(symmetric=False)),
    "weights.num_bits = 3": in_config(lambda _, __, group: group["weights"].update(num_bits=3)),
    "weights.strategy = 'block'": in_config(lambda _, __, group: group["weights"].update(strategy="block")),
    "the format 'marlin-24'": in_config(lambda _, __, group: group.update(format="marlin-24")),
    "has no scheme for": in_config(lambda _, __, group: group.update(targets=["Conv1D"])),
    "no regular expression": in_config(lambda _, __, group: group.update(targets=["re:("])),
    "is incomplete": in_config(lambda _, settings, __: settings.pop("config_groups")),
    "kv_cache_scheme": in_config(lambda _, settings, __: settings.update(kv_cache_scheme={"num_bits": 8})),
    "'frozen'": in_config(lambda _, settings, __: settings.update(quantization_status="frozen")),
    "quantized": in_config(lambda _, settings, __: settings.update(quant_method="awq")),
    "its settings say": in_config(lambda config, *_: config.update(intermediate_size=128)),
    "more layers": in_config(lambda config, *_: config.update(num_hidden_layers=1)),
    "weights lack": in_config(lambda config, *_: config.update(num_hidden_layers=3)),
    f"lack {LAYER}.weight_packed": in_tensors(lambda tensors: tensors.pop(f"{LAYER}.weight_packed")),
    "is no part of a scheme": in_tensors(lambda tensors: tensors.pop(f"{LAYER}.weight_scale")),
    "weight_g_idx": in_tensors(lambda tensors: tensors.update({f"{LAYER}.weight_g_idx": torch.arange(192)})),
    "are not those of its scheme": in_tensors(lambda tensors: tensors[f"{LAYER}.weight_shape"].mul_(2)),
    "are damaged": in_tensors(lambda tensors: tensors[f"{LAYER}.weight_scale"].fill_(torch.nan)),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_or_foreign_folder_gets_one_message(message, w4a16, tmp_path, capsys):
    DAMAGES[message](folder := shutil.copytree(w4a16, tmp_path / "model"))
    assert main(["eval", str(folder), f"--data={TEXT}", "--max-windows=1"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"MODEL {folder}" in line and message in line
