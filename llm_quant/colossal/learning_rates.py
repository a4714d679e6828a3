"""The learning rate of each of an optimizer's groups: the schedule's, until a hook writes another."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from colossalai.legacy.trainer.hooks import BaseHook, LRSchedulerHook

from llm_quant.errors import InputError

logger = logging.getLogger(__name__)

_HELD = "held_lr"  # a key of the group, so that whatever saves the optimizer keeps it


class Rates:
    """Applies the learning-rate schedule, but leaves a rate that a hook wrote exactly as it is.

    Rates are told apart by identity, because a hook may well write the number that is there already.
    """

    def __init__(self, optimizer: Any, factor: Callable[[int], float]) -> None:
        self._optimizer, self._factor = optimizer, factor
        for group in optimizer.param_groups:
            group["lr"] = float(group["lr"]) * 1.0  # a new object, which no constant of a hook can be
        self._base = self.scheduled = self._at_start = self._current()
        self._has_scheduler = self._has_told = False

    def _current(self) -> list[float]:
        return [group["lr"] for group in self._optimizer.param_groups]

    def _is_ours(self, rate: float, scheduled: float) -> bool:
        return rate is scheduled and not self._has_scheduler

    def start(self, hooks: Iterable[BaseHook]) -> None:
        """Note the rates and any scheduler hook. Call this after the hooks' `before_train`."""
        self._has_scheduler = any(isinstance(hook, LRSchedulerHook) for hook in hooks)
        self._at_start = self._current()
        self.restore()

    def restore(self) -> None:
        """Restore the rates that hooks had set by the checkpoint, after the hooks that a resume repeats."""
        for group in self._optimizer.param_groups:
            if group.get(_HELD) is not None:
                group["lr"] = group[_HELD]

    def advance(self, step: int) -> None:
        """Set this step's scheduled rates. Call this before the step's hooks, so that they see them."""
        earlier, self.scheduled = self.scheduled, [rate * self._factor(step) for rate in self._base]
        for group, old, new in zip(self._optimizer.param_groups, earlier, self.scheduled, strict=True):
            if self._is_ours(group["lr"], old):
                group["lr"] = new

    def announce_takeover(self, step: int) -> None:
        if self._has_told or all(map(self._is_ours, self._current(), self.scheduled)):
            return
        self._has_told = True
        text = (
            f"A hook sets the learning rate from step {step:,} on. "
            "The rate stays as the hook leaves it, without the run's own warm-up and decay."
        )
        if len(set(self._base)) > 1 and len(set(self._current())) == 1:
            text += " It gives all groups of parameters one rate, though they had their own, as μP needs."
        logger.warning(text)

    def note_for_resume(self) -> None:
        for group, scheduled, at_start in zip(
            self._optimizer.param_groups, self.scheduled, self._at_start, strict=True
        ):
            is_held = group["lr"] is not scheduled and group["lr"] is not at_start
            group[_HELD] = float(group["lr"]) if is_held else None


def check_schedulers(hooks: Iterable[BaseHook], optimizer: Any) -> None:
    """Refuse a scheduler that was made for another optimizer, since it would silently change nothing."""
    groups = [*optimizer.param_groups, *optimizer.optim.given_groups]
    for hook in hooks:
        scheduled = getattr(getattr(hook, "lr_scheduler", None), "optimizer", None)
        if not isinstance(hook, LRSchedulerHook) or scheduled is None:
            continue
        if not any(scheduled.param_groups[0] is group for group in groups):
            raise InputError(
                f"hooks: the scheduler of {type(hook).__name__} belongs to another optimizer than the run's. "
                "Set LR_DECAY and WARMUP_STEPS, or create it in the hook's after_hook_is_attached, "
                "on trainer.engine.optimizer.optim."
            )
