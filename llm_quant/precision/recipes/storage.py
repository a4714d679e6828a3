"""Recipes as JSON, which is both what a checkpoint keeps and what tells one run from another.

A recipe is spelt out in full, so that a change to a built-in one leaves stored runs as they are. A field
added since the first release is written only where it differs from its default, for the same reason.
"""

import dataclasses
from typing import Any

import torch

from llm_quant.errors import InputError, first_line
from llm_quant.precision.formats.dtypes import dtype_name
from llm_quant.precision.formats.format import FORMATS, Format
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.rotation import Hadamard
from llm_quant.precision.formats.scaling import SCALINGS, SMALLEST_SCALE
from llm_quant.precision.recipes.choices import Choice
from llm_quant.precision.recipes.recipe import ROTATIONS, Recipe

_ALWAYS_WRITTEN = {  # never add to these
    Recipe: ("name", "weights", "activations", "gradients", "forward", "grad_input", "grad_weight"),
    Quantizer: ("format", "block", "scaling", "rounding"),
    Hadamard: ("size", "signs"),
    Format: ("name", "bits", "largest", "mantissa_bits", "min_exponent", "dtype"),
}


def to_json(value: Any) -> Any:
    """Convert a quantizer, a `quantization` setting or a schedule of those to plain values."""
    if isinstance(value, dict):
        return {str(key): to_json(each) for key, each in value.items()}
    if isinstance(value, Format) and FORMATS.get(value.name) == value:
        return value.name
    always = next((names for kind, names in _ALWAYS_WRITTEN.items() if isinstance(value, kind)), None)
    if always is None:
        return dtype_name(value) if isinstance(value, torch.dtype) else value
    saved = {
        field.name: to_json(getattr(value, field.name))
        for field in dataclasses.fields(value)
        if field.name in always or getattr(value, field.name) != field.default
    }
    if isinstance(value, Quantizer) and callable(value.scaling):
        saved["scaling"] = {"name": value.scaling_name, "fingerprint": _fingerprint(value)}
    return saved


def _fingerprint(quantizer: Quantizer) -> float:
    """Identify a user's scaling rule by what it does: the mean log scale that it gives one fixed matrix.

    A hash of its code would change with a comment, and miss a change to a constant that it reads.
    """
    heavy_tailed = torch.arange(1, 64 * 500 + 1, dtype=torch.float64, device="cpu").tan().view(64, 500)
    matrix = (heavy_tailed * torch.logspace(-6, 2, 64, dtype=torch.float64, device="cpu")[:, None]).float()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            scaled, scales, _ = quantizer.scale(matrix)
        if scales.shape != ((1, 1, 1) if quantizer.block == "tensor" else (*scaled.shape[:2], 1)):
            raise ValueError("its scales must have the shape of blocks.amax()")
    except Exception as error:
        raise InputError(f"The scaling rule {quantizer.scaling_name} failed: {first_line(error)}.") from None
    return round(
        scales.double().abs().clamp(min=SMALLEST_SCALE).log().mean().item(), 4
    )  # few digits, on which all CPUs agree


def quantization_from_json(saved: dict[str, Any]) -> dict[str, Choice]:
    """Rebuild a stored `quantization`. An entry that names a dtype means no recipe."""
    return {key: _recipe(each) if isinstance(each, dict) else None for key, each in saved.items()}


def with_stored_definitions(quantization: dict[str, Choice], saved: dict[str, Any]) -> dict[str, Choice]:
    """Replace each built-in recipe by its earlier version, where `saved` has one."""
    kept = dict(quantization)
    for key, choice in quantization.items():
        if isinstance(choice, Recipe) and isinstance(stored := saved.get(key), dict):
            is_older = stored["name"] == choice.name and stored.get("version", 1) < choice.version
            kept[key] = _recipe(stored) if is_older else choice
    return kept


def _recipe(saved: dict[str, Any]) -> Recipe:
    fields = dict(saved)
    for key, each in saved.items():
        if isinstance(each, dict):
            fields[key] = Hadamard(**each) if key in ROTATIONS else quantizer_from_json(each)
    return Recipe(**fields)


def quantizer_from_json(saved: dict[str, Any]) -> Quantizer:
    number_format, rule = saved["format"], saved["scaling"]
    if isinstance(number_format, dict):
        dtype = number_format["dtype"] and getattr(torch, number_format["dtype"].removeprefix("torch."))
        levels = tuple(number_format.get("levels", ()))
        saved = {**saved, "format": Format(**{**number_format, "dtype": dtype, "levels": levels})}
    if isinstance(rule, str):
        return Quantizer(**saved)
    if rule["name"] in SCALINGS:  # it has been built in since
        built_in = Quantizer(**{**saved, "scaling": rule["name"]})
        if _fingerprint(built_in) == rule["fingerprint"]:
            return built_in

    def missing(*_: Any) -> torch.Tensor:  # refuses only when called, since most uses of a run need no rule
        raise InputError(
            f"This needs the scaling rule {rule['name']} from the run's config, and a checkpoint holds no "
            "code. Add the rule, unchanged and under that name, to llm_quant/precision/formats/scaling.py."
        )

    return Quantizer(**{**saved, "scaling": missing})
