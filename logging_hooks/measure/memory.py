"""Peak memory on every rank."""

import re
import resource
from pathlib import Path
from typing import Any

import torch

from logging_hooks import ranks
from logging_hooks.record import Record, run_summary, step_record
from logging_hooks.reduce import PerRankHook

PEAK = "peak_memory_bytes"
_CUDA_STATS = {
    PEAK: "allocated_bytes.all.peak",
    "memory/peak_reserved_bytes": "reserved_bytes.all.peak",
    "memory/allocated_bytes": "allocated_bytes.all.current",
    "memory/reserved_bytes": "reserved_bytes.all.current",
}


class PeakMemoryHook(PerRankHook):
    """Records the largest peak of any rank, each rank's own, and on a GPU the allocator's present use."""

    names = tuple(_CUDA_STATS)

    def __init__(self) -> None:
        # Ahead of the stock hooks, because LogMemoryByEpochHook resets the CUDA peak whenever it prints.
        super().__init__(priority=-1)
        self._earlier_peak = 0
        self._own: dict[str, float] = {}
        self._rank_peaks: list[int] = []
        self._device: int | None = None

    def recall(self, record: Record) -> None:
        """Count a record from before a restart towards the summary's peak."""
        self._earlier_peak = max(self._earlier_peak, record.get(PEAK, 0))

    def _read(self, trainer: Any) -> None:
        if ranks.on_gpu():
            stats = torch.cuda.memory_stats(self._device)
            now = {name: stats.get(key, 0) for name, key in _CUDA_STATS.items()}
        else:
            now = {PEAK: peak_resident_bytes()}
        for name, value in now.items():
            self._own[name] = max(value, self._own.get(name, 0)) if "peak" in name else value

    after_train_epoch = after_test = _read

    def before_train(self, trainer: Any) -> None:
        if ranks.on_gpu():  # `on_error` may come from another thread, whose current device is the first
            self._device = torch.cuda.current_device()
        self._read(trainer)

    def measure(self, trainer: Any, loss: Any) -> dict[str, float]:
        self._read(trainer)
        return self._own

    def combine(self, trainer: Any, values: dict[str, list[float]]) -> None:
        record = step_record(trainer)
        record.update({name: int(max(column)) for name, column in values.items() if column})
        self._rank_peaks = [int(peak) for peak in values[PEAK]]
        if len(self._rank_peaks) > 1:
            record.update({f"memory/rank_{i}_peak_bytes": peak for i, peak in enumerate(self._rank_peaks)})

    def after_train(self, trainer: Any) -> None:
        self._read(trainer)  # the stock Trainer evaluates after its last step
        (peaks,) = ranks.gather_numbers([self._own[PEAK]])
        self._rank_peaks = [int(peak) for peak in peaks]
        self._summarise(trainer)

    def on_error(self, trainer: Any, error: BaseException) -> None:
        self._read(trainer)  # the other ranks' peaks stay as of the last complete step
        if self._rank_peaks:
            self._rank_peaks[ranks.rank()] = int(self._own[PEAK])
        self._summarise(trainer)

    def _summarise(self, trainer: Any) -> None:
        summary = run_summary(trainer)
        summary[PEAK] = int(max(self._earlier_peak, self._own[PEAK], *self._rank_peaks))
        if self._rank_peaks:
            summary["peak_memory_bytes_by_rank"] = self._rank_peaks


def peak_resident_bytes() -> int:
    """Return this process's peak resident memory. `ru_maxrss` would start at its parent's peak."""
    status = Path("/proc/self/status")
    if status.exists() and (match := re.search(rb"^VmHWM:\s*(\d+) kB", status.read_bytes(), re.MULTILINE)):
        return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
