"""Sketches keep distances, and only what rounding does not explain is a fault."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_quant.colossal.self_check.agreement import LOSS, Sketches, differences, find_fault
from tests.precision.tools import on_each_device, relative_error

NAMES = [f"blocks.{index}.dense.{kind}" for index in range(3) for kind in ("weight", "bias")]


def sketched(grads, loss=2.0):
    sketches = Sketches()
    for name, grad in grads.items():
        sketches.add(name, grad)
    sketches.finish(loss)
    return sketches


def drawn(names=NAMES):
    return {name: torch.randn((64, 48) if name.endswith("weight") else 64) for name in names}


def noisy(grads, share):
    return {name: grad + share * torch.randn_like(grad) for name, grad in grads.items()}


def fault_of(plain, fast, noise, loss=2.0, packing=0):
    def compared(other, loss=2.0):
        return differences(sketched(plain), sketched(other, loss), list(plain))

    return find_fault(compared(fast, loss), [compared(noise)], 1e-3, packing)


@on_each_device
@given(
    shape=st.sampled_from([(7,), (1024, 8), (300, 1021), (600, 1024)]),
    error=st.sampled_from(["one value", "one row", "one column", "all alike", "noise"]),
)
@settings(max_examples=20, deadline=None, derandomize=True)
def test_a_sketch_keeps_the_distance_whatever_its_pattern(device, shape, error):
    plain = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    fast = plain + (error == "noise") * plain.flip(0) / 10
    places = {"one value": (-1,) * len(shape), "one row": 0, "one column": (..., 3), "all alike": ...}
    fast[places.get(error, slice(0))] += 1
    found = differences(sketched({"w": plain}), sketched({"w": fast}), ["w"])["w"]
    assert found.distance == pytest.approx(relative_error(fast, plain), rel=0.15)


def test_sketches_of_micro_batches_add_up():
    first, second, both = torch.randn(50, 70), torch.randn(50, 70), Sketches()
    both.add("w", first)
    both.add("w", second)
    assert differences(sketched({"w": first + second}), both, ["w"])["w"].distance < 1e-6


@pytest.mark.parametrize("share", [0, 0.01, 0.7])
def test_a_difference_as_large_as_rounding_is_no_fault(share):
    plain = drawn()
    assert fault_of(plain, noisy(plain, share), noisy(plain, share)) is None


@pytest.mark.parametrize(
    ("factor", "share"), [(1.05, 0.01), (0, 0.7), (-1, 0.7), (math.nan, 0.7), (None, 0.7)]
)
@pytest.mark.parametrize("name", NAMES[2:4])
def test_a_wrong_gradient_is_named(name, factor, share):
    plain = drawn()
    fast = noisy(plain, share)
    if factor is None:
        del fast[name]
    else:
        fast[name] *= factor
    fault = fault_of(plain, fast, noisy(plain, share))
    assert fault.name == name and name in str(fault)


def test_of_the_layers_that_an_error_has_reached_the_last_is_named():
    plain = drawn()
    fast = {name: grad * (1.01 if "2" in name else 1.5) for name, grad in plain.items()}
    assert fault_of(plain, fast, plain).name == "blocks.1.dense.bias"


@pytest.mark.parametrize("error", [0.006, 0.026, 0.1], ids=["int8", "fp8", "int4"])
def test_packing_explains_what_pretrained_models_show_and_no_more(error):
    plain = drawn()
    typical, worst = noisy(plain, 2 * error), noisy(plain, 7 * error)
    assert fault_of(plain, typical | {NAMES[0]: worst[NAMES[0]]}, plain, packing=error) is None
    unrelated, scaled = {NAMES[0]: drawn()[NAMES[0]]}, {NAMES[0]: 0.55 * plain[NAMES[0]]}
    assert fault_of(plain, typical | unrelated, plain, packing=error).name == NAMES[0]
    assert fault_of(plain, noisy(plain, error / 4) | scaled, plain, packing=error).name == NAMES[0]
    assert fault_of(plain, noisy(plain, 10 * error), plain, packing=error)


def test_a_wrong_loss_is_a_fault_that_packing_does_not_excuse():
    plain = drawn()
    assert fault_of(plain, noisy(plain, 0.1), plain, packing=0.1) is None
    assert fault_of(plain, plain, plain, loss=2.1, packing=0.1).name == LOSS


def test_a_gradient_that_is_only_rounding_is_judged_by_its_layer():
    plain, fast = drawn(), drawn()
    plain[NAMES[1]] *= 1e-7
    assert fault_of(plain, plain | {NAMES[1]: fast[NAMES[1]] * 1e-7}, plain) is None


def test_an_expert_may_lose_its_only_token():
    plain = drawn([f"mlp.experts.{index}.up.weight" for index in range(4)])
    plain["mlp.experts.3.up.weight"] /= 10
    fast = {name: grad for name, grad in plain.items() if "3" not in name}
    assert fault_of(plain, fast, noisy(plain, 0.05)) is None
