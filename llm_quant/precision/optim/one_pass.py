"""Adam on bf16 weights with stochastic rounding, as one compiled pass over a CPU's memory."""

import math
from typing import Any

import torch

from llm_quant.precision.formats import moment_codes
from llm_quant.precision.formats.stochastic import PERIOD, as_integers, noise
from llm_quant.precision.fusion import fused, fused_for_format
from llm_quant.precision.optim import moments
from llm_quant.precision.optim.protocol import UpdateProbe

_CHUNK = 1 << 20  # elements a call: their noise must stay in the cache
_PACKED_CHUNK = 1 << 19  # and so must the moments in fp32

# They seed the rounding: one names a tensor at this step, and the other at every step.
Keys = tuple[str, str]


def update(
    group: dict[str, Any],
    param: torch.Tensor,
    state: dict[str, Any],
    keys: Keys,
    grad_factor: float,
    decoupled: bool,
    probe: UpdateProbe | None,
) -> int:
    """Return how many values it updated: all but those in a last block of packed moments that is not full."""
    key, lasting_key = keys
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
    is_packed = moments.is_packed(state)
    size, end = _PACKED_CHUNK if is_packed else _CHUNK, param.numel()
    if is_packed:
        end -= end % moments.part_of(state, 0, 0).packing.block
    for index, start in enumerate(range(0, end, size)):
        weight, grad = (_part(each, start, min(size, end - start)) for each in (param, param.grad))
        noises = [noise(f"{key}/{index}/{which}", len(weight), param.device).detach() for which in range(3)]
        stored: Any = moments.stored_part(state, start, len(weight))
        if probe is not None:
            mean, square = moments.read(stored, len(weight)) if is_packed else stored
            before, exact = weight.float(), _exact(weight, grad, mean, square, numbers)[0]
        if is_packed:
            noises[1:] = moments.noises(f"{lasting_key}/{start}", state["step"], len(weight), param.device)
            rows = [each.view(-1, stored.packing.block) for each in (weight, grad, *noises)]
            operands = (each.detach() for each in (*rows, *moments.as_bytes(stored)))
            step = fused_for_format(_packed_step, is_cheap=False)
            moments.store(stored, step(stored.packing, numbers, *operands))
        else:
            fused(_step)(weight, grad, *(each.detach() for each in stored), *noises, numbers)
        if probe is not None:
            probe(param, before, exact, weight)
    return end


def _part(tensor: Any, start: int, size: int) -> torch.Tensor:
    """Detached, or the compiler would look at what it is a view of, and compile again."""
    return tensor.view(-1)[start : start + size].detach()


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
        _store(target, value, each)


def _packed_step(packing: moment_codes.Packing, numbers: torch.Tensor, *rest: torch.Tensor) -> Any:
    weight, grad, bits, mean_bits, square_bits, *stored = rest
    assert weight.shape[1] == packing.block  # which makes it a constant of the kernel
    value, mean, square = _exact(weight, grad, *moment_codes.decode(packing, *stored), numbers)
    _store(weight, value, bits)
    return moment_codes.encode(packing, mean, square, mean_bits, square_bits)


def _store(target: torch.Tensor, value: torch.Tensor, bits: torch.Tensor) -> None:
    target.copy_(((as_integers(value) + bits) & -PERIOD).view(torch.float32))
