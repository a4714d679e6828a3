"""Each test runs in Triton's interpreter on a CPU, and under `make test-gpu` on a GPU."""

import ctypes

import numpy as np
import pytest
import torch
from packaging.version import Version

from llm_quant.precision import triton as our_kernels

triton = pytest.importorskip("triton")
interpreter = pytest.importorskip("triton.runtime.interpreter")
_TORCH_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
}


def convert_as_a_gpu_does(values, source, target, rounding):
    """The interpreter's own conversion cuts bits off, and mishandles subnormals."""
    raw = torch.from_numpy(np.ascontiguousarray(values).reshape(-1).view(np.uint8).copy())
    converted = raw.view(_TORCH_DTYPES[source.name]).to(_TORCH_DTYPES[target.name])
    return converted.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(values.shape)


def memory_at(addresses, dtype):
    """An array over the memory that they span, and their places in it."""
    first, size = int(addresses.min()), np.dtype(dtype).itemsize
    span = (ctypes.c_char * (int(addresses.max()) - first + size)).from_address(first)
    return np.frombuffer(span, dtype), (addresses - first) // size


def load(addresses, mask, other, dtype):
    values, mask = (
        np.broadcast_to(other, addresses.shape).astype(dtype),
        np.broadcast_to(mask != 0, addresses.shape),
    )
    if mask.any():
        memory, places = memory_at(addresses[mask], dtype)
        values[mask] = memory[places]
    return values


def store(addresses, values, mask):
    mask = np.broadcast_to(mask != 0, addresses.shape)
    if mask.any():
        memory, places = memory_at(addresses[mask], values.dtype)
        memory[places] = np.broadcast_to(values, addresses.shape)[mask]


@pytest.fixture
def interpreted(monkeypatch):
    """TRITON_INTERPRET would have to be set before anything imports Triton."""
    from triton.runtime.jit import JITFunction

    def interpreting(kernel):
        return interpreter.InterpretedFunction(kernel.fn)

    monkeypatch.setattr(JITFunction, "__getitem__", lambda kernel, grid: interpreting(kernel)[grid], False)
    monkeypatch.setattr(
        JITFunction, "__call__", lambda kernel, *args, **kw: interpreting(kernel)(*args, **kw)
    )
    monkeypatch.setattr(interpreter, "_convert_float", convert_as_a_gpu_does)
    if Version(triton.__version__) < Version("3.2"):  # its loads and stores move nothing under NumPy 2
        monkeypatch.setattr(interpreter._interpreter, "load", load)
        monkeypatch.setattr(interpreter._interpreter, "store", store)
    patch_tensors = interpreter._patch_lang_tensor

    def patch_for_numpy_2(tensor, *rest):
        patch_tensors(tensor, *rest)
        tensor.__index__ = lambda scalar: int(scalar.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_for_numpy_2)
    monkeypatch.setattr(our_kernels, "DEVICE_TYPE", "cpu")
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, caplog):
    if request.param == "cpu":
        request.getfixturevalue("interpreted")
    yield request.param
    assert not [each.message for each in caplog.get_records("call") if "is not used" in each.message]
