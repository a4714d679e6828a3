"""The hook that measures what the backward pass keeps."""

import contextlib
from collections.abc import Collection
from typing import Any

from colossalai.legacy.trainer.hooks import BaseHook

from llm_quant.colossal.world import gather
from logging_hooks import run_summary, step_record
from logging_hooks.record import MEASURE, Record


class ActivationBytesHook(BaseHook):
    """Records `activation_bytes` of the fullest rank, in a segment's first step and in the steps `also`.

    Counting slows a step down, and steps of one precision all keep the same. The summary has the largest.
    """

    def __init__(self, also: Collection[int] = ()) -> None:
        super().__init__(priority=MEASURE)
        self._due, self._stack = set(also), contextlib.ExitStack()
        self._counts: list[int] | None = None
        self._most = 0

    def recall(self, record: Record) -> None:
        self._most = max(self._most, record.get("activation_bytes", 0))

    def before_train(self, trainer: Any) -> None:
        self._due.add(trainer.cur_step + 1)
        if self._most:
            run_summary(trainer)["activation_bytes"] = self._most

    def before_train_iter(self, trainer: Any) -> None:
        if trainer.cur_step + 1 in self._due:
            self._counts = self._stack.enter_context(trainer.engine.optimizer.activations.measuring())

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        self._stack.close()
        if self._counts is not None:
            step_record(trainer)["activation_bytes"] = most = max(gather(max(self._counts, default=0)))
            run_summary(trainer)["activation_bytes"] = self._most = max(self._most, most)
            self._counts = None
