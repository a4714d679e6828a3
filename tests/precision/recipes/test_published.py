"""Each published recipe's three products, against its authors' code or else its definition written out."""

import math
from dataclasses import replace

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.precision import RECIPES, Hadamard, recipe
from llm_quant.precision.formats import quantizer as quantizers
from tests.precision import oracles
from tests.precision.linear.test_matmuls import errors, in_fp64, products
from tests.precision.tools import assert_equal, record_calls, relative_error

# Tokens, inputs and outputs: whole blocks, none whole, and less than one.
at_each_shape = pytest.mark.parametrize(
    "shape", [(256, 128, 384), (131, 150, 37), (3, 7, 5), (1, 1, 1)], ids=str
)
with_torchao = pytest.mark.skipif(
    not torch.__version__.startswith("2.5."), reason="torchao 0.12 needs torch 2.5"
)
GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def heavy_tailed(tokens, inputs, outputs):
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    return [
        torch.distributions.StudentT(3).sample(shape) * size
        for shape, size in zip(shapes, (1, 0.02, 1e-4), strict=True)
    ]


def padded(matrix, rows, columns):
    return F.pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)).contiguous()


def three_products(x, weight, grad, of_rows, of_weights=None):
    """`of_rows(matrix)` gives the values that a matrix has once it is quantized along its rows."""
    of_weights = of_weights or of_rows
    pairs = (x, of_weights(weight)), (grad, of_weights(weight.T)), (grad.T, of_rows(x.T))
    return [of_rows(left).double() @ right.double().T for left, right in pairs]


def through(layer, x, grad):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, (x, layer.weight), grad)


@with_torchao
@at_each_shape
@pytest.mark.parametrize(("name", "theirs"), [("fp8", "tensorwise"), ("fp8_rowwise", "rowwise")])
def test_fp8_is_torchaos_linear_layer(name, theirs, shape):
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    x, weight, grad = heavy_tailed(*shape)
    layer = nn.Linear(*shape[1:], bias=False)
    layer.weight.data = weight
    layer = Float8Linear.from_float(layer, replace(Float8LinearConfig.from_recipe_name(theirs), emulate=True))
    assert max(errors(products(RECIPES[name], x, weight, grad), through(layer, x, grad))) < 1e-5


@with_torchao
@at_each_shape
def test_mxfp8_is_torchaos_with_the_scale_rounded_up(shape, monkeypatch):
    from torchao.prototype.mx_formats import mx_tensor

    monkeypatch.setattr(torch, "float8_e8m0fnu", torch.uint8, raising=False)
    monkeypatch.setattr(torch, "float4_e2m1fn_x2", "fp4", raising=False)

    def of_rows(matrix):
        dtype, mode = torch.float8_e4m3fn, mx_tensor.ScaleCalculationMode.RCEIL
        scales, codes = mx_tensor.to_mx(padded(matrix, 1, 32), dtype, 32, mode)
        return mx_tensor.to_dtype(codes, scales, dtype, 32, torch.float32, False, False)

    given = heavy_tailed(*shape)
    assert max(errors(products(RECIPES["mxfp8"], *given), three_products(*given, of_rows))) < 1e-5
    assert RECIPES["mxfp8"].gradients.scale(given[2]).values.abs().max() <= 448


@with_torchao
@at_each_shape
@pytest.mark.filterwarnings("ignore")
def test_bitnet_is_torchaos_linear_layer(shape, monkeypatch):
    from torchao.prototype.quantized_training import bitnet

    monkeypatch.setattr(
        bitnet, "scaled_int8_mm", lambda a, b, rows, whole: a.float() @ b.float() * rows[:, None] * whole
    )
    x, weight, grad = heavy_tailed(*shape)
    layer = nn.Linear(*shape[1:], bias=False)
    layer.weight = nn.Parameter(bitnet.BitNetTrainingLinearWeight(weight))
    assert max(errors(products(RECIPES["bitnet"], x, weight, grad), through(layer, x, grad))) < 1e-5


def test_bitnets_scale_has_the_papers_floor():
    weight = torch.tensor([[8e-6, -1e-6, 0, 2e-6]])
    assert_equal(RECIPES["bitnet"].weights.round(weight).dequantize(), torch.tensor([[1e-5, 0, 0, 0]]))


@at_each_shape
def test_fp8_blockwise_is_torchaos(shape, require):
    require(oracles.FOLDER.exists(), "the packages that `make test` installs")
    theirs = oracles.torchao_blockwise()

    def of_rows(matrix):
        codes, scales = theirs.torch_blockwise_scale_act_quant_lhs(padded(matrix, 1, 128))
        return codes.float() * scales.repeat_interleave(128, 1)

    def of_weights(matrix):
        codes, scales = theirs.torch_blockwise_scale_weight_quant(padded(matrix, 128, 128))
        return (codes.float() * scales.kron(torch.ones(128, 128)))[: len(matrix)]

    given = heavy_tailed(*shape)
    expected = three_products(*given, of_rows, of_weights)
    assert max(errors(products(RECIPES["fp8_blockwise"], *given), expected)) < 1e-5


