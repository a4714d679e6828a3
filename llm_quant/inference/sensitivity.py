"""What a recipe would cost in each layer by itself, for all layers from one pass through the model.

Rounding moves a layer's output by some Δ. To second order, the loss then moves by

    g · Δ  +  ½ Δᵀ H Δ

g is the loss's gradient at that output. The Fisher matrix stands in for H, so the second term is
½ (ĝ · Δ)², where ĝ is the gradient for tokens that the model samples itself. One backward pass gives g for
every layer, and another ĝ. Squaring position by position leaves far less noise than squaring the sum.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.data import ValidationLoader, ids_of
from llm_quant.models.head import CHUNK_LOGITS, Head
from llm_quant.models.protocol import Model
from llm_quant.models.targets import next_labels
from llm_quant.precision.anatomy import as_matrix
from llm_quant.precision.layers.apply import QuantizableLayers, is_embedding
from llm_quant.precision.layers.experts import calling
from llm_quant.precision.layers.modules import embedding
from llm_quant.precision.linear.function import linear
from llm_quant.precision.linear.matmuls import LinearMatmuls
from llm_quant.precision.recipes.choices import Choice
from llm_quant.precision.recipes.recipe import Recipe

TOKENS, _BATCH_TOKENS = 4096, 1024  # tokens to measure on by default, and tokens in a batch


@dataclass
class Sensitivity:
    name: str
    recipe: str
    cost: float = 0.0  # the rise in loss from rounding the forward matmul, in nats a token
    second_order: float = 0.0  # the part of `cost` that is never negative
    # The backward matmuls' relative errors: the norm of the error, over that of the exact result.
    grad_input_error: float | None = None
    grad_weight_error: float | None = None


class Windows(NamedTuple):
    """Rows to measure on. Of chats, only some `labels` count, and `position_ids` keep them apart."""

    ids: torch.Tensor
    labels: torch.Tensor
    position_ids: torch.Tensor | None = None

    @property
    def scored(self) -> int:
        return int((self.labels[:, 1:] != Head.IGNORE).sum())

    def batches(self, rows: int, device: torch.device) -> Iterator["Windows"]:
        for at in range(0, len(self.ids), rows):
            yield Windows._make(None if each is None else each[at : at + rows].to(device) for each in self)


def first_windows(loader: ValidationLoader, count: int) -> Windows:
    """Return the first `count` windows of a loader, or all that it has."""
    rows: tuple[list[torch.Tensor], ...] = [], [], []
    ids, labels, positions = rows
    for inputs, own_labels in loader:
        ids += ids_of(inputs).unbind()
        labels += own_labels.unbind()
        positions += inputs["position_ids"].unbind() if isinstance(inputs, dict) else ()
        if len(ids) >= count:
            break
    used = slice(min(count, loader.windows))  # the rest only fill a batch
    return Windows._make(torch.stack(each[used]) if each else None for each in rows)


class _Call(NamedTuple):
    x: torch.Tensor
    change: torch.Tensor  # what rounding would add to the output
    tap: torch.Tensor  # zeros that are added to the output, to take its gradient


@dataclass
class _Watched:
    module: Any
    recipe: Recipe
    found: Sensitivity
    calls: list[_Call] = field(default_factory=list)  # an expert may have none

    @property
    def weight(self) -> torch.Tensor:
        return as_matrix(self.module, self.module.weight)

    def see(self, module: nn.Module, inputs: tuple, output: torch.Tensor) -> torch.Tensor:
        x = inputs[0].detach()
        with torch.no_grad():
            change = self.rounded_output(x) - output
        self.calls.append(_Call(x, change, torch.zeros_like(output, requires_grad=True)))
        return output + self.calls[-1].tap

    def rounded_output(self, x: torch.Tensor) -> torch.Tensor:
        if is_embedding(self.module):
            return embedding(x, self.weight, None, self.recipe)
        return linear(x, self.weight, getattr(self.module, "bias", None), self.recipe)

    def measure_backward(self, x: torch.Tensor, grad: torch.Tensor, targets: torch.Tensor) -> None:
        """Measure the backward matmuls' errors. `grad` is the mean loss's gradient at the layer's output."""
        x, grad = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        operands = [each.detach().requires_grad_() for each in (x, self.weight)]
        rounded = torch.autograd.grad(linear(operands[0], operands[1], None, self.recipe), operands, grad)
        self.record_errors(rounded, x, grad)

    def record_errors(self, rounded: Sequence[torch.Tensor], x: torch.Tensor, grad: torch.Tensor) -> None:
        self.found.grad_input_error, self.found.grad_weight_error = (
            float((ours - exact).norm() / exact.norm().clamp(min=1e-30))
            for ours, exact in zip(rounded, (grad @ self.weight, grad.T @ x), strict=True)
        )


