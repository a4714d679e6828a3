"""Numbers that differ between ranks are exchanged here, all in one collective a step."""

from abc import abstractmethod
from typing import Any, ClassVar

from colossalai.legacy.trainer.hooks import BaseHook

from logging_hooks import ranks
from logging_hooks.record import REDUCE


def require(trainer: Any, kind: type[BaseHook]) -> None:
    """Attach a hook of this kind, unless the trainer has one. Call it from `after_hook_is_attached`."""
    if not any(isinstance(hook, kind) for hook in trainer.hooks):
        added = kind()
        # A new list: the old one is the caller's, and the trainer is iterating over it.
        trainer.hooks = sorted([*trainer.hooks, added], key=lambda hook: hook.priority)
        added.after_hook_is_attached(trainer)


class PerRankHook(BaseHook):
    """A hook that measures on each rank, and combines the ranks' values into the step's record."""

    names: ClassVar[tuple[str, ...]]  # fixed, so that every rank sends a message of the same shape

    @abstractmethod
    def measure(self, trainer: Any, loss: Any) -> dict[str, float]:
        """Return this rank's values, for any subset of `names`."""

    @abstractmethod
    def combine(self, trainer: Any, values: dict[str, list[float]]) -> None:
        """Record the result. `values` has, for each of `names`, the values of the ranks that had one."""

    def after_hook_is_attached(self, trainer: Any) -> None:
        require(trainer, ReduceHook)


class ReduceHook(BaseHook):
    """Gathers the values of every `PerRankHook` in one collective. Those hooks attach it themselves."""

    def __init__(self) -> None:
        super().__init__(priority=REDUCE)

    def after_train_iter(self, trainer: Any, output: Any = None, label: Any = None, loss: Any = None) -> None:
        hooks = [hook for hook in trainer.hooks if isinstance(hook, PerRankHook)]
        own: list[float | None] = []
        for hook in hooks:
            own += map(hook.measure(trainer, loss).get, hook.names)
        columns = iter(ranks.gather_numbers(own))
        for hook in hooks:
            hook.combine(trainer, {name: next(columns) for name in hook.names})
