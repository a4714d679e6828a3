"""Every setting that a run reads, typed and checked."""

import os
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from llm_quant.config import legacy
from llm_quant.config.blend import read_data
from llm_quant.config.limits import MOST_EPOCHS, MOST_LENGTH, MOST_SECONDS, MOST_SEQUENCES, MOST_WORKERS
from llm_quant.config.parallel import Parallel, read_parallel
from llm_quant.config.rates import Scheduler, read_decay, read_scheduler
from llm_quant.config.source import Source
from llm_quant.errors import InputError
from llm_quant.precision.activations.packing import parse_saved_activations
from llm_quant.precision.communication import Communication, parse_communication
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.optim.choose import read_optimizer
from llm_quant.precision.optim.protocol import UPDATES, parse_step_in_backward
from llm_quant.precision.optim.spec import OptimizerSpec
from llm_quant.precision.recipes.choices import Choice, parse_quantization
from llm_quant.precision.recipes.schedule import QuantizationSchedule, parse_schedule
from llm_quant.values import (
    Check,
    flag,
    fraction,
    non_negative,
    one_of,
    positive,
    refuse,
    shares,
    text,
    texts,
    whole,
)


def _setting(key: str, check: Check, default: Any = None) -> Any:
    """A field that holds the value of one key."""
    return field(default=default, metadata={"key": key, "check": check})


@dataclass(frozen=True)
class RunConfig:
    """docs/configs.md explains each field under its key."""

    path: Path
    model: dict[str, Any]
    optimizer: OptimizerSpec
    batch_size: int = _setting("BATCH_SIZE", whole(1, MOST_SEQUENCES), MISSING)
    seq_length: int = _setting("SEQ_LENGTH", whole(2, MOST_LENGTH), MISSING)
    quantization: dict[str, Choice] = field(default_factory=dict)
    quantization_schedule: QuantizationSchedule = field(default_factory=dict)
    weight_update: str | None = _setting("WEIGHT_UPDATE", one_of(*UPDATES))
    saved_activations: Quantizer | None = _setting("SAVED_ACTIVATIONS", parse_saved_activations)  # noqa: RUF009
    step_in_backward: bool | str = _setting("STEP_IN_BACKWARD", parse_step_in_backward, False)
    parallel: Parallel = field(default_factory=Parallel)
    communication: Communication = _setting("communication", parse_communication, Communication())  # noqa: RUF009
    timeout: float = _setting("TIMEOUT", partial(positive, most=MOST_SECONDS), 600.0)
    amp_mode: str | None = None
    loss_scale: dict[str, Any] = field(default_factory=dict)
    total_batch: int | None = _setting("TOTAL_BATCH_SIZE", whole(1))  # only tells what BATCH_SIZE means
    accumulation: int = _setting("gradient_accumulation", whole(1, MOST_SEQUENCES), 1)
    clip_grad_norm: float = _setting("clip_grad_norm", non_negative, 0.0)
    epochs: float = _setting("NUM_EPOCHS", partial(positive, most=MOST_EPOCHS), 1.0)
    max_steps: int | None = _setting("MAX_STEPS", whole(1))
    warmup_epochs: float = _setting("WARMUP_EPOCHS", partial(non_negative, most=MOST_EPOCHS), 0.0)
    warmup_steps: int | None = _setting("WARMUP_STEPS", whole(0))
    warmup_ratio: float | None = _setting("WARMUP_RATIO", fraction)
    lr_decay: str | Callable[[float], float] = _setting("LR_DECAY", read_decay, "cosine")  # noqa: RUF009
    decay_ratio: float = _setting("DECAY_RATIO", partial(positive, most=1), 0.2)
    decay_steps: int | None = _setting("DECAY_STEPS", whole(1))
    lr_scheduler: Scheduler | None = _setting("lr_scheduler", read_scheduler)  # noqa: RUF009
    min_lr: float = _setting("MIN_LR", non_negative, 0.0)
    decay_vectors: bool = _setting("DECAY_VECTORS", flag, True)
    freeze: tuple[str, ...] = _setting("FREEZE", texts, ())
    seed: int = _setting("SEED", whole(0, 2**32 - 1), 1024)
    compile: bool | None = _setting("COMPILE", flag)
    tf32: bool = _setting("TF32", flag, False)
    deterministic: bool = _setting("DETERMINISTIC", flag, False)
    init_from: str | None = _setting("INIT_FROM", text)
    branch_from: str | None = _setting("BRANCH_FROM", text)
    data: str | tuple[tuple[str, float], ...] | None = _setting("DATA", read_data)
    val_data: str | None = _setting("VAL_DATA", text)
    data_rules: int | None = _setting("DATA_RULES", whole(1, 3))
    tokenizer: str | None = _setting("TOKENIZER", text)
    split: tuple[float, float, float] | None = _setting("SPLIT", shares)
    loader_workers: int = _setting("LOADER_WORKERS", whole(0, MOST_WORKERS), 0)
    eval_steps: int = _setting("EVAL_STEPS", whole(0), 0)
    eval_batches: int = _setting("EVAL_BATCHES", whole(1), 20)
    save_steps: int = _setting("SAVE_STEPS", whole(0), 1000)
    keep_checkpoints: int = _setting("KEEP_CHECKPOINTS", whole(1), 2)
    diagnostics_steps: int = _setting("DIAGNOSTICS_STEPS", whole(0), 200)
    peak_tflops: float | None = _setting("PEAK_TFLOPS", positive)
    log_steps: int | None = _setting("LOG_STEPS", whole(1))
    tensorboard: bool = _setting("TENSORBOARD", flag, False)
    log_path: str | None = _setting("LOG_PATH", text)
    loss: Any = None
    hooks: tuple[Any, ...] = ()
    base_files: tuple[Path, ...] = ()  # that the file builds on
    values: dict[str, Any] = field(default_factory=dict)  # all that the file defines, as it wrote it
    notices: tuple[str, ...] = ()
    places: dict[str, str] = field(default_factory=dict, compare=False)  # each key's file and line
    source: Source | None = field(default=None, compare=False, repr=False)

    def compiles_on(self, device_type: str) -> bool:
        """By default on a GPU, which an uncompiled step leaves waiting for Python."""
        return device_type == "cuda" and not self.deterministic if self.compile is None else self.compile

    @property
    def quantizations(self) -> list[dict[str, Choice]]:
        """`quantization`, and then each entry of its schedule."""
        return [self.quantization, *self.quantization_schedule.values()]


