"""What quantization and rounding do to one training step, per component."""

import contextlib
import functools
import math
from collections.abc import Iterator

import torch
from torch import nn

from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.tensor import Rounded
from llm_quant.precision.layers.apply import weighted_modules
from llm_quant.precision.layers.tracing import uncompiled
from llm_quant.precision.optim.protocol import Optimizer

# Sums by component and kind (a role, or "updates"). They add up over layers, and over ranks.
Sums = dict[tuple[str, str], torch.Tensor]

_SAMPLED_VALUES = 1 << 16  # per operand, in whole rows spread evenly


@contextlib.contextmanager
def measuring(
    model: nn.Module, optimizer: torch.optim.Optimizer, components: dict[torch.Tensor, str]
) -> Iterator[Sums]:
    """Measures the step inside, without changing it. `components` are of the optimizer's tensors."""
    sums: Sums = {}
    probed: list[object] = []
    for component, _, module in weighted_modules(model):
        if getattr(module, "recipe", None) is not None:
            vars(module)["probe"] = functools.partial(_measure_operand, sums, component)
            probed.append(module)
    with uncompiled(model) if probed else contextlib.nullcontext():
        if isinstance(optimizer, Optimizer):
            optimizer.probe = lambda param, *values: _measure_update(sums, components[param], *values)
            probed.append(optimizer)
        try:
            yield sums
        finally:
            for each in probed:
                vars(each)["probe"] = None


def _add(sums: Sums, key: tuple[str, str], values: torch.Tensor) -> None:
    sums[key] = values.double() + sums.get(key, 0)


@torch.no_grad()
def _measure_operand(
    sums: Sums, component: str, role: str, quantizer: Quantizer, matrix: torch.Tensor, result: Rounded
) -> None:
    stride = (matrix.numel() // _SAMPLED_VALUES) | 1  # odd, so as not to meet one position of every sequence
    sample = Rounded(result.values[::stride], result.scales[::stride], result.columns)
    exact, rounded = matrix[::stride].double(), sample.dequantize()
    limits = sample._replace(values=torch.full_like(sample.values, quantizer.format.largest)).dequantize()
    totals = torch.stack(
        [
            exact.square().sum(),
            (exact - rounded).square().sum(),
            ((rounded == 0) & (exact != 0)).sum(),
            (exact.abs() > limits * (1 + 1e-6)).sum(),
            exact.count_nonzero(),
        ]
    )
    _add(sums, (component, role), totals * (len(matrix) / len(exact)))


def _measure_update(
    sums: Sums, component: str, before: torch.Tensor, exact: torch.Tensor, stored: torch.Tensor
) -> None:
    intended, applied = exact - before, stored - before
    _add(sums, (component, "updates"), torch.stack([intended @ intended, intended @ applied]))


def summarize(*all_sums: Sums) -> dict[str, float]:
    """Metrics named `diagnostics/COMPONENT/...`; docs/precision.md defines them."""
    totals: Sums = {}
    for sums in all_sums:
        for key, values in sums.items():
            _add(totals, key, values.cpu())
    metrics = {}
    for (component, kind), values in sorted(totals.items()):
        prefix = f"diagnostics/{component}/{kind}"
        if not values.isfinite().all() or values[0] == 0:
            continue  # an fp16 overflow, or nothing but zeros
        if kind == "updates":
            metrics[f"{prefix}_lost"] = 1 - (values[1] / values[0]).item()
            continue
        signal, noise, underflowed, saturated, count = values.tolist()
        metrics[f"{prefix}_snr_db"] = 10 * math.log10(signal / noise) if noise else math.inf
        metrics[f"{prefix}_underflow"] = underflowed / count
        metrics[f"{prefix}_saturated"] = saturated / count
    return metrics
