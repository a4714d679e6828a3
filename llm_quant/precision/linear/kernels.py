"""Low-bit matmul kernels, and the conditions under which a device has them."""

import functools

import torch

from llm_quant.precision.formats.dtypes import constant_when_compiled, is_native
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.tensor import QuantizedTensor, Rounded, pad_matrix
from llm_quant.precision.linear.block_kernels import block_scaled_matmul, has_block_kernel, pack_blocks

LONGEST_INT32_SUM = 2**17  # of products up to 127 * 127
# The row-wise fp8 kernel reads scales a whole tile at a time, even beyond their end.
_ROWWISE_TILE = 256


@constant_when_compiled
def _has_kernel(left: torch.dtype, right: torch.dtype, device_type: str) -> bool:
    if torch.int8 in (left, right):
        return left == right and is_native(torch.int8, device_type)
    return device_type == "cuda" and _scaled_mm_works(left, right, False)


@constant_when_compiled
def _has_rowwise_kernel(left: torch.dtype, right: torch.dtype) -> bool:
    # torch 2.5 has it for Hopper only, and would launch it on an older GPU all the same.
    return torch.cuda.get_device_capability() >= (9, 0) and _scaled_mm_works(left, right, True)


def has_kernel(
    left: Quantizer | None, right: Quantizer | None, device_type: str, dtype: torch.dtype = torch.bfloat16
) -> bool:
    """Whether the device multiplies these two operands as they are stored, for a layer of this dtype."""
    if left is None or right is None:
        return False
    if left.block_size is not None or right.block_size is not None:
        return has_block_kernel(left, right, dtype, device_type)
    if left.format.dtype is None or right.format.dtype is None:
        return False
    return _has_kernel(left.format.dtype, right.format.dtype, device_type)


def for_kernel(quantizer: Quantizer, rounded: Rounded, is_transposed: bool) -> QuantizedTensor:
    if quantizer.block_size is not None:
        return pack_blocks(quantizer, rounded)
    rounded = Rounded(rounded.values, rounded.whole_scales(), rounded.columns, None)
    if rounded.values.device.type != "cuda":
        return rounded.pack(quantizer.format, column_major=is_transposed)
    # A GPU's kernels take rows only, so a weight is turned here, once for all chunks.
    packed = rounded.pack(quantizer.format)
    return QuantizedTensor(packed.codes.contiguous(), *packed[1:])  # `_replace` does not compile


@functools.cache
def _scaled_mm_works(left: torch.dtype, right: torch.dtype, rowwise: bool) -> bool:
    """Support depends on the GPU, on torch's version and on how it was built, so ask the kernel itself."""
    ones = torch.ones(_ROWWISE_TILE, _ROWWISE_TILE, dtype=torch.float32, device="cuda")
    scales = ones[0].unsqueeze(1) if rowwise else ones[:1, :1]
    try:
        product = torch._scaled_mm(
            ones.to(left), ones.to(right).T, scales, scales.view(1, -1), out_dtype=torch.bfloat16
        )
    except (RuntimeError, ValueError):  # newer versions refuse with the second
        return False
    return bool((product == len(ones)).all())


def low_bit_matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    dtype: torch.dtype,
    is_blocked: bool = False,
    is_forward: bool = False,
) -> torch.Tensor:
    """`a @ b.T`, in fp32 or in `dtype`, for operands that have a kernel."""
    if is_blocked:
        return block_scaled_matmul(a, b, dtype)
    operands = (a.codes, a.scales[:, 0], b.codes, b.scales[:, 0])
    return int8_matmul(*operands) if a.codes.dtype == torch.int8 else fp8_matmul(*operands, dtype, is_forward)


def int8_matmul(
    a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor
) -> torch.Tensor:
    """`(a * a_scales) @ (b * b_scales).T` in fp32, from int8 matrices of any shape."""
    total = _int_mm(a[:, :LONGEST_INT32_SUM], b[:, :LONGEST_INT32_SUM]).float()
    for start in range(LONGEST_INT32_SUM, a.shape[1], LONGEST_INT32_SUM):
        part = slice(start, start + LONGEST_INT32_SUM)
        total += _int_mm(a[:, part], b[:, part])
    return total.mul_(a_scales).mul_(b_scales.T)


def _int_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    device_type = a.device.type  # torch.compile cannot trace `is_cuda` in a backward pass
    if not is_native(torch.int8, device_type):  # the kernel would be missing, slow or wrong
        return (a.double() @ b.double().T).int()
    if device_type == "cuda":
        # cuBLAS wants over 16 rows, the other sizes in multiples of 8, and rows times columns.
        # Its fast kernels load 16 bytes at a time.
        return torch._int_mm(pad_matrix(a, 32, 16), pad_matrix(b, 16, 16).T)[: len(a), : len(b)]
    return torch._int_mm(_unambiguous(a), _unambiguous(b.T))


def _unambiguous(matrix: torch.Tensor) -> torch.Tensor:
    """oneDNN reads the layout off the strides, which say nothing reliable for a size of 1."""
    return matrix.clone(memory_format=torch.contiguous_format) if 1 in matrix.shape else matrix


def fp8_matmul(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    dtype: torch.dtype,
    is_forward: bool = False,
) -> torch.Tensor:
    """`(a * a_scales) @ (b * b_scales).T` from fp8 matrices of any shape.

    As in Transformer Engine and torchao, the forward product takes the GPU's fast accumulation.
    """
    rows, columns = len(a), len(b)
    if a_scales.numel() == b_scales.numel() == 1:
        multiples = 16, 16  # the scales stay as they are: Inductor would launch a copy for each view of one
    elif dtype == torch.bfloat16 and _has_rowwise_kernel(a.dtype, b.dtype):  # which has no other output
        multiples = _ROWWISE_TILE, 128  # Inductor would leave gaps between rows of any other length
        a_scales = pad_matrix(a_scales.expand(rows, 1), _ROWWISE_TILE, 1)
        b_scales = pad_matrix(b_scales.expand(columns, 1), _ROWWISE_TILE, 1).view(1, -1)
    else:
        one = a_scales.new_ones(())
        return fp8_matmul(a, one, b, one, torch.float32, is_forward) * a_scales * b_scales.T
    a, b = _pad_codes(a, *multiples), _pad_codes(b, *multiples)
    product = torch._scaled_mm(a, b.T, a_scales, b_scales, out_dtype=dtype, use_fast_accum=is_forward)
    if product.shape == (rows, columns):
        return product
    # NCCL refuses a tensor with gaps, and autograd forbids in-place work on a Function's view.
    return product[:rows, :columns].clone(memory_format=torch.contiguous_format)


def _pad_codes(codes: torch.Tensor, row_multiple: int, column_multiple: int) -> torch.Tensor:
    if codes.shape[0] % row_multiple == 0 and codes.shape[1] % column_multiple == 0:
        return codes.contiguous()  # Inductor would copy it, to view it as bytes
    return pad_matrix(codes.view(torch.uint8), row_multiple, column_multiple).view(codes.dtype)