_FIELDS = {each.metadata["key"]: each for each in fields(RunConfig) if each.metadata}
_FIELDS["SEQ_LEN"] = _FIELDS["SEQ_LENGTH"]
_PRECISION = ("quantization", "quantization_schedule", "fp16")
_COMPOUND = ("model", "optimizer", "LEARNING_RATE", "WEIGHT_DECAY", "loss", "hooks")
_LAYOUT = ("parallel", "zero", "schedule", "NUM_MICRO_BATCHES")
KEYS = (*_FIELDS, *_PRECISION, *_COMPOUND, *_LAYOUT)


def read_config(path: Path, defined: dict[str, Any]) -> RunConfig:
    """A key set to None counts as not set."""
    written = {key: value for key, value in defined.items() if key in KEYS and value is not None}
    given, amp_mode = legacy.translate(written)
    if given.get("SEQ_LEN", 0) != given.get("SEQ_LENGTH", 0) and {"SEQ_LEN", "SEQ_LENGTH"} <= given.keys():
        raise InputError("SEQ_LEN and SEQ_LENGTH are two names of one setting, and differ. Keep one.")
    settings = {
        each.name: each.metadata["check"](key, given[key]) for key, each in _FIELDS.items() if key in given
    }
    for key in ("BATCH_SIZE", "SEQ_LENGTH"):
        if _FIELDS[key].name not in settings:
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

    lr, decay = (given.get(key) for key in ("LEARNING_RATE", "WEIGHT_DECAY"))
    optimizer = read_optimizer(
        given.get("optimizer"),
        None if lr is None else positive("LEARNING_RATE", lr),
        None if decay is None else non_negative("WEIGHT_DECAY", decay),
    )
    if settings.get("min_lr", 0) > optimizer.lr:
        raise refuse("MIN_LR", given["MIN_LR"], f"at most the learning rate, {optimizer.lr}")
    return RunConfig(
        path=path,
        model=model,
        optimizer=optimizer,
        quantization=parse_quantization(given.get("quantization")),
        quantization_schedule=parse_schedule(given.get("quantization_schedule")),
        amp_mode=amp_mode,
        loss_scale=given["fp16"],
        loss=given.get("loss"),
        hooks=tuple(hooks),
        parallel=read_parallel(given),
        values=defined,
        **settings,
    )
