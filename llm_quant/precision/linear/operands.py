"""An operand on its way into a matmul: as a low-bit kernel takes it, or as emulation does.

Emulation multiplies the rounded values in a wider dtype. It does as the hardware would: scales that change
along the sum go into the operand, and those of a whole row or tensor are applied to the result. The operand
is then often exact in bf16, whose matmuls are many times faster than fp32's.
"""

import math
from typing import NamedTuple

import torch

from llm_quant.precision.formats.dtypes import is_native
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.tensor import QuantizedTensor, Rounded

_BF16_DIGITS = 8
_ADDED_DIGITS = {"e8m0": 0, "e4m3": 4, "fp32": 24}  # by multiplying with a scale of that format


class Emulated(NamedTuple):
    matrix: torch.Tensor
    scales: torch.Tensor | None  # for the result: (rows, 1) or (1, 1)


Operand = Emulated | QuantizedTensor


def is_exact_in_bf16(quantizer: Quantizer | None) -> bool:
    if quantizer is None:
        return True
    number_format = quantizer.format
    mantissa = number_format.mantissa_bits
    digits = math.floor(math.log2(number_format.largest)) + 1 if mantissa is None else mantissa + 1
    return digits + (_ADDED_DIGITS[quantizer.scale_format] if quantizer.block_size else 0) <= _BF16_DIGITS


def emulation_dtype(
    left: Quantizer | None, right: Quantizer | None, dtype: torch.dtype, device_type: str
) -> torch.dtype:
    """A bf16 matmul rounds its result to bf16, so it serves only a layer of that `dtype`."""
    if left is None and right is None:
        return dtype if is_native(dtype, device_type) else torch.float32
    is_exact = dtype == torch.bfloat16 and is_exact_in_bf16(left) and is_exact_in_bf16(right)
    return dtype if is_exact and is_native(dtype, device_type) else torch.float32


def for_emulation(quantizer: Quantizer, rounded: Rounded, dtype: torch.dtype) -> Emulated:
    if quantizer.block_size is None:
        return Emulated(rounded.values[:, 0].to(dtype), rounded.whole_scales()[:, 0])
    matrix = (rounded.values * rounded.scales).flatten(1)[:, : rounded.columns].to(dtype)
    return Emulated(matrix, None if rounded.tensor_scale is None else rounded.tensor_scale.view(1, 1))


def emulated_matmul(left: Emulated, right: Emulated, dtype: torch.dtype) -> torch.Tensor:
    """`left @ right.T`, multiplied in `dtype`. It comes in that or in fp32."""
    product = left.matrix.to(dtype) @ right.matrix.to(dtype).T
    if left.scales is not None:
        product = product.float().mul_(left.scales)
    return product if right.scales is None else product.float().mul_(right.scales.T)
