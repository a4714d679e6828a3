"""Tells the allocator when to keep freed memory."""

from typing import Any

from colossalai.accelerator import get_accelerator
from colossalai.legacy.trainer.hooks import BaseHook

from llm_quant.training.build.allocator import keep_freed_memory
from logging_hooks.record import MEASURE


class AllocatorHook(BaseHook):
    """Keeps freed memory from the second step on: the first makes the optimizer's state, and compiles."""

    def __init__(self, is_sharded: bool) -> None:
        super().__init__(priority=MEASURE)
        self._is_sharded, self._is_done = is_sharded, False

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        if not self._is_done:
            keep_freed_memory(get_accelerator().get_current_device(), self._is_sharded)
            self._is_done = True
