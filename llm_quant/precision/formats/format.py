"""Number formats of a few bits: how fp32 values round to one, and the codes that stand for them."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

_EXPONENT_BITS = 0x7F800000


def power_of_two_below(x: torch.Tensor) -> torch.Tensor:
    """Return 2 ** floor(log2 |x|) of fp32 values, exactly; 0 for zeros and subnormals."""
    return (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def padding_for(length: int, multiple: int) -> int:
    """Return the padding up to a multiple. torch 2.5 miscompiles `-length % multiple` if `length` varies."""
    return (length + multiple - 1) // multiple * multiple - length


def padded(tensor: torch.Tensor, multiple: int, dim: int = -1) -> torch.Tensor:
    """Pad dimension `dim`, which counts from the end, with zeros up to a multiple."""
    missing = padding_for(tensor.shape[dim], multiple)
    return F.pad(tensor, (0, 0) * (-1 - dim) + (0, missing)) if missing else tensor


@dataclass(frozen=True)
class Format:
    """A grid up to `largest`: the integers, a float with `mantissa_bits` and subnormals, or some `levels`."""

    name: str
    bits: int
    largest: float
    mantissa_bits: int | None = None
    min_exponent: int = 0
    dtype: torch.dtype | None = None  # what matmul kernels take it as, if any does
    is_lopsided: bool = False  # its integers reach one further below zero, as in two's complement
    levels: tuple[int, ...] = ()  # the only integers that it holds, in rising order

    @property
    def lowest(self) -> float:
        return self.levels[0] if self.levels else -self.largest - (1 if self.is_lopsided else 0)

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits is None

    def round(self, x: torch.Tensor, noise: torch.Tensor | None = None) -> torch.Tensor:
        """Round fp32 values to the grid and saturate: ties to even, or by `noise`, uniform in [0, 1)."""
        x = x.clamp(self.lowest, self.largest)
        if self.levels:
            return self._round_to_level(x, noise)
        if self.mantissa_bits is None:
            return _round_to_integer_(x, noise)
        spacing = power_of_two_below(x).clamp_(min=2.0**self.min_exponent).mul_(2.0**-self.mantissa_bits)
        return _round_to_integer_(x.div_(spacing), noise).mul_(spacing)

    def _round_to_level(self, x: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
        levels = self._levels_on(x.device)
        if noise is None:
            rounded = self._look_up(x, levels)
        else:
            above = torch.bucketize(x.contiguous(), levels).clamp_(1, len(levels) - 1)
            low, high = levels[above - 1], levels[above]
            rounded = torch.where(x - low > noise * (high - low), high, low)
        return torch.where(x.isnan(), x, rounded)

    def _look_up(self, x: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
        """Return the entry of each value's nearest level. A tie goes up, as in llama.cpp.

        The bounds between integer levels are multiples of 1/2, so a table of halves replaces a search.
        """
        levels, first = self._levels_on(x.device), 2 * self.levels[0]
        doubled = torch.arange(first, 2 * self.levels[-1] + 1, dtype=torch.float32, device=x.device)
        table = entries[(doubled.unsqueeze(1) >= levels[:-1] + levels[1:]).sum(1)]
        places = (x * 2).floor_().sub_(first).nan_to_num_().int()
        return table.index_select(0, places.flatten()).view(x.shape)

    def _levels_on(self, device: torch.device) -> torch.Tensor:
        return torch.tensor(self.levels, dtype=torch.float32, device="cpu").to(device, non_blocking=True)

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """Return the codes of values on the grid: in `dtype` if there is one, else packed into flat bytes.

        A packed integer is offset to be unsigned, and a level is its index. A packed float is sign, exponent
        and mantissa.
        """
        if self.dtype is not None:
            return values.to(self.dtype)
        values, width = values.flatten().nan_to_num(), self._width()  # a NaN lives on in its block's scale
        if self.levels:
            codes = self._look_up(values, torch.arange(len(self.levels), device=values.device))
        elif self.mantissa_bits is None:
            codes = values - math.floor(self.lowest)
        else:
            power = power_of_two_below(values).clamp_(min=2.0**self.min_exponent)
            exponent = (power.view(torch.int32) >> 23) - 127 - self.min_exponent
            magnitude = (exponent + values.abs() / power) * 2**self.mantissa_bits
            codes = magnitude + values.signbit() * 2 ** (width - 1)
        return regroup_bits(codes, width, 8).to(torch.uint8)

    def decode(self, codes: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        if self.dtype is not None:
            return codes.float().reshape(shape)
        width = self._width()
        codes = regroup_bits(codes, 8, width)[: math.prod(shape)].view(shape)
        if self.levels:
            return self._levels_on(codes.device)[codes.int()]
        if self.mantissa_bits is None:
            return codes.float() + math.floor(self.lowest)
        magnitude = (codes & (2 ** (width - 1) - 1)) * 2.0**-self.mantissa_bits
        exponent = (magnitude.floor() - 1).clamp_(min=0)
        values = (magnitude - exponent) * (exponent + self.min_exponent).exp2()
        return torch.where(codes >= 2 ** (width - 1), -values, values)

    def bytes_for(self, count: int) -> int:
        """Return how many bytes `encode` gives for `count` values."""
        return count * self.dtype.itemsize if self.dtype is not None else math.ceil(count * self._width() / 8)

    def _width(self) -> int:
        """Return a packed code's bits: `bits` unless the grid needs more, and whole nibbles beyond a byte."""
        steps = (len(self.levels) - 1) // 2 if self.levels else self.largest  # from 0 up
        if self.mantissa_bits is not None:
            exponent = max(math.floor(math.log2(self.largest)), self.min_exponent)
            steps = (exponent - self.min_exponent + self.largest / 2**exponent) * 2**self.mantissa_bits
        width = math.ceil(max(self.bits, 1 + math.log2(math.ceil(steps) + 1)))
        return width if width <= 8 else width + -width % 4


