"""Every setting that a run reads, typed and checked."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_quant.config import values
from llm_quant.config.fp16 import read_fp16
from llm_quant.config.limits import MOST_EPOCHS, MOST_LENGTH, MOST_SEQUENCES, MOST_WORKERS
from llm_quant.config.optimizer import OptimizerConfig, read_optimizer
from llm_quant.config.parallel import Parallel, read_parallel
from llm_quant.errors import InputError
from llm_quant.precision.optim.adam import UPDATES
from llm_quant.precision.recipes.choices import Choice, parse_quantization

logger = logging.getLogger(__name__)

# A key that holds one value: its field of RunConfig, and its check.
_SCALARS: dict[str, tuple[str, values.Check]] = {
    "BATCH_SIZE": ("batch_size", values.at_most(MOST_SEQUENCES, values.whole(1))),
    "SEQ_LENGTH": ("seq_length", values.at_most(MOST_LENGTH, values.whole(2))),
    "SEQ_LEN": ("seq_length", values.at_most(MOST_LENGTH, values.whole(2))),
    "gradient_accumulation": ("accumulation", values.at_most(MOST_SEQUENCES, values.whole(1))),
    "clip_grad_norm": ("clip_grad_norm", values.non_negative),
    "NUM_EPOCHS": ("epochs", values.at_most(MOST_EPOCHS, values.positive)),
    "MAX_STEPS": ("max_steps", values.whole(1)),
    "WARMUP_EPOCHS": ("warmup_epochs", values.at_most(MOST_EPOCHS, values.non_negative)),
    "WARMUP_STEPS": ("warmup_steps", values.whole(0)),
    "WARMUP_RATIO": ("warmup_ratio", values.fraction),
    "LR_DECAY": ("lr_decay", values.one_of("cosine", "linear", "constant")),
    "MIN_LR": ("min_lr", values.non_negative),
    "DECAY_VECTORS": ("decay_vectors", values.flag),
    "WEIGHT_UPDATE": ("weight_update", values.one_of(*UPDATES)),
    "SEED": ("seed", values.whole(0, below=2**32)),
    "COMPILE": ("compile", values.flag),
    "TF32": ("tf32", values.flag),
    "DETERMINISTIC": ("deterministic", values.flag),
    "INIT_FROM": ("init_from", values.text),
    "DATA": ("data", values.text),
    "VAL_DATA": ("val_data", values.text),
    "DATA_RULES": ("data_rules", values.whole(1, below=3)),
    "TOKENIZER": ("tokenizer", values.text),
    "SPLIT": ("split", values.shares),
    "LOADER_WORKERS": ("loader_workers", values.at_most(MOST_WORKERS, values.whole(0))),
    "EVAL_STEPS": ("eval_steps", values.whole(0)),
    "EVAL_BATCHES": ("eval_batches", values.whole(1)),
    "SAVE_STEPS": ("save_steps", values.whole(0)),
    "KEEP_CHECKPOINTS": ("keep_checkpoints", values.whole(1)),
    "TIMEOUT": ("timeout", values.positive),
    "DIAGNOSTICS_STEPS": ("diagnostics_steps", values.whole(0)),
    "PEAK_TFLOPS": ("peak_tflops", values.positive),
    "LOG_STEPS": ("log_steps", values.whole(1)),
    "TENSORBOARD": ("tensorboard", values.flag),
    "LOG_PATH": ("log_path", values.text),
}
_COMPOUND = ("model", "quantization", "optimizer", "LEARNING_RATE", "WEIGHT_DECAY", "fp16", "loss", "hooks")
_LAYOUT = ("parallel", "zero", "schedule", "NUM_MICRO_BATCHES")
KEYS = (*_SCALARS, *_COMPOUND, *_LAYOUT)


@dataclass(frozen=True)
class RunConfig:
    """docs/configs.md explains each field under its key."""

    path: Path
    model: dict[str, Any]
    optimizer: OptimizerConfig
    batch_size: int
    seq_length: int
    quantization: dict[str, Choice] = field(default_factory=dict)
    weight_update: str | None = None
    parallel: Parallel = field(default_factory=Parallel)
    timeout: float = 600.0
    amp_mode: str | None = None
    loss_scale: dict[str, Any] = field(default_factory=dict)
    accumulation: int = 1
    clip_grad_norm: float = 0.0
    epochs: float = 1.0
    max_steps: int | None = None
    warmup_epochs: float = 0.0
    warmup_steps: int | None = None
    warmup_ratio: float | None = None
    lr_decay: str = "cosine"
    min_lr: float = 0.0
    decay_vectors: bool = True
    seed: int = 1024
    compile: bool = False
    tf32: bool = False
    deterministic: bool = False
    init_from: str | None = None
    data: str | None = None
    val_data: str | None = None
    data_rules: int | None = None
    tokenizer: str | None = None
    split: tuple[float, float, float] | None = None
    loader_workers: int = 0
    eval_steps: int = 0
    eval_batches: int = 20
    save_steps: int = 1000
    keep_checkpoints: int = 2
    diagnostics_steps: int = 200
    peak_tflops: float | None = None
    log_steps: int | None = None
    tensorboard: bool = False
    log_path: str | None = None
    loss: Any = None
    hooks: tuple[Any, ...] = ()
    base_files: tuple[Path, ...] = ()  # that the file builds on
    values: dict[str, Any] = field(default_factory=dict)  # all that the file defines, for the record
    notices: tuple[str, ...] = ()
    places: dict[str, str] = field(default_factory=dict, compare=False)  # each key's file and line


def read_config(path: Path, defined: dict[str, Any]) -> RunConfig:
    """A key set to None counts as not set."""
    given = {key: value for key, value in defined.items() if key in KEYS and value is not None}
    if given.get("SEQ_LEN", 0) != given.get("SEQ_LENGTH", 0) and {"SEQ_LEN", "SEQ_LENGTH"} <= given.keys():
        raise InputError("SEQ_LEN and SEQ_LENGTH are two names of one setting, and differ. Keep one.")
    settings = {name: check(key, given[key]) for key, (name, check) in _SCALARS.items() if key in given}
    for key in ("BATCH_SIZE", "SEQ_LENGTH"):
        if _SCALARS[key][0] not in settings:
            raise InputError(f"{key} is not set. Add it to the file, or pass --set {key}=N.")
    if "DATA" not in defined and os.environ.get("DATA"):
        settings["data"] = os.environ["DATA"]
    model = values.options("model", given.get("model", {}))
    if "type" not in model:
        raise InputError("model.type is not set. Write, say, model = dict(type=quant_gpt2_small).")
    if model.get("pretrained") is not None:
        if "init_from" in settings:
            raise InputError("model.pretrained and INIT_FROM both name the weights to start from. Keep one.")
        settings["init_from"] = values.text("model.pretrained", model["pretrained"])
    hooks = given.get("hooks", ())
    if not isinstance(hooks, list | tuple):
        raise values.refuse("hooks", hooks, "a list")
    parallel = read_parallel(given)
    if model.pop("num_chunks", 1) != 1:  # of the old pipeline factories
        logger.warning("model.num_chunks is not used: each stage holds one run of consecutive blocks.")

    lr, decay = (given.get(key) for key in ("LEARNING_RATE", "WEIGHT_DECAY"))
    optimizer = read_optimizer(
        given.get("optimizer"),
        None if lr is None else values.positive("LEARNING_RATE", lr),
        None if decay is None else values.non_negative("WEIGHT_DECAY", decay),
    )
    if settings.get("min_lr", 0) > optimizer.lr:
        raise values.refuse("MIN_LR", given["MIN_LR"], f"at most the learning rate, {optimizer.lr}")
    if settings.get("timeout", 0) > 10**8:
        raise values.refuse("TIMEOUT", given["TIMEOUT"], "at most 1e8 seconds")
    amp_mode, loss_scale, clipping = read_fp16(given.get("fp16"))
    if clipping and settings.setdefault("clip_grad_norm", clipping) != clipping:
        raise InputError("clip_grad_norm and fp16.clip_grad_norm differ. Keep one.")
    return RunConfig(
        path=path,
        model=model,
        optimizer=optimizer,
        quantization=parse_quantization(given.get("quantization")),
        amp_mode=amp_mode,
        loss_scale=loss_scale,
        loss=given.get("loss"),
        hooks=tuple(hooks),
        parallel=parallel,
        values=defined,
        **settings,
    )
