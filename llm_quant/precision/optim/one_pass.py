"""Adam on bf16 weights and moments with stochastic rounding, as one compiled pass over memory."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from llm_quant.precision.formats.stochastic import PERIOD, as_integers, noise
from llm_quant.precision.fusion import fused

# Elements a call. Their noise must stay in a CPU's cache.
_CHUNK = {"cpu": 1 << 20, "cuda": 1 << 23}
# A GPU copies so many elements to and fro in about the time that the host takes for one compiled call.
_SMALL = {"cpu": 0, "cuda": 1 << 22}
_ALIGNMENT = 16  # bytes

# Flat: a weight, its gradient and its two moments, then the noise for the three of them that change.
_Operands = list[torch.Tensor]


def update(
    group: dict[str, Any],
    states: dict[torch.Tensor, dict[str, Any]],
    keys: dict[torch.Tensor, str],
    grad_factor: float,
    decoupled: bool,
    probe: Callable[..., None] | None,
) -> None:
    """Updates the parameters in `keys`, which seed their rounding. They share a device and a step count."""
    first = next(iter(keys))
    device, step = first.device, states[first]["step"]
    (beta1, beta2), lr, decay = group["betas"], float(group["lr"]), group["weight_decay"]
    # In a tensor, because the kernel would be compiled again for each new value of a Python number.
    numbers = torch.tensor(
        [
            grad_factor,
            0.0 if decoupled else decay,
            lr * decay if decoupled else 0.0,
            1 - beta1,
            1 - beta2,
            lr / (1 - beta1**step),
            1 / math.sqrt(1 - beta2**step),
            group["eps"],
        ]
    ).to(device, non_blocking=True)
    batch: list[_Operands] = []
    batched = 0
    for param, key in keys.items():
        for operands in _chunks(param, states[param], key):
            weight, grad, mean, square, *_ = operands
            if probe is not None:
                before, exact = weight.float(), _exact(weight, grad, mean, square, numbers)[0]
                _run([operands], numbers)
                probe(param, before, exact, weight)
            elif len(weight) > _SMALL[device.type]:
                _run([operands], numbers)
            else:
                if batched + len(weight) > _CHUNK[device.type]:
                    _run(batch, numbers)
                    batch, batched = [], 0
                batch.append(operands)
                batched += len(weight)
    if batch:
        _run(batch, numbers)


def _chunks(param: torch.Tensor, state: dict[str, Any], key: str) -> Iterator[_Operands]:
    assert param.grad is not None
    flat = [tensor.view(-1) for tensor in (param, param.grad, state["exp_avg"], state["exp_avg_sq"])]
    size = _CHUNK[param.device.type]
    chunks = [flat] if param.numel() <= size else zip(*(each.split(size) for each in flat), strict=True)
    for index, chunk in enumerate(chunks):
        noises = (noise(f"{key}/{index}/{which}", chunk[0].numel(), param.device) for which in range(3))
        yield [*chunk, *noises]


def _run(batch: list[_Operands], numbers: torch.Tensor) -> None:
    """One call for all. Each element meets the same noise, whatever shares the call with it."""
    weight = batch[0][0]
    # On a GPU, Inductor 2.5 would update a copy of a shard that starts at an odd address, and drop it.
    if len(batch) == 1 and not (weight.is_cuda and weight.data_ptr() % _ALIGNMENT):
        fused(_step)(*(each.detach() for each in batch[0]), numbers)
        return
    columns = list(zip(*batch, strict=True))
    joined = [torch.cat(column) for column in columns]
    fused(_step)(*joined, numbers)
    sizes = [each.numel() for each in columns[0]]
    for changed in (0, 2, 3):
        torch._foreach_copy_(columns[changed], joined[changed].split(sizes))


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
