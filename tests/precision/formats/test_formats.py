import math

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

from llm_quant.precision.formats.format import FORMATS, FP16, power_of_two_below
from tests.precision.tools import assert_equal, on_each_device

ORACLES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "fp16": np.float16,
    "int8": np.int8,
    "int4": ml_dtypes.int4,
    "ternary": ml_dtypes.int2,
}
LEVELS = {
    **{f"int{bits}_full": range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (4, 5, 8)},
    "iq4_nl": gguf.quants.IQ4_NL.kvalues,
}
each_format = pytest.mark.parametrize("form", [*FORMATS.values(), FP16], ids=lambda form: form.name)


def grid(form):
    """The oracle's finite values in order, less the lowest integer, which has no positive twin."""
    if form.name in LEVELS:
        return torch.tensor(LEVELS[form.name], dtype=torch.float32)
    codes = np.arange(2**form.bits, dtype=np.uint16 if form.bits == 16 else np.uint8)
    values = codes.view(ORACLES[form.name]).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    return torch.from_numpy(values[values >= -values[-1]])


def oracle(form, x):
    """We saturate, as training kernels do. The oracle's casts overflow, and truncate to integers."""
    values = grid(form)
    if form.levels:  # a tie goes up, as in ggml's `best_index_int8`
        return values[(x.unsqueeze(1) >= (values[1:] + values[:-1]) / 2).sum(1)]
    x = x.numpy().clip(values[0].item(), values[-1].item())
    x = np.rint(x) if form.is_integer else x
    return torch.from_numpy(x.astype(ORACLES.get(form.name, np.int8)).astype(np.float32))


def with_neighbours(x):
    return torch.cat([x, x.nextafter(torch.tensor(math.inf)), x.nextafter(torch.tensor(-math.inf))])


@on_each_device
@each_format
def test_all_values_and_midpoints_and_their_neighbours_round_as_in_ml_dtypes(form, device):
    values = grid(form)
    assert form.largest == values[-1]
    assert_equal(form.round(values.to(device)), values)
    x = with_neighbours(torch.cat([values, (values[1:] + values[:-1]) / 2]))
    assert_equal(form.round(x.to(device)), oracle(form, x))


@each_format
def test_random_values_of_every_magnitude_round_as_in_ml_dtypes(form):
    any_bits = torch.randint(-(2**31), 2**31, (20_000,), dtype=torch.int32).view(torch.float32)
    in_range = torch.randn(20_000) * form.largest * 2 ** -(torch.rand(20_000) * 5 * form.bits)
    x = torch.cat([any_bits[~any_bits.isnan()], in_range])
    before = x.clone()
    assert_equal(form.round(x), oracle(form, x))
    assert_equal(x, before)


@pytest.mark.full
@each_format
def test_every_bf16_value_and_its_neighbours_round_as_in_ml_dtypes(form):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    x = with_neighbours(x[~x.isnan()])
    assert_equal(form.round(x), oracle(form, x))


@each_format
@pytest.mark.parametrize("noise", [None, torch.tensor(0.0), torch.tensor(0.999)])
def test_large_values_saturate_and_nan_stays(form, noise):
    for end in grid(form)[[0, -1]].tolist():
        x = torch.tensor([end * 1.001, end * 2, math.copysign(3e38, end), end * math.inf, math.nan])
        assert_equal(form.round(x, noise), torch.tensor([end] * 4 + [math.nan]))


@each_format
@pytest.mark.parametrize("noise", [0.0, 0.5, 1 - 2**-24])
def test_stochastic_rounding_never_moves_a_value_of_the_grid(form, noise):
    assert_equal(form.round(grid(form), torch.tensor(noise)), grid(form))


@each_format
def test_stochastic_rounding_picks_a_neighbour_and_is_unbiased(form):
    values, draws = grid(form), 512
    places = torch.randint(len(values) - 1, (256, 1))
    below, above = values[places], values[places + 1]
    x = torch.lerp(below, above, torch.rand(256, 1))
    rounded = form.round(x.repeat(1, draws), (torch.arange(draws) + 0.5) / draws)  # all noise, evenly
    assert ((rounded == below) | (rounded == above)).all()
    assert ((rounded.double().mean(1, keepdim=True) - x).abs() <= (above - below) / draws).all()


def test_the_power_of_two_below_is_exact_where_log2_is_not():
    x = with_neighbours(2.0 ** torch.arange(-125, 128))
    expected = torch.tensor([2.0 ** (math.frexp(value)[1] - 1) for value in x.tolist()])
    assert_equal(power_of_two_below(-x), expected)
