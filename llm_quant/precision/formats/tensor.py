"""A quantized matrix: codes at their format's true width, and a scale for each block.

    (rows, columns) ──round──▶ Rounded ──pack──▶ QuantizedTensor

Emulation stops at `Rounded`, which is still fp32. Whatever multiplies, keeps or sends low-bit values takes
a `QuantizedTensor`.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from llm_quant.precision.formats.format import Format, padding_for


class Rounded(NamedTuple):
    values: torch.Tensor  # on the format's grid: (rows, blocks, block size), the last block padded with zeros
    scales: torch.Tensor  # fp32: (rows, blocks, 1), or (1, 1, 1) for the whole tensor
    columns: int
    tensor_scale: torch.Tensor | None = None  # above the scales, where those are of a narrow format

    def whole_scales(self) -> torch.Tensor:
        return self.scales if self.tensor_scale is None else self.tensor_scale * self.scales

    def dequantize(self) -> torch.Tensor:
        return (self.values * self.whole_scales()).flatten(1)[:, : self.columns]

    def pack(self, number_format: Format, column_major: bool = False) -> "QuantizedTensor":
        """Encode the values. `column_major` spares a compiled kernel a transpose, which halves its time."""
        matrix = self.values.flatten(1)
        if column_major and number_format.dtype is not None:
            codes = number_format.encode(matrix.T).T
        else:
            codes = number_format.encode(matrix)
        return QuantizedTensor(
            codes, self.scales, number_format, self.values.shape, self.columns, self.tensor_scale
        )


class QuantizedTensor(NamedTuple):
    codes: torch.Tensor  # as `Format.encode` gives them
    scales: torch.Tensor
    format: Format
    blocks_shape: torch.Size
    columns: int
    tensor_scale: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if torch.is_tensor(part))

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        parts: list[Any] = [part.to(device) if torch.is_tensor(part) else part for part in self]
        return QuantizedTensor(*parts)

    def unpack(self) -> Rounded:
        values = self.format.decode(self.codes, self.blocks_shape)
        return Rounded(values, self.scales, self.columns, self.tensor_scale)

    def dequantize(self) -> torch.Tensor:
        return self.unpack().dequantize()

    def to_export(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Return an export's tensors and metadata. Its integers are unsigned, and never span two bytes."""
        offset = int(-self.format.lowest)
        bits = next(bits for bits in (2, 4, 8) if offset + self.format.largest < 2**bits)
        rounded = self.unpack()
        codes = rounded.pack(_exported(bits, offset)).codes
        about = {"bits": bits, "offset": offset, "shape": list(self.blocks_shape), "columns": self.columns}
        return {"codes": codes, "scales": rounded.whole_scales().contiguous()}, about

    @classmethod
    def from_export(cls, codes: torch.Tensor, scales: torch.Tensor, about: dict) -> "QuantizedTensor":
        number_format = _exported(about["bits"], about["offset"])
        return cls(codes, scales, number_format, torch.Size(about["shape"]), about["columns"])


def _exported(bits: int, offset: int) -> Format:
    is_lopsided = 2 * offset == 2**bits
    return Format("exported", bits, offset - is_lopsided, is_lopsided=is_lopsided)


def pad_matrix(matrix: torch.Tensor, row_multiple: int, column_multiple: int) -> torch.Tensor:
    """Return the matrix row-major, padded with zeros up to the given multiples."""
    rows, columns = padding_for(matrix.shape[0], row_multiple), padding_for(matrix.shape[1], column_multiple)
    return (F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix).contiguous()
