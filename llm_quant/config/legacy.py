"""ColossalAI's configs of 2022, translated to today's settings before anything else reads them.

Each function takes an old form and returns the new one, with a notice for whatever runs as something else
or is not used. DeepSpeed's `fp16` dict, which GPT-NeoX's configs share, is translated here too.
"""

import logging
from typing import Any

from llm_quant import values
from llm_quant.config.limits import MOST_SEQUENCES
from llm_quant.errors import InputError

logger = logging.getLogger(__name__)

_ZERO_PARTS = ("model_config", "optimizer_config")
_DEEPSPEED_ZERO = (  # as ColossalAI 0.0 took it, beside `level` and `clip_grad`
    *("dynamic_loss_scale", "overlap_comm", "cpu_offload", "verbose"),
    *("offload_optimizer_config", "offload_param_config", "aio_config"),
)
_SCHEDULES = (None, "NonPipelineSchedule", "PipelineSchedule", "InterleavedPipelineSchedule")
_SCHEDULE_HINTS = ("tensor_shape", "scatter_gather_tensors")
_LOSS_SCALE: dict[str, values.Check] = {
    "initial_scale": values.positive,
    "min_scale": values.positive,
    "max_scale": values.positive,
    "growth_factor": values.positive,
    "backoff_factor": values.fraction,
    "growth_interval": values.whole(1),
    "hysteresis": values.whole(1),
}
_FP16_SWITCHES = ("enabled", "fp16")  # DeepSpeed's and GPT-NeoX's
_FP16_UNUSED = ("verbose", "log_num_zeros_in_grad", "dynamic_grad_scale", "opt_level", "loss_scale")
_FP16_RENAMED = {
    "init_scale": "initial_scale",
    "initial_scale_power": "initial_scale",
    "loss_scale_window": "growth_interval",
    "min_loss_scale": "min_scale",
}


