"""Adam's two moments in 8 or 4 bits, in blocks of neighbouring values.

    square  →  its depth: how many octaves it lies below its block's largest. The shallower and the deeper
               values each get a ladder of half the levels, stretched over just the depths that they have.
               So neither an outlier nor a dead unit takes the levels that its neighbours need
    mean    →  divided by the root of the square first, which leaves the step: of one size throughout a
               block. Its levels are closest near 0, where most values are

Both round stochastically, since a step changes a moment by far less than one level. It is the depth that is
unbiased, and not the square: Adam divides by that, so unbiased noise in it would make every step larger.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from llm_quant.precision.formats.stochastic import PERIOD, noise
from llm_quant.precision.optim import released

MIN_SIZE = 4096  # biases and gains are few, and sensitive
DEEPEST = 63.0  # octaves. Anything deeper, zero too, is stored at this depth
TICKS = 512.0  # to an octave, in the int16 that holds a ladder's end
TINY = 1e-36  # stands in for zero as a divisor
_GOLDEN = 40503  # PERIOD over the golden ratio


class Packing(NamedTuple):
    bits: int
    largest: int  # the mean's codes go from minus this to this, and the square's begin one lower
    block: int

    def nbytes(self, size: int) -> int:
        return -(-size // self.block) * (2 * self.block * self.bits // 8 + 2 * 4 + 3 * 2)


PACKINGS = {8: Packing(8, 127, 512), 4: Packing(4, 7, 256)}


class Packed(NamedTuple):
    """Each has a row for each block. An optimizer's state holds them under these names."""

    mean_codes: torch.Tensor
    square_codes: torch.Tensor
    mean_scales: torch.Tensor
    square_scales: torch.Tensor
    ladders: torch.Tensor  # the depths at which the upper one ends, and the lower one begins and ends

    @property
    def packing(self) -> Packing:
        return PACKINGS[8 if self.mean_codes.dtype == torch.int8 else 4]


