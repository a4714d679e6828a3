"""Adam's update, written once over stored tensors: read them in fp32, apply the formula, write them back.

Run op by op, `formula` would take a pass over memory for each operation. So it is either compiled into one
pass with the reads and writes, or left to PyTorch's fused kernel. `triton/adam.py` is its twin on a GPU.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from llm_quant.precision.formats.stored import Stored
from llm_quant.precision.optim.moments import Moments

Tensors = Sequence[torch.Tensor]


def update(weight: Stored, grad: torch.Tensor, moments: Moments, apply: Callable[..., Tensors]) -> None:
    """Update a part of a weight and its moments. `apply` is `formula` or `Step.apply`."""
    exact, mean, square = apply(weight.read(), grad.float(), *moments.read())
    moments.write(mean, square)
    weight.write(exact)


def formula(numbers: torch.Tensor, *values: torch.Tensor) -> Tensors:
    """Return the new weight, mean and square. `numbers` are the gradient's factor and `Step.coefficients`."""
    grad_factor, coupled_decay, decay, mean_rate, square_rate, step_size, correction, eps = numbers.unbind()
    weight, grad, mean, square = values
    grad = grad * grad_factor + weight * coupled_decay
    mean = mean + (grad - mean) * mean_rate
    square = square + (grad * grad - square) * square_rate
    return weight - weight * decay - step_size * mean / (square.sqrt() * correction + eps), mean, square


def update_in_one_pass(weight: Stored, grad: torch.Tensor, moments: Moments, numbers: torch.Tensor) -> None:
    """Call `update` in the form to compile. As Python floats, each new number would compile it again."""
    update(weight, grad, moments, functools.partial(formula, numbers))


class Step(NamedTuple):
    """The settings of one update, for the weights of a group that have taken equally many."""

    group: dict[str, Any]
    number: int  # from 1 on
    decoupled: bool
    grad_factor: Any

    def coefficients(self) -> list[float]:
        beta1, beta2 = map(float, self.group["betas"])
        lr, decay, eps = (float(self.group[name]) for name in ("lr", "weight_decay", "eps"))
        decays = (0.0, lr * decay) if self.decoupled else (decay, 0.0)
        step_size, correction = lr / (1 - beta1**self.number), 1 / math.sqrt(1 - beta2**self.number)
        return [*decays, 1 - beta1, 1 - beta2, step_size, correction, eps]

    def apply(self, weight: torch.Tensor, grad: torch.Tensor, *moments: torch.Tensor) -> Tensors:
        """Compute `formula` in place, by PyTorch's fused kernel."""
        self.apply_to_all([(weight, grad, *moments)])
        return weight, *moments

    def apply_to_all(self, rows: Sequence[Tensors]) -> None:
        """Call `apply` on each row, in one call of the kernel. The gradients are scaled in place."""
        weights, grads, means, squares = map(list, zip(*rows, strict=True))
        if self.grad_factor != 1:
            torch._foreach_mul_(grads, self.grad_factor)
        group, counts = self.group, [weights[0].new_full((), self.number)] * len(rows)
        kernel: Any = torch._fused_adamw_ if self.decoupled else torch._fused_adam_
        kernel(
            *(weights, grads, means, squares, [], counts),
            lr=float(group["lr"]),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
