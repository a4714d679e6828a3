"""Values as they travel between ranks: flat, cut into rows, and each row with its own scales.

    a row of 128 values in int4:   | 64 bytes of codes | 4 bytes of scale |

Since a row needs nothing from any other, a message can be cut between any two rows.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.stochastic import PERIOD
from llm_quant.precision.formats.tensor import QuantizedTensor

ROW = 128
_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 24}  # values in fp32 at a time


class Dither(NamedTuple):
    """Integers below `PERIOD`. A value is rounded by the sum of its row's and its column's."""

    rows: torch.Tensor
    columns: torch.Tensor


@dataclass(frozen=True)
class Codec:
    quantizer: Quantizer | None  # None stands for bf16

    @property
    def width(self) -> int:
        """Values in a row. Their codes fill whole bytes."""
        return math.lcm((self.quantizer and self.quantizer.block_size) or ROW, 8)

    @property
    def is_stochastic(self) -> bool:
        return self.quantizer is not None and self.quantizer.rounding == "stochastic"

    @functools.cached_property
    def row_bytes(self) -> int:
        if self.quantizer is None:
            return 2 * self.width
        return self.quantizer.format.bytes_for(self.width) + 4 * self._blocks

    @property
    def _blocks(self) -> int:
        return self.width // ((self.quantizer and self.quantizer.block_size) or self.width)

    def rows_in(self, values: int) -> int:
        return -(-values // self.width)

    def to_rows(self, tensors: Iterable[torch.Tensor], multiple: int = 1) -> torch.Tensor:
        """Each tensor begins a row, so its codes do not depend on what travels with it."""
        rows = [padded(each.reshape(-1), self.width) for each in tensors]
        missing = -sum(map(len, rows)) % (multiple * self.width)
        return torch.cat([*rows, rows[0].new_zeros(missing)]).view(-1, self.width)

    def from_rows(self, rows: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
        """Views of the tensors again. Dimensions before the rows' stay."""
        flat, parts, start = rows.flatten(-2), [], 0
        for size in sizes:
            parts.append(flat[..., start : start + size])
            start += self.rows_in(size) * self.width
        return parts

    def encode(self, rows: torch.Tensor, dither: Dither | None = None) -> torch.Tensor:
        if self.quantizer is None:
            return rows.to(torch.bfloat16).view(torch.uint8)
        message = rows.new_empty(len(rows), self.row_bytes, dtype=torch.uint8)
        for part in self._chunks(rows):
            scaled, noise = self.quantizer.scale(rows[part]), None
            if dither is not None:
                noise = (dither.rows[part, None] + dither.columns).bitwise_and_(PERIOD - 1)
                noise = (noise + 0.5).div_(PERIOD).view_as(scaled.values)
            rounded = self.quantizer.round_scaled(scaled, self.width, noise)
            fields = (rounded.pack(self.quantizer.format).codes, rounded.whole_scales())
            as_bytes = [each.reshape(len(scaled.values), -1).view(torch.uint8) for each in fields]
            torch.cat(as_bytes, 1, out=message[part])
        return message

    def decode(self, message: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        rows = message.new_empty(len(message), self.width, dtype=dtype)
        for part in self._chunks(message):
            rows[part] = self._values(message[part])
        return rows

    def mean(self, messages: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Of messages that are stacked by rank. The sum is taken in fp32."""
        ranks, count, _ = messages.shape
        rows = messages.new_empty(count, self.width, dtype=dtype)
        for part in self._chunks(rows, ranks):
            terms = self._values(messages[:, part].flatten(0, 1)).unflatten(0, (ranks, -1))
            while len(terms) > 1:  # not `sum`, whose order of adding depends on the shape
                half = len(terms) // 2
                terms = torch.cat([terms[:half] + terms[-half:], terms[half:-half]])
            rows[part] = terms[0] / ranks
        return rows

    def _values(self, message: torch.Tensor) -> torch.Tensor:
        if self.quantizer is None:
            return message.view(torch.bfloat16).float()
        number_format, count = self.quantizer.format, len(message)
        codes, scales = message.split([self.row_bytes - 4 * self._blocks, 4 * self._blocks], 1)
        codes = codes.flatten() if number_format.dtype is None else codes.view(number_format.dtype)
        scales = scales.flatten().clone().view(torch.float32).view(count, self._blocks, 1)
        shape = torch.Size((count, self._blocks, self.width // self._blocks))
        return QuantizedTensor(codes, scales, number_format, shape, self.width).dequantize()

    def _chunks(self, rows: torch.Tensor, copies: int = 1) -> Iterator[slice]:
        size = max(1, _CHUNK[rows.device.type] // (copies * self.width))
        return (slice(start, start + size) for start in range(0, len(rows), size))


def padded(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    """With zeros, along its last dimension."""
    missing = -tensor.shape[-1] % multiple
    return F.pad(tensor, (0, missing)) if missing else tensor
