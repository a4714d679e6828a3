"""The output layer, and its cross-entropy computed a few tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from llm_quant.precision.activations.mode import as_weight_gradient
from llm_quant.precision.fusion import fused
from llm_quant.precision.layers.learnt_scales import served_weight
from llm_quant.precision.layers.modules import Linear
from llm_quant.precision.linear.function import linear
from llm_quant.precision.linear.matmuls import LinearMatmuls

# Logits held at a time. At GPT-2's vocabulary: 512 tokens on a CPU, 2048 on a GPU.
CHUNK_LOGITS = {"cpu": 512 * 50304, "cuda": 2048 * 50304}
_FEW_LOGITS = {"cpu": 1 << 19, "cuda": 1 << 22}  # converted to fp32 at a time
_FEW_CHUNKS = 4  # so many weight gradients add up in 16 bits about as well as one is rounded


class Head(Linear):
    """The output layer. It may share the embedding's weight, which it then casts to its own dtype."""

    IGNORE = -100
    group: dist.ProcessGroup | None = None  # ranks that each hold an equal slice of the vocabulary
    compiled = False  # whether the passes over the logits are fused
    takes_few_rows = False  # in those passes on a GPU too, which saves memory and costs launches

    def __init__(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = weight
        self._cast_to = None if dtype == weight.dtype else dtype

    @property
    def compute_dtype(self) -> torch.dtype:
        return self._cast_to or self.weight.dtype

    def predict(self, x: torch.Tensor, labels: torch.Tensor | None, loss_scale: float | None) -> torch.Tensor:
        """Return the logits, or the loss of predicting each position's next label."""
        return self(x) if labels is None else self(x, next_labels(labels), loss_scale)

    def forward(
        self, x: torch.Tensor, targets: torch.Tensor | None = None, loss_scale: float | None = None
    ) -> torch.Tensor:
        """Return the logits or, given each position's target, the mean cross-entropy in fp32.

        The loss computes its gradients at once, while each chunk's logits exist. In fp16 they would underflow
        without the factor that the backward pass brings, so there it needs `loss_scale` to do that; without
        it, the logits are computed a second time in the backward pass.
        """
        weight = served_weight(self).to(self.compute_dtype)
        if targets is None:
            return linear(x, weight, None, self.recipe, self.quant_state)
        if not torch.is_grad_enabled():
            loss_scale = None
        elif loss_scale is None and weight.dtype != torch.float16:
            loss_scale = 1.0
        return _cross_entropy(x.flatten(0, -2).to(weight.dtype), weight, targets.flatten(), self, loss_scale)


def next_labels(labels: torch.Tensor) -> torch.Tensor:
    """Shift the labels, so that each position has the one that it must predict. The last has none."""
    return F.pad(labels[:, 1:], (0, 1), value=Head.IGNORE)


@torch.compiler.disable  # in a model that is compiled whole, the loop over chunks would be unrolled
def _cross_entropy(*arguments: Any) -> torch.Tensor:
    return _CrossEntropy.apply(*arguments)


class _CrossEntropy(torch.autograd.Function):
    """The loss. It runs the linear layer's matmuls chunk by chunk, forward and backward at once."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        head: Head,
        scale: float | None,
    ) -> torch.Tensor:
        loss, gradients = _loss_and_gradients(x, weight, targets, head, scale, weight.requires_grad)
        ctx.head, ctx.scale = head, scale
        ctx.save_for_backward(*(gradients or (x, weight, targets)))
        return loss

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.scale is None:
            x, weight, targets = ctx.saved_tensors
            _, gradients = _loss_and_gradients(x, weight, targets, ctx.head, grad, ctx.needs_input_grad[1])
        else:
            gradients = ctx.saved_tensors
            # A GPU multiplies sooner than it could be asked whether there is any need to.
            if grad.is_cuda or grad != ctx.scale:
                gradients = tuple(each * (grad / ctx.scale) for each in gradients)
        return *gradients, *[None] * (5 - len(gradients))


def _loss_and_gradients(
    x: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    head: Head,
    scale: float | torch.Tensor | None,
    wants_weight: bool,
) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    """Return the mean loss and, given a scale, the gradients of scale * loss for `x` and `weight`."""
    matmuls = LinearMatmuls(weight, head.recipe, head.quant_state, compiled=head.compiled)
    x = matmuls.round_straight_through(x)
    counted = (targets != Head.IGNORE).unsqueeze(1)
    shares = counted / counted.sum().clamp(min=1)
    targets = targets.unsqueeze(1)
    if head.group is not None:
        targets = targets - dist.get_rank(head.group) * len(weight)
        counted = counted & (targets >= 0) & (targets < len(weight))
    targets = targets * counted
    loss = x.new_zeros((), dtype=torch.float32)
    grad_x, grad_weight, wants = torch.empty_like(x), None, (True, wants_weight)
    # On an integer grid that reaches the target's gradient, near -1, most other probabilities round to 0.
    quantizers = (head.recipe.gradients, head.recipe.operands("grad_weight")[0]) if head.recipe else ()
    targets_apart = any(each.format.is_integer for each in quantizers if each)
    size = max(1, CHUNK_LOGITS[x.device.type] // len(weight))
    for start in range(0, len(x), size):
        part = slice(start, start + size)
        logits = matmuls.forward(x[part]).to(x.dtype)
        normalizers = _log_sum_exp(logits, head)
        log_probs = logits.gather(1, targets[part]) - normalizers
        loss -= (log_probs * shares[part] * counted[part]).sum()
        if scale is not None:
            factors = shares[part] * scale
            _over_rows(_overwrite_with_softmax, head, logits, normalizers, factors)
            at_targets = torch.where(counted[part], log_probs.expm1(), log_probs.exp()) * factors
            # Not `scatter_`, which on a CPU copies 16-bit logits to fp32 and back.
            rows = torch.arange(len(logits), device=x.device).unsqueeze(1)
            # Nor a plain 0, which the host would send to a GPU, and wait for.
            logits[rows, targets[part]] = logits.new_zeros(()) if targets_apart else at_targets.to(x.dtype)
            grad_x[part], grad_weight = matmuls.backward(logits, x[part], wants=wants, add_to=grad_weight)
            if targets_apart:
                grad_x[part] += at_targets * weight[targets[part, 0]]
            if targets_apart and wants_weight:
                _add_to_rows(grad_weight, targets[part, 0], at_targets * x[part])
            if wants_weight and len(x) > _FEW_CHUNKS * size:
                grad_weight = grad_weight.float()
        del logits
    if scale is not None:
        matmuls.end_backward()
    if head.group is not None:
        dist.all_reduce(loss, group=head.group)
    if scale is None or not len(x):
        return loss, ()
    if grad_weight is None:
        return loss, (grad_x,)
    return loss, (grad_x, as_weight_gradient(grad_weight.to(weight.dtype)))


def _add_to_rows(matrix: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    """Add `values` to `rows`. `index_add_` would sum repeats in 16 bits, and on a GPU in no fixed order."""
    places = torch.searchsorted(rows.sort().values, rows)  # `unique` would make the host wait for a GPU
    sums = torch.ops.aten.embedding_dense_backward(values, places, len(rows), -1, False)
    matrix[rows] += sums[places]  # a repeated row is written again, with the same value


def _log_sum_exp(logits: torch.Tensor, head: Head) -> torch.Tensor:
    own = torch.cat(_over_rows(_own_log_sum_exp, head, logits))
    if head.group is None:
        return own
    every = [torch.empty_like(own) for _ in range(dist.get_world_size(head.group))]
    dist.all_gather(every, own, group=head.group)
    return torch.stack(every).logsumexp(0)


def _over_rows(function: Callable, head: Head, logits: torch.Tensor, *columns: torch.Tensor) -> list[Any]:
    """Call `function`, which works in fp32, on so few rows at a time that its temporaries stay small."""
    if head.compiled:  # it then has none
        return [fused(function)(logits, *columns)]
    is_whole = logits.is_cuda and not head.takes_few_rows
    rows = len(logits) if is_whole else max(1, _FEW_LOGITS[logits.device.type] // logits.shape[1])
    return [function(*part) for part in zip(*(each.split(rows) for each in (logits, *columns)), strict=True)]


def _own_log_sum_exp(logits: torch.Tensor) -> torch.Tensor:
    return logits.float().logsumexp(1, keepdim=True)


def _overwrite_with_softmax(logits: torch.Tensor, normalizers: torch.Tensor, factors: torch.Tensor) -> None:
    logits.copy_((logits - normalizers).exp_().mul_(factors))
