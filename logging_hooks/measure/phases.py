"""Time per phase of a step, and the rank that the others wait for."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

from torch import nn

from logging_hooks import compat, ranks
from logging_hooks.measure.speed import SpeedHook
from logging_hooks.rates import WARMUP_STEPS
from logging_hooks.record import STEP_END, Record, run_summary, step_record, training_clock
from logging_hooks.reduce import PerRankHook, require
from logging_hooks.timeline import WAITING, Timeline, backward_phase, phase

PHASES = ("batch", "forward", "head", "backward", WAITING, "optimizer", "hooks", "trainer")
BETWEEN_STEPS = ("checkpoint", "validation")

Seconds = dict[str, float]


class PhaseHook(PerRankHook):
    """Records the slowest rank's time in each phase, and marks the phases for Nsight and `TraceHook`.

    The summary's `phases` holds each rank's means, without the warm-up and the steps that were traced.
    """

    needs_model = True
    names = (*PHASES, *BETWEEN_STEPS)
    _undo = contextlib.ExitStack()  # shared by all instances: a process has one timeline

    def __init__(self) -> None:
        super().__init__(priority=STEP_END - 1)

    def after_hook_is_attached(self, trainer: Any) -> None:
        super().after_hook_is_attached(trainer)
        require(trainer, SpeedHook)  # the phases are compared with its step time

    def before_train(self, trainer: Any) -> None:
        self._undo.close()  # a stock `fit` may have raised, and the script gone on
        self._undo.callback(setattr, Timeline, "active", None)
        self._timeline = Timeline.active = Timeline(ranks.on_gpu())
        clock = training_clock(trainer)
        self._undo.callback(setattr, clock, "on_change", clock.on_change)
        clock.on_change = self._timeline.set_outside
        self._steps_seen = 0
        self._holds_warmup = False
        self._sums: Counter[str] = Counter()  # seconds by phase, and the count of `steps`
        self._pauses: dict[str, list[float]] = defaultdict(list)
        if ranks.world_size() > 1:
            self._undo.enter_context(compat.time_waits(phase(WAITING), ranks.on_gpu()))
        own = getattr(trainer.engine, "timed_modules", None)
        for name, module in {"forward": trainer.engine.model, **(own or {})}.items():
            self._time_forward(module, name)
        if own is None:  # an engine that names its modules also marks its phases
            self._undo.enter_context(compat.time_stock_trainer(trainer, phase, _timed_backward))

    def _time_forward(self, module: nn.Module, name: str) -> None:
        line = self._timeline
        self._undo.enter_context(module.register_forward_pre_hook(lambda *_: line.enter(name), prepend=True))
        self._undo.enter_context(module.register_forward_hook(lambda *_: line.leave(), always_call=True))

    def before_train_iter(self, trainer: Any) -> None:
        if not self._steps_seen:
            self._timeline.lap()  # opening the sinks is no part of the first step

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        self._was_traced = self._timeline.was_traced
        self._latest = self._lap()
        self._steps_seen += 1

    def _lap(self) -> Seconds:
        seconds = self._timeline.lap()
        for name in BETWEEN_STEPS:
            if name in seconds:
                self._pauses[name].append(seconds[name])
        return seconds

    def measure(self, trainer: Any, loss: Any) -> Seconds:
        if not self._was_traced:
            if self._holds_warmup:  # warm-up steps count only if the run has no later ones
                self._sums.clear()
            self._holds_warmup = self._steps_seen <= WARMUP_STEPS
            self._sums.update(self._latest, step_time_s=step_record(trainer).get("step_time_s", 0), steps=1)
        # Zeros too, so that a column's positions are the ranks.
        return dict.fromkeys(self.names, 0.0) | _by_phase(self._latest, self.names)

    def combine(self, trainer: Any, values: dict[str, list[float]]) -> None:
        by_rank = [dict(zip(values, own, strict=True)) for own in zip(*values.values(), strict=True)]
        slowest = _find_slowest(by_rank)
        own = by_rank[slowest.get("slowest_rank", 0)]
        times = {f"{name}_s": seconds for name, seconds in own.items() if seconds}
        step_record(trainer).update({f"time/{name}": value for name, value in (times | slowest).items()})

    def after_train(self, trainer: Any) -> None:
        self._lap()  # the last checkpoint
        self._undo.close()
        if steps := self._sums.pop("steps", 0):
            own = {name: total / steps for name, total in self._sums.items()}
            own |= {name: fmean(seconds) for name, seconds in self._pauses.items()}
            run_summary(trainer)["phases"] = _summarise(ranks.gather(own), steps)

    def on_error(self, trainer: Any, error: BaseException) -> None:
        self._undo.close()


def _timed_backward(backward: Callable) -> Callable:
    def run(outputs: Any, *arguments: Any) -> Any:
        with backward_phase(outputs):
            return backward(outputs, *arguments)

    return run


def _by_phase(seconds: Seconds, names: tuple[str, ...] = PHASES) -> Seconds:
    """Sum the seconds by phase. A part, such as "hooks/WandBHook", counts towards its phase."""
    totals: Seconds = defaultdict(float)
    for name, value in seconds.items():
        totals[name.partition("/")[0]] += value
    return {name: totals[name] for name in names if name in totals}


def _find_slowest(by_rank: list[Seconds]) -> Record:
    """Find the rank that works longest, and by how much. Step times are equal, as the others wait."""
    if len(by_rank) == 1:
        return {}
    work = [sum(own.get(name, 0) for name in PHASES if name != WAITING) for own in by_rank]
    slowest = work.index(max(work))
    lead = work.pop(slowest) - fmean(work)
    return {"slowest_rank": slowest, "wait_for_slowest_s": lead}


def _summarise(means: list[Seconds], steps: int) -> Record:
    by_rank = [_by_phase(own) for own in means]
    slowest = _find_slowest(by_rank)
    own = means[slowest.get("slowest_rank", 0)]
    overhead = max(each.get("hooks", 0) + each.get("trainer", 0) for each in by_rank)
    return {
        "steps": steps,
        "step_time_s": own["step_time_s"],
        "seconds": _by_phase(own),
        "seconds_by_rank": by_rank,
        "seconds_by_hook": {name.removeprefix("hooks/"): own[name] for name in own if "hooks/" in name},
        "overhead": overhead / own["step_time_s"],
        **{f"{name}_s": own[name] for name in BETWEEN_STEPS if name in own},
        **slowest,
    }
