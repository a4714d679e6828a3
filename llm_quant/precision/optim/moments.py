"""How an optimizer's state holds Adam's moments in the codes of `moment_codes`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from llm_quant.precision.formats.moment_codes import PACKINGS, Packing, decode, encode, phase
from llm_quant.precision.formats.stochastic import PERIOD, noise
from llm_quant.precision.optim import released

MIN_SIZE = 4096  # biases and gains are few, and sensitive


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


def expand(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state with its moments in fp32, if they were packed, by this release or an earlier one."""
    if not is_packed(state):
        return released.expand(state)
    mean, square = read(part_of(state, 0, state["size"]), state["size"])
    rest = {name: value for name, value in state.items() if name not in (*Packed._fields, "size")}
    return {**rest, "exp_avg": mean, "exp_avg_sq": square}
