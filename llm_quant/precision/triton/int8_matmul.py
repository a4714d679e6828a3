"""An int8 matmul that scales its sums while they are in registers, and so never writes them in 32 bits."""

import torch
import triton
import triton.language as tl

_SIDE = 128  # of a tile of the result
_DEPTH = 64
_GROUP = 8  # rows of tiles that run side by side, so that they share their operands in the cache


def multiply(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Set `out = (a * a_scales) @ (b * b_scales).T + bias`, all contiguous. Rows may share one scale."""
    _kernel[(triton.cdiv(len(a), _SIDE) * triton.cdiv(len(b), _SIDE),)](
        a,
        a_scales,
        b,
        b_scales,
        out if bias is None else bias,
        out,
        *out.shape,
        a.shape[1],
        A_STEP=int(len(a_scales) > 1),
        B_STEP=int(len(b_scales) > 1),
        HAS_BIAS=bias is not None,
        SIDE=_SIDE,
        DEPTH=_DEPTH,
        GROUP=_GROUP,
        num_warps=8,
        num_stages=4,
        enable_fp_fusion=False,  # it then rounds as PyTorch's separate steps do
    )


@triton.jit
def _kernel(
    a, a_scales, b, b_scales, bias, out, rows, columns, depth,
    A_STEP: tl.constexpr, B_STEP: tl.constexpr, HAS_BIAS: tl.constexpr,
    SIDE: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    in_group = GROUP * tl.cdiv(columns, SIDE)
    first, place = tl.program_id(0) // in_group * GROUP, tl.program_id(0) % in_group
    height = tl.minimum(tl.cdiv(rows, SIDE) - first, GROUP)
    down = (first + place % height) * SIDE + tl.arange(0, SIDE)
    across = place // height * SIDE + tl.arange(0, SIDE)
    # Past the edge, a tile reads the first rows again, and stores nothing.
    a_rows, b_rows, along = down % rows, across % columns, tl.arange(0, DEPTH)
    left = a + a_rows[:, None].to(tl.int64) * depth + along[None, :]
    right = b + b_rows[None, :].to(tl.int64) * depth + along[:, None]
    sums = tl.zeros((SIDE, SIDE), tl.int32)
    for start in range(0, depth, DEPTH):
        inside = along < depth - start
        x = tl.load(left + start, mask=inside[None, :], other=0)
        y = tl.load(right + start, mask=inside[:, None], other=0)
        sums = tl.dot(x, y, sums, out_dtype=tl.int32)
    result = sums.to(tl.float32) * tl.load(a_scales + a_rows * A_STEP)[:, None]
    result *= tl.load(b_scales + b_rows * B_STEP)[None, :]
    if HAS_BIAS:
        result += tl.load(bias + b_rows).to(tl.float32)[None, :]
    places = out + down[:, None].to(tl.int64) * columns + across[None, :]
    tl.store(
        places, result.to(out.dtype.element_ty), mask=(down[:, None] < rows) & (across[None, :] < columns)
    )
