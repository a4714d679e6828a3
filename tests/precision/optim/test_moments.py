"""Adam's moments in 8 and 4 bits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_quant.precision import Adam
from llm_quant.precision.optim import moments, one_pass
from tests.precision.tools import on_each_device, relative_error

each_width = pytest.mark.parametrize("bits", [8, 4])


def through_packing(mean, square, bits, key="0"):
    state = moments.zero_state(mean, moments.PACKINGS[bits])
    moments.write(moments.part_of(state, 0, len(mean)), mean, square, key)
    return moments.read(moments.part_of(state, 0, len(mean)), len(mean))


def uneven(size, device="cpu"):
    """The gradients of neighbours differ in size by a factor of 30 and more."""
    generator = torch.Generator().manual_seed(0)
    root = (torch.rand(size, generator=generator) * 3.5).exp() * 1e-4
    return (0.2 * root * torch.randn(size, generator=generator)).to(device), root.square().to(device)


@on_each_device
@each_width
def test_rounding_is_unbiased(bits, device):
    exact = uneven(300, device)
    draws = [through_packing(*exact, bits, key=str(index)) for index in range(400)]
    mean, square = (torch.stack(each).mean(0) for each in zip(*draws, strict=True))
    assert (square / exact[1]).mean().item() == pytest.approx(1, abs=0.003)
    assert ((mean - exact[0]) / exact[1].sqrt()).abs().max() < 0.01


@pytest.mark.parametrize(("bits", "error"), [(8, 0.02), (4, 0.25)])
def test_a_value_with_small_gradients_is_updated_as_exactly_as_its_large_neighbour(bits, error):
    mean, square = uneven(5000)
    packed_mean, packed_square = through_packing(mean, square, bits)
    for part in (square < square.median(), square >= square.median()):
        assert (
            relative_error((packed_mean / packed_square.sqrt())[part], (mean / square.sqrt())[part]) < error
        )


@each_width
@given(exponents=st.lists(st.integers(-14, 10), min_size=1, max_size=300), zeros=st.integers(0, 300))
def test_no_update_blows_up_beside_zeros_and_outliers(bits, exponents, zeros):
    root = torch.cat([10.0 ** torch.tensor(exponents), torch.zeros(zeros)])
    mean, square = through_packing(root, root.square(), bits)
    assert (mean.abs() <= 1.5 * square.sqrt() + 1e-20).all() and not mean[len(exponents) :].any()


@each_width
def test_the_square_follows_its_gradient_in_steps_far_below_one_level(bits):
    weight = torch.zeros(4096)
    optimizer = Adam([weight], lr=0, betas=(0.9, 0.99), eight_bit=bits == 8, four_bit=bits == 4)
    for small in [1.0] * 50 + [0.25] * 300:
        weight.grad = torch.tensor([1, small]).repeat(2048)
        optimizer.step()
    square = moments.expand(optimizer.state[weight])["exp_avg_sq"].view(-1, 2).mean(0)
    expected = 0.25**2 * (1 - 0.99**300) + (1 - 0.99**50) * 0.99**300
    assert square.tolist() == pytest.approx([1 - 0.99**350, expected], rel=0.04)


@each_width
def test_rare_tokens_learn_as_under_adam_and_unseen_ones_stay(bits):
    """At this width, eight and more rows share a block."""

    def moved(**packing):
        table, generator = torch.zeros(512, 16), torch.Generator().manual_seed(0)
        optimizer = Adam([table], lr=0.01, **packing)
        for step in range(60):
            table.grad = torch.zeros_like(table)
            table.grad[::4] = 10 * torch.randn(128, 16, generator=generator)
            table.grad[1::4] = float(step % 10 == 0)
            optimizer.step()
        return table

    packed, exact = moved(eight_bit=bits == 8, four_bit=bits == 4), moved()
    assert packed[1::4].mean().item() == pytest.approx(exact[1::4].mean().item(), rel=0.2)
    assert packed[1::4].abs().max() < 2.5 * exact[1::4].abs().max() and not packed[2::4].any()


@pytest.mark.slow
@pytest.mark.each_torch
@each_width
def test_the_compiled_update_is_as_near_to_exact_adam_as_the_plain_one(bits, monkeypatch):
    monkeypatch.setattr(one_pass, "_PACKED_CHUNK", 4096)
    start, gradients = torch.randn(40, 256).bfloat16() / 50, torch.randn(6, 40, 256).bfloat16()

    def change(dtype, **options):
        weight = start.to(dtype, copy=True)
        optimizer = Adam([weight], lr=0.01, weight_decay=0.1, **options)
        for weight.grad in gradients.to(dtype):
            optimizer.step(grad_factor=0.5)
        return weight.float() - start

    exact, packing = change(torch.float32), dict(eight_bit=bits == 8, four_bit=bits == 4)
    plain, compiled = (change(torch.bfloat16, compiled=each, **packing) for each in (False, True))
    assert not compiled.equal(plain)  # its noise is another
    assert relative_error(compiled, exact) == pytest.approx(relative_error(plain, exact), rel=0.1)


@pytest.mark.parametrize(("bits", "least", "most"), [(8, 0.99, 1.01), (4, 1.2, 1.3)])
def test_how_much_larger_rounding_makes_the_updates(bits, least, most):
    """docs/memory.md gives these figures."""

    def size(**packing):
        weight, generator = torch.zeros(8192), torch.Generator().manual_seed(0)
        optimizer = Adam([weight], lr=1, betas=(0.9, 0.95), **packing)
        for _ in range(150):
            weight.zero_().grad = torch.randn(8192, generator=generator) + 0.1
            optimizer.step()
        return weight.norm()

    assert least < size(eight_bit=bits == 8, four_bit=bits == 4) / size() < most


def test_four_bit_codes_are_laid_out_as_the_format_has_them():
    grid = torch.randint(-7, 8, (2, 3, 128), dtype=torch.int8)
    packed = moments.part_of(moments.zero_state(torch.zeros(384), moments.PACKINGS[4]), 0, 384)
    moments.store(packed, [*grid, *packed[2:]])
    assert packed.mean_codes.flatten().equal(packed.packing.format.encode(grid[0].float()))
    assert torch.stack(moments.as_bytes(packed)[:2]).equal(grid)


def test_the_first_releases_state_is_read_as_bitsandbytes_wrote_it():
    functional = pytest.importorskip("bitsandbytes.functional")
    for is_signed in (True, False):
        expected = functional.create_dynamic_map(signed=is_signed)
        torch.testing.assert_close(moments.released_code_book(is_signed), expected, rtol=1e-6, atol=0)
    theirs, ours = torch.zeros(5000, requires_grad=True), torch.zeros(5000)
    theirs.grad = torch.linspace(0.5, 1, 5000) * torch.tensor([1, -1]).repeat(2500)
    (reference := pytest.importorskip("bitsandbytes.optim").AdamW8bit([theirs])).step()
    names = dict(exp_avg="state1", exp_avg_sq="state2", exp_avg_absmax="absmax1", exp_avg_sq_absmax="absmax2")
    optimizer = Adam([ours], eight_bit=True)
    optimizer.import_state(
        ours, {"step": 1, **{name: reference.state[theirs][names[name]] for name in names}}
    )
    state = moments.expand(optimizer.state[ours])
    assert state["step"] == 1 and relative_error(state["exp_avg"], 0.1 * theirs.grad) < 0.02
    assert relative_error(state["exp_avg_sq"], 0.001 * theirs.grad.square()) < 0.03
