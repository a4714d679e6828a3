"""From the values that a config file defines to a checked `RunConfig`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llm_quant.config import legacy
from llm_quant.config.parallel import read_parallel
from llm_quant.config.rates import read_decay, read_scheduler
from llm_quant.config.schema import SETTINGS, RunConfig, all_keys
from llm_quant.errors import InputError
from llm_quant.precision.activations.packing import parse_saved_activations
from llm_quant.precision.communication import Communication, parse_communication
from llm_quant.precision.formats.dtypes import parse_dtype
from llm_quant.precision.layers.lora import parse_lora
from llm_quant.precision.optim.choose import read_optimizer
from llm_quant.precision.optim.protocol import UPDATES, parse_step_in_backward
from llm_quant.precision.recipes.choices import parse_quantization
from llm_quant.precision.recipes.schedule import parse_schedule
from llm_quant.precision.weights.grid import parse_stored_weights
from llm_quant.values import Check, non_negative, one_of, positive, refuse, text


def read_config(path: Path, defined: dict[str, Any]) -> RunConfig:
    """Check every setting. A key that is set to None counts as not set."""
    written = {key: value for key, value in defined.items() if key in all_keys() and value is not None}
    given, amp_mode = legacy.translate(written)

    def read(key: str, check: Check, default: Any = None) -> Any:
        return check(key, given[key]) if key in given else default

    if given.get("SEQ_LEN", 0) != given.get("SEQ_LENGTH", 0) and {"SEQ_LEN", "SEQ_LENGTH"} <= given.keys():
        raise InputError("SEQ_LEN and SEQ_LENGTH are two names of one setting, and differ. Keep one.")
    settings = {
        each.field: read(key, each.check)
        for each in SETTINGS.values()
        for key in (each.key, *each.also)
        if each.check and key in given
    }
    for key in ("BATCH_SIZE", "SEQ_LENGTH"):
        if SETTINGS[key].field not in settings:
            raise InputError(f"{key} is not set. Add it to the file, or pass --set {key}=N.")
    if "DATA" not in defined and os.environ.get("DATA"):
        settings["data"] = os.environ["DATA"]
    model = given["model"]
    if "type" not in model:
        raise InputError("model.type is not set. Write, say, model = dict(type=quant_gpt2_small).")
    if model.get("pretrained") is not None:
        if "init_from" in settings:
            raise InputError("model.pretrained and INIT_FROM both name the weights to start from. Keep one.")
        settings["init_from"] = text("model.pretrained", model["pretrained"])
    hooks = given.get("hooks", ())
    if not isinstance(hooks, list | tuple):
        raise refuse("hooks", hooks, "a list")

    lr, decay = read("LEARNING_RATE", positive), read("WEIGHT_DECAY", non_negative)
    optimizer = read_optimizer(given.get("optimizer"), lr, decay)
    if settings.get("min_lr", 0) > optimizer.lr:
        raise refuse("MIN_LR", given["MIN_LR"], f"at most the learning rate, {optimizer.lr}")
    return RunConfig(
        model=model,
        quantization=parse_quantization(given.get("quantization")),
        quantization_schedule=parse_schedule(given.get("quantization_schedule")),
        saved_activations=read("SAVED_ACTIVATIONS", parse_saved_activations),
        stored_weights=parse_stored_weights(given.get("STORED_WEIGHTS")),
        weight_update=read("WEIGHT_UPDATE", one_of(*UPDATES)),
        optimizer=optimizer,
        lora=read("lora", parse_lora),
        loss=given.get("loss"),
        teacher_dtype=read("TEACHER_DTYPE", lambda key, value: parse_dtype(value, key)),
        lr_decay=read("LR_DECAY", read_decay, "cosine"),
        lr_scheduler=read("lr_scheduler", read_scheduler),
        parallel=read_parallel(given),
        step_in_backward=read("STEP_IN_BACKWARD", parse_step_in_backward, False),
        loss_scale=given["fp16"],
        communication=read("communication", parse_communication, Communication()),
        hooks=tuple(hooks),
        amp_mode=amp_mode,
        path=path,
        values=defined,
        given=frozenset(written).union(*(_inner_keys(key, value) for key, value in written.items())),
        **settings,
    )


def _inner_keys(key: str, value: Any) -> list[str]:
    items = value.items() if isinstance(value, Mapping) else ()
    return [f"{key}.{inner}" for inner, each in items if each is not None]
