"""A run's identity, gathered from its checked config. `llm_quant.runs.identity` compares it."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from llm_quant.config import RunConfig
from llm_quant.config.effects import condition_settings, effect_of, identity_settings, without_defaults
from llm_quant.config.setting import Setting
from llm_quant.errors import InputError
from llm_quant.precision.activations.packing import BUILT_IN
from llm_quant.precision.layers.adapters import is_adapter
from llm_quant.precision.recipes.storage import to_json
from llm_quant.precision.weights.names import grid_name
from llm_quant.run_setup.check.own_code.digest import code_digest
from llm_quant.run_setup.check.own_code.objects import is_from_library
from llm_quant.run_setup.check.run import Setup
from llm_quant.run_setup.check.user_code import has_own_loss, is_our_hook, read_hooks
from llm_quant.runs.identity import CODE, STARTING_WEIGHTS
from llm_quant.runs.metadata import Identity
from logging_hooks import redact


def identity_of(setup: Setup) -> Identity:
    """Return the run's identity, but for DATA: the corpus's fingerprint joins it once that is open."""
    config, model = setup.config, setup.model
    arguments = {
        key: value
        for key, value in model.spec.to_arguments().items()
        if effect_of(f"model.{key}").may_change != "on resuming"
    }
    built_in = (name for name, quantizer in BUILT_IN.items() if quantizer == config.saved_activations)
    stored = config.stored_weights
    frozen = {*model.frozen, *setup.frozen}
    derived: dict[str, Any] = {
        "model": {"type": model.spec.family, **arguments.pop("config", {}), **arguments},
        "quantization": to_json(config.quantization),
        "quantization_schedule": to_json(config.quantization_schedule),
        "SAVED_ACTIVATIONS": next(built_in, to_json(config.saved_activations)),
        "STORED_WEIGHTS": stored and (grid_name(stored) or to_json(stored)),
        "optimizer": {"type": config.optimizer.family, **config.optimizer.settings},
        "BRANCH_FROM": setup.trunk_name,
        "TEACHER": setup.teacher and setup.teacher.digest,
        "TEACHER_DTYPE": setup.teacher and setup.teacher.dtype,
        "the global batch": setup.layout.global_batch,
        "TOKENIZER": setup.tokenizer.fingerprint,
        "the frozen parameters": sorted(filter(is_adapter, frozen) if config.lora else frozen),
        "lora": config.lora.to_json() if config.lora else {},
    }
    identity: Identity = {}
    for each in identity_settings():
        if each.effect.parts:
            identity |= {f"{each.name}.{key}": value for key, value in derived[each.name].items()}
        elif not each.effect.recorded_as:
            identity[each.key] = getattr(config, each.field)
        elif each.name != "DATA":
            identity[each.name] = derived[each.name]
    identity = without_defaults(_as_json(identity))
    identity[CODE] = code_digests(setup)
    if setup.start is not None and setup.start.name == config.init_from:  # else they are gone
        identity[STARTING_WEIGHTS] = setup.base.digest if setup.base else setup.start.digest()
    return identity


def condition_values(config: RunConfig) -> list[tuple[Setting, Any]]:
    """Return each of the `condition_settings` with its value, as a run stores it."""
    values = _as_json({each.key: getattr(config, each.field) for each in condition_settings()})
    return [(each, values[each.key]) for each in condition_settings()]


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(redact(values)))


def code_digests(setup: Setup) -> dict[str, str]:
    """Return a digest of the user's own code in each setting of the identity that holds any."""
    config, activation = setup.config, getattr(setup.spec, "activation", None)
    optimizer = [config.optimizer.factory, config.optimizer.settings]
    code = {
        "loss": [config.loss] if has_own_loss(config) else [],
        "model": [],  # a model function needs none: the run stores the arguments that it gives
        "model.activation": [activation] if callable(activation) else [],
        "optimizer": [each for each in _callables_in(optimizer) if not is_from_library(each)],
    }
    for each in identity_settings():
        code.setdefault(each.key, [*_callables_in(getattr(config, each.field))])
    return {key: code_digest(code[key], config, key if key == "loss" else "") for key in code if code[key]}


def _callables_in(value: Any) -> Iterator[Any]:
    if callable(value):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from _callables_in([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _callables_in(each)


def hooks_digest(config: RunConfig) -> str | None:
    """Return a digest of the user's hooks. The identity lacks it, so that a broken hook can be mended."""
    hooks = [hook for hook in read_hooks(config) if not is_our_hook(hook)]
    return code_digest(hooks, config, "hooks") if hooks else None


def check_ranks_agree(by_rank: list[dict[str, Any]]) -> None:
    for rank, own in enumerate(by_rank):
        if keys := [key for key in {**by_rank[0], **own} if own.get(key) != by_rank[0].get(key)]:
            raise InputError(
                f"Rank {rank} differs from rank 0 in {', '.join(keys)}. "
                "Give every host the same config, overrides and data."
            )
