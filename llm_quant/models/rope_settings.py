"""Rotary settings, which transformers 4 has as keys such as `rope_theta`, and 5 in one dict.

Either way of writing them works under either version.
"""

import contextlib
import functools
import inspect
from typing import Any

from llm_quant import values
from llm_quant.errors import InputError

Settings = dict[str, Any]

_MARK = 0.4321  # no family's default
_NUMBERS = ("rope_theta", "rope_local_base_freq", "rotary_emb_base", "rotary_pct", "partial_rotary_factor")
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")


def with_older_rope(config: Settings) -> Settings:
    """The config with `rope_parameters` spelt as keys, which transformers 4 and our own GPT read."""
    config = dict(config)
    given = config.pop("rope_parameters", None) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise InputError(
            "its rope_parameters must be one dict for all layers. Write the config as transformers 4 does."
        )
    scaling, is_neox = dict(given), str(config.get("model_type")).startswith("gpt_neox")
    for key, in_neox in zip(_BESIDE_SCALING, ("rotary_emb_base", "rotary_pct"), strict=True):
        if key in scaling:
            config.pop(key, None)
            config[in_neox if is_neox else key] = scaling.pop(key)
    if scaling.get("rope_type", "default") != "default":
        config["rope_scaling"] = scaling
    return config


@functools.cache
def older_names(kind: Any) -> dict[str, list[tuple[str | None, str]]]:
    """The keys of 4 that this config class of 5 still reads, and where in `rope_parameters` it puts each.

    Families differ, so this gives the class a marked value, and looks for it. A place is a type of layer,
    or None for all, and a key.
    """
    if "rope_parameters" not in inspect.signature(kind).parameters:
        return {}
    found = {}
    for name in _NUMBERS:
        with contextlib.suppress(Exception):  # the family has no such setting
            usual = _by_layer_type(kind().rope_parameters)
            found[name] = [
                (layer_type, key)
                for layer_type, entries in _by_layer_type(kind(**{name: _MARK}).rope_parameters).items()
                for key, value in entries.items()
                # Every family keeps a partial_rotary_factor. Those that read it have a default.
                if value == _MARK and key in usual[layer_type]
            ]
    found["rope_scaling"] = found.get("rope_theta") or found.get("rotary_emb_base", [])
    return {name: places for name, places in found.items() if places}


def with_older_overrides(kind: Any, settings: Settings, overrides: Settings) -> Settings:
    """Write overrides of the older keys into `rope_parameters`, which would otherwise win over them."""
    by_type = {name: dict(each) for name, each in _by_layer_type(settings["rope_parameters"]).items()}
    for name, value in overrides.items():
        for layer_type, key in older_names(kind)[name]:
            if name == "rope_scaling":
                kept = {key: each for key, each in by_type[layer_type].items() if key in _BESIDE_SCALING}
                by_type[layer_type] = {**kept, **values.options("model.rope_scaling", value or {})}
            else:
                by_type[layer_type][key] = values.positive(f"model.{name}", value)
    others = {key: value for key, value in settings.items() if key not in overrides}
    return {**others, "rope_parameters": by_type.get(None, by_type)}


def _by_layer_type(parameters: Settings) -> dict[Any, Settings]:
    return {key: each for key, each in parameters.items() if isinstance(each, dict)} or {None: parameters}
