import math

import pytest
import torch

from llm_quant.precision import Adam, Muon, Quantizer
from llm_quant.precision import triton as our_kernels
from llm_quant.precision.formats.held_scales import Noises, noise_shift
from llm_quant.precision.formats.stochastic import seed_of
from llm_quant.precision.inspection.diagnostics import measuring, summarize
from llm_quant.precision.optim import adam
from llm_quant.precision.optim.stored_weights import Rounding, Rows, add_on_gpu, has_gpu_kernel
from tests.precision.optim.test_stored_weights import INT12, same_codes, stored, train, values_of
from tests.precision.tools import relative_error
from tests.precision.triton.test_adam import hashed_noise

pytestmark = pytest.mark.slow

SHAPE = (64, 72)


def with_hashed_noise(rows, like):
    """The kernel's noise, which goes by a value's place in the weight without its padding."""
    weight, (key, step, _) = rows.weight, rows.rounding
    keys = [seed_of(key, 4) + offset for offset in (0, seed_of(f"scales/{step}") % 2**31)]
    both = torch.stack([hashed_noise(each, weight.numel())[1] for each in keys]).view(2, weight.rows, -1)
    both = torch.nn.functional.pad(both, (0, like[0].numel() - weight.columns)).view(2, *like.shape)
    return Noises(both[0].to(like.device), like.new_full((), noise_shift(step)), both[1].to(like.device))


@pytest.mark.parametrize(
    ("grid", "columns"),
    [("int8", 72), ("q8_0", 72), ("int4", 72), ("q4_0", 64), (Quantizer("int4"), 71), (INT12, 70)],
    ids=str,
)
def test_the_kernel_is_the_plain_rounding_with_hashed_noise(grid, columns, device, monkeypatch):
    monkeypatch.setattr(Rows, "_noises", with_hashed_noise)
    shapes = [(37, columns), (5, columns)]
    ours, plain = ([stored(grid, shape, device=device) for shape in shapes] for _ in range(2))
    change = torch.randn(37 * columns, device=device)
    for step, (rate, decay) in enumerate([(0.0, 0.0), (1e-3, 0.0), (-0.05, 0.0), (1e-3, 0.4)], 1):
        changes = [(change[: each.numel()], Rounding(str(each.rows), step)) for each in ours]
        add_on_gpu(dict(zip(ours, changes, strict=True)), rate, decay, change.new_ones(()))
        for found, wanted, (own, rounding) in zip(ours, plain, changes, strict=True):
            rows = Rows(wanted, slice(0, wanted.numel()), rounding)
            rows.write(rows.read() * (1 - decay) + own * rate)
            assert ((values_of(found) - values_of(wanted)).abs() > 1e-6).float().mean() < 0.01  # rare ties
            assert rate or same_codes(found, wanted)
            wanted.detach().copy_(found.detach())


@pytest.mark.parametrize(
    ("kind", "options", "layout"),
    [
        (Adam, {}, dict(dtype=torch.float16, is_transposed=True)),
        (Adam, dict(eight_bit=True), {}),
        (Muon, {}, dict(dtype=torch.float32)),
    ],
)
def test_an_update_by_the_kernels_is_the_plain_one(kind, options, layout, device, monkeypatch):
    ours, plain = (stored(INT12, SHAPE, device=device, **layout) for _ in range(2))
    settings = dict(lr=0.02, weight_decay=0.5, **options)
    assert has_gpu_kernel(ours)
    moved = train(optimizer := kind([ours], **settings), 2)
    assert optimizer.skips_on_device == (kind is Adam)
    monkeypatch.setattr(our_kernels, "DEVICE_TYPE", "none")
    assert relative_error(moved, train(kind([plain], **settings), 2)) < 0.03


def test_measuring_batching_and_skipping_change_no_bit(device, monkeypatch):
    def make():
        weights = [stored(grid, (16, 72), device=device) for grid in ("int8", "int8", "int4")]
        for weight in weights:
            weight.grad = torch.arange(weight.numel(), device=device).sin().view_as(weight).bfloat16()
        return weights, Adam(weights, lr=0.01)

    (plain, first), (measured, second), (overwritten, third) = make(), make(), make()
    first.step()
    assert plain[0].grad.equal(measured[0].grad)
    third.is_in_backward = True
    third.step()
    monkeypatch.setattr(adam, "_CHANGES_AT_ONCE", 2400)
    second.step(grad_factor=torch.tensor(math.nan, device=device))
    second.forget_step()
    with measuring(torch.nn.Module(), second, dict.fromkeys(measured, "decoder")) as sums:
        second.step()
    assert all(map(same_codes, plain * 2, measured + overwritten))
    assert 0 < abs(summarize(sums)["diagnostics/decoder/updates_lost"]) < 0.1

    for weight in plain:
        weight.grad[3, 40] = math.nan
    first.step()
    assert all(values_of(each).isnan().any(1).nonzero().tolist() == [[3]] for each in plain)


def test_what_the_kernels_do_not_take_is_updated_op_by_op(device):
    cases = [("iq4_nl", {}), ("fp8_dynamic", {}), ("int8", dict(decoupled=False, weight_decay=0.1))]
    for grid, options in cases:
        optimizer = Adam([stored(grid, SHAPE, device=device)], **options)
        assert train(optimizer, 1).any() and not optimizer.skips_on_device
