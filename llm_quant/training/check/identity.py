"""What defines a run. A folder continues only the run that it holds."""

import json
from typing import Any

from llm_quant.errors import InputError
from llm_quant.precision.recipes.storage import quantization_to_json
from llm_quant.runs.folder import RunFolder
from llm_quant.runs.stages import STARTING_WEIGHTS
from llm_quant.runs.upgrade import upgraded_config
from llm_quant.training.check.run import Setup
from logging_hooks import redact

_MEMORY_ONLY = ("checkpoint", "activation_offload", "fuse_scale_mask_softmax", "attn_implementation")
_NEEDED = {"wandb_id", "schedule", "settings", "model", "layout", "devices", "data", "earlier_stages"}


def identity(setup: Setup) -> dict[str, Any]:
    """By the key that a user would set. The corpus's fingerprint joins it as DATA, once that is open."""
    config, model = setup.config, setup.model
    arguments = {key: value for key, value in model.spec.to_arguments().items() if key not in _MEMORY_ONLY}
    arguments = {**arguments.pop("config", {}), **arguments}
    defining = {
        "model.type": model.spec.family,
        **{f"model.{key}": value for key, value in arguments.items()},
        "quantization": quantization_to_json(config.quantization),
        "WEIGHT_UPDATE": config.weight_update,
        "optimizer.type": config.optimizer.family,
        **{f"optimizer.{key}": value for key, value in config.optimizer.arguments.items()},
        **({} if config.decay_vectors else {"DECAY_VECTORS": False}),  # older folders lack the key
        "clip_grad_norm": config.clip_grad_norm,
        "loss": config.loss,
        "INIT_FROM": config.init_from,
        "SEED": config.seed,
        "SEQ_LENGTH": config.seq_length,
        "the global batch": setup.layout.global_batch,
        "TOKENIZER": setup.tokenizer.fingerprint,
    }
    if model.frozen:
        defining["the frozen parameters"] = model.frozen
    defining = json.loads(json.dumps(redact(defining)))
    if setup.start is not None and setup.start.name == config.init_from:  # else they are gone
        defining[STARTING_WEIGHTS] = setup.start.digest()
    return defining


def check_continues(folder: RunFolder, defining: dict[str, Any]) -> dict[str, Any] | None:
    """The folder's config.json, if it holds steps. They must be steps of the same run."""
    record = folder.read_config()
    for path in (folder.tokenizer, folder.summary_file):
        if record is None and path.exists():
            raise InputError(f"{path} is not a run's, and a run would overwrite it. Choose another --out.")
    has_metrics = folder.metrics_file.exists() and folder.metrics_file.stat().st_size > 0
    if not has_metrics and not any(folder.checkpoints.glob("*")):
        return None
    if record is None:
        raise InputError(f"{folder.path} holds metrics or checkpoints but no config.json. Use another --out.")
    if "imported" in record:
        raise InputError(
            f"{folder.path} holds an imported log, which cannot be continued. Use another --out."
        )
    record = upgraded_config(folder, record)
    before = record.get("identity")
    if not isinstance(before, dict) or not record.keys() >= _NEEDED:
        raise InputError(f"{folder.config_file} is damaged. Restore a copy, or set INIT_FROM to that folder.")
    # A run with a checkpoint no longer needs its starting weights, which may have moved or changed since.
    ignored = {STARTING_WEIGHTS} if "DATA" in defining else {STARTING_WEIGHTS, "DATA"}
    if STARTING_WEIGHTS in before and before[STARTING_WEIGHTS] == defining.get(STARTING_WEIGHTS):
        ignored.add("INIT_FROM")
    changes = [
        _change(key, before.get(key), defining.get(key))
        for key in {**before, **defining}
        if before.get(key) != defining.get(key) and key not in ignored
    ]
    if changes:
        raise InputError(
            f"{folder.path} holds a run with other settings: {'; '.join(changes)}. "
            "Restore them to continue it, or choose another --out. "
            "To go on from its weights with new settings, set INIT_FROM to it."
        )
    return record


def check_ranks_agree(by_rank: list[dict[str, Any]]) -> None:
    for rank, own in enumerate(by_rank):
        if keys := [key for key in {**by_rank[0], **own} if own.get(key) != by_rank[0].get(key)]:
            raise InputError(
                f"Rank {rank} differs from rank 0 in {', '.join(keys)}. "
                "Give every host the same config, overrides and data."
            )


def _change(key: str, before: Any, now: Any) -> str:
    if key == "DATA":
        return "VAL_DATA, DATA or SPLIT gives other tokens"
    if key == "the frozen parameters":
        return f"{key} differ"
    if key == "TOKENIZER" or isinstance(before, dict) or isinstance(now, dict):
        return f"{key} differs"
    return f"{key} was {before}, and is now {now}"
