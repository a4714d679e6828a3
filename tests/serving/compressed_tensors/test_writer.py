"""An export holds the trained codes and scales, as compressed-tensors and transformers read it."""

import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file

from llm_quant.checkpoints.export import served_of
from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.cli.main import main
from llm_quant.compat.transformers_5 import is_transformers_5
from llm_quant.errors import InputError
from llm_quant.inference.load import load_model
from llm_quant.precision import RECIPES, Quantizer, Recipe
from llm_quant.serving.compressed_tensors import file_size
from tests.serving.compressed_tensors.tools import (
    IDS,
    SERVED,
    assert_holds_trained_weights,
    config_of,
    decoded,
    exported,
    logits_in_transformers,
    saved,
    with_recipes,
)
from tests.train import TEXT, train

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_BLOCK = {"model.norm": "rms", "model.gated_mlp": True, "model.rotary_pct": 1, "model.bias": False}
BLOCKS = {
    "llama": {**LLAMA_BLOCK, "model.num_kv_heads": 2},
    "qwen3": {**LLAMA_BLOCK, "model.qk_norm": True},
    "neox": {"model.rotary_pct": 0.25},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    return saved(tmp_path_factory.mktemp("llama"))


def in_ci_if(condition, *values):
    return pytest.param(*values, marks=pytest.mark.slow if condition else pytest.mark.full)


def loss_of(logits, ids=IDS):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).item()


@torch.no_grad()
def assert_runs_as_ours(folder, source):
    """transformers computes in bf16 where the config says so, and `eval` always in fp32."""
    theirs, ours = logits_in_transformers(folder), load_model(source)(IDS)
    is_wide = config_of(folder)["torch_dtype"] == "float32"
    assert torch.dist(theirs, ours) < (2e-3 if is_wide else 0.08) * ours.norm()
    assert loss_of(theirs) == pytest.approx(loss_of(ours), abs=2e-4 if is_wide else 0.01)


@pytest.mark.parametrize("name", [*SERVED, "int4_qat", "int8_qat", "ternary", "q4_0", "iq4_nl"])
def test_the_package_decodes_what_the_recipe_rounds_to(name, llama, tmp_path, caplog):
    source = with_recipes(llama, name)
    found, stored = decoded(exported(source, tmp_path / "out")), load_file(llama / "model.safetensors")
    assert found.keys() == stored.keys()
    for key, value in stored.items():
        expected = RECIPES[name].weights.round(value).dequantize() if key.endswith("proj.weight") else value
        assert found[key].float().equal(expected), key
    assert (tmp_path / "out/model.safetensors").stat().st_size == file_size(served_of(source))
    assert ("has no scheme of its own" in caplog.text) == (name in ("ternary", "iq4_nl"))


@pytest.mark.each_torch
@pytest.mark.parametrize(
    ("family", "name", "dtype"),
    [
        in_ci_if(row == column and (dtype == torch.bfloat16) == (row == 1), family, name, dtype)
        for row, family in enumerate(["llama", "qwen2", "gpt_neox", "qwen3"])
        for column, name in enumerate(SERVED)
        for dtype in (torch.float32, torch.bfloat16)
    ],
)
def test_transformers_runs_each_family_as_we_do(family, name, dtype, tmp_path):
    source = with_recipes(saved(tmp_path / "model", family, dtype), dict(decoder=name, head=name))
    folder = exported(source, tmp_path / "out")
    tensors = load_file(folder / "model.safetensors")
    assert {value.dtype for key, value in tensors.items() if "norm" in key} == {dtype}
    assert_holds_trained_weights(folder, source)
    assert_runs_as_ours(folder, source)


