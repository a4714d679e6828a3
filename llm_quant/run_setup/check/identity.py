"""A run's identity, gathered from its checked config. `llm_quant.runs.identity` compares it."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from llm_quant.config import RunConfig
from llm_quant.errors import InputError
from llm_quant.precision.activations.packing import BUILT_IN, name_of
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.recipes.schedule import schedule_to_json
from llm_quant.precision.recipes.storage import quantization_to_json, quantizer_to_json
from llm_quant.run_setup.check.own_code.digest import code_digest
from llm_quant.run_setup.check.own_code.objects import is_from_library
from llm_quant.run_setup.check.run import Setup
from llm_quant.run_setup.check.user_code import has_own_loss, is_our_hook, read_hooks
from llm_quant.runs.defaults import without_defaults
from llm_quant.runs.identity import CODE, STARTING_WEIGHTS, Identity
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
        "BRANCH_FROM": setup.trunk_name,
        "SEED": config.seed,
        "SEQ_LENGTH": config.seq_length,
        "the global batch": setup.layout.global_batch,
        "TOKENIZER": setup.tokenizer.fingerprint,
        "the frozen parameters": sorted({*model.frozen, *setup.frozen}),
    }
    identity = without_defaults(json.loads(json.dumps(redact(identity))))
    identity[CODE] = code_digests(setup)
    if setup.start is not None and setup.start.name == config.init_from:  # else they are gone
        identity[STARTING_WEIGHTS] = setup.start.digest()
    return identity


def code_digests(setup: Setup) -> dict[str, str]:
    """A model function and a schedule need none: the run stores the arguments and rates that they give."""
    config, activation = setup.config, getattr(setup.spec, "activation", None)
    optimizer = [config.optimizer.factory, config.optimizer.settings]
    code = {
        "loss": [config.loss] if has_own_loss(config) else [],
        "model.activation": [activation] if callable(activation) else [],
        "optimizer": [each for each in _callables_in(optimizer) if not is_from_library(each)],
        "quantization": [*_callables_in(config.quantization)],
        "quantization_schedule": [*_callables_in(config.quantization_schedule)],
        "SAVED_ACTIVATIONS": [*_callables_in(config.saved_activations)],
    }
    return {
        key: code_digest(values, config, key if key == "loss" else "")
        for key, values in code.items()
        if values
    }


def _callables_in(value: Any) -> Iterator[Any]:
    if callable(value):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from _callables_in([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _callables_in(each)


def hooks_digest(config: RunConfig) -> str | None:
    """This digest is no part of the identity, since a hook that has crashed a run must be open to repair."""
    hooks = [hook for hook in read_hooks(config) if not is_our_hook(hook)]
    return code_digest(hooks, config, "hooks") if hooks else None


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
