"""From a file and overrides to a `RunConfig`, making sure that no setting is lost on the way."""

import dataclasses
import inspect
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llm_quant import compat, notices
from llm_quant.config.overrides import Override
from llm_quant.config.places import find_places, placed
from llm_quant.config.read import read_config
from llm_quant.config.schema import RunConfig, all_keys
from llm_quant.config.source import Source, run_source
from llm_quant.config.statements import behind
from llm_quant.errors import InputError, did_you_mean

logger = logging.getLogger(__name__)

DEMO = Path(__file__).with_name("demo.py")
_MISSPELT = 0.85  # how alike a name must be to a key
_SHAPING_THE_RATE = ("LR_DECAY", "MIN_LR", "WARMUP_STEPS", "WARMUP_RATIO", "WARMUP_EPOCHS")
_COMPONENT_DTYPES = {"embed_dtype", "decoder_dtype", "layernorm_dtype", "head_dtype"}


def load_config(path: str | os.PathLike, overrides: Sequence[str] = ()) -> RunConfig:
    compat.install()
    with notices.held_back() as held:
        config = _load(Path(path), overrides)
    return dataclasses.replace(config, notices=tuple(held))


def _load(path: Path, overrides: Sequence[str]) -> RunConfig:
    parsed = [Override.parse(text) for text in overrides]
    source = run_source(path, parsed)
    if any(override.name in ("SEQ_LEN", "SEQ_LENGTH") for override in parsed):
        parsed = [override.spelt_as_in(source.values) for override in parsed]
        source = run_source(path, parsed)
    defined, places, keys = _settings(source), find_places(source), all_keys()
    for_code = behind({key for key in keys if _holds_code(defined.get(key))}, source.trees.values())
    own = [name for name in defined if name not in {*keys, *source.read, *for_code}]
    try:
        for name in own:
            _refuse_misspelling(name, defined)
        config = read_config(path, defined)
    except InputError as error:
        raise placed(error, places, path) from None
    shadowed = _shadowed(defined, config)
    for override in parsed:
        if override.key in shadowed:
            raise InputError(f"--set {override.key} changes nothing: {shadowed[override.key]}.")
        if override.name not in keys and override.name not in for_code & source.values.keys():
            _refuse_if_unread(override, source)

    # Steps winning over epochs is the usual way to shorten a run, and the run's length is printed.
    for key, why in shadowed.items():
        if not key.endswith("EPOCHS") or "lr_scheduler" in why:
            logger.warning(f"{key} is not used: {why}.")
    if own:
        logger.warning(f"Recorded, but not read: {', '.join(own)}.")
    unset = [key for key in keys if key not in defined]
    for name in sorted(defined.keys() - {*keys, *own}):  # the file uses it, so it may be its own
        if name.lower() not in keys and (hint := did_you_mean(name, unset, cutoff=_MISSPELT)):
            logger.warning(f"Warning: {name} is not a setting, and only the file itself reads it.{hint}")
    base_files = tuple(file for file in source.files if file != path.resolve())
    return dataclasses.replace(config, base_files=base_files, places=places, source=source)


def _settings(source: Source) -> dict[str, Any]:
    """Return the file's values without its imports, and with the keys that only an override sets."""
    defined = {
        name: value
        for name, value in source.values.items()
        if name in all_keys() or not (inspect.isclass(value) or inspect.isroutine(value))
    }
    for override in source.overrides:
        if override.name in all_keys() and override.name not in defined:
            defined[override.name] = source.overridden(override.name, None)
    return defined


def _holds_code(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_code, value.values() if isinstance(value, dict) else value))
    return callable(value) or hasattr(value, "__dict__")


def _refuse_misspelling(name: str, defined: dict[str, Any]) -> None:
    if name.isupper() and name.lower() in defined:
        return  # MODEL beside model
    if hint := did_you_mean(name, all_keys(), cutoff=_MISSPELT):
        raise InputError(f"{name} is not a setting.{hint} If it is a name of your own, start it with _.")


def _shadowed(defined: dict[str, Any], config: RunConfig) -> dict[str, str]:
    """Return the keys that are set but have no effect, each with the reason."""
    reasons = {}
    for loser, winner in (
        ("NUM_EPOCHS", "MAX_STEPS"),
        ("WARMUP_EPOCHS", "WARMUP_RATIO"),
        ("WARMUP_EPOCHS", "WARMUP_STEPS"),
        ("WARMUP_RATIO", "WARMUP_STEPS"),
        ("DECAY_RATIO", "DECAY_STEPS"),
        *((key, "lr_scheduler") for key in _SHAPING_THE_RATE),
    ):
        if {loser, winner} <= config.given:
            reasons[loser] = f"{winner} wins over it; set that, or {winner}=None"
    for loser, winner in (("LEARNING_RATE", "lr"), ("WEIGHT_DECAY", "weight_decay")):
        if defined.get(loser) not in (None, config.optimizer.arguments.get(winner)):
            reasons[loser] = f"optimizer.{winner} has a value of its own, which wins"
    if config.min_lr and config.lr_decay == "constant":
        reasons["MIN_LR"] = "LR_DECAY is constant"
    for key in ("DECAY_RATIO", "DECAY_STEPS"):
        if key in config.given and (config.lr_decay != "wsd" or config.lr_scheduler):
            reasons[key] = 'it is for LR_DECAY = "wsd"'
    if not config.decay_vectors and config.optimizer.arguments.get("weight_decay") == 0:
        reasons["DECAY_VECTORS"] = "there is no weight decay"
    if config.model.get("dtype") and all(config.model.get(key) for key in _COMPONENT_DTYPES):
        reasons["model.dtype"] = "all four components have dtypes of their own, which win"
    return reasons


def _refuse_if_unread(override: Override, source: Source) -> None:
    """Refuse an override of one of the file's own constants, unless some setting follows from it."""
    if override.name not in source.values:
        hint = did_you_mean(override.name, [*all_keys(), *_settings(source)])
        raise InputError(
            f"--set {override.key}: that is neither a setting nor a name in {source.path}.{hint}"
        )
    without = run_source(source.path, [other for other in source.overrides if other is not override])
    after, before = (comparable(_settings(each)) for each in (source, without))
    changed = {name for name in after.keys() | before.keys() if after.get(name) != before.get(name)}
    if override.name not in source.read or (changed and not changed & set(all_keys())):
        raise InputError(
            f"--set {override.key} changes nothing: the run does not read it, "
            f"and no setting in {source.path} follows from it."
        )


def comparable(value: Any, depth: int = 8) -> Any:
    """Reduce a value so that two runs of one file give equal ones, though each creates new objects."""
    if isinstance(value, dict):
        return {key: comparable(each, depth - 1) for key, each in value.items()} if depth > 0 else None
    if isinstance(value, list | tuple):
        return [comparable(each, depth - 1) for each in value] if depth > 0 else None
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if hasattr(value, "__dict__"):
        return type(value).__name__, comparable(vars(value), depth)
    return repr(value)