def regroup_bits(codes: torch.Tensor, old: int, new: int) -> torch.Tensor:
    """Cut a flat stream of unsigned codes every `new` bits instead of every `old`, lowest bits first.

    This is the one way in which codes are packed into bytes (`new` = 8) and unpacked (`old` = 8).
    """
    word = math.lcm(old, new)
    dtype = torch.uint8 if word == 8 else torch.int64
    codes = F.pad(codes.to(dtype), (0, padding_for(codes.shape[0], word // old)))
    is_traced = torch.compiler.is_compiling() or isinstance(codes.shape[0], torch.SymInt)
    if min(old, new) == 4 and word == 8 and not is_traced:
        # Op by op, a last dimension of 2 is slow. So two codes at a time are shifted within an int16.
        pairs = codes.view(torch.int16) if old == 4 else codes.to(torch.int16)
        return (pairs | pairs >> 4).to(dtype) if old == 4 else ((pairs | pairs << 4) & 0x0F0F).view(dtype)
    codes = codes.view(-1, word // old)
    left, right = (torch.arange(0, word, step, dtype=dtype, device=codes.device) for step in (old, new))
    return (((codes << left).sum(1, keepdim=True, dtype=dtype) >> right) & (2**new - 1)).flatten()


def _round_to_integer_(x: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
    if noise is None:
        return x.round_()
    # Not floor(x + noise): that sum can itself round up, and would move values that are already on the grid.
    below = x.floor()
    return below.add_(x.sub_(below).sub_(noise).ceil_())


INT8 = Format("int8", 8, 127, dtype=torch.int8)
INT4 = Format("int4", 4, 7)
TERNARY = Format("ternary", 2, 1)
E4M3 = Format("e4m3", 8, 448, mantissa_bits=3, min_exponent=-6, dtype=torch.float8_e4m3fn)
E5M2 = Format("e5m2", 8, 57344, mantissa_bits=2, min_exponent=-14, dtype=torch.float8_e5m2)
E2M3 = Format("e2m3", 6, 7.5, mantissa_bits=3, min_exponent=0)
E3M2 = Format("e3m2", 6, 28, mantissa_bits=2, min_exponent=-2)
E2M1 = Format("e2m1", 4, 6, mantissa_bits=1, min_exponent=0)
FP16 = Format("fp16", 16, 65504, mantissa_bits=10, min_exponent=-14)
BF16 = Format(
    "bf16", 16, torch.finfo(torch.bfloat16).max, mantissa_bits=7, min_exponent=-119
)  # no subnormal step
INT8_FULL = Format("int8_full", 8, 127, dtype=torch.int8, is_lopsided=True)
INT5_FULL = Format("int5_full", 5, 15, is_lopsided=True)
INT4_FULL = Format("int4_full", 4, 7, is_lopsided=True)
IQ4_NL = Format(
    "iq4_nl", 4, 113, levels=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
)

FORMATS = {
    each.name: each
    for each in (INT8, INT4, TERNARY, E4M3, E5M2, E2M3, E3M2, E2M1, INT8_FULL, INT5_FULL, INT4_FULL, IQ4_NL)
}
