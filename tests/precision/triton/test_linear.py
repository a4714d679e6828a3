import copy
import math

import pytest
import torch

from llm_quant.colossal.recipes import Recipes
from llm_quant.precision import apply_quantization, store_weights
from llm_quant.precision.activations.mode import PackingMode
from llm_quant.precision.activations.packing import BUILT_IN
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.layers.modules import Linear
from llm_quant.precision.linear.backends import torch_8bit, triton_8bit
from llm_quant.precision.recipes.built_in import RECIPES
from llm_quant.precision.triton import quantize
from tests.precision.linear.backends.test_torch_8bit import has_kernel, scaled_mm_stand_in
from tests.precision.tools import assert_equal, record_calls, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.each_torch]

FUSED = ("int8", "fp8", "fp8_rowwise")
SCHEMES = [
    ("int8", "row", "absmax"),
    ("int8", "tensor", "pow2"),
    ("e4m3", "tensor", "absmax"),
    ("e4m3", "row", "pow2"),
    ("e5m2", "tensor", "absmax"),
    ("e5m2", "row", "absmax"),
]


def heavy_tailed(*shape):
    return torch.randn(shape) * (3 * torch.randn(shape)).exp()


def both_ways(matrix, scheme):
    if scheme[0] != "int8" and matrix.is_cuda and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    plain, transposed, _ = triton_8bit._quantize(Quantizer(*scheme), matrix, True, True)
    return [(each.values.float().cpu(), each.scales.cpu()) for each in (plain, transposed)]


@pytest.mark.parametrize("scheme", SCHEMES, ids="-".join)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_codes_and_scales_are_the_plain_quantizers(scheme, dtype, device, monkeypatch):
    monkeypatch.setattr(quantize, "_PROGRAMS", 1)  # so that a program takes several tiles
    sparse = heavy_tailed(9, 5)
    sparse[2] = sparse[:, 3] = 0
    for matrix in (heavy_tailed(1, 1), sparse, 0 * sparse, heavy_tailed(300, 70), heavy_tailed(130, 33).T):
        matrix = matrix.to(dtype)
        for actual, source in zip(both_ways(matrix.to(device), scheme), (matrix, matrix.T), strict=True):
            expected = Quantizer(*scheme).round(source)
            assert_equal(actual, (expected.values[:, 0], expected.scales[:, 0]))


@pytest.mark.parametrize("scheme", SCHEMES[::2], ids="-".join)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_an_overflow_in_the_last_of_many_bands_reaches_the_scale(scheme, value, device):
    matrix = torch.ones(1100, 3, device=device)
    matrix[-1, -1] = value
    for _, scales in both_ways(matrix, scheme):
        assert not scales[-1].isfinite() and scales[:-1].isfinite().all()


def test_only_recipes_that_the_kernels_compute_are_fused():
    assert tuple(name for name, recipe in RECIPES.items() if triton_8bit.can_fuse(recipe)) == FUSED
    for change in (dict(rounding="stochastic"), dict(grad_weight=False), dict(mask_clipped=True)):
        layer = Linear(4, 4)
        apply_quantization(layer, dict(type="int8", **change))
        assert not layer.quant_state.can_fuse


@pytest.fixture
def layers(device, monkeypatch):
    """`layers(recipe)` gives a layer that is fused, and a copy that is not."""
    if device == "cpu":
        monkeypatch.setattr(torch_8bit, "_has_kernel", lambda *_: True)
        monkeypatch.setattr(torch_8bit, "_has_rowwise_kernel", lambda *_: True)
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm_stand_in)

    def layers(name, dtype=torch.bfloat16):
        ours = Linear(70, 150, device=device, dtype=dtype)
        apply_quantization(ours, name)
        if not has_kernel(*RECIPES[name].operands("forward"), device):
            pytest.skip(f"this GPU has no {name}")
        plain = copy.deepcopy(ours)
        plain.quant_state.can_fuse = False
        return ours, plain

    return layers


def products(layer, rows=135):
    generator = torch.Generator().manual_seed(1)
    x, grad = (torch.randn(rows, size, generator=generator).to(layer.weight) for size in (70, 150))
    layer.zero_grad()
    y = layer(x.requires_grad_())
    y.backward(grad)
    assert y.is_contiguous() and x.grad.is_contiguous()  # as NCCL demands
    return [y, x.grad, *(each.grad for each in layer.parameters() if each.requires_grad)]


def assert_same_products(actual, expected):
    if actual[0].is_cpu:
        assert_equal(actual, expected)
    # On a GPU, PyTorch divides by a number by multiplying with its inverse.
    assert max(relative_error(*pair) for pair in zip(actual, expected, strict=True)) < 0.003


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_fused_layer_is_the_plain_one(name, dtype, layers, monkeypatch):
    ours, plain = layers(name, dtype)
    calls = record_calls(monkeypatch, triton_8bit, "_quantize")
    assert_same_products(products(ours), products(plain))
    assert len(calls) == 4  # the input and the gradient once, and the weight for each of its matmuls


@pytest.mark.parametrize(("setting", "quantized"), [("int8", 2), ("int4", 4)])
def test_a_stored_weight_is_quantized_only_off_the_recipes_grid(setting, quantized, layers, monkeypatch):
    ours, plain = layers("int8")
    for each in (ours, plain):
        store_weights(each, setting)
    calls = record_calls(monkeypatch, triton_8bit, "_quantize")
    assert_same_products(products(ours), products(plain))
    assert len(calls) == quantized


def test_an_int8_product_of_several_groups_of_tiles(layers):
    ours, plain = layers("int8")
    assert_same_products(products(ours, 1200), products(plain, 1200))


@pytest.mark.parametrize("name", FUSED)
def test_shared_and_frozen_weights_give_the_same_products(name, layers, device):
    ours, plain = layers(name)
    with Recipes(ours, torch.device(device)).weights_quantized_once():
        assert_same_products(products(ours), products(plain))
    for layer in (ours, plain):
        layer.weight.requires_grad_(False)
    assert_same_products(products(ours), products(plain))


@pytest.mark.parametrize("name", FUSED)
def test_the_backward_pass_keeps_a_byte_for_each_activation(name, layers):
    ours, _ = layers(name)
    x, kept = torch.randn(512, 70).to(ours.weight), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each), lambda _: None):
        ours(x)
    sizes = [each.nbytes for each in kept if each is not ours.weight]
    assert max(sizes) == x.numel() and sum(sizes) < 1.2 * x.numel()


@pytest.mark.parametrize("name", FUSED)
def test_under_saved_activations_the_input_is_quantized_in_the_backward_pass(name, layers):
    ours, plain = layers(name)
    with PackingMode(BUILT_IN["int8"]):
        assert_same_products(products(ours), products(plain))
