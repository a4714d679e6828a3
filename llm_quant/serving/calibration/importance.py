"""How much an error in each layer's output would change the model's predictions.

Both measures come from the gradients of the loss for labels that the model itself draws. Their outer
products are, in expectation, the Hessian of the KL divergence from the model (its Fisher information).
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from llm_quant.models.protocol import Model
from llm_quant.serving.calibration.offload import matmuls_in
from llm_quant.serving.calibration.samples import draw

_TOKENS_AT_A_TIME = {"cpu": 512, "cuda": 4096}


@dataclasses.dataclass
class Importance:
    first: float = 0.0  # the squared gradients at the windows' first tokens, which every head attends to
    later: float = 0.0  # those at all other tokens
    outputs: torch.Tensor | None = None  # the gradients' outer products, where they were asked for

    def add(self, length: int, grad: torch.Tensor) -> None:
        if grad.shape[:-1].numel() % length:
            return
        grad = grad.reshape(-1, length, grad.shape[-1])
        squares = torch.linalg.vector_norm(grad, dim=2).float().square()
        self.first += float(squares[:, 0].sum())
        self.later += float(squares[:, 1:].sum())
        if self.outputs is not None:
            rows = grad[:, 1:].flatten(0, 1)
            self.outputs += (rows.T @ rows).cpu()


def measure(
    model: Model,
    layers: dict[nn.Module, Importance],
    windows: torch.Tensor,
    advance: Callable[[int], None],
    dtype: torch.dtype = torch.float32,
) -> None:
    """Add to each layer's importance what these windows show. `advance` counts windows."""
    generator, (device, length) = torch.Generator().manual_seed(0), (windows.device, windows.shape[1])

    def watch(layer: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        output.requires_grad_().register_hook(functools.partial(layers[layer].add, length))

    with contextlib.ExitStack() as stack, torch.enable_grad():
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(watch))
        for batch in windows.split(max(1, _TOKENS_AT_A_TIME[device.type] // length)):
            with matmuls_in(dtype, device):
                logits = model(batch).flatten(0, 1)
            if logits.requires_grad:
                grad = logits.detach().softmax(1)
                grad[torch.arange(len(grad), device=device), draw(grad, generator)] -= 1
                logits.backward(grad)
            advance(len(batch))