@at_each_shape
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_4over6"])
def test_nvfp4_is_transformer_engines(name, dtype, shape, require, monkeypatch):
    """Its reference has no stochastic rounding."""
    where = torch.where  # which torch 2.5 lacks for fp8 on a CPU
    monkeypatch.setattr(
        torch,
        "where",
        lambda pick, *both: where(
            pick, *(x.float() if getattr(x, "dtype", 0) == torch.float8_e4m3fn else x for x in both)
        ),
    )
    require(oracles.FOLDER.exists(), "the packages that `make test` installs")
    te, has_choice = oracles.transformer_engine_nvfp4(), name == "nvfp4_4over6"
    options = dict(nvfp4_use_4over6=has_choice, nvfp4_e4m3_max=256, nvfp4_4over6_err_mode="MSE")

    def both_ways(matrix, tile):
        e2m1 = te.reference_utils.Fp4Formats.E2M1
        theirs = te.NVFP4QuantizerRef(e2m1, quant_tile_shape=tile, with_rht=tile == (1, 16), **options)
        found = theirs.quantize(padded(matrix, 16, 16))
        parts = (
            (found.data, found.scale, found.global_amax_row),
            (found.data_t, found.scale_t, found.global_amax_col),
        )
        return [
            te.cast_from_fp4x2(codes, torch.float64)
            * scales.double().repeat_interleave(16, 1)
            * amax
            / (6 * found.nvfp4_e4m3_max)
            for codes, scales, amax in parts
        ]

    given = [each.to(dtype) for each in heavy_tailed(*shape)]
    (x, x_t), (w, w_t), (g, g_t) = map(both_ways, given, [(1, 16), (16, 16), (1, 16)])
    ours = products(recipe(name, rounding="nearest"), *given)
    expected = [
        theirs[: len(own), : own.shape[1]]
        for own, theirs in zip(ours, (x @ w.T, g @ w_t.T, g_t @ x_t.T), strict=True)
    ]
    assert max(errors(ours, expected)) < (1e-5 if dtype == torch.float32 else 4e-3)


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_4over6", "fp8_blockwise"])
def test_tiles_give_both_passes_the_same_weights(name):
    weight, quantizer = heavy_tailed(1, 150, 140)[1], RECIPES[name].weights
    assert_equal(quantizer.round(weight).dequantize(), quantizer.round(weight.T).dequantize().T)


def test_nvfp4_rounds_only_the_output_gradients_stochastically():
    drawn = [key for key, each in RECIPES["nvfp4"].quantizers.items() if each.rounding == "stochastic"]
    first, second = (products(RECIPES["nvfp4"], *given) for given in [heavy_tailed(32, 32, 32)] * 2)
    assert drawn == ["gradients"] and [a.equal(b) for a, b in zip(first, second, strict=True)] == [
        True,
        False,
        False,
    ]


def hadamard(size):
    return (
        torch.ones(1, 1).double()
        if size == 1
        else torch.tensor([[1, 1], [1, -1]]).kron(hadamard(size // 2)) / 2**0.5
    )


def rotated_by(matrix, rotation):
    matrix = padded(matrix.double(), 1, len(rotation))
    return (matrix.reshape(-1, len(rotation)) @ rotation).view(matrix.shape)


def in_blocks_of_32(matrix, scale_of, rounded):
    """The values, and whether each one's scaled magnitude stayed below 6."""
    blocks = padded(matrix.double(), 1, 32).reshape(-1, 32)
    scales = scale_of(blocks).clamp(min=1e-300)
    return [
        each.view(len(matrix), -1)
        for each in (rounded(blocks / scales) * scales, (blocks / scales).abs() < 6)
    ]


def nearest(x):
    return torch.from_numpy(x.clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn).astype("float64"))


def upwards(x):
    """What stochastic rounding does when every random number is 0."""
    grid = torch.cat([-GRID.flip(0), GRID])
    return grid[torch.searchsorted(grid, x.contiguous())]


def ocp_scale(blocks):
    return 2 ** (blocks.abs().amax(1, keepdim=True).log2().floor() - 2)


def std_scale(blocks):
    return 2 ** (blocks.std(1, correction=0, keepdim=True) * 2.92247856 / 6 + 1e-8).log2().floor()


@pytest.fixture
def backward_product(monkeypatch):
    """Arxiv 2502.20586's, with the signs that ours drew for it, and both with no noise."""
    monkeypatch.setattr(quantizers, "_noise_like", lambda values: torch.full_like(values, 1e-4))
    drawn, draw = [], Hadamard.draw

    def watched(self, operand):
        matrix = draw(self, operand)
        drawn.extend([matrix[:, 0].sign()] if self.is_random else [])
        return matrix

    monkeypatch.setattr(Hadamard, "draw", watched)

    def product(left, right, size):
        rotation = drawn.pop(0).double().diag() @ hadamard(size)
        a, b = (
            in_blocks_of_32(
                rotated_by(each, rotation),
                lambda x: 4 / 3 * ocp_scale(x),
                lambda x: upwards(x - 1e-4 * spacing(x)),
            )[0]
            for each in (left, right)
        )
        return a @ b.T

    return product


def spacing(x):
    return torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1, 2))


