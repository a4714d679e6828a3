"""The `fp16` setting: the arguments of the loss scale."""

from typing import Any

from llm_quant import values

LOSS_SCALE: dict[str, values.Check] = {
    "initial_scale": values.positive,
    "min_scale": values.positive,
    "max_scale": values.positive,
    "growth_factor": values.positive,
    "backoff_factor": values.fraction,
    "growth_interval": values.whole(1),
    "hysteresis": values.whole(1),
}


def read_loss_scale(setting: Any) -> dict[str, Any]:
    given = values.options("fp16", setting, LOSS_SCALE)
    return {key: LOSS_SCALE[key](f"fp16.{key}", value) for key, value in given.items()}
