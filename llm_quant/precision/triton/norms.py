"""The sum of many tensors' squares, in a launch for each dtype."""

import torch
import triton
import triton.language as tl

from llm_quant.precision.triton.tensor_lists import BLOCK, locate, pointers, read, upload


def sum_of_squares(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Sum the squares of contiguous tensors on one device: in fp64, and always in the same order."""
    sums = []
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        table, programs = upload([[each.numel(), each.data_ptr()] for each in alike], alike[0].device)
        sums.append(programs.new_empty(len(programs), dtype=torch.float64))
        _kernel[(len(programs),)](table, programs, alike[0].new_empty(1), sums[-1], BLOCK)
    return (torch.cat(sums) if len(sums) > 1 else sums[0]).sum()


@triton.jit
def _kernel(table, programs, like, sums, BLOCK: tl.constexpr):
    row, start, remaining = locate(table, programs, 2, BLOCK)
    address = tl.load(row + 1)
    if (remaining >= BLOCK) & (address % 16 == 0):
        values = read(pointers(address, like, start, BLOCK, True), remaining, BLOCK, True)
        total = tl.sum(values * values)
    else:
        values = read(pointers(address, like, start, BLOCK, False), remaining, BLOCK, False)
        total = tl.sum(values * values)
    tl.store(sums + tl.program_id(0), total.to(tl.float64))
