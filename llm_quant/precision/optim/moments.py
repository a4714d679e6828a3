"""Adam's two moments in 8 or 4 bits, in blocks of neighbouring values.

    square  →  how many levels it lies below its block's largest. The levels are evenly spaced in its
               logarithm, and the lowest is not 0, so no update is ever divided by nothing
    mean    →  divided by the root of that level first. What is left is of one size throughout a block, so an
               outlier, or a frequent token beside a rare one, does not drown its neighbours

Both round stochastically: a step changes a moment by far less than one level.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from llm_quant.precision.formats.format import INT4, INT8, Format
from llm_quant.precision.formats.stochastic import PERIOD, noise

MIN_SIZE = 4096  # biases and gains are few, and sensitive
_TINY = 1e-30  # stands in for the amax of an all-zero block
_OFFSET = int(INT4.largest)  # makes a 4-bit code unsigned
_RELEASED_BLOCK = 256


class Packing(NamedTuple):
    format: Format
    block: int
    octaves_per_level: float

    def nbytes(self, size: int) -> int:
        return 2 * -(-size // self.block) * (self.block * self.format.bits // 8 + 4)


PACKINGS = {8: Packing(INT8, 256, 1 / 12), 4: Packing(INT4, 128, 1.0)}


class Packed(NamedTuple):
    """Each has a row for each block. An optimizer's state holds them under these names."""

    mean_codes: torch.Tensor
    square_codes: torch.Tensor
    mean_scales: torch.Tensor
    square_scales: torch.Tensor

    @property
    def packing(self) -> Packing:
        return PACKINGS[8 if self.mean_codes.dtype == torch.int8 else 4]


def zero_state(param: torch.Tensor, packing: Packing) -> dict[str, Any]:
    blocks = -(-param.numel() // packing.block)
    codes = packing.format.encode(param.new_zeros(packing.block, dtype=torch.float32))
    scales = param.new_zeros(1, dtype=torch.float32)
    parts = Packed(*(each.repeat(blocks, 1) for each in (codes, codes, scales, scales)))
    return {**parts._asdict(), "size": param.numel()}


def is_packed(state: dict[str, Any]) -> bool:
    return "mean_codes" in state


def part_of(state: dict[str, Any], start: int, size: int) -> Packed:
    """The blocks that hold so many values, from a block's start on."""
    whole = Packed(*(state[name] for name in Packed._fields))
    block = whole.packing.block
    return Packed(*(each[start // block : -(-(start + size) // block)] for each in whole))


def stored_part(state: dict[str, Any], start: int, size: int) -> tuple[torch.Tensor, ...]:
    """Of the moments as they are kept, packed or not."""
    if is_packed(state):
        return part_of(state, start, size)
    return tuple(state[name].view(-1)[start : start + size] for name in ("exp_avg", "exp_avg_sq"))


def read(packed: Packed, size: int) -> list[torch.Tensor]:
    """The mean and the square, flat and in fp32."""
    return [each.view(-1)[:size] for each in decode(packed.packing, *as_bytes(packed))]


def write(packed: Packed, mean: torch.Tensor, square: torch.Tensor, key: str) -> None:
    """`key` seeds the rounding."""
    packing, blocks = packed.packing, len(packed.mean_codes)
    size = blocks * packing.block
    moments = [each if len(each) == size else F.pad(each, (0, size - len(each))) for each in (mean, square)]
    noises = [noise(f"{key}/{name}", size, mean.device) for name in ("mean", "square")]
    store(packed, encode(packing, *(each.view(blocks, -1) for each in (*moments, *noises))))


def as_bytes(packed: Packed) -> list[torch.Tensor]:
    """With an int8 for each code. Shifting two bytes at once is many times as fast as `Format.decode`."""
    if packed.packing.format.bits == 8:
        return list(packed)
    pairs = (each.to(torch.int16) for each in packed[:2])
    return [*(((each | each << 4) & 0x0F0F).view(torch.int8) - _OFFSET for each in pairs), *packed[2:]]


def store(packed: Packed, parts: Sequence[torch.Tensor]) -> None:
    """The inverse of `as_bytes`."""
    if packed.packing.format.bits == 4:
        pairs = ((each + _OFFSET).view(torch.int16) for each in parts[:2])
        parts = [*(each | each >> 4 for each in pairs), *parts[2:]]
    for target, values in zip(packed, parts, strict=True):
        target.copy_(values)


def _root_of_level(packing: Packing, codes: torch.Tensor) -> torch.Tensor:
    return ((codes - packing.format.largest) * (packing.octaves_per_level / 2)).exp2()


def decode(packing: Packing, *parts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mean_codes, square_codes, mean_scales, square_scales = parts
    root = _root_of_level(packing, square_codes.float())
    return mean_codes.float() * mean_scales * root, root * root * square_scales


def encode(packing: Packing, *parts: torch.Tensor) -> tuple[torch.Tensor, ...]:
    (mean, square, mean_noise, square_noise), grid, octaves = parts, packing.format, packing.octaves_per_level
    square_scales = square.amax(1, keepdim=True)
    ratio = square / square_scales.clamp(min=_TINY)
    below = (ratio.log2() / octaves).clamp(min=-2 * grid.largest).floor() + grid.largest
    root = _root_of_level(packing, below)
    # The share of the way to the next level, in the square itself: rounding its logarithm would raise it.
    share = ((ratio / (root * root) - 1) / (2**octaves - 1)).clamp(0, 1)
    square_codes = grid.round(below + share, square_noise / PERIOD)
    mean = mean / torch.where(square_codes > below, root * 2 ** (octaves / 2), root)
    mean_scales = mean.abs().amax(1, keepdim=True).clamp(min=_TINY) / grid.largest
    mean_codes = grid.round(mean / mean_scales, mean_noise / PERIOD)
    return mean_codes.to(torch.int8), square_codes.to(torch.int8), mean_scales, square_scales


def expand(state: dict[str, Any]) -> dict[str, Any]:
    """The state with its moments in fp32, if they were packed."""
    if "exp_avg_absmax" in state:
        return _expand_released(state)
    if not is_packed(state):
        return state
    mean, square = read(part_of(state, 0, state["size"]), state["size"])
    rest = {name: value for name, value in state.items() if name not in (*Packed._fields, "size")}
    return {**rest, "exp_avg": mean, "exp_avg_sq": square}


def _expand_released(state: dict[str, Any]) -> dict[str, Any]:
    """Checkpoints of format 1 hold bitsandbytes' codes."""
    state = dict(state)
    for name, is_signed in (("exp_avg", True), ("exp_avg_sq", False)):
        codes = state[name].view(-1)
        scales = state.pop(f"{name}_absmax").repeat_interleave(_RELEASED_BLOCK)[: len(codes)]
        state[name] = released_code_book(is_signed).to(codes.device)[codes.int()] * scales
    return state


@functools.cache
def released_code_book(is_signed: bool) -> torch.Tensor:
    """0, 1, and the middles of equal parts of seven decades. Each has twice as many as the one below."""
    values = [torch.tensor([0.0, 1.0], dtype=torch.float64, device="cpu")]
    for decade in range(7):
        parts = 2**decade * (1 if is_signed else 2)
        shares = (torch.arange(parts, dtype=torch.float64, device="cpu") + 0.5) / parts
        middles = (0.1 + 0.9 * shares) * 10.0 ** (decade - 6)
        values += [middles, -middles] if is_signed else [middles]
    return torch.cat(values).sort().values.float()
