"""A few steps under PyTorch's profiler: a trace for Perfetto, and the operators that took longest."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from colossalai.legacy.trainer.hooks import BaseHook
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from logging_hooks import ranks
from logging_hooks.measure.phases import PhaseHook
from logging_hooks.record import SINK, Record, check_count, paused, run_summary
from logging_hooks.reduce import require
from logging_hooks.timeline import end_traced_ranges

logger = ranks.get_logger(__name__)
TOP = 15
_CPU, _GPU = [ProfilerActivity.CPU], [ProfilerActivity.CPU, ProfilerActivity.CUDA]


class TraceHook(BaseHook):
    """Skips `skip` steps after each start, then traces `steps` into `directory`/trace-rankN.json.

    The summary's `operators` lists those with the most time of their own; on a GPU, the kernels.
    """

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, skip: int = 5, steps: int = 2
    ) -> None:
        super().__init__(priority=SINK - 10)  # the summary must be complete when the sinks close
        self.directory = directory
        self.skip, self.steps = check_count("skip", skip), check_count("steps", steps)
        self._profiler: torch.profiler.profile | None = None

    def after_hook_is_attached(self, trainer: Any) -> None:
        require(trainer, PhaseHook)

    def before_train(self, trainer: Any) -> None:
        self._file = Path(self.directory or ".", f"trace-rank{ranks.rank()}.json")
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._steps_seen = 0

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        self._steps_seen += 1
        if self._steps_seen == self.skip:
            with paused(trainer):
                if not ranks.on_gpu():  # or the profiler reports the missing GPU as an error
                    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
                self._profiler = torch.profiler.profile(activities=_GPU if ranks.on_gpu() else _CPU)
                self._profiler.start()
                ranks.gather(None)  # or the first to start would seem to wait for the others
        elif self._steps_seen == self.skip + self.steps:
            with paused(trainer):
                self._finish(trainer)

    def _finish(self, trainer: Any) -> None:
        profiler, steps = self._stop(), self._steps_seen - self.skip
        if steps < 1:
            logger.warning(f"No step was traced: the run ended within the {self.skip} that TraceHook skips.")
        elif profiler is not None:
            profiler.export_chrome_trace(str(self._file))
            by_rank = ranks.gather(_own_times(profiler.events()))
            if operators := _top(by_rank, steps):
                run_summary(trainer)["operators"] = operators
            else:
                logger.warning("The trace has no kernels: CUPTI is missing, denied, or in use by Nsight.")
            logger.warning(f"To see the trace, open {self._file} at https://ui.perfetto.dev")

    def after_train(self, trainer: Any) -> None:
        if self._steps_seen < self.skip + self.steps:
            self._finish(trainer)

    def on_error(self, trainer: Any, error: BaseException) -> None:
        # Stopping waits for the GPU, which may be waiting for a rank that is gone.
        if ranks.world_size() == 1:
            self._stop()

    def _stop(self) -> torch.profiler.profile | None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            end_traced_ranges()
            profiler.stop()
        return profiler


def _own_times(events: Any) -> tuple[Counter[str], Counter[str]]:
    """Return the self time and the calls of each operator or kernel, by name."""
    device = DeviceType.CUDA if ranks.on_gpu() else DeviceType.CPU
    seconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for event in events:
        if event.device_type == device and not event.is_user_annotation:
            own = event.self_device_time_total if ranks.on_gpu() else event.self_cpu_time_total
            seconds[event.name] += own / 1e6
            calls[event.name] += 1
    return seconds, calls


def _top(by_rank: list[tuple[Counter[str], Counter[str]]], steps: int) -> list[Record]:
    seconds, calls = (sum(counters, Counter[str]()) for counters in zip(*by_rank, strict=True))
    count = steps * len(by_rank)
    return [
        {"name": name, "seconds": own / count, "share": own / seconds.total(), "calls": calls[name] / count}
        for name, own in seconds.most_common(TOP)
    ]
