import math

import pytest
import torch

from llm_quant.errors import InputError
from llm_quant.precision import RECIPES, Format, Quantizer, Recipe, recipe
from tests.precision.tools import assert_equal, relative_error

each_recipe = pytest.mark.parametrize("name", RECIPES)


def rounded(quantizer, x):
    return quantizer.quantize(torch.as_tensor(x)).dequantize()


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ("tensor", [[0, 4, 8, 12, 0], [28, 0, 0, 0, 0]]),
        ("row", [[0, 4, 8, 14, 2], [28, 0, 0, 0, 0]]),
        (100, [[0, 4, 8, 14, 2], [28, 0, 0, 0, 0]]),
        (2, [[0.5, 3.5, 8, 14, 1.75], [28, 0, 0, 0, 0.875]]),
    ],
)
def test_the_block_says_which_values_share_a_scale(block, expected):
    x = [[0.5, 3.5, 7.5, 13.99999, 1.75], [28, 1, 0, 0, 0.875]]
    torch.testing.assert_close(rounded(Quantizer("int4", block), x), torch.tensor(expected).float())


def test_a_short_last_group_takes_the_mean_of_its_own_values():
    x = [[1.0, -3, 0.5, 3.5, 6, -2]]
    assert rounded(recipe("ternary", group_size=4).weights, x).tolist() == [[0, -2, 0, 2, 4, 0]]


@each_recipe
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_an_overflow_is_never_hidden(name, bad):
    x = torch.randn(3, 40)
    x[1, 35] = bad
    assert not rounded(RECIPES[name].weights, x)[1, 35].isfinite()


@each_recipe
def test_zeros_stay_zeros_where_subnormals_are_flushed(name):
    x = torch.zeros(2, 64)
    torch.set_flush_denormal(True)
    try:
        assert_equal(rounded(RECIPES[name].weights, x), x)
    finally:
        torch.set_flush_denormal(False)


@each_recipe
def test_a_transposed_matrix_is_quantized_like_its_copy_and_left_alone(name):
    x = torch.randn(40, 6).T
    copy = x.contiguous()
    torch.testing.assert_close(rounded(RECIPES[name].weights, x), rounded(RECIPES[name].weights, copy))
    assert_equal(x, copy)


@pytest.mark.gpu
@each_recipe
def test_cuda_quantizes_as_the_cpu_does(name):
    x, quantizer = torch.randn(64, 200), RECIPES[name].weights
    # CUDA divides by a constant through its reciprocal, so a scale's last bit may move a rare value.
    agree = torch.isclose(rounded(quantizer, x.cuda()).cpu(), rounded(quantizer, x), rtol=1e-5)
    assert agree.float().mean() > 0.998


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_four_bit_gradients_are_unbiased_up_to_their_formats_limit(name):
    x = torch.rand(1, 32) * 12 - 6
    x[0, ::16] = 6  # no value saturates
    assert relative_error(rounded(RECIPES[name].gradients, x.repeat(4000, 1)).mean(0), x[0]) < 0.005
    assert relative_error(rounded(RECIPES[name].weights, x), x) > 0.05


def test_a_format_of_ones_own():
    e1m2 = Format("e1m2", 4, 3.5, mantissa_bits=2, min_exponent=1)
    assert rounded(Quantizer(e1m2), [[7, 0.4, 0.6, -5.2]]).tolist() == [[7, 0, 1, -5]]


def test_a_changed_recipe_is_named_after_its_changes():
    assert recipe("INT8") is RECIPES["int8"]
    changed = recipe("int4_qat", activations=Quantizer("int8"), group_size=64)
    assert (changed.weights, changed.activations) == (Quantizer("int4", 64), Quantizer("int8"))
    assert changed.name == "int4_qat(activations=int8 per row, group_size=64)"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Quantizer("e4m4"), "format 'e4m4'.*Did you mean e4m3"),
        (lambda: Quantizer("int8", 0), "block or group of 0"),
        (lambda: Quantizer("int8", "rows"), "block or group of 'rows'"),
        (lambda: Quantizer("int8", scaling="absmx"), "Did you mean absmax"),
        (lambda: Quantizer("int8", rounding="up"), "rounding 'up'"),
        (lambda: Recipe("mine"), "quantizes nothing"),
        (lambda: Recipe("mine", weights="int8"), "weights takes None or"),
        (lambda: recipe("int8", weights_for_grad_input="int4"), "weights_for_grad_input takes None or"),
        (lambda: recipe("nvfp"), "Did you mean nvfp4"),
        (lambda: recipe("int8", grad_weights=False), "Did you mean grad_weight"),
        (lambda: recipe("int8", forward="no"), "forward takes True or False"),
        (lambda: recipe("int8", forward=False, grad_input=False, grad_weight=False), "quantizes nothing"),
        (lambda: recipe("ternary", grad_input=False), "no product to switch off"),
        (lambda: recipe("int4_qat", group_size=2.5), "block or group of 2.5"),
        (lambda: recipe("int8", weights=None, group_size=8), "group_size"),
        (lambda: recipe("int8", weights="int4", group_size=8), "weights takes None or"),
    ],
)
def test_bad_definitions_are_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        make()
