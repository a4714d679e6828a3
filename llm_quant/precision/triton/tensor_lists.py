"""One launch for any number of tensors, which may lie anywhere.

A table has a row for each: its size, then addresses and whatever else the kernel needs. Each program takes
one block of one row.
"""

import functools

import torch
import triton
import triton.language as tl

BLOCK = 2048


def upload(rows: list[list[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the table and each program's row and block, on the device. The host does not wait."""
    table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True), _programs(tuple(row[0] for row in rows), device)


@functools.cache
def _programs(sizes: tuple[int, ...], device: torch.device) -> torch.Tensor:
    blocks = [torch.arange(triton.cdiv(size, BLOCK), device="cpu") for size in sizes]
    pairs = [torch.stack([torch.full_like(each, row), each], 1) for row, each in enumerate(blocks)]
    return torch.cat(pairs).to(device, torch.int32)


@triton.jit
def locate(table, programs, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """Return this program's row, where its block starts, and how many values remain from there."""
    row = table + tl.load(programs + 2 * tl.program_id(0)) * COLUMNS
    start = tl.load(programs + 2 * tl.program_id(0) + 1).to(tl.int64) * BLOCK
    return row, start, tl.load(row) - start


@triton.jit
def pointers(address, like, start, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    """Return a block's addresses. A `WHOLE` one is full and aligned, and so moves 16 bytes at a time."""
    first = address.to(like.dtype) + start
    if WHOLE:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, BLOCK)


@triton.jit
def read(places, remaining, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    if WHOLE:
        values = tl.load(places)
    else:
        values = tl.load(places, mask=tl.arange(0, BLOCK) < remaining)
        values = tl.where(tl.arange(0, BLOCK) < remaining, values.to(tl.float32), 0.0)
    return values.to(tl.float32)


@triton.jit
def write(places, values, remaining, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    values = values.to(places.dtype.element_ty)
    if WHOLE:
        tl.store(places, values)
    else:
        tl.store(places, values, mask=tl.arange(0, BLOCK) < remaining)