@pytest.mark.parametrize(
    ("block", "name"),
    [in_ci_if((block, name) == ("llama", "w4a16"), block, name) for block in BLOCKS for name in SERVED],
)
def test_a_run_is_served_with_its_learnt_scales(block, name, tmp_path, capsys):
    recipe = dict(type=name, learn_scales=True)
    everywhere = dict(embed=recipe, decoder=recipe, head=recipe)
    run = train(tmp_path / "run", {**BLOCKS[block], "model.hidden_size": 64, "quantization": everywhere})
    folder = tmp_path / "out"
    assert main(["export", str(run.path), str(folder), "--format=compressed-tensors"]) == 0
    assert "is stored wide" in capsys.readouterr().err
    source = open_pretrained(str(run.path))
    assert_holds_trained_weights(folder, source)
    assert_runs_as_ours(folder, source)
    assert hf.AutoTokenizer.from_pretrained(folder)("é!").input_ids == list("é!".encode())

    def score(model, *options):
        capsys.readouterr()
        assert main(["eval", str(model), f"--data={TEXT}", "--max-windows=8", "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)["loss"]

    assert score(folder) == pytest.approx(score(run.path, "--as-trained"), abs=1e-4)


@pytest.mark.parametrize(
    "quantization",
    [
        {"decoder": "w4a16", "*.down_proj": "int8_qat", "blocks.0.*.o_proj": None, "embed": "int4_qat"},
        pytest.param(
            {"decoder": "nvfp4a16", "blocks.1.*": "w4a16", "head": "w8a8"}, marks=pytest.mark.each_torch
        ),
    ],
)
def test_layers_may_have_different_recipes(quantization, llama, tmp_path, caplog):
    source = with_recipes(llama, quantization)
    folder = exported(source, tmp_path / "out")
    assert_holds_trained_weights(folder, source)
    is_mixed = config_of(folder)["quantization_config"]["format"] == "mixed-precision"
    assert is_mixed == ("transformers 4 cannot load" in caplog.text) == ("head" in quantization)
    if is_transformers_5() or not is_mixed:
        assert_runs_as_ours(folder, source)


def test_groups_that_do_not_divide_a_row_become_smaller_ones(tmp_path, caplog):
    source = with_recipes(saved(tmp_path / "model", hidden_size=64, intermediate_size=192), "w4a16")
    folder = exported(source, tmp_path / "out")
    groups = config_of(folder)["quantization_config"]["config_groups"].values()
    assert {each["weights"]["group_size"] for each in groups} == {None, 64}
    assert "Marlin" in caplog.text
    assert_holds_trained_weights(folder, source)
    assert_runs_as_ours(folder, source)


def test_the_layers_that_vllm_fuses_share_a_global_scale(llama, tmp_path, caplog):
    tensors = load_file(exported(with_recipes(llama, "nvfp4a16"), tmp_path / "out") / "model.safetensors")
    assert [float(value) for name, value in tensors.items() if "global" in name] == [128] * 14
    assert "Marlin" not in caplog.text


@pytest.mark.parametrize("name", SERVED)
def test_a_row_of_zeros_has_a_scale_that_can_be_divided_by(name, llama, tmp_path):
    source = with_recipes(llama, name)
    zeroed = dataclasses.replace(source, read=lambda key: source.read(key).index_fill(0, torch.tensor(0), 0))
    folder = exported(zeroed, tmp_path / "out")
    tensors, layer = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj"
    assert tensors[f"{layer}.weight_scale"].float().all() and not decoded(folder)[f"{layer}.weight"][0].any()


def test_a_narrow_dtype_keeps_the_codes_and_says_what_it_does_to_the_scales(llama, tmp_path, caplog):
    for name, is_exact in (("w4a16", True), ("int4_qat", False)):
        source = with_recipes(llama, name)
        wide = load_file(exported(source, tmp_path / name) / "model.safetensors")
        narrow = load_file(exported(source, tmp_path / f"{name}-bf16", torch.bfloat16) / "model.safetensors")
        assert {each.dtype for each in narrow.values() if each.is_floating_point()} == {torch.bfloat16}
        assert all(narrow[key].equal(value) for key, value in wide.items() if key.endswith("packed"))
        assert is_exact != ("scales of 14 layers were rounded to bf16" in caplog.text)


@pytest.mark.parametrize(("name", "notice"), [(None, ""), ("fp8", "written unrounded")])
def test_a_model_without_rounded_weights_is_written_unquantized(name, notice, llama, tmp_path, caplog):
    folder = exported(with_recipes(llama, name), tmp_path / "out")
    assert "quantization_config" not in config_of(folder) and notice in caplog.text
    found, stored = (load_file(each / "model.safetensors") for each in (folder, llama))
    torch.testing.assert_close(found, stored, rtol=0, atol=0)


def test_activations_that_no_scheme_rounds_are_mentioned(llama, tmp_path, caplog):
    exported(with_recipes(llama, "bitnet"), tmp_path / "out")
    assert "bitnet also rounded activations" in caplog.text


@pytest.mark.parametrize(
    ("settings", "quantization", "reason"),
    [
        (dict(family="gpt2"), "w8a8", "Conv1D"),
        (dict(family="mixtral", num_key_value_heads=2), {"*.self_attn.*": "w4a16"}, "such an expert"),
        (dict(intermediate_size=136), "w4a16", 'rows of 136.*group_size="row"'),
        (dict(intermediate_size=136), "nvfp4a16", "rows of 136.*Change the model's width"),
        ({}, dict(type="w8a8", group_size=32), "no scheme .* with inputs in"),
        ({}, Recipe("wide", Quantizer("e5m2")), "no scheme"),
        ({}, {"decoder": "w4a16", "*.k_proj": None}, "vLLM fuses.*k_proj has none"),
        ({}, {"decoder": "nvfp4a16", "*.up_proj": dict(type="nvfp4a16", global_scale=64)}, "vLLM fuses"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(settings, quantization, reason, llama, tmp_path):
    model = saved(tmp_path / "model", **settings) if settings else llama
    with pytest.raises(InputError, match=reason):
        exported(with_recipes(model, quantization), tmp_path / "new/out")
    assert not (tmp_path / "new").exists()


@pytest.mark.full
@pytest.mark.parametrize("name", SERVED)
@torch.no_grad()
def test_a_published_model_keeps_its_weights_its_loss_and_its_chat(name, tmp_path):
    source = with_recipes(SMOL, name)
    folder = exported(source, tmp_path / "out")
    assert config_of(folder)["torch_dtype"] == "bfloat16"
    assert_holds_trained_weights(folder, source)
    ids = torch.tensor(source.tokenizer().encode(TEXT.read_text())[:1024]).view(2, 512)
    ours = load_model(open_pretrained(str(folder)))(ids, ids).item()
    theirs = loss_of(logits_in_transformers(folder, ids), ids)
    print(
        f"{name}: {file_size(served_of(source)) / 1e6:.1f} MB, loss {ours:.4f}, in transformers {theirs:.4f}"
    )
    assert theirs == pytest.approx(ours, abs=0.01)
    tokenizer, original = (hf.AutoTokenizer.from_pretrained(each) for each in (folder, SMOL))
    chat = [{"role": "user", "content": "Hello"}]
    assert tokenizer.apply_chat_template(chat) == original.apply_chat_template(chat)
