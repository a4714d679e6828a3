"""Detects a GPU that waits for Python, in which case a run's speed is the host's and not its format's.

The host queues kernels, and the GPU runs them later. If the GPU ends the backward pass almost as soon as the
host has queued it, the queue was empty.
"""

import logging
from time import perf_counter
from typing import Any

import torch
from colossalai.legacy.trainer.hooks import BaseHook

from logging_hooks import run_summary, step_record
from logging_hooks.record import MEASURE, Record

logger = logging.getLogger(__name__)

_LEAST_LEAD = 0.1  # of the time that the host takes for a micro-batch
_STEPS_TO_TELL = 20  # so that compiling, in the first, decides nothing


class HostBoundHook(BaseHook):
    """Records `host_bound` for each step, and in the summary whether most steps were host-bound.

    It cannot tell where the host waits within the passes, as in a pipeline or under ZeRO 3.
    """

    def __init__(self) -> None:
        super().__init__(priority=MEASURE)
        self._steps = self._bound_steps = 0
        self._marks: list[tuple[float, Any]] = []
        self._is_told = False

    def recall(self, record: Record) -> None:
        if "host_bound" in record:
            self._steps += 1
            self._bound_steps += record["host_bound"]

    def before_train(self, trainer: Any) -> None:
        trainer.engine.after_passes.append(self._mark)

    def before_train_iter(self, trainer: Any) -> None:
        self._marks.clear()
        self._mark()  # the GPU is idle, so both clocks start together

    def _mark(self) -> None:
        event = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        self._marks.append((perf_counter(), event))

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        (began, first), (queued, last) = self._marks[0], self._marks[-1]
        lead = first.elapsed_time(last) / 1000 - (queued - began)
        record = step_record(trainer)
        per_micro_batch = (queued - began) / trainer.engine.schedule.accumulation
        record["host_bound"] = int(lead < _LEAST_LEAD * per_micro_batch)
        self.recall(record)
        is_bound = run_summary(trainer)["host_bound"] = 2 * self._bound_steps > self._steps
        is_due = self._steps >= _STEPS_TO_TELL or record["step"] == trainer.max_steps
        if is_bound and is_due and not self._is_told:
            self._is_told = True
            logger.warning(
                "The GPU waits for Python, so this run's speed is not its format's. "
                "Raise BATCH_SIZE, and leave COMPILE on."
            )
