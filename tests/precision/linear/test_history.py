"""Delayed scaling, against its definition."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from llm_quant.errors import InputError
from llm_quant.precision import Hadamard, Quantizer, Recipe, apply_quantization, recipe
from llm_quant.precision.linear.history import AmaxHistory
from tests.precision.linear.test_matmuls import errors, operands
from tests.precision.recipes.test_published import through
from tests.precision.tools import on_each_device


def delayed(weight, length=1024):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    apply_quantization(layer, recipe("fp8_delayed", history=length))
    return layer


def in_fp8(matrix, amax, dtype):
    largest = torch.finfo(dtype).max
    factor = torch.tensor(largest) / amax
    return (matrix.cpu() * factor).clamp(-largest, largest).to(dtype).double() / factor


@on_each_device
@pytest.mark.parametrize("shape", [(70, 90, 50), (3, 1, 5)], ids=str)
def test_each_product_is_scaled_by_the_largest_amax_of_the_last_steps(shape, device):
    layer, earlier = delayed(operands(*shape, device=device)[1], length=3), []
    for size in (1, 8, 0.1, 0.1, 0.1, 0.1, 2):  # the 8 saturates, holds for three steps, and is forgotten
        x, weight, grad = given = [each * size for each in operands(*shape, device=device)]
        layer.weight.data = weight
        amaxes = torch.stack([each.abs().max() for each in given]).cpu()
        known = torch.stack(earlier[-3:] or [amaxes]).amax(0)
        a, w, g = map(in_fp8, given, known, (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2))
        tolerance = 1e-5 if device == "cpu" else 5e-3
        assert max(errors(through(layer, x, grad), (a @ w.T, g @ w, g.T @ a))) < tolerance
        earlier.append(amaxes)


@pytest.mark.parametrize("bad", [0, math.inf, math.nan])
def test_a_zero_or_non_finite_amax_keeps_the_scale(bad):
    x, weight, grad = operands()
    layer = delayed(weight, length=1)
    through(layer, x, grad)
    _, grad_x, _ = through(layer, 2 * x, grad * bad)
    expected = [each.abs().max().item() for each in (weight, 2 * x, grad)]
    assert layer.quant_state.history.in_use.tolist() == expected
    assert grad_x.isfinite().all() == (bad == 0)  # saturating would hide an overflow from the loss scale


def test_validation_and_recomputation_leave_no_trace():
    x, weight, grad = operands()
    plain, other = delayed(weight), delayed(weight)
    for size in (1, 3, 2):
        through(plain, size * x, grad)
        other(100 * x)
        checkpoint(other, (size * x).requires_grad_(), use_reentrant=False).backward(grad)
    assert other.quant_state.history.to_json() == plain.quant_state.history.to_json()
    assert len(plain.quant_state.history.to_json()["past"][0]) == 3


def test_an_embeddings_table_has_a_history_too():
    table, ids = nn.Embedding(4, 8), torch.arange(4)
    apply_quantization(table, dict(embed="fp8_delayed"))
    table(ids).sum().backward()
    largest = table.weight.abs().max().item()
    table.weight.data *= 10
    assert table(ids).abs().max().item() == pytest.approx(largest)


def test_a_history_survives_json():
    history, loaded = AmaxHistory(4, torch.device("cpu")), AmaxHistory(4, torch.device("cpu"))
    loaded.load(history.to_json())
    for seen in torch.rand(6, 3):
        history.advance(seen)
    loaded.load(history.to_json())
    assert loaded.past.equal(history.past) and loaded.in_use.equal(history.in_use)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Quantizer("e4m3", 32, history=4), 'needs block="tensor"'),
        (lambda: Quantizer("e4m3", "tensor", history=-1), "number of steps"),
        (lambda: Quantizer("e4m3", (16, 0)), "a tile"),
        (lambda: Hadamard(24), "power of two"),
        (lambda: Hadamard(4, "+-+"), "4 of"),
        (lambda: recipe("fp8_delayed", rotation=Hadamard(16)), "no rotation"),
        (lambda: recipe("fp8_delayed", weights=Quantizer("e4m3", "tensor", history=2)), "several lengths"),
        (lambda: recipe("quartet", rounding="stochastic"), "cannot be stochastic"),
        (lambda: recipe("quartet", rotation=Hadamard(32, "random")), "cannot be random"),
        (lambda: recipe("nvfp4", rotation=16), "Hadamard"),
        (lambda: Recipe("mine", Quantizer("int4"), mask_clipped=True), "no mask_clipped"),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(make, said):
    with pytest.raises(InputError, match=said):
        make()
