"""The `fp16` setting."""

import logging
from typing import Any

from llm_quant.config import values
from llm_quant.errors import InputError

logger = logging.getLogger(__name__)

_LOSS_SCALE: dict[str, values.Check] = {
    "initial_scale": values.positive,
    "min_scale": values.positive,
    "max_scale": values.positive,
    "growth_factor": values.positive,
    "backoff_factor": values.fraction,
    "growth_interval": values.whole(1),
    "hysteresis": values.whole(1),
}
# torch's name, and DeepSpeed's.
_ALSO_CALLED = {
    "init_scale": "initial_scale",
    "initial_scale_power": "initial_scale",
    "loss_scale_window": "growth_interval",
    "min_loss_scale": "min_scale",
}
_SWITCHES = ("enabled", "fp16")  # DeepSpeed's and GPT-NeoX's
# Of ColossalAI's naive mode, and of Apex.
_OLD_FP16 = ("verbose", "log_num_zeros_in_grad", "dynamic_grad_scale", "opt_level", "loss_scale")


def read_fp16(setting: Any) -> tuple[str | None, dict[str, Any], float]:
    """ColossalAI's mixed-precision mode in lower case, our loss scaler's arguments, and the clipping norm."""
    known = ["mode", "clip_grad_norm", *_LOSS_SCALE, *_ALSO_CALLED, *_SWITCHES, *_OLD_FP16]
    given = values.options("fp16", setting or {}, known)
    if given.get("loss_scale") == 0:  # DeepSpeed's way to ask for a dynamic one
        del given["loss_scale"]
    if old := [key for key in _OLD_FP16 if key in given]:
        logger.warning(f"Not used, of fp16: {', '.join(old)}. An fp16 loss is always scaled dynamically.")
    given = {key: value for key, value in given.items() if key not in old}
    clipping = values.non_negative("fp16.clip_grad_norm", given.pop("clip_grad_norm", 0))
    switches = [values.flag(f"fp16.{key}", given.pop(key)) for key in _SWITCHES if key in given]
    mode = given.pop("mode", None) or ("naive" if switches else None)
    if mode is not None:
        mode = values.one_of("naive", "torch", "apex")("fp16.mode", getattr(mode, "value", mode))
    if (power := given.get("initial_scale_power")) is not None:
        given["initial_scale_power"] = 2 ** values.whole(0, below=128)("fp16.initial_scale_power", power)
    scaler = {}
    for key, value in given.items():
        if (ours := _ALSO_CALLED.get(key, key)) in scaler:
            raise InputError(f"fp16.{key} sets {ours} a second time. Keep one.")
        scaler[ours] = _LOSS_SCALE[ours](f"fp16.{key}", value)
    if not all(switches):
        logger.warning("fp16 is switched off, so its loss scale is not used. model.dtype holds as it is.")
        return None, {}, clipping
    return mode, scaler, clipping
