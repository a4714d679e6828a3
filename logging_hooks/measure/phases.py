"""Time per phase of a step, and the rank that the others wait for."""

import contextlib
from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import Any

from logging_hooks import ranks
from logging_hooks.measure.speed import SpeedHook
from logging_hooks.rates import WARMUP_STEPS
from logging_hooks.record import STEP_END, Record, run_summary, step_record, training_clock
from logging_hooks.reduce import PerRankHook, require
from logging_hooks.timeline import WAITING, Timeline, backward_phase, phase, replacing, timing_waits

PHASES = ("batch", "forward", "head", "backward", WAITING, "optimizer", "hooks", "trainer")
BETWEEN_STEPS = ("checkpoint", "validation")

Seconds = dict[str, float]


class PhaseHook(PerRankHook):
    """Records the slowest rank's time in each phase, and marks the phases for Nsight and `TraceHook`.

    The summary's `phases` holds each rank's means, without the warm-up and the steps that were traced.
    """

    names = (*PHASES, *BETWEEN_STEPS)
    _running: "PhaseHook | None" = None

    def __init__(self) -> None:
        super().__init__(priority=STEP_END - 1)
        self._undo = contextlib.ExitStack()

    def after_hook_is_attached(self, trainer: Any) -> None:
        super().after_hook_is_attached(trainer)
        require(trainer, SpeedHook)  # its step time is what the phases are held against

    def before_train(self, trainer: Any) -> None:
        if PhaseHook._running is not None:  # a stock `fit` raised, and the script went on
            PhaseHook._running._stop()
        PhaseHook._running = self
        self._timeline = Timeline.active = Timeline(ranks.on_gpu())
        self._undo.enter_context(
            replacing(training_clock(trainer), "on_change", lambda _: self._timeline.set_outside)
        )
        self._steps_seen = self._steps_summed = 0
        self._holds_warmup = False
        self._sums: Counter[str] = Counter()
        self._pauses: Counter[str] = Counter()
        self._paused: Counter[str] = Counter()
        if ranks.world_size() > 1:
            self._undo.enter_context(timing_waits(self._timeline))
        own = getattr(trainer.engine, "timed_modules", None)
        for name, module in {"forward": trainer.engine.model, **(own or {})}.items():
            self._undo.enter_context(replacing(module, "forward", phase(name)))
        if own is None:
            self._time_stock_trainer(trainer)

    def _time_stock_trainer(self, trainer: Any) -> None:
        """It marks no phases itself, as ours does."""

        def timed_backward(backward: Callable) -> Callable:
            def run(outputs: Any, *arguments: Any) -> Any:
                with backward_phase(outputs):
                    return backward(outputs, *arguments)

            return run

        engine = trainer.engine
        for owner, method, wrap in (
            (engine.schedule, "load_batch", phase("batch")),
            (engine, "execute_schedule", phase("forward", "schedule")),
            (engine, "backward", timed_backward),
            (engine, "backward_by_grad", timed_backward),
            (engine, "zero_grad", phase("optimizer")),
            (engine, "step", phase("optimizer")),
            (trainer, "_call_hooks", phase("hooks")),
            (trainer, "_call_timer", phase("trainer")),
        ):
            self._undo.enter_context(replacing(owner, method, wrap))

    def before_train_iter(self, trainer: Any) -> None:
        if not self._steps_seen:
            self._timeline.lap()  # opening the sinks is no part of the first step

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        self._was_traced = self._timeline.was_traced
        self._latest = self._lap()
        self._steps_seen += 1

    def _lap(self) -> Seconds:
        seconds = self._timeline.lap()
        between = {name: seconds[name] for name in BETWEEN_STEPS if name in seconds}
        self._pauses.update(between.keys())
        self._paused.update(between)
        return seconds

    def measure(self, trainer: Any, loss: Any) -> Seconds:
        if not self._was_traced:
            if self._holds_warmup:  # which counts only for a run that has no later step to show
                self._sums, self._steps_summed = Counter(), 0
            self._holds_warmup = self._steps_seen <= WARMUP_STEPS
            self._sums.update(self._latest, step_time_s=step_record(trainer).get("step_time_s", 0))
            self._steps_summed += 1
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
        self._stop()
        if not self._steps_summed:
            return
        own = {name: total / self._steps_summed for name, total in self._sums.items()}
        own |= {name: self._paused[name] / count for name, count in self._pauses.items()}
        run_summary(trainer)["phases"] = _summarise(ranks.gather_objects(own), self._steps_summed)

    def on_error(self, trainer: Any, error: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        PhaseHook._running = Timeline.active = None
        self._undo.close()


def _by_phase(seconds: Seconds, names: tuple[str, ...] = PHASES) -> Seconds:
    """A part, such as "hooks/WandBHook", counts towards its phase."""
    totals: Counter[str] = Counter()
    for name, value in seconds.items():
        totals.update({name.partition("/")[0]: value})
    return {name: totals[name] for name in names if name in totals}


def _find_slowest(by_rank: list[Seconds]) -> Record:
    """Ranks keep in step, so all take as long. The slowest is the one that works longest and waits least."""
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
    return {
        "steps": steps,
        "step_time_s": own["step_time_s"],
        "seconds": _by_phase(own),
        "seconds_by_rank": by_rank,
        "seconds_by_hook": {name.removeprefix("hooks/"): own[name] for name in own if "hooks/" in name},
        "overhead": max(each.get("hooks", 0) + each.get("trainer", 0) for each in by_rank)
        / own["step_time_s"],
        **{f"{name}_s": own[name] for name in BETWEEN_STEPS if name in own},
        **slowest,
    }
