"""A CPU has no datasheet peak that holds for a share of its cores, so its matmul rate is measured."""

import contextlib
import functools
import hashlib
import math
import os
import platform
import re
import socket
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from llm_quant.colossal.world import gather
from llm_quant.compat.allocator import return_freed_memory
from llm_quant.data.cache import cache_folder
from llm_quant.precision.formats.dtypes import DTYPES, is_native

_DTYPES = {**DTYPES, "int8": torch.int8}
_SIDE = 512  # operands that stay in cache: larger ones are no faster, and would show in a run's peak memory
_TRIES = 32  # at least, so that on a busy machine one is likely to run undisturbed


class Seat(NamedTuple):
    """Where a rank runs."""

    host: str
    cpus: tuple[int, ...]
    threads: int  # at most one for each physical core
    cpus_per_core: int


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.MULTILINE)
    return found[1] if found else platform.machine()


def measure_peak_tflops(precision: str, threads: int, seconds: float = 0.1) -> float | None:
    """Measure the rate of the fastest of many short matmuls, or return None if this CPU lacks the dtype."""
    dtype = _DTYPES.get(precision)
    if dtype is None or not is_native(dtype, "cpu"):
        return None
    # The matmul library keeps its buffers for as long as a thread lives, and they would count as the run's.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_fastest_rate, dtype, threads, seconds).result()


def _fastest_rate(dtype: torch.dtype, threads: int, seconds: float) -> float:
    # About a millisecond's work, which a busy scheduler still leaves whole.
    rows = _SIDE // 2 * (threads if dtype == torch.float32 else max(threads, 2))
    generator = torch.Generator().manual_seed(0)
    left = torch.empty(rows, _SIDE, dtype=dtype).random_(-100, 100, generator=generator)
    right = torch.empty(_SIDE, _SIDE, dtype=dtype).random_(-100, 100, generator=generator)
    product = torch.empty(rows, _SIDE, dtype=torch.int32 if dtype == torch.int8 else dtype)
    multiply: Any = torch._int_mm if dtype == torch.int8 else torch.mm
    earlier = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        multiply(left, right, out=product)  # generates the kernel
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while (began := time.perf_counter()) < deadline or len(times) < _TRIES:
            multiply(left, right, out=product)
            times.append(time.perf_counter() - began)
    finally:
        torch.set_num_threads(earlier)
    return 2 * rows * _SIDE * _SIDE / min(times) / 1e12


@functools.cache
def best_peak_tflops(precision: str, threads: int) -> float | None:
    """Return the best rate that this machine has ever given, since load can only lower a measurement."""
    if (rate := measure_peak_tflops(precision, threads)) is None:
        return None
    key = repr((socket.gethostname(), cpu_name(), torch.__version__, precision, threads))
    file = cache_folder() / f"peak-{hashlib.sha256(key.encode()).hexdigest()[:16]}.txt"
    with contextlib.suppress(OSError, ValueError):
        rate = max(rate, float(file.read_bytes()))
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(repr(rate))
    return rate


def peak_per_rank(shares: Mapping[str, float]) -> float | None:
    """Return the ranks' mean peak, for FLOPs split by precision as in `shares`. Every rank calls it."""
    cpus = tuple(sorted(os.sched_getaffinity(0)))
    logical = psutil.cpu_count() or 1
    per_core = max(1, logical // (psutil.cpu_count(logical=False) or logical))
    threads = min(torch.get_num_threads(), math.ceil(len(cpus) / per_core))
    seats: list[Seat] = gather(Seat(socket.gethostname(), cpus, threads, per_core))
    # Of ranks that would find the same, one measures while the others wait.
    kinds = [(seat.host, seat.threads) for seat in seats]
    rank = torch.distributed.get_rank() if len(seats) > 1 else 0
    return_freed_memory(torch.device("cpu"))  # or the operands would stay in the heap
    peaks = gather(_weighted_peak(shares, threads) if kinds.index(kinds[rank]) == rank else 0.0)
    if None in peaks:
        return None
    parts = zip(kinds, core_shares(seats), strict=True)
    return sum(peaks[kinds.index(kind)] * share for kind, share in parts) / len(seats)


def core_shares(seats: list[Seat]) -> list[float]:
    """Return the share of a core that each rank's threads get. It is below 1 where cores are too few."""
    load: Counter[tuple[str, int]] = Counter()
    for seat in seats:
        cores = math.ceil(len(seat.cpus) / seat.cpus_per_core)
        load.update(dict.fromkeys(((seat.host, cpu) for cpu in seat.cpus), seat.threads / cores))
    return [sum(1 / max(1, load[seat.host, cpu]) for cpu in seat.cpus) / len(seat.cpus) for seat in seats]


def _weighted_peak(shares: Mapping[str, float], threads: int) -> float | None:
    peaks = {precision: peak for precision in shares if (peak := best_peak_tflops(precision, threads))}
    if peaks.keys() != shares.keys():
        return None
    return sum(shares.values()) / sum(share / peaks[precision] for precision, share in shares.items())
