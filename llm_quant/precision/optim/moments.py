"""Adam's two moments as stored tensors. They are read and written together, as packed ones share scales."""

from typing import Any, NamedTuple

import torch

from llm_quant.precision.formats.format import padded, regroup_bits
from llm_quant.precision.formats.moment_codes import PACKINGS, Packing, decode, encode, noise_shift
from llm_quant.precision.formats.stochastic import PERIOD, noise
from llm_quant.precision.formats.stored import WHOLE, Stored
from llm_quant.precision.fusion import fused_for_format
from llm_quant.precision.optim import released

MIN_SIZE = 4096  # biases and gains are few, and sensitive
# The tensors' names in an optimizer's state. The packed ones have a row for each block.
DENSE = ("exp_avg", "exp_avg_sq")
PACKED = ("mean_codes", "square_codes", "mean_scales", "square_scales", "ladders")


class Pair(NamedTuple):
    """Moments that are stored apart."""

    mean: Stored
    square: Stored

    def read(self) -> list[torch.Tensor]:
        return [self.mean.read(), self.square.read()]

    def write(self, mean: torch.Tensor, square: torch.Tensor) -> None:
        self.mean.write(mean)
        self.square.write(square)


class Packed:
    """A part of the moments in `moment_codes`. It starts with a block, and ends with one."""

    def __init__(
        self, state: dict[str, Any], part: slice = WHOLE, key: str = "", step: int = 0, compiled: bool = False
    ) -> None:
        self.packing = PACKINGS[8 if state["mean_codes"].dtype == torch.int8 else 4]
        (start, stop, _), block = part.indices(state["size"]), self.packing.block
        self.tensors = [state[name][start // block : -(-stop // block)] for name in PACKED]
        self.size, self.key, self.step, self.compiled = stop - start, key, step, compiled

    def read(self) -> list[torch.Tensor]:
        parts = list(self.tensors)
        if self.packing.bits == 4:  # these codes are stored raised by 8
            parts[:2] = (regroup_bits(each.view(-1), 8, 4).view(torch.int8) - 8 for each in parts[:2])
        return [each.view(-1)[: self.size] for each in self._call(decode, [each.float() for each in parts])]

    def write(self, mean: torch.Tensor, square: torch.Tensor) -> None:
        mean, square = padded(mean, self.packing.block), padded(square, self.packing.block)
        *parts, _ = self._call(encode, [mean, square, *noises(self.key, self.step, len(mean), mean.device)])
        if self.packing.bits == 4:
            parts[:2] = (regroup_bits(each.view(-1).to(torch.int8) + 8, 4, 8) for each in parts[:2])
        for target, values in zip(self.tensors, parts, strict=True):
            target.copy_(values.view_as(target))

    def _call(self, function: Any, operands: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        function = fused_for_format(function, is_cheap=False) if self.compiled else function
        blocks = self.tensors[0].shape[0]
        return function(self.packing, *(each.view(blocks, -1).detach() for each in operands))


Moments = Pair | Packed


def zero_state(param: torch.Tensor, packing: Packing) -> dict[str, Any]:
    blocks = -(-param.numel() // packing.block)
    codes = (packing.block * packing.bits // 8, torch.int8 if packing.bits == 8 else torch.uint8)
    rows = (codes, codes, (1, torch.float32), (1, torch.float32), (3, torch.int16))
    tensors = (param.new_zeros(blocks, width, dtype=dtype) for width, dtype in rows)
    return dict(zip(PACKED, tensors, strict=True), size=param.numel())


def is_packed(state: dict[str, Any]) -> bool:
    return "ladders" in state


def tensors(state: dict[str, Any], part: slice = WHOLE) -> list[torch.Tensor]:
    """Return the tensors that hold a part of the moments, for a kernel that decodes them itself."""
    if part is WHOLE:  # views would take more of the host's time than all the rest of a launch
        return [state[name] for name in (PACKED if is_packed(state) else DENSE)]
    return Packed(state, part).tensors if is_packed(state) else [state[name].view(-1)[part] for name in DENSE]


def noises(key: str, step: int, size: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the noise that rounds the mean, and the square. `key` names the values, at every step alike."""
    return (noise(key, size, device) + noise_shift(step)) & PERIOD - 1, noise(f"{key}/{step}", size, device)


def expand(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state with its moments in fp32, if they were packed, by this release or an earlier one."""
    if not is_packed(state):
        return released.expand(state)
    rest = {name: value for name, value in state.items() if name not in (*PACKED, "size")}
    return rest | dict(zip(DENSE, Packed(state).read(), strict=True))
