"""`SAVED_ACTIVATIONS`: a tensor as the backward pass keeps it, and as it gets it back.

Its innermost dimension in memory makes the rows of a matrix, along which the quantizer's blocks run.
"""

import contextlib
import functools
from typing import Any

import torch

from llm_quant.errors import InputError, did_you_mean
from llm_quant.precision.formats.format import E4M3, INT4, INT8, TERNARY
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.tensor import QuantizedTensor

# Stored runs hold these by name, so a changed one needs a new name.
BUILT_IN = {"int8": Quantizer(INT8, 64), "fp8": Quantizer(E4M3, 64), "int4": Quantizer(INT4, 32)}
# Which of a ReLU's outputs are positive. The small ones round to 0, and would lose their gradient.
SIGNS = Quantizer(TERNARY, "row")
IS_PACKING = False  # while it is, our layers keep only their inputs as they got them
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NARROWEST = 8  # what is narrower is a statistic, such as a norm's mean, and must stay exact
_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 23}  # values in fp32 at a time


def parse_saved_activations(key: str, value: Any) -> Quantizer | None:
    if value is None:
        return None
    if isinstance(value, Quantizer):
        if value.history:
            raise InputError(f"{key} has no layer to keep a history in. Give a Quantizer without one.")
        return value
    if not isinstance(value, str) or value not in BUILT_IN:
        hint = did_you_mean(str(value), BUILT_IN)
        raise InputError(f'{key} = {value!r}: use "int8", "fp8", "int4", a Quantizer or None.{hint}')
    return BUILT_IN[value]


def name_of(quantizer: Quantizer) -> str:
    return next((name for name, each in BUILT_IN.items() if each == quantizer), str(quantizer))


@functools.cache
def bytes_per_value(quantizer: Quantizer, columns: int) -> float:
    return quantizer.quantize(torch.empty(8, columns, device="meta")).nbytes / (8 * columns)


def is_worth_packing(tensor: torch.Tensor) -> bool:
    if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or tensor.dim() < 2:
        return False
    is_repeated = any(
        size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.shape[-1] >= _NARROWEST and tensor.numel() > 0 and not is_repeated


def memory_order(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """The permutation that puts its dimensions as they lie in memory, and the one that undoes that."""
    order = sorted(range(tensor.dim()), key=lambda dim: (tensor.shape[dim] > 1, -tensor.stride()[dim]))
    return order, [order.index(dim) for dim in range(tensor.dim())]


def without_drawing(quantizer: Quantizer, device: torch.device) -> contextlib.AbstractContextManager:
    """Stochastic rounding must not move the stream that the forward pass's dropout draws from."""
    devices = [device] if device.type == "cuda" else []
    return torch.random.fork_rng(devices, enabled=quantizer.rounding == "stochastic")


def pack(quantizer: Quantizer, tensor: torch.Tensor) -> list[QuantizedTensor]:
    """A few rows at a time, so that no fp32 copy of the whole ever exists."""
    matrix = tensor.reshape(-1, tensor.shape[-1])
    spans_rows = quantizer.block == "tensor" or isinstance(quantizer.block, tuple)
    is_whole = spans_rows or quantizer.scale_format == "e4m3" or callable(quantizer.scaling)
    rows = len(matrix) if is_whole else max(1, _CHUNK[matrix.device.type] // matrix.shape[1])
    with without_drawing(quantizer, matrix.device):
        return [quantizer.quantize(part) for part in matrix.split(rows)]


def unpack(parts: list[QuantizedTensor], dtype: torch.dtype) -> torch.Tensor:
    rows = [part.blocks_shape[0] for part in parts]
    matrix = parts[0].codes.new_empty(sum(rows), parts[0].columns, dtype=dtype)
    for target, part in zip(matrix.split(rows), parts, strict=True):
        target.copy_(part.dequantize())
    return matrix
