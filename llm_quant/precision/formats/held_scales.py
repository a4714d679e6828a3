"""Adding a small change to codes without bias, while their scales stay as they are.

A new scale would move every value of its block off the grid, and rounding them all again is noise that no
update asked for. So a code moves only by its own change: by one level, with a probability of change / level.
A block gets a new scale only once a code has moved beyond the format's end, or all have shrunk well within.
`triton/stored_weights.py` is this module's twin on a GPU.
"""

import math
from typing import Any

import torch

from llm_quant.precision.formats.format import BF16, E4M3, FP16, Format
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.stochastic import PERIOD
from llm_quant.precision.formats.tensor import Rounded

SHRUNK = 0.75  # of the format's range. A block whose codes reach less far gets a finer scale
TINY = 1e-30  # stands in for the scale of a block of zeros
SCALE_GRIDS = {
    "fp16": FP16,
    "bf16": BF16,
    "e4m3": E4M3,
    "e8m0": Format("e8m0", 8, 2.0**127, mantissa_bits=0, min_exponent=-126),
}
_SILVER = 27147  # odd, and close to PERIOD × (√2 − 1)


def noise_shift(step: int) -> int:
    """Return what this step adds to each weight's own fixed noise.

    Noise that advances by an irrational share of its range covers that evenly, so a weight that drifts
    steadily moves at steady intervals. The share is not that of `moment_codes.noise_shift`, or a weight
    would move only at steps whose mean was rounded one way.
    """
    return step * _SILVER % PERIOD


def moved(quantizer: Quantizer, before: Rounded, change: torch.Tensor, *noises: torch.Tensor) -> Rounded:
    """Add `change`, which has the shape of the values and is overwritten, and round.

    The first of the `noises` is uniform in (0, 1). The second is of integers below `PERIOD`, and rounds the
    blocks that get a new scale.
    """
    number_format, (noise, bits) = quantizer.format, noises
    is_zero = before.scales.abs() < TINY
    held = before._replace(scales=before.scales.masked_fill(is_zero, TINY))
    values = _round_beyond_ends(number_format, before.values, change.div_(held.whole_scales()), noise)
    reach = torch.maximum(
        values.amax(2, keepdim=True) / number_format.largest,
        values.amin(2, keepdim=True) / number_format.lowest,
    )
    is_kept = (reach <= 1) & ((reach >= SHRUNK) | (reach == 0) | is_zero)
    # Few blocks change. A GPU takes them all, since to find those few would make the host wait.
    chosen: Any = (~is_kept[..., 0]).nonzero(as_tuple=True) if values.is_cpu else ...
    scales, old, reach = before.scales.clone(), held.scales[chosen], reach[chosen]
    if old.numel():
        new = old.where(is_kept[chosen], _rounded_up(quantizer, old * reach))
        values[chosen] = number_format.round(values[chosen] * (old / new), (bits[chosen] + 0.5) / PERIOD)
        scales[chosen] = scales[chosen].where(is_kept[chosen], new)
    return before._replace(values=values, scales=scales)


def _round_beyond_ends(
    number_format: Format, values: torch.Tensor, change: torch.Tensor, noise: torch.Tensor
) -> torch.Tensor:
    """Round `values + change` to the format's grid, continued without end."""
    if number_format.is_integer and not number_format.levels:
        return change.add_(noise).floor_().add_(values)
    exact, spacing = change.add_(values), number_format.largest / 8
    beyond = exact - exact.clamp(number_format.lowest, number_format.largest)
    return number_format.round(exact, noise) + (beyond / spacing + noise).floor_() * spacing


def _rounded_up(quantizer: Quantizer, scales: torch.Tensor) -> torch.Tensor:
    """Round scales away from zero to what they are stored in. Infinity becomes NaN, and so stays in sight."""
    if (grid := SCALE_GRIDS.get(quantizer.scale_format)) is None:
        return scales.where(scales.isfinite(), math.nan)
    rounded = grid.round(scales.abs(), scales.new_zeros(())).copysign(scales)
    return rounded.where(scales.isfinite(), math.nan)
