"""How long a run is, and its learning rate and stage of precision at each step."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llm_quant.config import RunConfig

_LABELS = {
    "warmup_steps": "warm-up steps",
    "decay": "LR_DECAY",
    "floor": "MIN_LR's share",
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

    @classmethod
    def of(cls, config: "RunConfig", steps_per_epoch: int) -> "Schedule":
        steps = config.max_steps or max(1, round(config.epochs * steps_per_epoch))
        warmup = config.warmup_steps
        if warmup is None and config.warmup_ratio is not None:
            warmup = math.ceil(round(config.warmup_ratio * steps, 6))  # 0.07 * 100 is a little above 7
        if warmup is None:
            warmup = round(config.warmup_epochs * steps_per_epoch)
        switches = [round(when * steps if when < 1 else when) for when in config.quantization_schedule]
        return cls(steps, warmup, config.lr_decay, config.min_lr / config.optimizer.lr, switches)

    def entry(self, step: int) -> int:
        """Which of the config's `quantizations` holds at this step. Step 0 counts as the first."""
        passed = [(after, index) for index, after in enumerate(self.switches, 1) if after < max(step, 1)]
        return max(passed, default=(0, 0))[1]

    @property
    def stage_starts(self) -> list[int]:
        """The first step of each stretch of one precision."""
        return sorted({1, *(after + 1 for after in self.switches if after < self.steps)})

    def factor(self, step: int) -> float:
        """Steps count from 1. The decay would reach its floor one step after the last, so no step is idle."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}[self.decay]
        return self.floor + (1 - self.floor) * left

    def changes_from(self, before: "Schedule") -> list[str]:
        pairs = {key: (getattr(before, key), value) for key, value in vars(self).items()}
        return [f"{_LABELS.get(key, key)} {old} → {new}" for key, (old, new) in pairs.items() if old != new]

    def agrees_with(self, other: "Schedule", steps: range) -> bool:
        """Whether both give these steps the same rates and recipes, as a constant rate does at any length."""
        return all(
            (self.factor(step), self.entry(step)) == (other.factor(step), other.entry(step)) for step in steps
        )

    def warms_up_like(self, other: "Schedule") -> bool:
        """For as many steps, or for the same share of another length, rounded down, up or to the nearest."""

        def shares(schedule: Schedule, below: float) -> tuple[float, float]:
            least = schedule.warmup_steps - below
            return least / schedule.steps, (least + 1) / schedule.steps

        ranges = (zip(shares(self, below), shares(other, below), strict=True) for below in (0, 0.5, 1))
        return self.warmup_steps == other.warmup_steps or any(max(low) < min(high) for low, high in ranges)