def zero_state(param: torch.Tensor, packing: Packing) -> dict[str, Any]:
    blocks = -(-param.numel() // packing.block)
    codes = (packing.block * packing.bits // 8, torch.int8 if packing.bits == 8 else torch.uint8)
    rows = (codes, codes, (1, torch.float32), (1, torch.float32), (3, torch.int16))
    parts = Packed(*(param.new_zeros(blocks, width, dtype=dtype) for width, dtype in rows))
    return {**parts._asdict(), "size": param.numel()}


def is_packed(state: dict[str, Any]) -> bool:
    return "ladders" in state


def part_of(state: dict[str, Any], start: int, size: int) -> Packed:
    """Return the blocks that hold so many values, from a block's start on."""
    whole = Packed(*(state[name] for name in Packed._fields))
    block = whole.packing.block
    return Packed(*(each[start // block : -(-(start + size) // block)] for each in whole))


def stored_part(state: dict[str, Any], start: int, size: int) -> tuple[torch.Tensor, ...]:
    """Return a part of the moments as they are kept, packed or not."""
    if is_packed(state):
        return part_of(state, start, size)
    return tuple(state[name].view(-1)[start : start + size] for name in ("exp_avg", "exp_avg_sq"))


def phase(step: int) -> int:
    """Return what this step adds to each value's own fixed noise, to round its mean by.

    A mean keeps the rounding errors of many steps. Noise that advances by the golden ratio covers its
    range so evenly that these errors largely cancel, where those of independent draws would add up.
    """
    return step * _GOLDEN % PERIOD


def noises(key: str, step: int, size: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the noise that rounds the mean, and the square. `key` names the values, at every step alike."""
    return (noise(key, size, device) + phase(step)) & PERIOD - 1, noise(f"{key}/{step}", size, device)


def read(packed: Packed, size: int) -> list[torch.Tensor]:
    """Return the mean and the square, flat and in fp32."""
    return [each.view(-1)[:size] for each in decode(packed.packing, *as_bytes(packed))]


def write(packed: Packed, mean: torch.Tensor, square: torch.Tensor, key: str, step: int) -> None:
    """Round flat moments into their blocks. `key` and `step` choose the `noises`."""
    packing, blocks = packed.packing, len(packed.mean_codes)
    size = blocks * packing.block
    moments = [each if len(each) == size else F.pad(each, (0, size - len(each))) for each in (mean, square)]
    parts = (*moments, *noises(key, step, size, mean.device))
    store(packed, encode(packing, *(each.view(blocks, -1) for each in parts)))


def as_bytes(packed: Packed) -> list[torch.Tensor]:
    """Give each code an int8 of its own. Two 4-bit codes, each raised by 8, share a stored byte."""
    if packed.packing.bits == 8:
        return list(packed)
    pairs = (each.to(torch.int16) for each in packed[:2])
    return [*(((each | each << 4) & 0x0F0F).view(torch.int8) - 8 for each in pairs), *packed[2:]]


def store(packed: Packed, parts: Sequence[torch.Tensor]) -> None:
    """Undo `as_bytes`."""
    if packed.packing.bits == 4:
        pairs = ((each + 8).view(torch.int16) for each in parts[:2])
        parts = [*(each | each >> 4 for each in pairs), *parts[2:]]
    for target, values in zip(packed, parts, strict=True):
        target.copy_(values)


def _level(codes: torch.Tensor, largest: int) -> torch.Tensor:
    """Return what the mean's codes stand for. The largest stands for three times its square."""
    return codes * (codes.abs() + 2 * largest)


def _round(values: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    return (values + (bits + 0.5) / PERIOD).floor()


def decode(packing: Packing, *parts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mean_codes, square_codes, mean_scales, square_scales, ladders = parts
    (upper_end, lower_start, lower_end), largest = (ladders / TICKS).split(1, 1), packing.largest
    rung = square_codes.float() / largest  # the upper ladder has the negative codes
    upper, lower = (rung + (1 + 1 / largest)) * upper_end, lower_start + rung * (lower_end - lower_start)
    root = (torch.where(rung < 0, upper, lower) * -0.5).exp2() * square_scales.sqrt()
    return _level(mean_codes.float(), largest) * mean_scales * root, root * root


def encode(packing: Packing, *parts: torch.Tensor) -> tuple[torch.Tensor, ...]:
    mean, square, mean_noise, square_noise = parts
    square_scales = square.amax(1, keepdim=True).clamp(min=TINY)
    square = square.maximum((square_scales * 2**-DEEPEST).clamp(min=TINY))
    square_codes, ladders = _encode_depths((square_scales / square).log2(), square_noise, packing.largest)
    mean_codes, mean_scales = _encode_steps(mean / square.sqrt(), mean_noise, packing.largest)
    return mean_codes.to(torch.int8), square_codes.to(torch.int8), mean_scales, square_scales, ladders


def _encode_depths(depths: torch.Tensor, bits: torch.Tensor, largest: int) -> tuple[torch.Tensor, ...]:
    """The ends round to the nearest tick: rounded outwards, they would creep apart step by step."""
    depths = depths * TICKS
    lower_end = depths.amax(1, keepdim=True).round()
    is_upper = depths <= lower_end / 2
    upper_end = depths.where(is_upper, 0).amax(1, keepdim=True).round()
    lower_start = torch.where(is_upper, lower_end, depths).amin(1, keepdim=True).round()
    upper = depths * (largest / upper_end.clamp(min=1))
    lower = (depths - lower_start) * (largest / (lower_end - lower_start).clamp(min=1))
    rungs = _round(torch.where(is_upper, upper, lower), bits).clamp(0, largest)
    ladders = torch.cat([upper_end, lower_start, lower_end], 1).to(torch.int16)
    return torch.where(is_upper, rungs - (largest + 1), rungs), ladders


def _encode_steps(steps: torch.Tensor, bits: torch.Tensor, largest: int) -> tuple[torch.Tensor, ...]:
    scales = (steps.abs().amax(1, keepdim=True) / (3 * largest**2)).clamp(min=TINY)
    size = steps.abs() / scales
    inner = (size + largest**2).sqrt().floor()  # `largest` more than the code on the side of 0
    between = inner - largest + (size + largest**2 - inner * inner) / (2 * inner + 1)
    return _round(between.copysign(steps), bits).clamp(-largest, largest), scales


def expand(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state with its moments in fp32, if they were packed, by this release or an earlier one."""
    if not is_packed(state):
        return released.expand(state)
    mean, square = read(part_of(state, 0, state["size"]), state["size"])
    rest = {name: value for name, value in state.items() if name not in (*Packed._fields, "size")}
    return {**rest, "exp_avg": mean, "exp_avg_sq": square}
