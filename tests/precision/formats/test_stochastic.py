import math

import pytest
import torch
from torch import nn

from llm_quant.precision import Adam
from llm_quant.precision.formats.stochastic import PERIOD, noise, store_stochastically
from tests.precision.tools import assert_equal, in_16_bits, on_each_device, relative_error


def stored(exact, dtype, key="key"):
    target = torch.empty_like(exact, dtype=dtype)
    store_stochastically(target, exact.clone(), noise(key, len(exact), exact.device))
    return target


@on_each_device
@in_16_bits
@pytest.mark.parametrize("value", [1.0001, -1.0001, 1.9999, math.pi, -1e-7, 60000.5])
def test_over_all_noise_the_mean_is_the_exact_value(value, dtype, device):
    exact = torch.full((PERIOD,), value, device=device)
    rounded = stored(exact, dtype).cpu()
    below, above = rounded.min(), rounded.max()
    assert above.view(torch.int16) - below.view(torch.int16) == math.copysign(1, value)  # neighbours
    assert abs(rounded.double().mean() - exact[0].item()) <= (above.double() - below.double()) / PERIOD


@on_each_device
@in_16_bits
def test_a_value_that_fits_is_stored_as_it_is(dtype, device):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(device)
    assert_equal(stored(values.float(), dtype), values)  # infinities and NaN too


def test_one_element_meets_uniform_and_independent_noise_over_the_steps():
    draws = torch.stack([noise(f"0/{step}", 2, torch.device("cpu")) for step in range(4000)]) / PERIOD
    assert (draws[:, 0].sort().values - torch.linspace(0, 1, 4000)).abs().max() < 0.03
    series = torch.stack([draws[1:, 0], draws[:-1, 0], draws[1:, 1]])
    assert (series.corrcoef() - torch.eye(3)).abs().max() < 0.06


@pytest.mark.parametrize("length", [0, 1, PERIOD, PERIOD + 1, 2 * PERIOD])
def test_noise_has_any_length(length):
    assert {len(noise(str(key), length, torch.device("cpu"))) for key in range(20)} == {length}


def descend(dtype, steps, lr, device="cpu", **options):
    """Under a constant gradient, Adam moves each weight by `lr` a step."""
    param = nn.Parameter(torch.full((2048,), 1.5, dtype=dtype, device=device))
    optimizer = Adam([param], lr=lr, **options)
    param.grad = torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()
    return param, optimizer.state[param]


@on_each_device
@in_16_bits
@pytest.mark.parametrize(("update", "share"), [("stochastic", 1), ("master", 1), ("nearest", 0)])
def test_updates_of_a_fiftieth_of_the_spacing_add_up_unless_plainly_rounded(update, share, dtype, device):
    lr = torch.finfo(dtype).eps / 50
    param, _ = descend(dtype, 300, lr, device, update=update)
    assert (1.5 - param.double().mean().item()) / (300 * lr) == pytest.approx(share, abs=0.03)


def test_bf16_moments_keep_growing_only_if_rounded_stochastically():
    exact = 1 - 0.999**600
    means = {
        update: descend(torch.bfloat16, 600, 0.0, update=update)[1]["exp_avg_sq"].double().mean().item()
        for update in ("stochastic", "nearest")
    }
    assert means["stochastic"] == pytest.approx(exact, rel=0.005)
    assert means["nearest"] < 0.6 * exact


def test_rounding_follows_the_seed_and_not_the_global_generator():
    before = torch.get_rng_state()
    first, again, other = (descend(torch.bfloat16, 3, 1e-3, seed=seed)[0] for seed in (1, 1, 2))
    assert_equal(first, again)
    assert relative_error(other, first) > 0
    assert_equal(torch.get_rng_state(), before)


def test_tensors_round_alike_only_if_they_have_one_label():
    params = [nn.Parameter(torch.ones(256, dtype=torch.bfloat16)) for _ in range(4)]
    optimizer = Adam(params)
    optimizer.labels = dict.fromkeys(params[:2], "tied")
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert_equal(params[0], params[1])
    assert not params[2].equal(params[3])
