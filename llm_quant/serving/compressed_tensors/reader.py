"""Read a compressed-tensors folder: one of ours, or another's with the same schemes."""

import dataclasses
import functools
import math
import re
from pathlib import Path
from typing import Any

import torch

from llm_quant.compat.transformers_5 import Readers
from llm_quant.errors import InputError, parsing
from llm_quant.models import folders
from llm_quant.precision import Recipe, recipe
from llm_quant.precision.formats.format import E2M1, E4M3, INT4_FULL, padded
from llm_quant.precision.formats.tensor import Rounded
from llm_quant.serving.compressed_tensors.schemes import NVFP4, PACKED, Scheme, Tensors, stored_group
from llm_quant.serving.tensors import Coded, Entry, Served, is_exact_in

_W4A16: Any = recipe("w4a16").weights
_SCALE_DTYPES = (torch.bfloat16, torch.float16)
_UNREAD = ("kv_cache_scheme", "sparsity_config", "transform_config")
_EMBEDDING = r"(.*\.)?(embed_(in|tokens|positions)|w[tp]e|\w*embeddings?)"


def read(path: Path) -> Served:
    """Open a folder. Its tokenizer is left to the caller, who loads it as that of any other folder."""
    config, files = folders.read_config(path), folders.open_files(path)
    layers = [name.removesuffix(".weight_scale") for name in files if name.endswith(".weight_scale")]
    with parsing("the quantization_config in its config.json is incomplete."):
        schemes = _schemes(config.pop("quantization_config"), layers, files)
    wide = [files[f"{layer}.weight_scale"] for layer in layers if schemes[layer].layout != NVFP4]
    dtypes = (each for each in _SCALE_DTYPES if all(is_exact_in(each, read()) for read in wide))
    scale_dtype = next(dtypes, None)
    tensors = {f"{layer}.weight": _entry(layer, schemes[layer], files, scale_dtype) for layer in layers}
    for name, read_one in files.items():  # what the quantized layers have left
        layer, _, part = name.rpartition(".")
        value = read_one()
        is_codes = part.startswith("weight") and (value.itemsize == 1 or not value.is_floating_point())
        if is_codes or (layer in schemes and part != "bias"):
            raise InputError(f"its {name} is no part of a scheme that can be read.")
        tensors[name] = Entry(value.shape, read_one)
    tokenizer: Any = None
    return Served(config, tensors, tokenizer, config.get("trained_seq_length", 0))


def _schemes(settings: dict[str, Any], layers: list[str], files: Readers) -> dict[str, Scheme]:
    if unread := [key for key in _UNREAD if settings.get(key)]:
        raise InputError(f"its {unread[0]} cannot be read. Give the model that it was made from.")
    if (status := settings.get("quantization_status")) != "compressed":
        raise InputError(f"its quantization_status is {status!r}, and only 'compressed' can be read.")
    by_target: dict[str, Scheme] = {}
    for group in settings["config_groups"].values():
        by_target.update(dict.fromkeys(group["targets"], Scheme.from_config(group, settings.get("format"))))
    schemes = {}
    for layer in layers:
        kind = "Embedding" if re.fullmatch(_EMBEDDING, layer) else "Linear"
        patterns = [each for each in by_target if each.startswith("re:") and _matches(each[3:], layer)]
        if not (targets := [each for each in (layer, *patterns, kind) if each in by_target]):
            raise InputError(f"its quantization_config has no scheme for {layer}, which has scales.")
        schemes[layer] = by_target[targets[0]]
    return schemes


def _matches(pattern: str, layer: str) -> bool:
    try:
        return re.match(pattern, layer) is not None
    except re.error as error:
        raise InputError(f"its target {pattern!r} is no regular expression: {error}.") from None


