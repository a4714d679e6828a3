"""The back end for every matmul that has no low-bit kernel, including those with no quantized operand.

Emulation multiplies the rounded values in a wider dtype. It does as the hardware would: scales that change
along the sum go into the operand, and those of a whole row or tensor are applied to the result. The operand
is then often exact in bf16, whose matmuls are many times faster than fp32's.
"""

import math
from typing import Any

import torch

from llm_quant.precision.formats.dtypes import dtype_name, is_native
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.tensor import QuantizedTensor, Rounded
from llm_quant.precision.linear.backends.backend import Backend, Operand

_BF16_DIGITS = 8
# By multiplying with a scale of that format.
_ADDED_DIGITS = {"e8m0": 0, "e4m3": 4, "bf16": 8, "fp16": 11, "fp32": 24}


def is_exact_in_bf16(quantizer: Quantizer | None) -> bool:
    if quantizer is None:
        return True
    number_format = quantizer.format
    mantissa = number_format.mantissa_bits
    digits = math.floor(math.log2(number_format.largest)) + 1 if mantissa is None else mantissa + 1
    return digits + (_ADDED_DIGITS[quantizer.scale_format] if quantizer.block_size else 0) <= _BF16_DIGITS


class Emulated(Backend):
    """An operand's quantizer may be None here. Its scales are for the result: (rows, 1), (1, 1) or None."""

    def __init__(self, product: str, left: Any, right: Any, dtype: torch.dtype, device_type: str) -> None:
        super().__init__(product, left, right, dtype, device_type)
        # A bf16 matmul rounds its result to bf16, so it serves only a layer of that dtype.
        is_exact = dtype == torch.bfloat16 and is_exact_in_bf16(left) and is_exact_in_bf16(right)
        fits = (self.is_plain or is_exact) and is_native(dtype, device_type)
        self.compute_dtype = dtype if fits else torch.float32
        self.is_native = self.is_plain and self.compute_dtype == dtype

    def operand(self, quantizer: Quantizer, rounded: Rounded, is_transposed: bool) -> Operand:
        if quantizer.block_size is None:
            return Operand(rounded.values[:, 0].to(self.compute_dtype), rounded.whole_scales()[:, 0])
        values = (rounded.values * rounded.scales).flatten(1)[:, : rounded.columns].to(self.compute_dtype)
        return Operand(values, None if rounded.tensor_scale is None else rounded.tensor_scale.view(1, 1))

    def multiply(self, left: Operand, right: Operand) -> torch.Tensor:
        product = left.values.to(self.compute_dtype) @ right.values.to(self.compute_dtype).T
        if left.scales is not None:
            product = product.float().mul_(left.scales)
        return product if right.scales is None else product.float().mul_(right.scales.T)

    def multiply_add(self, left: Operand, right: Operand, bias: torch.Tensor | None) -> torch.Tensor:
        if bias is None or bias.dim() == 1 or not self.is_plain:
            return super().multiply_add(left, right, bias)
        # A column centres the head's logits, so it must be added before they are rounded.
        return torch.addmm(bias.to(self.compute_dtype), left.values, right.values.T)

    @property
    def precision(self) -> str:
        return dtype_name(self.compute_dtype)

    @property
    def shared_bytes(self) -> float:
        return 2 if is_exact_in_bf16(self.right) else 4

    def share(self, right: Operand) -> Operand:
        return Operand(right.values.bfloat16(), right.scales) if is_exact_in_bf16(self.right) else right

    def save(self, right: Rounded) -> tuple[Any, ...]:
        packed = right.pack(self.right.format)
        # In an empty tensor, since torch 2.5 cannot hand sizes that vary to a compiled backward pass.
        sizes = right.values.new_empty(*packed.blocks_shape, packed.columns, 0)
        return packed.codes, packed.scales, packed.tensor_scale, sizes

    def restore(self, *saved: Any) -> Operand:
        (codes, scales, tensor_scale), shape = saved[:3], saved[3].shape
        packed = QuantizedTensor(codes, scales, self.right.format, shape[:3], shape[3], tensor_scale)
        return self.operand(self.right, packed.unpack(), True)