def translate(given: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return today's settings, and ColossalAI's mixed-precision mode, which casts an fp32 model to fp16."""
    model, parallel = (values.options(key, given.get(key, {})) for key in ("model", "parallel"))
    if model.pop("num_chunks", 1) != 1:
        logger.warning("model.num_chunks is not used: each stage holds one run of consecutive blocks.")
    has_dim = "dim" in model and _is_gpt(model)  # titans' older name
    if has_dim and model.setdefault("hidden_size", model["dim"]) != model.pop("dim"):
        raise InputError(
            "model.dim and model.hidden_size are two names of one setting, and differ. Keep one."
        )
    if "data" in parallel:
        del parallel["data"]
        logger.warning("parallel.data is not used: as in ColossalAI, the remaining ranks are data parallel.")
    has_pipeline, has_tensor = (_is_split(parallel.get(key)) for key in ("pipeline", "tensor"))
    today = {**given, "model": model, "parallel": parallel}
    zero = values.options("zero", given.get("zero", {}))
    zero_clipping = zero.pop("clip_grad", 0) if "level" in zero else 0
    today["zero"] = _zero(zero, has_pipeline or has_tensor)
    count = _micro_batches(today.pop("schedule", {}), has_pipeline)
    if count and today.setdefault("NUM_MICRO_BATCHES", count) != count:
        raise InputError("NUM_MICRO_BATCHES and schedule.num_microbatches differ. Keep one.")

    known = ["mode", "clip_grad_norm", *_LOSS_SCALE, *_FP16_RENAMED, *_FP16_SWITCHES, *_FP16_UNUSED]
    fp16 = values.options("fp16", given.get("fp16") or {}, known)
    norms = {"fp16.clip_grad_norm": fp16.get("clip_grad_norm", 0), "zero.clip_grad": zero_clipping}
    for key, norm in norms.items():
        if values.non_negative(key, norm) and today.setdefault("clip_grad_norm", norm) != norm:
            raise InputError(f"clip_grad_norm and {key} differ. Keep one.")
    today["fp16"], amp_mode = _fp16(fp16)
    return today, amp_mode


def _is_gpt(model: dict[str, Any]) -> bool:
    """Return whether the model is our GPT or titans'. Any other has arguments of its own."""
    kind = model.get("type")
    is_builtin = getattr(kind, "__module__", "").startswith(("titans.", "llm_quant.models."))
    return (isinstance(kind, str) or is_builtin) and model.keys().isdisjoint(("config", "pretrained"))


def _is_split(setting: Any) -> bool:
    return (setting.get("size") if isinstance(setting, dict) else setting) not in (None, 1)


def _say_unused(setting: str, keys: list[str], why: str) -> None:
    if keys:
        logger.warning(f"Not used: {', '.join(f'{setting}.{key}' for key in keys)}. {why}")


def _zero(setting: Any, is_model_parallel: bool) -> dict[str, Any]:
    if "level" in setting:
        zero = values.options("zero", setting, ("level", *_DEEPSPEED_ZERO))
        version, stage = "0.0", values.whole(0, 3)("zero.level", zero.pop("level"))
        unused = list(zero)
    else:
        zero = values.options("zero", setting, ("stage", *_ZERO_PARTS))
        version, stage = None, zero.get("stage", 0)
        if zero and "stage" not in zero:
            version, stage = "0.1", 1 if is_model_parallel else 3
        parts = {part: values.options(f"zero.{part}", zero.get(part) or {}) for part in _ZERO_PARTS}
        unused = [f"{part}.{key}" for part in parts for key in parts[part]]
    if version:
        on_titans = ", or as stage 2 on titans' own models" if stage == 3 else ""
        logger.warning(f"zero has ColossalAI {version}'s form, and runs as dict(stage={stage}){on_titans}.")
    _say_unused("zero", unused, "Nothing is offloaded, and no dtype is changed.")
    return {"stage": stage}


def _micro_batches(setting: Any, has_pipeline: bool) -> int | None:
    """Return a `schedule`'s number of micro-batches, which is all of it that is still used."""
    known = ("type", "num_microbatches", "num_model_chunks", *_SCHEDULE_HINTS)
    schedule = values.options("schedule", setting, known)
    kind = getattr(schedule.get("type"), "__name__", schedule.get("type"))
    if kind not in _SCHEDULES:
        raise values.refuse("schedule.type", kind, "PipelineSchedule")
    if kind == "InterleavedPipelineSchedule" or schedule.get("num_model_chunks", 1) != 1:
        logger.warning("The interleaved schedule runs as 1F1B, which gives the same losses.")
    if kind == "NonPipelineSchedule" and has_pipeline:
        logger.warning("schedule.type is not used: parallel.pipeline needs the 1F1B schedule.")
    hints = [key for key in _SCHEDULE_HINTS if key in schedule]
    _say_unused("schedule", hints, "The stages work out what they send.")
    count = schedule.get("num_microbatches")
    return None if count is None else values.whole(1, MOST_SEQUENCES)("schedule.num_microbatches", count)


def _fp16(fp16: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return the loss scale's settings under our names, and the mode in lower case."""
    if fp16.get("loss_scale") == 0:  # DeepSpeed's way to ask for a dynamic one
        del fp16["loss_scale"]
    unused = [key for key in _FP16_UNUSED if key in fp16]
    _say_unused("fp16", unused, "An fp16 loss is always scaled dynamically.")
    switches = [values.flag(f"fp16.{key}", fp16[key]) for key in _FP16_SWITCHES if key in fp16]
    mode = fp16.get("mode") or ("naive" if switches else None)
    if mode is not None:
        mode = values.one_of("naive", "torch", "apex")("fp16.mode", getattr(mode, "value", mode))
    if (power := fp16.get("initial_scale_power")) is not None:
        fp16["initial_scale_power"] = 2 ** values.whole(0, 127)("fp16.initial_scale_power", power)
    loss_scale = {}
    for key, value in fp16.items():
        if (ours := _FP16_RENAMED.get(key, key)) in loss_scale:
            raise InputError(f"fp16.{key} sets {ours} a second time. Keep one.")
        if ours in _LOSS_SCALE:
            loss_scale[ours] = _LOSS_SCALE[ours](f"fp16.{key}", value)
    if not all(switches):
        logger.warning("fp16 is switched off, so its loss scale is not used. model.dtype holds as it is.")
        return {}, None
    return loss_scale, mode
