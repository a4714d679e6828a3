import pytest
import torch

from llm_quant.precision import Quantizer
from llm_quant.precision.recipes.built_in import RECIPES
from llm_quant.serving.calibration.gptq import gptq, gptq_both_ways

GRIDS = [name for name, recipe in RECIPES.items() if recipe.server] + ["int4_qat", "int8_qat", "ternary"]


def correlated(size):
    """Return a Hessian with a few strong directions, and columns of unequal sizes."""
    x = (torch.randn(4 * size, 8) @ torch.randn(8, size) + torch.randn(4 * size, size)) * (
        torch.rand(size) + 0.5
    )
    return x.T @ x / len(x)


def loss(rounded, matrix, hessian, outputs=None):
    error = rounded.dequantize() - matrix
    return (error @ hessian * (error if outputs is None else outputs @ error)).sum()


def optimal_brain_quantization(matrix, hessian, grid, scales, order):
    """GPTQ as it is derived: after each column, move the others by the inverse of what remains."""
    work, hessian, codes = matrix.double(), hessian.double(), torch.zeros_like(matrix)
    for done, column in enumerate(order):
        left = order[done:]
        inverse = torch.linalg.inv(hessian[left][:, left])
        codes[:, column] = grid.round((work[:, column] / scales[:, column]).float())
        error = work[:, column] - codes[:, column] * scales[:, column]
        work[:, left] -= torch.outer(error, inverse[0] / inverse[0, 0])
    return codes


@pytest.mark.parametrize("name", ["q4_0", "iq4_nl", "nvfp4a16", "ternary"])
def test_under_its_scales_the_codes_are_those_of_the_plain_algorithm(name):
    quantizer, matrix, hessian = RECIPES[name].weights, torch.randn(12, 96), correlated(96)
    rounded = gptq(matrix, hessian, quantizer)
    size, sizes = rounded.values.shape[2], hessian.diagonal()
    order = sorted(range(96), key=lambda at: (-sizes.view(-1, size)[at // size].sum(), -sizes[at]))
    scales = rounded.whole_scales().expand_as(rounded.values).flatten(1)
    expected = optimal_brain_quantization(matrix, hessian, quantizer.format, scales, order)
    assert torch.equal(rounded.values.flatten(1), expected)


@pytest.mark.parametrize("columns", [256, 300])
@pytest.mark.parametrize("name", GRIDS)
def test_it_stays_on_each_grid_and_beats_the_rule(name, columns):
    quantizer, matrix, hessian = RECIPES[name].weights, 0.1 * torch.randn(16, columns), correlated(columns)
    rounded, by_rule = gptq(matrix, hessian, quantizer), quantizer.round(matrix)
    assert (rounded.values.shape, rounded.scales.shape) == (by_rule.values.shape, by_rule.scales.shape)
    assert torch.equal(quantizer.format.round(rounded.values), rounded.values)
    assert not rounded.values.flatten(1)[:, columns:].any() or quantizer.format.levels
    if quantizer.scale_dtype:
        assert torch.equal(rounded.scales.to(quantizer.scale_dtype).float(), rounded.scales)
    if quantizer.scaling != "signed_max":
        assert (rounded.scales > 0).all()
    assert loss(rounded, matrix, hessian) < 0.5 * loss(by_rule, matrix, hessian)


@pytest.mark.parametrize("name", GRIDS)
def test_the_choice_of_scales_alone_beats_the_rule_and_keeps_zeros(name):
    quantizer, matrix = RECIPES[name].weights, 0.1 * torch.randn(16, 256)
    matrix[3] = 0
    rounded = gptq(matrix, torch.eye(256), quantizer)
    assert not rounded.dequantize()[3].any()
    assert loss(rounded, matrix, torch.eye(256)) <= loss(quantizer.round(matrix), matrix, torch.eye(256))


def test_tiles_keep_their_shared_scales():
    quantizer, matrix = Quantizer("e2m1", (16, 16), "two_level"), torch.randn(32, 64)
    assert torch.equal(gptq(matrix, correlated(64), quantizer).scales, quantizer.round(matrix).scales)


def test_rows_make_up_for_each_other():
    quantizer, matrix = RECIPES["q4_0"].weights, torch.randn(60, 64)
    hessian, outputs = correlated(64), correlated(60)
    one_way, both_ways = gptq(matrix, hessian, quantizer), gptq_both_ways(matrix, hessian, outputs, quantizer)
    assert loss(both_ways, matrix, hessian, outputs) < 0.6 * loss(one_way, matrix, hessian, outputs)
    unrelated = gptq_both_ways(matrix, hessian, torch.rand(60).diag(), quantizer)
    assert torch.equal(unrelated.dequantize(), one_way.dequantize())
