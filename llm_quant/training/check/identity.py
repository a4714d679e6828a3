"""A run's identity, gathered from its checked config. `llm_quant.runs.identity` compares it."""

import json
from typing import Any

from llm_quant.errors import InputError
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.layers.saved import BUILT_IN, name_of
from llm_quant.precision.recipes.schedule import schedule_to_json
from llm_quant.precision.recipes.storage import quantization_to_json, quantizer_to_json
from llm_quant.runs.defaults import without_defaults
from llm_quant.runs.identity import STARTING_WEIGHTS, Identity
from llm_quant.training.check.run import Setup
from logging_hooks import redact

_MEMORY_ONLY = ("checkpoint", "activation_offload", "fuse_scale_mask_softmax", "attn_implementation")


def identity_of(setup: Setup) -> Identity:
    """The corpus's fingerprint joins it as DATA, once that is open. A new key needs a line in `DEFAULTS`."""
    config, model = setup.config, setup.model
    arguments = {key: value for key, value in model.spec.to_arguments().items() if key not in _MEMORY_ONLY}
    arguments = {**arguments.pop("config", {}), **arguments}
    identity = {
        "model.type": model.spec.family,
        **{f"model.{key}": value for key, value in arguments.items()},
        "quantization": quantization_to_json(config.quantization),
        "quantization_schedule": schedule_to_json(config.quantization_schedule),
        "SAVED_ACTIVATIONS": _saved_activations(config.saved_activations),
        "WEIGHT_UPDATE": config.weight_update,
        "optimizer.type": config.optimizer.family,
        **{f"optimizer.{key}": value for key, value in config.optimizer.settings.items()},
        "DECAY_VECTORS": config.decay_vectors,
        "clip_grad_norm": config.clip_grad_norm,
        "loss": config.loss,
        "INIT_FROM": config.init_from,
        "BRANCH_FROM": config.branch_from,
        "SEED": config.seed,
        "SEQ_LENGTH": config.seq_length,
        "the global batch": setup.layout.global_batch,
        "TOKENIZER": setup.tokenizer.fingerprint,
        "the frozen parameters": sorted({*model.frozen, *setup.frozen}),
    }
    identity = without_defaults(json.loads(json.dumps(redact(identity))))
    if setup.start is not None and setup.start.name == config.init_from:  # else they are gone
        identity[STARTING_WEIGHTS] = setup.start.digest()
    return identity


def _saved_activations(quantizer: Quantizer | None) -> Any:
    if quantizer is None:
        return None
    return name_of(quantizer) if quantizer in BUILT_IN.values() else quantizer_to_json(quantizer)


def check_ranks_agree(by_rank: list[dict[str, Any]]) -> None:
    for rank, own in enumerate(by_rank):
        if keys := [key for key in {**by_rank[0], **own} if own.get(key) != by_rank[0].get(key)]:
            raise InputError(
                f"Rank {rank} differs from rank 0 in {', '.join(keys)}. "
                "Give every host the same config, overrides and data."
            )
