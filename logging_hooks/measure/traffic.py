"""The bytes that each rank sends to the others."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from logging_hooks import compat, ranks
from logging_hooks.record import Record, run_summary, step_record, training_clock
from logging_hooks.reduce import PerRankHook

SENT = "sent_bytes"


def sent_by(collective: str, size: float, group_size: int, backend: str) -> float:
    """Return the mean bytes that a rank sends in a collective on `size` bytes, with ring algorithms."""
    others = (group_size - 1) / group_size
    is_gloo = backend == "gloo"
    shares = {
        "send": 1,
        "all_gather": group_size - 1,
        "all_reduce": 2 * others,
        "reduce_scatter": others * (2 if is_gloo else 1),  # gloo does a whole all-reduce
        "reduce": others * (1 + is_gloo / group_size),  # gloo sums a slice on each rank, and gathers those
        "all_to_all": others,
        "broadcast": others,
    }
    return size * shares[collective]


class SentBytesHook(PerRankHook):
    """Records `sent_bytes` of the rank that sends most, from every collective that a step calls.

    Validation, checkpoints and other pauses do not count. The summary has the mean.
    """

    names = (SENT,)
    _undo = contextlib.ExitStack()  # shared by all instances: a process has one dispatcher

    def __init__(self) -> None:
        super().__init__(priority=-1)
        self._sent = self._before_test = 0.0
        self._total = self._steps = 0

    def recall(self, record: Record) -> None:
        if SENT in record:
            self._total, self._steps = self._total + record[SENT], self._steps + 1

    def before_train(self, trainer: Any) -> None:
        self._undo.close()  # a stock `fit` may have raised, and the script gone on
        self._clock = training_clock(trainer)
        if ranks.world_size() > 1:
            self._undo.enter_context(compat.watch_collectives(self._count))
        self._summarise(trainer)

    def _count(self, collective: str, tensors: list[torch.Tensor], group: dist.ProcessGroup) -> None:
        if self._clock.is_paused:
            return
        backend = "gloo" if tensors[0].is_cpu else dist.get_backend(group)
        self._sent += sent_by(collective, sum(each.nbytes for each in tensors), group.size(), backend)

    def before_train_iter(self, trainer: Any) -> None:
        self._sent = 0.0

    def before_test(self, trainer: Any) -> None:
        self._before_test = self._sent

    def after_test(self, trainer: Any) -> None:
        self._sent = self._before_test

    def measure(self, trainer: Any, loss: Any) -> dict[str, float]:
        return {SENT: self._sent} if ranks.world_size() > 1 else {}

    def combine(self, trainer: Any, values: dict[str, list[float]]) -> None:
        if values[SENT]:
            step_record(trainer)[SENT] = round(max(values[SENT]))
            self.recall(step_record(trainer))
            self._summarise(trainer)

    def _summarise(self, trainer: Any) -> None:
        if self._steps:
            run_summary(trainer)[SENT] = round(self._total / self._steps)

    def after_train(self, trainer: Any) -> None:
        self._undo.close()

    def on_error(self, trainer: Any, error: BaseException) -> None:
        self._undo.close()
