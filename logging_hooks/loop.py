"""The hooks in a loop of your own, with no `Trainer`."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from logging_hooks.record import run_summary, step_record


class Loop:
    """Drives hooks from a plain training loop. Enter it on every rank, and call `step` after each step.

    It stands in for the trainer. `model` is for `WeightNormHook` and `PhaseHook`, `optimizer` gives the
    learning rate, and `max_steps` the progress. A resumed run passes `steps_done`.
    """

    cur_epoch = max_epochs = steps_per_epoch = 0

    def __init__(
        self,
        hooks: Iterable[Any],
        *,
        model: Any = None,
        optimizer: Any = None,
        max_steps: int | None = None,
        steps_done: int = 0,
    ) -> None:
        self.hooks = sorted(hooks, key=lambda hook: hook.priority)
        self.engine = SimpleNamespace(model=model, optimizer=optimizer, schedule=None, timed_modules={})
        self.max_steps, self.cur_step = max_steps, steps_done
        self.states: dict[str, Any] = {}

    def __enter__(self) -> "Loop":
        needing = [type(hook).__name__ for hook in self.hooks if getattr(hook, "needs_model", False)]
        if needing and self.engine.model is None:
            raise ValueError(f"{needing[0]} needs the model: pass Loop(..., model=model).")
        try:
            for event in ("after_hook_is_attached", "before_train", "before_train_iter"):
                self._call(event)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def step(self, loss: Any = None, **metrics: Any) -> None:
        """End a step. `loss` is this rank's, and is averaged over ranks. Other metrics are rank 0's."""
        step_record(self).update(metrics)
        self._call("after_train_iter", None, None, loss)
        if "val_loss" in metrics:
            run_summary(self)["val_loss"] = float(metrics["val_loss"])
        self.cur_step += 1
        self._call("before_train_iter")

    def __exit__(self, kind: type | None, error: BaseException | None, trace: Any) -> None:
        if error is None:
            self._call("after_train")
            return
        for hook in self.hooks:
            if hasattr(hook, "on_error"):
                hook.on_error(self, error)

    def _call(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            getattr(hook, event)(self, *arguments)
