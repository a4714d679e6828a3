"""Learning rates that a user's code decides: a function as `LR_DECAY`, and ColossalAI's `lr_scheduler`."""

import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from llm_quant import values
from llm_quant.errors import InputError, did_you_mean

DECAYS = ("cosine", "linear", "constant", "wsd")
_MOST_STEPS = 2**22  # a scheduler is asked for each in turn, which takes seconds for so many


def read_decay(key: str, value: Any) -> str | Callable[[float], float]:
    if isinstance(value, str) and value.startswith("lambda"):
        raise InputError(f"{key} is text here. A function must be written in the config file.")
    if not callable(value):
        return values.one_of(*DECAYS)(key, value)

    def checked(done: float) -> float:
        try:
            factor = float(value(done))
        except Exception as error:
            raise InputError(f"{key}({done:g}) fails: {type(error).__name__}: {error}") from None
        if not 0 <= factor < math.inf:
            raise InputError(f"{key}({done:g}) is {factor}: it must be a factor on the rate, 0 or more.")
        return factor

    checked(0.0)
    return checked


@dataclass(frozen=True)
class Scheduler:
    kind: Callable[..., Any]
    arguments: dict[str, Any]
    by_epoch: bool  # whether its steps are epochs
    warmup_epochs: float | None

    def factors(self, lr: float, steps: int, steps_per_epoch: int) -> Callable[[int], float]:
        """Return the factor on `lr` as a function of the step, by running the scheduler on a dummy."""
        unit = steps_per_epoch if self.by_epoch else 1
        count, arguments = -(-steps // unit), dict(self.arguments)
        if count > _MOST_STEPS:
            raise InputError(f"lr_scheduler takes at most {_MOST_STEPS:,} steps. Give LR_DECAY a function.")
        if "total_steps" in inspect.signature(self.kind).parameters:
            arguments.setdefault("total_steps", count)
        if self.warmup_epochs is not None:
            arguments["warmup_steps"] = round(self.warmup_epochs * steps_per_epoch / unit)
        try:
            rates = _rates(self.kind, arguments, lr, count)
        except Exception as error:
            raise InputError(f"lr_scheduler: {self.kind.__name__} fails: {error}") from None
        return lambda step: rates[(step - 1) // unit] / lr


def _rates(kind: Callable[..., Any], arguments: dict[str, Any], lr: float, count: int) -> list[float]:
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr, momentum=0.5)
    (group,) = optimizer.param_groups
    rates: list[float] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer never steps
        scheduler = kind(optimizer, **arguments)
        while len(rates) < count:
            if rates:
                scheduler.step()
            rates.append(float(group["lr"]))
    if group["momentum"] != 0.5:
        raise ValueError("it also sets the momentum, and only the rate is taken. Give cycle_momentum=False.")
    if not all(-1e-12 < rate < math.inf for rate in rates):
        raise ValueError("it gives a rate that is negative, or not finite.")
    return rates


def read_scheduler(key: str, value: Any) -> Scheduler:
    from colossalai.nn import lr_scheduler

    given = values.options(key, value)  # a copy, which is left with the scheduler's own arguments
    kind, homes = given.pop("type", None), (lr_scheduler, torch.optim.lr_scheduler)
    known = {name: getattr(home, name) for home in homes[::-1] for name in dir(home) if name[0].isupper()}
    if not callable(found := known.get(kind) if isinstance(kind, str) else kind):
        hint = did_you_mean(str(kind), known) or ' Name one such as "CosineAnnealingWarmupLR".'
        raise InputError(f"{key}.type = {kind!r} is not a scheduler.{hint}")
    if (warmup := given.pop("warmup_epochs", None)) is not None and "warmup_steps" in given:
        raise InputError(f"{key} has both warmup_epochs and warmup_steps. Keep one.")
    by_epoch = values.flag(f"{key}.by_epoch", given.pop("by_epoch", False))
    warmup = None if warmup is None else values.non_negative(f"{key}.warmup_epochs", warmup)
    return Scheduler(found, given, by_epoch, warmup)
