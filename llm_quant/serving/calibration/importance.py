"""How much an error in each layer's output, at each token, would change the model's predictions."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from llm_quant.models.protocol import Model
from llm_quant.serving.calibration.offload import in_fast_matmuls
from llm_quant.serving.calibration.samples import draw

_TOKENS_AT_A_TIME = {"cpu": 512, "cuda": 4096}


def batches(windows: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, ...]:
    return windows.split(max(1, _TOKENS_AT_A_TIME[device.type] // windows.shape[1]))


def token_importance(
    model: Model, layers: Collection[nn.Module], windows: torch.Tensor, advance: Callable[[int], None]
) -> dict[nn.Module, torch.Tensor]:
    """Return each layer's squared gradient norms, by token, for labels that the model itself draws.

    Their expectation is the trace of the KL divergence's Hessian with respect to that output.
    """
    norms: dict[nn.Module, list[torch.Tensor]] = {layer: [] for layer in layers}
    generator, device = torch.Generator().manual_seed(0), windows.device

    def keep(layer: nn.Module, grad: torch.Tensor) -> None:
        norms[layer].append(torch.linalg.vector_norm(grad, dim=-1).flatten().float().square())

    def watch(layer: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        output.requires_grad_().register_hook(functools.partial(keep, layer))

    with contextlib.ExitStack() as stack, torch.enable_grad():
        for layer in {*layers, model.head} - {model.head}:
            stack.enter_context(layer.register_forward_hook(watch))
        for batch in batches(windows, device):
            with in_fast_matmuls(device):
                logits = model(batch).flatten(0, 1)
            if logits.requires_grad:
                grad = logits.detach().softmax(1)
                grad[torch.arange(len(grad), device=device), draw(grad, generator)] -= 1
                logits.backward(grad)
            advance(len(batch))
    return {layer: torch.cat(found) for layer, found in norms.items() if found}
