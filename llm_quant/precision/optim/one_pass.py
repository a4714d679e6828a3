"""Adam on bf16 weights and moments with stochastic rounding, as one compiled pass over a CPU's memory."""

import math
from typing import Any

import torch

from llm_quant.precision.formats.stochastic import PERIOD, as_integers, noise
from llm_quant.precision.fusion import fused
from llm_quant.precision.optim.protocol import UpdateProbe

_CHUNK = 1 << 20  # elements a call: their noise must stay in the cache


def update(
    group: dict[str, Any],
    param: torch.Tensor,
    state: dict[str, Any],
    key: str,
    grad_factor: float,
    decoupled: bool,
    probe: UpdateProbe | None,
) -> None:
    """`key` seeds the rounding."""
    (beta1, beta2), lr, decay = group["betas"], float(group["lr"]), group["weight_decay"]
    # In a tensor, because the kernel would be compiled again for each new value of a Python number.
    numbers = torch.tensor(
        [
            grad_factor,
            0.0 if decoupled else decay,
            lr * decay if decoupled else 0.0,
            1 - beta1,
            1 - beta2,
            lr / (1 - beta1 ** state["step"]),
            1 / math.sqrt(1 - beta2 ** state["step"]),
            group["eps"],
        ]
    )
    tensors: list[Any] = [param, param.grad, state["exp_avg"], state["exp_avg_sq"]]
    for index, chunk in enumerate(zip(*(each.view(-1).split(_CHUNK) for each in tensors), strict=True)):
        weight, grad, mean, square = (each.detach() for each in chunk)
        noises = [noise(f"{key}/{index}/{which}", len(weight), param.device).detach() for which in range(3)]
        if probe is not None:
            before, exact = weight.float(), _exact(weight, grad, mean, square, numbers)[0]
        fused(_step)(weight, grad, mean, square, *noises, numbers)
        if probe is not None:
            probe(param, before, exact, weight)


def _exact(
    weight: torch.Tensor, grad: torch.Tensor, mean: torch.Tensor, square: torch.Tensor, numbers: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    grad_factor, coupled_decay, decay, mean_rate, square_rate, step_size, correction, eps = numbers.unbind()
    weight, mean, square = weight.float(), mean.float(), square.float()
    grad = grad.float() * grad_factor + weight * coupled_decay
    mean = mean + (grad - mean) * mean_rate
    square = square + (grad * grad - square) * square_rate
    return weight - weight * decay - step_size * mean / (square.sqrt() * correction + eps), mean, square


def _step(
    weight: torch.Tensor, grad: torch.Tensor, mean: torch.Tensor, square: torch.Tensor, *rest: torch.Tensor
) -> None:
    *bits, numbers = rest
    exact = _exact(weight, grad, mean, square, numbers)
    for target, value, each in zip((weight, mean, square), exact, bits, strict=True):
        target.copy_(((as_integers(value) + each) & -PERIOD).view(torch.float32))