class _WatchedHead(_Watched):
    """A head that computes the loss. It rounds in chunks of tokens, and may keep the targets' terms exact."""

    def rounded_output(self, x: torch.Tensor) -> torch.Tensor:
        matmuls = LinearMatmuls(self.weight, self.recipe)
        rows = matmuls.round_straight_through(x.flatten(0, -2))
        chunks = rows.split(max(1, CHUNK_LOGITS[x.device.type] // len(self.weight)))
        return torch.cat([matmuls.forward(chunk) for chunk in chunks]).unflatten(0, x.shape[:-1])

    def measure_backward(self, x: torch.Tensor, grad: torch.Tensor, targets: torch.Tensor) -> None:
        """Measure as for any layer, but with the gradient of the rounded logits, as the loss takes it."""
        x = x.flatten(0, -2)
        logits = self.rounded_output(x).requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(logits, targets), logits)
        del logits
        head = Head(nn.Parameter(self.weight.detach()), self.weight.dtype)
        head.recipe, rows = self.recipe, x.detach().requires_grad_()
        self.record_errors(torch.autograd.grad(head(rows, targets), (rows, head.weight)), x, grad)


def sensitivities(
    model: Model,
    quantization: dict[str, Choice],
    windows: torch.Tensor | list[Windows],
    advance: Callable[[int], None],
    is_lean: bool = False,
) -> list[Sensitivity]:
    """Estimate each layer's cost under its recipe, worst first. The model must have no recipe of its own.

    `windows` are those of each corpus, or a tensor whose rows are a text's ids. The backward matmuls' errors
    are those of the first batch only. `is_lean` leaves those out, and takes one window at a time.
    """
    layers = QuantizableLayers(model.requires_grad_(False))
    watched = []
    for layer, recipe in layers.choose(quantization).items():
        if recipe is not None:
            module, found = layers.modules[layer], Sensitivity(layer.name, recipe.name)
            computes_loss = module is model.head and not model.spec.footprint.holds_logits
            watched.append((_WatchedHead if computes_loss else _Watched)(module, recipe, found))
    predicted = 0
    with calling(each.module for each in watched), contextlib.ExitStack() as hooks:
        for each in watched:
            hooks.enter_context(each.module.register_forward_hook(each.see))
        for corpus in windows if isinstance(windows, list) else [Windows(windows, windows)]:
            rows = 1 if is_lean else max(1, _BATCH_TOKENS // corpus.ids.shape[1])
            for batch in corpus.batches(rows, model.head.weight.device):
                _add_costs(model, watched, batch, with_backward=not (predicted or is_lean))
                predicted += batch.scored
                advance(len(batch.ids))
    for each in watched:
        each.found.second_order /= predicted
        each.found.cost = each.found.cost / predicted + each.found.second_order
    return sorted((each.found for each in watched), key=lambda each: -each.cost)


def _add_costs(model: Model, watched: list[_Watched], batch: Windows, with_backward: bool) -> None:
    logits = model(batch.ids, position_ids=batch.position_ids).flatten(0, 1).float()
    targets, scored = next_labels(batch.labels).flatten(), batch.scored
    drawn = _drawn(logits.detach()).masked_fill(targets == Head.IGNORE, Head.IGNORE)
    calls = [(each, call) for each in watched for call in each.calls]
    gradients = functools.partial(
        torch.autograd.grad, inputs=[call.tap for _, call in calls], materialize_grads=True
    )
    real = gradients(F.cross_entropy(logits, targets, reduction="sum"), retain_graph=True)
    for (each, call), grad in zip(calls, real, strict=True):
        each.found.cost += float((grad * call.change).sum())
        if with_backward and grad.numel() and not is_embedding(each.module):
            each.measure_backward(call.x, grad / scored, targets)
    del real
    sampled = gradients(F.cross_entropy(logits, drawn, reduction="sum"))
    for (each, call), grad in zip(calls, sampled, strict=True):
        each.found.second_order += float((grad * call.change).sum(-1).square().sum()) / 2
    for each in watched:
        each.calls.clear()


def _drawn(logits: torch.Tensor) -> torch.Tensor:
    """Sample a token for each row. `multinomial` would draw a random number for every logit."""
    totals = logits.softmax(-1).cumsum_(-1)
    levels = torch.rand_like(totals[:, :1]) * totals[:, -1:]
    return torch.searchsorted(totals, levels).flatten().clamp(max=logits.shape[1] - 1)