def _entry(layer: str, scheme: Scheme, files: Readers, scale_dtype: torch.dtype | None) -> Entry:
    """Check a quantized layer's tensors, and take them out of `files`."""
    if missing := [part for part in scheme.shapes(1, 1) if f"{layer}.{part}" not in files]:
        raise InputError(f"its weights lack {layer}.{missing[0]}.")
    readers = {part: files.pop(f"{layer}.{part}") for part in scheme.shapes(1, 1)}
    found = {part: read() for part, read in readers.items()}
    with parsing(f"the tensors of {layer} are not those of its scheme in config.json."):
        shape = _checked_shape(scheme, found)
    divisor, scales = float(found.get("weight_global_scale", 1)), found["weight_scale"].float()
    if not (0 < divisor < math.inf and scales.isfinite().all()):
        raise InputError(f"the scales of {layer} are damaged.")

    def decode() -> Rounded:
        return scheme.decode({part: read() for part, read in readers.items()}, shape)

    if math.log2(divisor) % 1:  # no recipe of ours has such a global scale
        return Entry(shape, lambda: decode().dequantize())
    group = _trained_group(scheme, scales, shape[1])
    own: Any = _recipe(scheme._replace(group=group), divisor, scale_dtype)
    return Entry(shape, lambda: Coded(own.weights, _in_groups(decode(), group)), own)


def _checked_shape(scheme: Scheme, tensors: Tensors) -> torch.Size:
    if scheme.layout == PACKED:
        rows, columns = tensors["weight_shape"].tolist()
    else:
        rows, columns = tensors["weight_packed" if scheme.layout == NVFP4 else "weight"].shape
    shape = torch.Size((rows, columns * (2 if scheme.layout == NVFP4 else 1)))
    if min(shape) < 1 or shape[1] % (scheme.group or 1):
        raise ValueError
    for part, (size, dtype) in scheme.shapes(*shape).items():
        is_right = tensors[part].dtype == dtype if dtype else tensors[part].is_floating_point()
        if not (is_right or part == "weight_shape") or list(tensors[part].shape) != size:
            raise ValueError
    return shape


def _trained_group(scheme: Scheme, scales: torch.Tensor, columns: int) -> int | None:
    """Return w4a16's group where the stored ones only repeat its scales, and else the stored group."""
    size = _W4A16.block_size
    if scheme.layout != PACKED or scheme.group != stored_group(size, columns):
        return scheme.group
    if scheme.group is None:
        return size if scheme.number == INT4_FULL else None
    repeats = size // scheme.group
    repeated = scales[:, ::repeats].repeat_interleave(repeats, 1)[:, : scales.shape[1]]
    return size if repeated.equal(scales) else scheme.group


def _in_groups(rounded: Rounded, size: int | None) -> Rounded:
    """Join groups that share a scale into blocks of `size`, of which the last may be partly empty."""
    stored = rounded.values.shape[2]
    if size is None or stored in (size, rounded.columns):
        return rounded
    values = padded(rounded.values.flatten(1), size).unflatten(1, (-1, size))
    return rounded._replace(values=values, scales=rounded.scales[:, :: size // stored].contiguous())


@functools.cache
def _recipe(scheme: Scheme, global_scale: float, scale_dtype: torch.dtype | None) -> Recipe:
    """Return the recipe that trains on a scheme's grid: a built-in one, with as few changes as will do."""
    name = {E2M1: "nvfp4a16", E4M3: "fp8_dynamic", INT4_FULL: "w4a16"}.get(scheme.number, "w8a8")
    base: Any = recipe(name)
    changes: dict[str, Any] = {}
    if scheme.group != base.weights.block_size:
        changes["group_size"] = scheme.group or "row"
    if global_scale != base.weights.global_scale:
        changes["global_scale"] = global_scale
    if base.activations and not scheme.rounds_inputs:
        changes["activations"] = None
    found: Any = recipe(name, **changes)
    if scheme.layout == NVFP4:
        return found
    number = scheme.number if scheme.group else found.weights.format  # w8a8's rows leave out -128
    weights = dataclasses.replace(found.weights, format=number, scale_dtype=scale_dtype)
    return dataclasses.replace(found, weights=weights)
