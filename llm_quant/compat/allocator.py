"""Whether glibc keeps the memory that a CPU run frees."""

import contextlib
import ctypes
import gc
import platform
from pathlib import Path

import torch

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4
SMALL_BLOCK = 2**23  # bytes: see `keep_only_small_blocks`


def return_freed_memory(device: torch.device) -> None:
    """Have glibc return large blocks, while building a model and its state would leave holes in the heap."""
    _set_allocator(device, {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**17})


def keep_freed_memory(device: torch.device, is_sharded: bool = False) -> None:
    """Have glibc keep freed blocks while training, or the kernel would clear them again at every step.

    Blocks from 32 MiB up still go back under ZeRO, whose buffers would leave more holes than it saves.
    """
    large = {_M_MMAP_THRESHOLD: 2**25} if is_sharded else {_M_MMAP_MAX: 0}
    # Without fast bins, the slivers that aligning a tensor leaves over merge with it again once it is freed.
    _set_allocator(device, {**large, _M_TRIM_THRESHOLD: 2**31 - 1, _M_MXFAST: 0})


def keep_only_small_blocks(device: torch.device) -> None:
    """Have glibc keep the blocks that an update works in, and return those of whole matrices.

    The holes that these leave in the heap would grow by a few matrices at every step.
    """
    sizes = {_M_MMAP_THRESHOLD: SMALL_BLOCK, _M_TRIM_THRESHOLD: 2**26}
    _set_allocator(device, {**sizes, _M_MMAP_MAX: 2**16, _M_MXFAST: 0})


def restart_peak_memory() -> None:
    """Return freed memory and count the peak from now, so that earlier work does not show as a run's."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):  # only Linux has it
        Path("/proc/self/clear_refs").write_text("5")


def _set_allocator(device: torch.device, options: dict[int, int]) -> None:
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
