import pytest
import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.errors import InputError
from llm_quant.precision import Quantizer, apply_quantization, recipe
from llm_quant.precision.layers.learnt_scales import served_weight
from tests.precision.tools import SERVING, assert_equal, record_calls, relative_error


def learning(name, layer):
    model = nn.Sequential(layer)
    apply_quantization(model, {"0": dict(type=name, learn_scales=True, activations=None)})
    return layer


def by_autograd(layer):
    """Return the served weight by its definition, with every rounding passed straight through."""
    quantizer, weight = layer.recipe.weights, layer.weight
    first, gains = (each.view(len(weight), -1) for each in (layer.first_scales, layer.log_gain))

    def by_column(scales):
        size = quantizer.block_size or weight.shape[1]
        return scales.repeat_interleave(size, 1)[:, : weight.shape[1]] / quantizer.global_scale

    codes, exact = quantizer.format.round(weight.detach() / by_column(first)), first * gains.exp()
    stored = exact.detach().to(quantizer.scale_dtype).float() + (exact - exact.detach())
    return codes * by_column(stored) + (weight - weight.detach())


@pytest.mark.parametrize("name", SERVING)
@pytest.mark.parametrize("kind", [nn.Linear, nn.Embedding])
def test_a_layer_and_its_gradients_follow_the_definition(name, kind):
    is_linear = kind is nn.Linear
    layer = learning(name, kind(300, 7, bias=False) if is_linear else kind(7, 300))
    assert_equal(served_weight(layer), recipe(name).weights.round(layer.weight.detach()).dequantize())
    nn.init.normal_(layer.log_gain, std=0.2)
    x = torch.randn(9, 300) if is_linear else torch.randint(7, (3, 5))
    outputs = layer(x), (F.linear if is_linear else F.embedding)(x, by_autograd(layer))
    grad = torch.randn_like(outputs[0])
    ours, expected = ([y, *torch.autograd.grad(y, (layer.weight, layer.log_gain), grad)] for y in outputs)
    assert max(relative_error(*pair) for pair in zip(ours, expected, strict=True)) < 1e-5


def test_a_frozen_weight_is_rounded_once_until_it_is_changed(monkeypatch):
    layer, x = learning("q4_0", nn.Linear(64, 8, bias=False)), torch.randn(4, 64)
    layer.weight.requires_grad_(False)
    calls = record_calls(monkeypatch, Quantizer, "round_with")
    for _ in range(3):
        layer(x).sum().backward()
    assert len(calls) == 1 and layer.weight.grad is None and layer.log_gain.grad.count_nonzero()
    layer.weight.zero_()
    assert not layer(x).count_nonzero()


@pytest.mark.parametrize("name", SERVING)
def test_a_served_weight_in_bf16_still_gives_its_codes(name):
    quantizer = recipe(name).weights
    rounded = quantizer.round(torch.randn(512, 256))
    again = quantizer.round_with(rounded.dequantize().bfloat16(), rounded.scales)
    assert_equal(again.values, rounded.values)


def test_a_layer_that_could_never_leave_zero_is_warned_of(caplog):
    learning("q4_0", nn.Linear(64, 8))
    assert not caplog.text
    learning("q4_0", nn.Embedding.from_pretrained(torch.zeros(8, 64)))
    assert "shape [8, 64] starts at zero" in caplog.text


def test_a_cast_of_the_scales_is_refused():
    layer = learning("q4_0", nn.Linear(64, 8)).bfloat16()
    with pytest.raises(InputError, match="Cast the model before"):
        layer(torch.randn(2, 64))
