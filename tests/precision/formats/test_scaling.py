"""What every scaling rule must do, be it built in or a user's."""

import math

import pytest
import torch

from llm_quant.precision import Quantizer
from llm_quant.precision.formats.scaling import SCALINGS
from tests.precision.tools import assert_equal


def median(blocks, number_format):
    """It sees no overflow, and gives 0 for a block of zeros."""
    return blocks.values.abs().nanmedian(2, keepdim=True).values


each_rule = pytest.mark.parametrize("rule", [*SCALINGS, median])


@each_rule
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_rule_hides_no_overflow(rule, bad):
    x = torch.randn(3, 40)
    x[1, 5] = bad
    assert not Quantizer("e2m1", 8, rule).quantize(x).dequantize()[1, 5].isfinite()


@each_rule
def test_a_rule_keeps_zeros(rule):
    x = torch.zeros(2, 20)
    assert_equal(Quantizer("e2m1", 8, rule).round(x).dequantize(), x)


def test_a_users_rule_sets_the_scale():
    quantizer = Quantizer("int4", 3, median)
    rounded = quantizer.round(torch.tensor([[0.9, -2, 50, 3, 4, 11]]))
    assert rounded.dequantize().tolist() == [[0, -2, 14, 4, 4, 12]]
    assert str(quantizer) == "int4 per 3 median"
