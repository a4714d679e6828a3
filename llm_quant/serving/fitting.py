"""Fit a recipe's own codes to a format's type. Codes never change, and scales only by being stored."""

import logging
import math

import torch

from llm_quant.errors import InputError, counted
from llm_quant.precision import Quantizer
from llm_quant.precision.formats.dtypes import dtype_name
from llm_quant.precision.formats.tensor import Rounded
from llm_quant.serving.tensors import Coded

logger = logging.getLogger(__name__)


def holds(grid: Quantizer, own: Quantizer, columns: int) -> bool:
    """Tell whether `grid` has all of `own`'s levels, in blocks that each lie within one of `own`'s."""
    size, own_size = (min(each.block_size or columns, columns) for each in (grid, own))
    if columns % (grid.block_size or columns) or own_size % size:
        return False
    if grid.format == own.format:
        return True
    reach = own.format.largest + 1
    levels = own.format.round(torch.linspace(-reach, reach, 2**12 + 1, device="cpu")).unique()
    return grid.format.round(levels).equal(levels)


class Fitting:
    """Fits the matrices of one export, and keeps count of what that loses."""

    def __init__(self) -> None:
        self._changes: list[float] = []
        self._dtypes: set[str] = set()

    def fit(self, coded: Coded, block: int | str, scale_dtype: torch.dtype) -> Rounded:
        """Return the same codes in blocks of `block`, each with a scale that `scale_dtype` holds."""
        rounded = coded.rounded
        own_size = rounded.values.shape[2]
        size = block if isinstance(block, int) else rounded.columns
        values = rounded.values.flatten(1)[:, : rounded.columns].unflatten(1, (-1, size))
        own_blocks = torch.arange(0, rounded.columns, size) // own_size
        exact = rounded.whole_scales().expand(*rounded.values.shape[:2], 1)[:, own_blocks]
        stored = exact.to(scale_dtype).float()
        if not stored.isfinite().all():
            raise InputError(f"A scale of {exact.abs().max():.3g} is beyond {dtype_name(scale_dtype)}.")
        if not stored.equal(exact) and (error := torch.dist(values * stored, values * exact)):
            self._changes.append(float(error / (values * exact).norm()))
            self._dtypes.add(dtype_name(scale_dtype))
        return Rounded(values, stored, rounded.columns)

    def report(self) -> None:
        if self._changes:
            typical = math.sqrt(sum(change**2 for change in self._changes) / len(self._changes))
            dtypes = " and ".join(sorted(self._dtypes))
            logger.warning(
                "The codes are those that were trained, but the scales of "
                f"{counted(len(self._changes), 'layer')} were rounded to {dtypes}. "
                f"That moves a matrix by {typical:.1e} of its norm, and by {max(self._changes):.1e} at most."
            )
