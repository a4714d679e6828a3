"""Round a model's layers in the order in which they run, each making up for the errors of those before.

The text goes through the model once, as a batch of two halves. The first half meets the original weights,
and the second the rounded ones. A layer is rounded when the batch reaches it, so that from the second half's
inputs it gives the first half's outputs. So nothing here depends on a model's family.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.errors import InputError
from llm_quant.models.protocol import Model
from llm_quant.precision import QuantizedTensor, Quantizer, Recipe
from llm_quant.precision.anatomy import as_matrix
from llm_quant.precision.layers.apply import QuantizableLayers, is_embedding
from llm_quant.serving.calibration.gptq import gptq
from llm_quant.serving.calibration.importance import token_importance
from llm_quant.serving.calibration.offload import in_fast_matmuls, matmul_dtype, one_block_at_a_time
from llm_quant.serving.tensors import Coded

DAMP, REL, POWER, ASYM, DRIFT, RIDGE = 0.03, 0.1, 1.0, 1.0, 0.0, 1.0
_CHUNK = 2048  # tokens in one matmul, whose result is rounded to bf16
_WRITERS = ("attn.dense", "mlp.linear_2", "self_attn.o_proj", "mlp.down_proj")


def calibration_steps(model: Model, windows: torch.Tensor) -> int:
    """Return the total of what `calibrate` passes to `advance`."""
    return 3 * len(windows) * len(model.blocks)


@torch.no_grad()
def calibrate(
    model: Model,
    quantization: Any,
    windows: torch.Tensor,
    advance: Callable[[int], None] = lambda done: None,
    device: torch.device | None = None,
) -> Callable[[str], Coded | None]:
    """Return what gives the codes and scales of each weight that `quantization` rounds, by its name.

    `model` is in fp32 with no recipes, and keeps its weights. `windows` are token ids, as (count, length).
    Only one block at a time is moved to `device`. A tied head is listed under its own name too.
    """
    found, device = QuantizableLayers(model), device or model.head.weight.device
    layers = {
        found.modules[layer]: _Layer(f"{layer.path}.weight", recipe, layer.name.endswith(_WRITERS))
        for layer, recipe in found.choose(quantization).items()
        if recipe is not None and recipe.weights is not None and recipe.forward
    }
    for layer in layers.values():
        if layer.recipe.forward_rotation is not None:
            raise InputError(f"{layer.recipe.name} rotates its weights, so it cannot be calibrated.")
    windows, depth = windows.to(device, torch.int64), len(model.blocks)
    with _frozen(model), one_block_at_a_time(model, device):
        linears = [module for module in layers if not is_embedding(module)]
        importance = token_importance(model, linears, windows, lambda done: advance(done * depth))
        sweep = _Sweep(layers, importance, windows)
        sweep.run(model, lambda: advance(2 * len(windows)))
        packed = {layer.name: (layer.quantizer, sweep.codes_of(module)) for module, layer in layers.items()}
    return lambda name: Coded(packed[name][0], packed[name][1].unpack()) if name in packed else None


@dataclasses.dataclass
class _Layer:
    name: str
    recipe: Recipe
    is_writer: bool

    @property
    def quantizer(self) -> Quantizer:
        assert self.recipe.weights is not None
        return dataclasses.replace(self.recipe.weights, rounding="nearest")


class _ReachedHead(Exception):
    """Ends the pass before the logits, which would not fit."""


class _Sweep:
    def __init__(
        self,
        layers: dict[nn.Module, _Layer],
        importance: dict[nn.Module, torch.Tensor],
        windows: torch.Tensor,
    ) -> None:
        self._layers, self._importance, self._windows = layers, importance, windows
        self._device, self._tokens = windows.device, windows.numel()
        self._codes: dict[tuple[torch.Tensor, Quantizer], QuantizedTensor] = {}
        self._drift: Any = None

    def run(self, model: Model, after_block: Callable[[], None]) -> None:
        with contextlib.ExitStack() as stack:
            for module in self._layers:
                if not is_embedding(module):
                    vars(module)["forward"] = functools.partial(self._forward, module)
                    stack.callback(vars(module).pop, "forward")
            for block in model.blocks:
                stack.enter_context(block.register_forward_pre_hook(self._before_block))
                stack.enter_context(block.register_forward_hook(lambda *_: after_block()))
            stack.enter_context(model.head.register_forward_pre_hook(self._at_head))
            with contextlib.suppress(_ReachedHead), in_fast_matmuls(self._device):
                model(self._windows.repeat(2, 1))

    def codes_of(self, module: Any) -> QuantizedTensor:
        """Return a layer's codes. An embedding has no inputs to go by, so its plain error is made small."""
        key = module.weight, self._layers[module].quantizer
        if key not in self._codes:
            matrix = as_matrix(module, module.weight).to(self._device)
            self._round(module, matrix, torch.eye(matrix.shape[1], device=self._device))
        return self._codes[key]

    def _before_block(self, block: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if DRIFT:
            self._drift = torch.sub(*inputs[0].flatten(0, -2).chunk(2))

    def _at_head(self, head: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if head in self._layers:
            self._fit(head, *self._halves(head, inputs[0]))
        raise _ReachedHead

    def _halves(self, module: nn.Module, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        exact, served = x.flatten(0, -2).to(matmul_dtype(self._device)).chunk(2)
        if (quantizer := self._layers[module].recipe.activations) is not None:
            served = quantizer.round(served).dequantize().to(served.dtype)
        return exact, served

    def _forward(self, module: Any, x: torch.Tensor) -> torch.Tensor:
        matrix = as_matrix(module, module.weight)
        if x.shape[:-1].numel() != 2 * self._tokens:  # such as an expert, which sees only some tokens
            return F.linear(x, matrix, module.bias)
        exact, served = self._halves(module, x)
        rounded = self._fit(module, exact, served)
        outputs = F.linear(exact, matrix, module.bias), F.linear(served, rounded, module.bias)
        if DRIFT and self._layers[module].is_writer:
            self._drift += outputs[0] - outputs[1]
        return torch.cat(outputs).unflatten(0, x.shape[:-1])

    def _fit(self, module: Any, exact: torch.Tensor, served: torch.Tensor) -> torch.Tensor:
        """Round a layer so that its outputs for `served` are near the original's for `exact`."""
        matrix, layer = as_matrix(module, module.weight), self._layers[module]
        weights = self._importance.get(module, matrix.new_ones(self._tokens)) ** POWER
        roots = (weights / weights.sum()).nan_to_num().sqrt().to(served.dtype).unsqueeze(1)
        with torch.autocast(self._device.type, enabled=False):
            hessian, cross = matrix.new_zeros(2, matrix.shape[1], matrix.shape[1])
            pull = torch.zeros_like(matrix)
            for start in range(0, self._tokens, _CHUNK):
                part = slice(start, start + _CHUNK)
                weighted = served[part] * roots[part]
                hessian += weighted.T @ weighted
                if ASYM:
                    cross += (exact[part] - served[part]).mul_(roots[part]).T @ weighted
                if DRIFT and layer.is_writer:
                    pull += (self._drift[part].to(served.dtype) * roots[part]).T @ weighted
            if not hessian.isfinite().all():
                raise InputError(f"The inputs of {layer.name} are not finite, so it cannot be calibrated.")
            diagonal = hessian.diagonal()
            diagonal += REL * diagonal + DAMP * (diagonal.mean() or 1)
            pull = ASYM * matrix @ cross + DRIFT * pull
            target = matrix + torch.cholesky_solve(pull.T, torch.linalg.cholesky(hessian)).T
            return self._round(module, target, hessian)

    def _round(self, module: Any, matrix: torch.Tensor, hessian: torch.Tensor) -> torch.Tensor:
        quantizer = self._layers[module].quantizer
        rounded = gptq(matrix, hessian, quantizer)
        self._codes[module.weight, quantizer] = rounded.pack(quantizer.format).to("cpu")
        return rounded.dequantize()


@contextlib.contextmanager
def _frozen(model: Model) -> Any:
    trained, was_training = [each for each in model.parameters() if each.requires_grad], model.training
    model.requires_grad_(False).eval()
    try:
        yield
    finally:
        model.train(was_training)
        for param in trained:
            param.requires_grad_()