@at_each_shape
def test_mxfp4_is_as_defined(shape, backward_product):
    x, weight, grad = heavy_tailed(*shape)
    ours = products(RECIPES["mxfp4"], x, weight, grad)
    seen_x, seen_weight = (in_blocks_of_32(each, ocp_scale, nearest)[0] for each in (x, weight))
    expected = seen_x @ seen_weight.T, backward_product(grad, weight.T, 64), backward_product(grad.T, x.T, 64)
    assert max(errors(ours, expected)) < 5e-3  # fp32's rotation moves a few values across a step of the grid


@at_each_shape
def test_quartet_is_as_defined(shape, backward_product):
    x, weight, grad = heavy_tailed(*shape)
    ours, rotation = products(RECIPES["quartet"], x, weight, grad), hadamard(32)
    (seen_x, keep_x), (seen_weight, keep_weight) = (
        in_blocks_of_32(rotated_by(each, rotation), std_scale, nearest) for each in (x, weight)
    )
    grad_x = backward_product(grad, seen_weight.T, 32) * keep_x
    grad_weight = backward_product(grad.T, seen_x.T, 32) * keep_weight
    expected = (
        seen_x @ seen_weight.T,
        *(rotated_by(each, rotation.T)[:, : shape[1]] for each in (grad_x, grad_weight)),
    )
    for own, theirs, exact in zip(ours, expected, in_fp64(x, weight, grad), strict=True):
        assert (own - theirs).norm() < 5e-3 * exact.norm()  # a single value has no deviation, and is lost


def mean_gradients(chosen, given, count):
    draws = [products(chosen, *given)[1:] for _ in range(count)]
    return [torch.stack(each).double().mean(0) for each in zip(*draws, strict=True)]


def gain(estimate, exact):
    return ((estimate * exact).sum() / exact.square().sum()).item()


@pytest.mark.parametrize("name", ["mxfp4", "quartet"])
def test_the_backward_products_are_unbiased_on_heavy_tails(name):
    """Quartet's estimate the gradient of its forward product, which is what they give when switched off."""
    given = heavy_tailed(70, 90, 50)
    exact = products(recipe(name, grad_input=False, grad_weight=False), *given)[1:]
    for mean, expected in zip(mean_gradients(RECIPES[name], given, 300), exact, strict=True):
        assert gain(mean, expected.double()) == pytest.approx(1, abs=0.005)
        assert relative_error(mean, expected) < 0.3 / math.sqrt(300)  # so what is left is noise


def test_that_test_would_see_the_bias_of_a_scale_that_clips():
    given = heavy_tailed(70, 90, 50)
    means = mean_gradients(recipe("mxfp4", scaling="mx", rotation=None), given, 30)
    assert all(gain(mean, exact) < 0.97 for mean, exact in zip(means, in_fp64(*given)[1:], strict=True))


def test_each_backward_product_draws_new_signs(monkeypatch):
    calls = record_calls(monkeypatch, Hadamard, "draw")
    products(RECIPES["mxfp4"], *heavy_tailed(8, 8, 8))
    rotation, operand = calls[0]
    assert len(calls) == 2 and not rotation.draw(operand).equal(rotation.draw(operand))


@pytest.mark.parametrize(
    ("name", "switch", "changed"),
    [
        ("nvfp4", dict(rotation=None), [False, False, True]),
        ("nvfp4", dict(group_size=16), [True, True, False]),
        ("nvfp4", dict(rounding="nearest"), [False, True, True]),
        ("nvfp4", dict(scaling="four_over_six"), [True, True, True]),
        ("mxfp4", dict(forward=False), [True, False, False]),
        ("mxfp4", dict(grad_weight_rotation=None), [False, False, True]),
        ("quartet", dict(mask_clipped=False), [False, True, True]),
        ("quartet", dict(reuse_forward=False), [False, True, True]),
        ("quartet", dict(forward_rotation=None), [True, True, True]),
        ("fp8_blockwise", dict(scaling="pow2"), [True, True, True]),
    ],
    ids=str,
)
def test_a_technique_can_be_switched_off_and_changes_only_its_products(name, switch, changed):
    given, results = heavy_tailed(64, 64, 64), []
    for chosen in (RECIPES[name], recipe(name, **switch)):
        torch.manual_seed(1)
        results.append(products(chosen, *given))
    assert [not a.equal(b) for a, b in zip(*results, strict=True)] == changed
    assert max(errors(results[1], in_fp64(*given))) < 0.6
