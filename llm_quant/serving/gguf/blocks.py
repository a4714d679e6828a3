"""ggml's tensor types: which one holds a recipe's codes, and the bytes of its blocks."""

import math
from collections.abc import Sequence

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from llm_quant.errors import InputError
from llm_quant.precision import Quantizer, Recipe
from llm_quant.precision.formats.tensor import Rounded
from llm_quant.precision.recipes.built_in import RECIPES
from llm_quant.serving.fitting import holds
from llm_quant.serving.gguf.container import Stored
from llm_quant.serving.tensors import Coded, Value

WIDE = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
# The smallest first.
CODED = {
    kind: RECIPES[kind.name.lower()] for kind in (Type.TQ2_0, Type.Q4_0, Type.IQ4_NL, Type.Q5_0, Type.Q8_0)
}

DTYPES = {kind: dtype for dtype, kind in WIDE.items()}


def block_size(kind: Type) -> int:
    return gguf.GGML_QUANT_SIZES[kind][0]


def size_in_bytes(kind: Type, shape: Sequence[int]) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, kind))


def type_for(recipe: Recipe, columns: int) -> Type:
    """Return the smallest type that holds a recipe's codes. One of llama.cpp's recipes gets only its own."""
    own = _grid(recipe)
    kinds = [kind for kind, each in CODED.items() if holds(_grid(each), own, columns)]
    if recipe.server == "gguf":
        kinds = [kind for kind, each in CODED.items() if _grid(each).format == own.format]
    if kinds and all(columns % block_size(kind) for kind in kinds):
        raise InputError(
            f"its rows have {columns:,} weights, and llama.cpp needs a multiple of "
            f"{min(map(block_size, kinds))} for {recipe.name}. Change the width, or that layer's recipe."
        )
    for kind in kinds:
        if columns % block_size(kind) == 0 and holds(_grid(CODED[kind]), own, columns):
            return kind
    raise InputError(
        f"no type of GGUF holds {recipe.name}'s weights ({own}). "
        f"Use one of {', '.join(each.name for each in CODED.values())}."
    )


def _grid(recipe: Recipe) -> Quantizer:
    assert recipe.weights is not None
    return recipe.weights


def pack(kind: Type, rounded: Rounded) -> np.ndarray:
    """Return a matrix's bytes, row by row. It must have the type's blocks, and scales that fp16 holds."""
    values = rounded.values.to(torch.int8).numpy()
    scales = rounded.scales.to(torch.float16).contiguous().view(torch.uint8).numpy()
    if kind == Type.Q8_0:
        parts = [scales, values.view(np.uint8)]
    elif kind == Type.TQ2_0:
        parts = [_interleaved(values + 1, bits=2, stride=32), scales]
    elif kind == Type.Q5_0:
        fifth_bits = np.packbits(values >= 0, axis=-1, bitorder="little")  # of value + 16
        parts = [scales, fifth_bits, _interleaved(values & 15, bits=4, stride=16)]
    else:
        codes = values + 8 if kind == Type.Q4_0 else np.searchsorted(gguf.quants.IQ4_NL.kvalues, values)
        parts = [scales, _interleaved(codes, bits=4, stride=16)]
    return np.concatenate(parts, -1).reshape(len(values), -1)


def _interleaved(codes: np.ndarray, bits: int, stride: int) -> np.ndarray:
    """Put codes that lie `stride` apart into one byte, the first in its lowest bits."""
    groups = codes.astype(np.uint8).reshape(*codes.shape[:-1], -1, 8 // bits, stride)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(groups << shifts, axis=-2).reshape(*codes.shape[:-1], -1)


def check_decodable(name: str, kind: Type) -> None:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        raise InputError(
            f"its {name} is in {kind.name}, which the gguf package cannot decode. Use a file of another type."
        ) from None


def unpack(stored: Stored) -> Value:
    """Return a tensor's codes and scales if it is on one of our grids, and else its values."""
    if stored.type in DTYPES:
        return torch.from_numpy(stored.data.copy()).view(DTYPES[stored.type])
    if stored.type not in CODED or len(stored.shape) != 2:
        return torch.from_numpy(gguf.dequantize(stored.data, stored.type))
    rows, columns = stored.shape
    blocks = stored.data.reshape(rows, columns // block_size(stored.type), -1).copy()
    in_place = (blocks[..., -2:] if stored.type == Type.TQ2_0 else blocks[..., :2]).view(np.float16)
    scales = torch.from_numpy(in_place.astype(np.float32))
    in_place[...] = 1  # so the package decodes the levels themselves
    # By whole rows, since it decodes 16 of them in a call.
    values = torch.from_numpy(gguf.dequantize(blocks.reshape(rows, -1), stored.type))
    return Coded(_grid(CODED[stored.type]), Rounded(values.view(rows, scales.shape[1], -1), scales, columns))
