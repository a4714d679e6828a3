"""Dynamic loss scaling, which keeps fp16 gradients from underflowing."""

from dataclasses import dataclass, field

from llm_quant.errors import InputError


@dataclass
class LossScaler:
    """Shrinks the scale when gradients overflow and grows it while they do not. Names are ColossalAI's.

    `hysteresis` is how many overflows it takes, since the scale last grew, before it starts to shrink.
    """

    initial_scale: float = 2.0**16
    min_scale: float = 1.0
    max_scale: float = 2.0**32
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 1000
    hysteresis: int = 1
    scale: float = field(init=False)
    good_steps: int = field(init=False, default=0)
    overflows: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        if not min(self.initial_scale, self.min_scale, self.max_scale) > 0:
            raise InputError("The loss scale's initial_scale, min_scale and max_scale must be above 0.")
        self.scale = float(self.initial_scale)

    def update(self, overflowed: bool) -> None:
        if overflowed:
            self.good_steps = 0
            self.overflows += 1
            if self.overflows >= self.hysteresis:
                self.scale = max(self.scale * self.backoff_factor, self.min_scale)
            return
        self.good_steps += 1
        if self.good_steps == self.growth_interval:
            self.good_steps = self.overflows = 0
            self.scale = min(self.scale * self.growth_factor, self.max_scale)
