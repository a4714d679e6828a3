"""Scales that are trained. A layer whose recipe learns them has two more parameters, with an entry per block.

    codes = round(weight / first_scales)
    served weight = codes × stored(first_scales × exp(log_gain))

`first_scales` never changes, so a frozen weight keeps its codes while the gains train. Both parameters are
flat and in fp32, so that neither Muon, μP nor a low-bit gather takes them for matrices.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.compat.torch_private import version_of
from llm_quant.errors import InputError
from llm_quant.precision.anatomy import as_matrix, is_transposed
from llm_quant.precision.formats.format import Format, padded
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.tensor import Rounded
from llm_quant.precision.fusion import seen_as_differentiable

logger = logging.getLogger(__name__)

GAIN, FIRST_SCALES = SCALE_NAMES = ("log_gain", "first_scales")


def learns_scales(module: Any) -> bool:
    recipe = getattr(module, "recipe", None)
    return recipe is not None and recipe.learn_scales


def learning_layers(model: nn.Module) -> dict[str, Any]:
    """Return the layers that learn their scales, by path. Of two that share them, it lists the first."""
    layers: dict[torch.Tensor, tuple[str, nn.Module]] = {}
    for path, module in model.named_modules():
        if GAIN in dict(module.named_parameters(recurse=False)):
            layers.setdefault(module.log_gain, (path, module))
    return dict(layers.values())


def is_scale(name: str) -> bool:
    """Whether a parameter's name is that of learnt scales, and not that of one of the model's own."""
    return name.rpartition(".")[2] in SCALE_NAMES


def add_scales(modules: Iterable[Any]) -> None:
    """Give the layers that learn scales their parameters. Layers that round one weight alike share them."""
    learning = [module for module in modules if learns_scales(module)]
    owners = {(each.weight, each.recipe.weights): each for each in learning if hasattr(each, GAIN)}
    for module in (each for each in learning if not hasattr(each, GAIN)):
        quantizer, (rows, columns) = module.recipe.weights, as_matrix(module, module.weight).shape
        owner = owners.setdefault((module.weight, quantizer), module)
        module.scale_names = SCALE_NAMES  # so that a hook can tell them from weights
        if owner is module:
            blocks = -(-columns // (quantizer.block_size or columns))
            for name in SCALE_NAMES:
                empty = torch.empty(rows * blocks, dtype=torch.float32, device="meta")
                setattr(module, name, nn.Parameter(empty, requires_grad=name == GAIN))
            start_scales(module)
        else:
            module.log_gain, module.first_scales = owner.log_gain, owner.first_scales


@torch.no_grad()
def start_scales(module: Any) -> None:
    """Set a layer's first scales by its recipe's rule, and its gains to 1, if its weight has values."""
    if module.weight.is_meta:
        return
    scales = module.recipe.weights.scale(as_matrix(module, module.weight)).scales.flatten()
    if not scales.any():
        logger.warning(
            f"Warning: a weight of shape {list(module.weight.shape)} starts at zero, and so would its learnt "
            "scales, which no gain can change. Give that layer the recipe without learn_scales."
        )
    for param, value in ((module.first_scales, scales), (module.log_gain, torch.zeros_like(scales))):
        if param.is_meta:  # it stays the same object, so ties and optimizers hold
            torch.utils.swap_tensors(param, nn.Parameter(value, param.requires_grad))
        else:
            param.copy_(value)


@torch.no_grad()
def load_scales(model: nn.Module, read: Callable[[str], torch.Tensor | None]) -> None:
    """Overwrite learnt scales by what `read` gives for their names. A table may have gained or lost rows."""
    for name, param in model.named_parameters():
        if is_scale(name) and (value := read(name)) is not None:
            param[: len(value)] = value[: len(param)]


def add_gains(optimizer: torch.optim.Optimizer, layers: list[Any]) -> None:
    """Add new gains to an optimizer, in a group that it has, since its scheduler would miss another."""
    if not layers:
        return
    group = min(optimizer.param_groups, key=lambda each: each.get("weight_decay", 0))
    group["params"] += [layer.log_gain for layer in layers]
    if group.get("weight_decay"):
        logger.warning(
            "Every group of the optimizer has weight decay, which pulls the learnt scales back to their "
            "first values. Call apply_quantization before you build it, and give log_gain a group without."
        )


def learnt_rounding(
    quantizer: Quantizer, matrix: torch.Tensor, first_scales: torch.Tensor, log_gain: torch.Tensor
) -> Rounded:
    """Return a matrix's codes under its first scales, together with the scales that were learnt."""
    first, gains = (each.view(len(matrix), -1, 1) for each in (first_scales, log_gain))
    return quantizer.round_with(matrix, first)._replace(scales=quantizer.stored_scales(_gained(first, gains)))


