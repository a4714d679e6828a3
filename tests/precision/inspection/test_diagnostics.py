import copy
import math

import pytest
import torch
from torch import nn

from llm_quant.models import QuantGPT
from llm_quant.precision import Adam, Quantizer, Recipe, apply_quantization
from llm_quant.precision.inspection import diagnostics
from llm_quant.precision.inspection.diagnostics import measuring, summarize
from llm_quant.precision.inspection.non_finite import Finding, first_non_finite
from llm_quant.precision.layers.apply import weighted_modules
from tests.precision.tools import assert_equal, on_each_device


def gpt(quantization=None, **arguments):
    sizes = dict(vocab_size=32, max_position_embeddings=8, hidden_size=32, num_heads=2, depth=2)
    model = QuantGPT(**sizes, **arguments)
    apply_quantization(model, quantization)
    return model


def backward(model):
    ids = torch.arange(16, device=next(model.parameters()).device).view(2, 8)
    model(ids, ids).backward()


def measured(model, optimizer):
    components = {
        param: component for component, _, module in weighted_modules(model) for param in module.parameters()
    }
    return measuring(model, optimizer, components)


def operand_sums(chosen, x, weight=None, grad=None, device="cpu"):
    layer = nn.Linear(len(x[0]), 1, bias=False, device=device)
    if weight is not None:
        layer.weight.data = torch.tensor(weight, device=device)
    apply_quantization(layer, chosen)
    with measured(layer, torch.optim.SGD(layer.parameters())) as sums:
        y = layer(torch.as_tensor(x, device=device))
        y.backward(torch.ones_like(y) if grad is None else torch.tensor(grad, device=device))
    return sums


def by_component(*sums):
    return {name: value for name, value in summarize(*sums).items() if name.count("/") == 2}


def expected(role, signal, noise, underflow, saturated):
    values = dict(snr_db=10 * math.log10(signal / noise), underflow=underflow, saturated=saturated)
    return {f"diagnostics/decoder/{role}_{name}": value for name, value in values.items()}


@on_each_device
def test_each_role_is_measured_as_by_hand(device):
    chosen = Recipe("mine", Quantizer("e2m1", 32, "mx"), Quantizer("int4"))
    # The weights round to 6, 0, 0, 3 and the activations to 7, 0, 0, 2. Zeros are not counted.
    sums = operand_sums(chosen, [[7, 0.25, -0.25, 1.75]], weight=[[7, 0.125, 0, 3]], device=device)
    assert by_component(sums) == pytest.approx(
        expected("weights", 49 + 1 / 64 + 9, 1 + 1 / 64, 1 / 3, 1 / 3)
        | expected("activations", 49 + 2 / 16 + 1.75**2, 3 / 16, 2 / 4, 0)
    )
    chosen = Recipe("mine", gradients=Quantizer("int4", "tensor"))
    sums = operand_sums(chosen, [[1.0], [1.0]], grad=[[14], [0.5]], device=device)
    assert by_component(sums) == pytest.approx(expected("gradients", 196.25, 0.25, 1 / 2, 0))


def test_figures_are_kept_by_layer_and_product_and_recipes_are_not_pooled():
    def measure(quantization):
        model = gpt(quantization)
        with measured(model, torch.optim.SGD(model.parameters())) as sums:
            backward(model)
        return summarize(sums)

    found = measure({"blocks.0": "fp8", "blocks.1.mlp": dict(type="nvfp4", grad_input=False)})
    places = {tuple(name.split("/")[1:3]) for name in found if name.count("/") == 3}
    assert len(places) == 4 * 3 + 2 * 2 and ("blocks.1.mlp.linear_1", "grad_input") not in places
    assert 29 < found["diagnostics/blocks.0.attn.dense/grad_input/weights_snr_db"] < 34
    four_bits = [found[f"diagnostics/blocks.1.mlp.linear_{n}/forward/weights_snr_db"] for n in (1, 2)]
    assert 17 < min(four_bits) < found["diagnostics/decoder/weights_snr_db"] < max(four_bits) < 21


def test_ranks_add_up_before_ratios_are_taken():
    chosen = Recipe("mine", activations=Quantizer("int4"))
    first, second = operand_sums(chosen, [[7, 0.25]]), operand_sums(chosen, [[14.0, 2, 4]])
    assert by_component(first, second) == pytest.approx(
        expected("activations", 265 + 1 / 16, 1 / 16, 1 / 5, 0)
    )
    assert summarize(second)["diagnostics/decoder/activations_snr_db"] == math.inf


