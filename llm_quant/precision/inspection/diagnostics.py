"""What quantization and rounding do to one training step, by layer and by component."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from llm_quant.compat.compiler import uncompiled
from llm_quant.compat.patching import patched
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.tensor import Rounded
from llm_quant.precision.layers.apply import every_layer
from llm_quant.precision.optim.protocol import Optimizer


class Place(NamedTuple):
    component: str
    kind: str  # a role, or "updates", which are measured by component only
    recipe: str = ""
    layer: str = ""
    product: str = ""


Sums = dict[Place, torch.Tensor]  # they add up over micro-batches, layers and ranks

_SAMPLED_VALUES = 1 << 16  # per operand, in whole rows spread evenly


@contextlib.contextmanager
def measuring(
    model: nn.Module, optimizer: torch.optim.Optimizer, components: dict[torch.Tensor, str]
) -> Iterator[Sums]:
    """Measure the step inside, without changing it. `components` has that of each optimized tensor."""
    sums: Sums = {}
    probed = {layer: each for layer, each in every_layer(model).items() if getattr(each, "recipe", None)}
    with uncompiled(model) if probed else contextlib.nullcontext(), contextlib.ExitStack() as stack:
        for layer, module in probed.items():
            place = Place(layer.component, "", module.recipe.name, layer.name or "layer")
            probe = functools.partial(_measure_operand, sums, place)
            stack.enter_context(patched(module.quant_state, "probe", probe))
        if isinstance(optimizer, Optimizer):
            probe = functools.partial(_measure_update, sums, components)
            stack.enter_context(patched(optimizer, "probe", probe))
        yield sums


def _add(sums: Sums, key: Place, values: torch.Tensor) -> None:
    sums[key] = values.double() + sums.get(key, 0)


@torch.no_grad()
def _measure_operand(
    sums: Sums,
    place: Place,
    product: str,
    role: str,
    quantizer: Quantizer,
    matrix: torch.Tensor,
    result: Rounded,
) -> None:
    stride = (matrix.numel() // _SAMPLED_VALUES) | 1  # odd, so as not to meet one position of every sequence
    sample = result._replace(values=result.values[::stride], scales=result.scales[::stride])
    exact, rounded = matrix[::stride].double(), sample.dequantize()
    first, last = (
        sample._replace(values=torch.full_like(sample.values, end)).dequantize() * (1 + 1e-6)
        for end in (quantizer.format.lowest, quantizer.format.largest)
    )
    is_beyond = (exact < first.minimum(last)) | (exact > first.maximum(last))  # a scale may be negative
    totals = torch.stack(
        [
            exact.square().sum(),
            (exact - rounded).square().sum(),
            ((rounded == 0) & (exact != 0)).sum(),
            (is_beyond & (last != 0)).sum(),
            exact.count_nonzero(),
        ]
    )
    _add(sums, place._replace(kind=role, product=product), totals * (len(matrix) / len(exact)))


def _measure_update(sums: Sums, components: dict, param: torch.Tensor, *values: torch.Tensor) -> None:
    before, exact, stored = values
    intended, applied = exact - before, stored - before
    _add(sums, Place(components[param], "updates"), torch.stack([intended @ intended, intended @ applied]))


def summarize(*all_sums: Sums) -> dict[str, float]:
    """Turn sums into the `diagnostics/...` metrics by layer and by component that docs/precision.md lists."""
    by_layer: Sums = {}
    by_recipe: Sums = {}
    for sums in all_sums:
        for place, values in sums.items():
            _add(by_recipe, place._replace(layer="", product=""), values.cpu())
            if place.layer:
                _add(by_layer, place, values.cpu())
    # Only layers with one recipe are pooled. A component with several has the worst of their figures.
    pooled = defaultdict(list)
    for place, values in sorted(by_recipe.items()):
        for name, value in _figures(place.kind, values).items():
            pooled[f"diagnostics/{place.component}/{name}"].append(value)
    metrics = {name: (min if name.endswith("_snr_db") else max)(each) for name, each in pooled.items()}
    for place, values in by_layer.items():
        for name, value in _figures(place.kind, values).items():
            metrics[f"diagnostics/{place.layer}/{place.product}/{name}"] = value
    return metrics


def _figures(kind: str, values: torch.Tensor) -> dict[str, float]:
    if not values.isfinite().all() or values[0] == 0:
        return {}  # an fp16 overflow, or nothing but zeros
    if kind == "updates":
        return {"updates_lost": 1 - (values[1] / values[0]).item()}
    signal, noise, underflowed, saturated, count = values.tolist()
    return {
        f"{kind}_snr_db": 10 * math.log10(signal / noise) if noise else math.inf,
        f"{kind}_underflow": underflowed / count,
        f"{kind}_saturated": saturated / count,
    }