def served_weight(module: Any) -> torch.Tensor:
    """Return the weight that a layer multiplies by: its own, or its codes times the scales that it learns."""
    if not learns_scales(module):
        return module.weight
    first, gains = _scales_of(module)
    matrix = as_matrix(module, module.weight)
    return as_matrix(module, _Served.apply(matrix, gains, first, codes_of(module), module.recipe.weights))


def served_rows(module: Any, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return an embedding's served rows, given the latent `rows` that `ids` look up."""
    first, gains = (F.embedding(ids.flatten(), each, module.padding_idx) for each in _scales_of(module))
    matrix = rows.reshape(-1, rows.shape[-1])
    codes = _round(module, matrix, first)
    return _Served.apply(matrix, gains, first, codes, module.recipe.weights).view(rows.shape)


def codes_of(module: Any) -> torch.Tensor:
    """Return a layer's codes. A step's micro-batches share them, and those of a frozen weight are kept."""
    state, weight = module.quant_state, module.weight
    if weight.requires_grad and state.frozen_codes is not None:
        state.frozen_codes = None
    if "codes" in state.step_weights:
        return state.step_weights["codes"]
    matrix, first = as_matrix(module, weight), _scales_of(module)[0]
    if weight.requires_grad or torch.compiler.is_compiling() or state.probe or weight.is_inference():
        return _round(module, matrix, first)
    made_from = [(each.data_ptr(), version_of(each)) for each in (weight, module.first_scales)]
    if state.frozen_codes is None or state.frozen_codes[0] != made_from:
        with torch.inference_mode(False):  # a later backward pass needs them too
            state.frozen_codes = made_from, _round(module, matrix, first)
    return state.frozen_codes[1]


def code_dtype(number_format: Format) -> torch.dtype:
    """Return the narrowest dtype in which a format's values can be multiplied."""
    if number_format.mantissa_bits is None:
        return torch.int8 if number_format.lowest >= -128 and number_format.largest < 128 else torch.float32
    return torch.bfloat16 if number_format.mantissa_bits < 8 else torch.float32


def _scales_of(module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a layer's first scales and its gains, each as (rows, blocks)."""
    if module.first_scales.dtype != torch.float32:
        raise InputError("A cast has rounded the learnt scales. Cast the model before it gets its recipes.")
    rows = module.weight.shape[is_transposed(module)]
    return module.first_scales.detach().view(rows, -1), module.log_gain.view(rows, -1)


def _round(module: Any, matrix: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
    quantizer, probe = module.recipe.weights, module.quant_state.probe
    rounded = quantizer.round_with(matrix.detach(), first.unsqueeze(2))
    if probe is not None:
        probe("forward", "weights", quantizer, matrix, rounded)
    return rounded.values.to(code_dtype(quantizer.format))


def _gained(first: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    # In fp64, since devices differ in the last bit of an fp32 exp, which would change some stored scales.
    return (first * gains.double().exp()).float()


class _Served(torch.autograd.Function):  # `SAVED_ACTIVATIONS` knows its result for a weight by this name
    """Multiplies codes by their scales. Gradients go straight through the rounding of both."""

    @staticmethod
    def forward(ctx: Any, matrix: Any, gains: Any, first: Any, codes: Any, quantizer: Any) -> torch.Tensor:
        exact = _gained(first, gains)
        ctx.save_for_backward(codes, exact / quantizer.global_scale)
        scales = quantizer.stored_scales(exact).unsqueeze(2) / quantizer.global_scale
        served = codes.to(torch.float32, copy=True).mul_(scales).flatten(1)
        if served.shape[1] != matrix.shape[1]:
            served = served[:, : matrix.shape[1]].contiguous()
        return seen_as_differentiable(served, gains, matrix).to(matrix.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (codes, scales), grad_gains = ctx.saved_tensors, None
        if ctx.needs_input_grad[1]:
            blocks = padded(grad, codes.shape[2]).reshape(codes.shape)
            grad_gains = codes.to(torch.float32, copy=True).mul_(blocks).sum(2).mul_(scales)
        return grad if ctx.needs_input_grad[0] else None, grad_gains, None, None, None