@pytest.mark.parametrize("block", ["tensor", "row", 24])
def test_a_sample_of_a_large_operand_stands_for_all_of_it(block, monkeypatch):
    chosen, x = Recipe("mine", activations=Quantizer("int4", block)), torch.randn(512, 64)
    whole = operand_sums(chosen, x)
    monkeypatch.setattr(diagnostics, "_SAMPLED_VALUES", 4096)
    torch.testing.assert_close(operand_sums(chosen, x), whole, rtol=0.1, atol=0)


@pytest.mark.parametrize("x", [[[0.0, 0.0]], [[1.0, math.inf]]], ids=["zeros", "overflow"])
def test_what_cannot_be_measured_is_absent(x):
    assert summarize(operand_sums(Recipe("mine", activations=Quantizer("int8")), x)) == {}


@on_each_device
def test_lost_updates_as_by_hand(device):
    layer = nn.Linear(4, 1, bias=False, dtype=torch.bfloat16, device=device)
    layer.weight.data.copy_(torch.tensor([0.0, 4, 4, 4]))  # only next to zero does the step fit
    layer.weight.grad = torch.ones_like(layer.weight)
    optimizer = Adam(layer.parameters(), lr=2**-10, update="nearest")
    with measured(layer, optimizer) as sums:
        optimizer.step()
    assert summarize(sums) == pytest.approx({"diagnostics/decoder/updates_lost": 0.75}, abs=1e-3)


@pytest.mark.parametrize(("update", "lost"), [("nearest", 0.5), ("stochastic", 0), ("master", None)])
def test_norm_gains_frozen_by_plain_rounding_are_caught(update, lost):
    model = gpt(dtype="bf16")
    optimizer = Adam(model.parameters(), lr=1e-3, update=update)
    backward(model)
    with measured(model, optimizer) as sums:
        optimizer.step()
    # Gains are half of a norm's parameters. Its biases start at zero, where bf16 is fine enough.
    assert summarize(sums).get("diagnostics/layernorm/updates_lost") == pytest.approx(lost, abs=0.15)
    assert (model.norm.weight == 1).all() == (update != "stochastic")


def test_measuring_does_not_change_the_step_and_ends_with_it():
    watched = gpt(dict(embed="int8_qat", decoder="nvfp4", head="int8"), dtype="bf16")
    plain = copy.deepcopy(watched)

    def step(model, optimizer):
        torch.manual_seed(1)
        backward(model)
        optimizer.step()

    optimizer = Adam(watched.parameters())
    with measured(watched, optimizer) as sums:
        step(watched, optimizer)
    step(plain, Adam(plain.parameters()))
    assert_equal(watched.state_dict(), plain.state_dict())
    metrics = summarize(sums)
    for role in "weights", "activations", "gradients":
        assert 15 < metrics[f"diagnostics/decoder/{role}_snr_db"] < 23
        assert 35 < metrics[f"diagnostics/head/{role}_snr_db"] < 60
    assert 40 < metrics["diagnostics/embed/weights_snr_db"] < 50
    step(watched, optimizer)
    assert summarize(sums) == metrics


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_an_overflow_in_one_block_is_named(quantization, checkpoint):
    model = gpt(quantization, dtype="fp16", checkpoint=checkpoint)
    model.blocks[1].mlp.linear_1.weight.data.normal_(0, 15000).clamp_(-60000, 60000)
    with first_non_finite(model) as found:
        backward(model)
    assert found == [Finding(False, "the output of blocks.1.mlp.linear_1")]


def test_a_fault_in_the_backward_pass_is_named():
    model = gpt()
    model.blocks[0].mlp.activation = lambda x: (x - x).sqrt()  # finite, with a slope that is not
    with first_non_finite(model) as found:
        backward(model)
    assert found == [Finding(True, "the gradient of blocks.0.mlp.linear_1's output")]


def test_a_healthy_pass_finds_nothing_and_the_watch_ends():
    model = gpt()
    with first_non_finite(model) as found:
        backward(model)
    model.norm.weight.data.fill_(math.nan)
    backward(model)
    assert found == []
