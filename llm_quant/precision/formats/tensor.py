"""A quantized matrix: codes at their format's true width, and a scale for each block.

    (rows, columns) ──round──▶ Rounded ──pack──▶ QuantizedTensor

Emulation stops at `Rounded`, which is still fp32. Whatever multiplies, keeps or sends low-bit values takes
a `QuantizedTensor`.
"""

from typing import Any, NamedTuple

import torch

from llm_quant.precision.formats.format import Format


class Rounded(NamedTuple):
    values: torch.Tensor  # on the format's grid: (rows, blocks, block size), the last block padded with zeros
    scales: torch.Tensor  # fp32: (rows, blocks, 1), or (1, 1, 1) for the whole tensor
    columns: int

    def dequantize(self) -> torch.Tensor:
        return (self.values * self.scales).flatten(1)[:, : self.columns]

    def pack(self, number_format: Format, column_major: bool = False) -> "QuantizedTensor":
        """`column_major` lets a compiled kernel leave a transposed matrix as it lies: twice as fast."""
        matrix = self.values.flatten(1)
        if column_major and number_format.dtype is not None:
            codes = number_format.encode(matrix.T).T
        else:
            codes = number_format.encode(matrix)
        return QuantizedTensor(codes, self.scales, number_format, self.values.shape, self.columns)


class QuantizedTensor(NamedTuple):
    codes: torch.Tensor  # as `Format.encode` gives them
    scales: torch.Tensor
    format: Format
    blocks_shape: torch.Size
    columns: int

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        return self._replace(codes=self.codes.to(device), scales=self.scales.to(device))

    def unpack(self) -> Rounded:
        return Rounded(self.format.decode(self.codes, self.blocks_shape), self.scales, self.columns)

    def dequantize(self) -> torch.Tensor:
        return self.unpack().dequantize()

    def to_export(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Integers as a packed export holds them: unsigned even in 8 bits, and never across two bytes."""
        offset = int(self.format.largest)
        bits = next(bits for bits in (2, 4, 8) if 2 * offset < 2**bits)
        codes = self.unpack().pack(Format("exported", bits, offset)).codes
        about = {"bits": bits, "offset": offset, "shape": list(self.blocks_shape), "columns": self.columns}
        return {"codes": codes, "scales": self.scales.contiguous()}, about

    @classmethod
    def from_export(cls, codes: torch.Tensor, scales: torch.Tensor, about: dict) -> "QuantizedTensor":
        number_format = Format("exported", about["bits"], about["offset"])
        return cls(codes, scales, number_format, torch.Size(about["shape"]), about["columns"])
