"""Devices to run on, a way to pretend a CPU has other instructions, and errors to state."""

import pytest
import torch

from llm_quant.precision import RECIPES
from llm_quant.precision.formats import dtypes

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
in_16_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
native_and_emulated = pytest.mark.parametrize("native", [True, False], ids=["native", "emulated"])
SERVING = [name for name, each in RECIPES.items() if each.server]
_HAS_INT8 = dtypes.is_native(torch.int8, "cpu")


def for_any_model(name):
    """A recipe as a setting. A server's would refuse a model that is narrower than its blocks."""
    return dict(type=name, server=None) if name in SERVING else name


def set_native(monkeypatch, *native):
    """The device has instructions for these dtypes and no others. PyTorch has a slow kernel for each."""
    if torch.int8 in native and not _HAS_INT8:
        # oneDNN would give wrong sums on this CPU. Without it, torch._int_mm is a plain loop.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(dtypes, "_has_instructions", lambda dtype, device_type: dtype in native)


def record_calls(monkeypatch, owner, name):
    """The list gets the positional arguments of each call."""
    calls, real = [], getattr(owner, name)

    def recording(*args, **kwargs):
        calls.append(args)
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, recording)
    return calls


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters()}
