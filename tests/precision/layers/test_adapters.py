"""Layers with adapters, against plain autograd on the merged weight."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.errors import InputError
from llm_quant.models import QuantGPT
from llm_quant.precision import RECIPES, add_adapters, apply_quantization, merged_state_dict, store_weights
from llm_quant.precision.layers import adapters
from llm_quant.precision.layers.adapters import adapter_of, is_adapter, merged_codes
from llm_quant.precision.layers.lora import adapted_layers, noise_of, parse_lora
from llm_quant.precision.weights.tensor import dense, is_stored

SHAPE = dict(hidden_size=64, depth=2, num_heads=4, vocab_size=256, max_position_embeddings=16)
NO_DROPOUT = dict(dropout=0.0, embedding_dropout=0.0, attention_dropout=0.0)


def adapted(recipe=None, stored=None, size=0.02, dtype=torch.float32, shape=(128, 48)):
    model = nn.Sequential(nn.Linear(*shape, dtype=dtype))
    store_weights(model, stored)
    apply_quantization(model, recipe)
    add_adapters(model, rank=4)
    model[0].lora_B.data.normal_(0, size)
    return model


def gpt(**changes):
    model = QuantGPT(**SHAPE, **NO_DROPOUT, **changes)
    model.initialize(0)
    return model


@pytest.mark.parametrize("stored", [None, "int8", "q4_0"])
@pytest.mark.parametrize("recipe", [None, "q4_0", "iq4_nl", "ternary"])
def test_gradients_go_straight_through_the_merged_weight(recipe, stored):
    model, x = adapted(recipe, stored), torch.randn(2, 5, 128, requires_grad=True)
    layer, grad = model[0], torch.randn(2, 5, 48)
    exact = dense(layer.weight) + 2 * layer.lora_B @ layer.lora_A
    served = merged_state_dict(model)["0.weight"]
    if recipe != stored or recipe is None:
        expected = RECIPES[recipe].weights.round(exact.detach()).dequantize() if recipe else exact
        assert ((served - expected).abs() > 1e-4).float().mean() < 0.01  # A and B are merged in 10 bits
    theirs = F.linear(x, exact + (served - exact).detach(), layer.bias)
    ours, inputs = model(x), (x, layer.lora_A, layer.lora_B)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, grad) for each in (ours, theirs)))
    assert [name for name, each in model.named_parameters() if each.requires_grad] == ["0.lora_A", "0.lora_B"]


def test_activations_are_rounded_as_the_recipe_says():
    model, x = adapted("w8a8"), torch.randn(5, 128)
    rounded = RECIPES["w8a8"].activations.round(x).dequantize()
    torch.testing.assert_close(model(x), F.linear(rounded, *merged_state_dict(model).values()))


@pytest.mark.parametrize("stored", [None, "q8_0"])
def test_the_codes_depend_on_no_order_of_sums_and_no_chunks(stored, monkeypatch):
    layer, quantizer = adapted("q8_0", stored)[0], RECIPES["q8_0"].weights
    adapter = adapter_of(layer)
    a, b, steps = adapters._as_integers(adapter)
    assert (b @ a).equal((b.double() @ a.double()).float()) and (b.abs() @ a.abs()).max() <= 2**24
    torch.testing.assert_close(b @ a * steps, 2 * adapter.b @ adapter.a, atol=1e-4, rtol=0)
    whole = merged_codes(layer.weight, adapter, quantizer)
    monkeypatch.setitem(adapters._CHUNK, "cpu", 5 * 128)
    parts = merged_codes(layer.weight, adapter._replace(a=adapter.a.flip(0), b=adapter.b.flip(1)), quantizer)
    assert whole.values.equal(parts.values) and whole.scales.equal(parts.scales)


@pytest.mark.parametrize("grid", ["q4_0", "iq4_nl", "w4a16", "nvfp4a16", "tq2_0"])
def test_a_change_far_below_one_level_takes_effect_on_a_stored_base(grid):
    model = adapted(grid, grid, size=0, shape=(512, 512))
    layer = model[0]
    base = layer.weight.dequantize()
    assert merged_state_dict(model)["0.weight"].equal(base)
    layer.lora_B.data.normal_(0, 1e-3)
    change = 2 * (layer.lora_B @ layer.lora_A).detach()
    moved = merged_state_dict(model)["0.weight"] - base
    assert 0 < moved.count_nonzero() < 0.05 * moved.numel()
    # Weights at the grid's ends cannot move outwards, and that is a third of ternary ones.
    assert (moved * change).sum() / change.square().sum() == pytest.approx(0.9, abs=0.3)


def test_stored_runs_can_rely_on_the_thresholds():
    assert noise_of("", 2).tolist() == [0x9C7F, 0xA42B]  # SHAKE128 of no bytes begins 7f 9c 2b a4


@pytest.mark.parametrize(("recipe", "stored"), [(None, "int4"), ("q4_0", "q4_0"), ("q4_0", None)])
def test_no_decoded_or_merged_weight_is_kept_for_the_backward_pass(recipe, stored):
    model, saved = adapted(recipe, stored), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        model(torch.randn(3, 128, requires_grad=True)).sum().backward()
    large = [each for each in saved if each.numel() >= 128 * 48 and not is_stored(each)]
    assert all(each.data_ptr() == model[0].weight.data_ptr() for each in large)
    assert model[0].weight.grad is None and model[0].lora_A.grad.any()


def test_first_values_follow_from_the_seed_and_the_name_alone():
    def first(seed, layers="decoder", **changes):
        add_adapters(model := gpt(**changes), 4, layers=layers, seed=seed)
        return model.blocks[1].attn.dense.lora_A

    assert first(1).equal(first(1, "dense", dtype="bf16")) and not first(1).equal(first(2))
    assert 0.9 / 8 < first(1).abs().max() <= 1 / 8


def test_new_adapters_change_nothing():
    model, ids = gpt(), torch.randint(256, (2, 16))
    before = model(ids)
    add_adapters(model, layers=["blocks.1.mlp", "dense"])
    assert copy.deepcopy(model)(ids).equal(before)
    names = ["blocks.0.attn.dense", "blocks.1.attn.dense", "blocks.1.mlp.linear_1", "blocks.1.mlp.linear_2"]
    assert [layer.name for layer in adapted_layers(model)] == names
    assert all(each.requires_grad == is_adapter(name) for name, each in model.named_parameters())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (16, "it must be a dict"),
        (dict(r=8), "lora.r is not a setting"),
        (dict(rank=0), "lora.rank = 0"),
        (dict(alpha=-1), "lora.alpha = -1"),
        (dict(layers=[]), "at least one pattern"),
        (dict(layers="q_proj"), "matches no linear layer.*query_key_value, dense"),
        (dict(layers="embed"), "matches no linear layer"),
        (dict(layers="head"), "matches the head"),
    ],
)
def test_bad_settings_are_refused(setting, message):
    with pytest.raises(InputError, match=message):
        parse_lora("lora", setting).add_to(gpt())


@pytest.mark.parametrize("option", [dict(learn_scales=True), dict(rounding="stochastic")])
def test_recipes_that_could_not_merge_again_are_refused_in_either_order(option):
    recipe = dict(type="q4_0", **option)
    with pytest.raises(InputError, match="rounds the merged weight"):
        adapted(recipe)
    with pytest.raises(InputError, match="rounds the merged weight"):
        apply_quantization(adapted(), recipe)


@pytest.mark.full
@pytest.mark.parametrize(
    ("recipe", "stored"), [(None, "int4"), ("q4_0", "q4_0"), ("q4_0", "int8"), ("q4_0", None)]
)
def test_compiled_layers_compute_the_same_and_keep_no_weight(recipe, stored):
    torch.compiler.reset()
    model, x, saved = adapted(recipe, stored, dtype=torch.bfloat16), torch.randn(3, 128).bfloat16(), []
    inputs, grad = (x.requires_grad_(), model[0].lora_A, model[0].lora_B), torch.randn(3, 48).bfloat16()
    compiled = torch.compile(model, fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        ours = compiled(x)
    theirs = model(x)
    for first, second in zip(
        *([y, *torch.autograd.grad(y, inputs, grad)] for y in (ours, theirs)), strict=True
    ):
        assert (first - second).norm() < 0.01 * second.norm()
    large = [each for each in saved if each.is_floating_point() and each.numel() >= 128 * 48]
    assert all(is_stored(each) or each.data_ptr() == model[0].weight.data_ptr() for each in large)
