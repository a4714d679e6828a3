"""Matmul kernels whose scales change along the sum: MX and NVFP4 on Blackwell, 1 × 128 blocks on Hopper.

They came with `torch.nn.functional.scaled_mm`, in torch 2.10.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from llm_quant.precision.formats.dtypes import constant_when_compiled
from llm_quant.precision.formats.format import E2M1, E4M3, E5M2
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.tensor import QuantizedTensor, Rounded, pad_matrix

_TRIAL_SCALING = {16: "two_level", 32: "pow2", 128: "absmax"}  # by the size of a block
_TILE_ROWS, _TILE_BLOCKS = 128, 4  # of the scales, which the kernels read a tile at a time


def _fits(quantizer: Quantizer) -> bool:
    size, is_fp8 = quantizer.block_size, quantizer.format in (E4M3, E5M2)
    if size == 16:
        return quantizer.format == E2M1 and quantizer.scale_format == "e4m3"
    if size == 32:
        return (is_fp8 or quantizer.format == E2M1) and quantizer.scale_format == "e8m0"
    return size == 128 and is_fp8


def has_block_kernel(left: Quantizer, right: Quantizer, dtype: torch.dtype, device_type: str) -> bool:
    if device_type != "cuda" or left.block_size != right.block_size or not (_fits(left) and _fits(right)):
        return False
    return _passes_trial(left.format.name, right.format.name, left.block_size, dtype, device_type)


@functools.cache
def _trial(left: str, right: str, size: int, dtype: torch.dtype, device_type: str) -> bool:
    """Support depends on the GPU, on torch's version and on how it was built, so ask the kernel itself.

    Every block has a scale of its own and no side fills its last tile, so a wrong layout shows too.
    """
    if not hasattr(F, "scaled_mm"):
        return False
    generator, operands, exact = torch.Generator().manual_seed(0), [], []
    for name, rows in ((left, 200), (right, 136)):
        drawn = torch.randn(2, rows, 5 * size + 3, generator=generator, dtype=torch.float32, device="cpu")
        quantizer = Quantizer(name, size, _TRIAL_SCALING[size])  # type: ignore[arg-type]
        rounded = quantizer.round((drawn[0] * drawn[1].exp()).to(device_type))
        operands.append(pack_blocks(quantizer, rounded))
        exact.append(rounded.dequantize().double())
    try:
        product = block_scaled_matmul(operands[0], operands[1], dtype)
    except (RuntimeError, ValueError):
        return False
    expected = exact[0] @ exact[1].T
    return bool((product - expected).norm() < 0.01 * expected.norm())


_passes_trial = constant_when_compiled(_trial)


def pack_blocks(quantizer: Quantizer, rounded: Rounded) -> QuantizedTensor:
    """A row that is shorter than one block is filled up."""
    values = F.pad(rounded.values, (0, (quantizer.block_size or 0) - rounded.values.shape[2]))
    return Rounded(values, rounded.scales, rounded.columns, rounded.tensor_scale).pack(quantizer.format)


def block_scaled_matmul(a: QuantizedTensor, b: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """`a @ b.T`, in fp32 or in `dtype`."""
    a_codes, b_codes = (each.codes.reshape(each.blocks_shape[0], -1) for each in (a, b))
    out_dtype = dtype if dtype == torch.bfloat16 else torch.float32  # fp16 lacks the range before scaling
    product = _kernel(a_codes, a.scales[..., 0], b_codes, b.scales[..., 0], a.blocks_shape[2], out_dtype)
    for scale in (a.tensor_scale, b.tensor_scale):
        product = product if scale is None else product.float() * scale
    return product


# An operator of its own, so that the compiler leaves the dtypes and strides that were tried as they are.
@torch.library.custom_op("llm_quant::block_scaled_mm", mutates_args=())
def _kernel(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    size: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    functional: Any = F
    kind = getattr(functional.ScalingType, f"BlockWise1x{size}")
    swizzle = functional.SwizzleType.NO_SWIZZLE if size == 128 else functional.SwizzleType.SWIZZLE_32_4_4
    product = functional.scaled_mm(
        _padded_codes(a, size),
        _padded_codes(b, size).T,
        _laid_out(a_scales, size),
        kind,
        _laid_out(b_scales, size),
        kind,
        swizzle,
        swizzle,
        output_dtype=dtype,
    )
    return product if product.shape == (len(a), len(b)) else product[: len(a), : len(b)].clone().contiguous()


@_kernel.register_fake
def _result_like(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    size: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=dtype)


def _padded_codes(codes: torch.Tensor, size: int) -> torch.Tensor:
    is_fp4 = codes.dtype == torch.uint8  # two to a byte
    padded = pad_matrix(codes.view(torch.uint8), _TILE_ROWS, _TILE_BLOCKS * size // (2 if is_fp4 else 1))
    return padded.view(vars(torch)["float4_e2m1fn_x2"] if is_fp4 else codes.dtype)


def _laid_out(scales: torch.Tensor, size: int) -> torch.Tensor:
    """From fp32 (rows, blocks). In cuBLAS's tiles of 8-bit scales, rows r, r + 32, r + 64, r + 96 adjoin."""
    scales = pad_matrix(scales, _TILE_ROWS, _TILE_BLOCKS)
    if size == 128:
        return scales.T.contiguous().T
    tiles = scales.view(-1, 4, 32, scales.shape[1] // _TILE_BLOCKS, _TILE_BLOCKS).transpose(1, 3).flatten()
    if size == 16:
        return tiles.to(torch.float8_e4m3fn)
    return (tiles.view(torch.int32) >> 23).to(torch.uint8).view(vars(torch)["float8_e8m0fnu"])
