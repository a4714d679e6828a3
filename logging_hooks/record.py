"""What the hooks of one run share: the step's record, the run's summary and the training clock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

Record = dict[str, Any]

# A step's hooks run in this order. ColossalAI's own have priorities 0 to 10.
STEP_END, MEASURE, REDUCE, SINK = 19, 20, 50, 100
RATES = ("samples_per_sec", "tokens_per_sec", "tflops", "mfu")


class Clock:
    """Counts the seconds spent training. It stands still while paused, and pauses may nest."""

    def __init__(self) -> None:
        self.on_change: Callable[[str | None], None] = lambda reason: None
        self.wait_for_device: Callable[[], None] = lambda: None  # queued work counts where it was queued
        self._pauses = 0
        self._paused_at = 0.0
        self._left_out = 0.0

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def now(self) -> float:
        self.wait_for_device()
        return (self._paused_at if self._pauses else perf_counter()) - self._left_out

    def leave_out(self, seconds: float) -> None:
        """Take back time that has turned out not to be training."""
        self._left_out += seconds

    def pause(self, reason: str = "paused") -> None:
        if not self._pauses:
            self.wait_for_device()
            self.on_change(reason)
            self._paused_at = perf_counter()
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._left_out += perf_counter() - self._paused_at
            self.on_change(None)


def step_record(trainer: Any) -> Record:
    """Return the current step's metrics, with `step` counted from 1. Every sink writes this dict."""
    step = trainer.cur_step + 1
    if trainer.states.get("logging_hooks/record", {}).get("step") != step:
        trainer.states["logging_hooks/record"] = {"step": step}
    return trainer.states["logging_hooks/record"]


def run_summary(trainer: Any) -> Record:
    """Return the run's summary, a dict that is complete when the sinks close."""
    return trainer.states.setdefault("logging_hooks/summary", {})


def training_clock(trainer: Any) -> Clock:
    return trainer.states.setdefault("logging_hooks/clock", Clock())


@contextmanager
def paused(trainer: Any, reason: str = "paused") -> Iterator[None]:
    """Leave the time spent in this block out of `step_time_s`."""
    clock = training_clock(trainer)
    clock.pause(reason)
    try:
        yield
        clock.wait_for_device()  # not after an error: the device may be waiting for a rank that is gone
    finally:
        clock.resume()


def steps_before_start(trainer: Any) -> int:
    """Return how many steps were done before this segment of the run. Call it in `before_train`."""
    # The stock Trainer resumes from `cur_epoch`, and sets `cur_step` only after `before_train`.
    return trainer.cur_step or trainer.cur_epoch * trainer.steps_per_epoch


def plain(value: Any) -> Any:
    """Convert a tensor or a NumPy value to Python numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def given_arguments(hook: Any) -> dict[str, Any]:
    """Return the arguments that an unattached hook of ours was given: its public attributes."""
    public = {name: value for name, value in vars(hook).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if value and name != "priority"}


def check_count(name: str, steps: Any) -> int:
    if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
        raise ValueError(f"{name} must be a whole number of steps, at least 1, not {steps!r}")
    return steps
