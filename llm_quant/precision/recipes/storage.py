"""Recipes as JSON, and integer weights packed into as few bits as their format has."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F

from llm_quant.precision.formats.dtypes import dtype_name
from llm_quant.precision.formats.format import FORMATS, Format
from llm_quant.precision.formats.quantizer import Quantized, Quantizer
from llm_quant.precision.layers.apply import Choice
from llm_quant.precision.recipes.recipe import Recipe


def quantization_to_json(quantization: dict[str, Choice]) -> dict[str, Any]:
    """Recipes are spelt out in full, so that a change to a built-in one leaves stored runs as they are."""
    return {key: _to_json(choice) for key, choice in quantization.items()}


def _to_json(value: Any) -> Any:
    if isinstance(value, Format) and FORMATS.get(value.name) == value:
        return value.name
    if isinstance(value, Recipe | Quantizer | Format):
        return {field.name: _to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return dtype_name(value) if isinstance(value, torch.dtype) else value


def quantization_from_json(saved: dict[str, Any]) -> dict[str, Choice]:
    """An entry that named a dtype meant no recipe."""
    return {key: _recipe(each) if isinstance(each, dict) else None for key, each in saved.items()}


def _recipe(saved: dict[str, Any]) -> Recipe:
    fields: dict[str, Any] = {
        key: _quantizer(each) if isinstance(each, dict) else each for key, each in saved.items()
    }
    return Recipe(**fields)


def _quantizer(saved: dict[str, Any]) -> Quantizer:
    number_format = saved["format"]
    if isinstance(number_format, dict):
        dtype = number_format["dtype"] and getattr(torch, number_format["dtype"].removeprefix("torch."))
        number_format = Format(**{**number_format, "dtype": dtype})
    return Quantizer(**{**saved, "format": number_format})


def pack(quantized: Quantized, number_format: Format) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Codes as bytes, lowest bits first and offset to be unsigned; fp32 scales; and what `unpack` needs."""
    bits = next(bits for bits in (2, 4, 8) if 2 * number_format.largest < 2**bits)
    offset = int(number_format.largest)
    codes = (quantized.codes.flatten() + offset).to(torch.uint8)
    codes = F.pad(codes, (0, -len(codes) % (8 // bits))).view(-1, 8 // bits)
    packed = (codes << torch.arange(0, 8, bits, dtype=torch.uint8)).sum(1, dtype=torch.uint8)
    about = {
        "bits": bits,
        "offset": offset,
        "shape": list(quantized.codes.shape),
        "columns": quantized.columns,
    }
    return {"codes": packed, "scales": quantized.scales.contiguous()}, about


def unpack(codes: torch.Tensor, scales: torch.Tensor, about: dict[str, Any]) -> torch.Tensor:
    bits, shape = about["bits"], torch.Size(about["shape"])
    values = (codes.unsqueeze(1) >> torch.arange(0, 8, bits, dtype=torch.uint8)) & (2**bits - 1)
    values = values.flatten()[: shape.numel()].view(shape).float() - about["offset"]
    return Quantized(values, scales, about["columns"]).dequantize()
