"""How long a run is, and its learning rate and phase of precision at each step."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import cast

from llm_quant.config import RunConfig
from llm_quant.runs.metadata import StoredSchedule

Factors = Callable[[int], float]  # on the rate, by step
_OWN = "custom "  # and a digest of the rates, which is all that is stored of a user's own
_MOST_HASHED_STEPS = 2**22  # of a longer run, the digest takes so many, evenly spread
_LABELS = {
    "warmup_steps": "warm-up steps",
    "decay": "LR_DECAY",
    "floor": "MIN_LR's share",
    "decay_steps": "steps of decay",
    "switches": "the precision's switches",
}


@dataclass(frozen=True)
class Schedule:
    steps: int
    warmup_steps: int
    decay: str
    floor: float  # MIN_LR as a share of the rate
    # For each entry of quantization_schedule, the step after which it applies.
    switches: list[int] = field(default_factory=list)
    decay_steps: int = 0  # of "wsd", at the end
    own: Factors | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, config: RunConfig, steps_per_epoch: int) -> "Schedule":
        steps = config.max_steps or max(1, round(config.epochs * steps_per_epoch))
        warmup = config.warmup_steps
        if warmup is None and config.warmup_ratio is not None:
            warmup = math.ceil(round(config.warmup_ratio * steps, 6))  # 0.07 * 100 is a little above 7
        if warmup is None:
            warmup = round(config.warmup_epochs * steps_per_epoch)
        switches = [round(when * steps if when < 1 else when) for when in config.quantization_schedule]
        decay, floor = config.lr_decay, config.min_lr / config.optimizer.lr
        if config.lr_scheduler is not None:
            factors = config.lr_scheduler.factors(config.optimizer.lr, steps, steps_per_epoch)
            return cls._custom(factors, steps, 0, 0.0, switches)
        if callable(decay):
            return cls._custom(lambda step: decay((step - 1) / steps), steps, warmup, floor, switches)
        asked = config.decay_steps or math.ceil(round(config.decay_ratio * steps, 6))
        decay_steps = min(asked, max(steps - warmup, 0)) if decay == "wsd" else 0
        return cls(steps, warmup, decay, floor, switches, decay_steps)

    @classmethod
    def _custom(cls, own: Factors, steps: int, warmup: int, floor: float, switches: list[int]) -> "Schedule":
        digest = hashlib.sha256()
        for step in range(1, steps + 1, -(-steps // _MOST_HASHED_STEPS)):
            digest.update(f"{own(step):.9g} ".encode())
        return cls(steps, warmup, _OWN + digest.hexdigest()[:8], floor, switches, own=own)

    def to_json(self) -> StoredSchedule:
        stored = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        return cast(StoredSchedule, stored)

    @property
    def last_stable_steps(self) -> tuple[int, ...]:
        """The step before the decay of "wsd", if there is one. A longer run can branch from there."""
        return (self.steps - self.decay_steps,) if 0 < self.decay_steps < self.steps else ()

    def entry(self, step: int) -> int:
        """Return the index in the config's `quantizations` for this step. Step 0 counts as the first."""
        passed = [(after, index) for index, after in enumerate(self.switches, 1) if after < max(step, 1)]
        return max(passed, default=(0, 0))[1]

    @property
    def phase_starts(self) -> list[int]:
        """The first step of each phase."""
        return sorted({1, *(after + 1 for after in self.switches if after < self.steps)})

    def factor(self, step: int) -> float:
        """Return the factor on the learning rate at a step, counted from 1.

        The decay would reach its floor one step after the last, so that no step is idle.
        """
        warm = min(1, step / self.warmup_steps) if self.warmup_steps else 1
        if self.own is not None:
            return warm * (self.floor + (1 - self.floor) * self.own(step))
        before = self.steps - self.decay_steps if self.decay == "wsd" else self.warmup_steps
        if step <= before:
            return warm
        done = (step - 1 - before) / (self.steps - before)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}.get(self.decay, 1 - done)
        return self.floor + (1 - self.floor) * left

    def changes_from(self, before: "Schedule") -> list[str]:
        pairs = {key: (getattr(before, key), value) for key, value in self.to_json().items()}
        return [f"{_LABELS.get(key, key)} {old} → {new}" for key, (old, new) in pairs.items() if old != new]

    def agrees_with(self, other: "Schedule", steps: range) -> bool:
        """Return whether both give these steps the same rates and recipes, whatever their lengths."""
        if self.decay.startswith(_OWN) or other.decay.startswith(_OWN):
            return self == other
        return all(
            (self.factor(step), self.entry(step)) == (other.factor(step), other.entry(step)) for step in steps
        )

    def warms_up_like(self, other: "Schedule") -> bool:
        """Return whether both warm up for as many steps, or for one share of their lengths, rounded."""

        def shares(schedule: Schedule, below: float) -> tuple[float, float]:
            least = schedule.warmup_steps - below
            return least / schedule.steps, (least + 1) / schedule.steps

        ranges = (zip(shares(self, below), shares(other, below), strict=True) for below in (0, 0.5, 1))
        return self.warmup_steps == other.warmup_steps or any(max(low) < min(high) for low, high in ranges)
