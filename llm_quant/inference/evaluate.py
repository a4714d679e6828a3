"""Score and sample trained weights."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from llm_quant.checkpoints.pretrained import Pretrained
from llm_quant.data import Tokenizer
from llm_quant.errors import Diverged, InputError
from llm_quant.models.gpt.spec import COMPONENT_DTYPES
from llm_quant.models.head import Head
from llm_quant.models.protocol import Model, head_names, skeleton
from llm_quant.precision import Quantizer, apply_quantization
from llm_quant.precision.formats.tensor import Rounded
from llm_quant.precision.layers.apply import is_transposed, weighted_modules
from llm_quant.precision.recipes.choices import Choice

_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Rounding:
    quantizer: Quantizer
    transposed: bool  # the weight is stored as (in, out), and its codes are (out, in)

    def quantize(self, weight: torch.Tensor) -> Rounded:
        return self.quantizer.round(weight.T.contiguous() if self.transposed else weight)

    def round(self, weight: torch.Tensor) -> torch.Tensor:
        rounded = self.quantize(weight).dequantize()
        return (rounded.T if self.transposed else rounded).contiguous()


def _roundings(model: Model, every_recipe: bool) -> dict[str, Rounding]:
    rounding = {}
    for _, prefix, module in weighted_modules(model):
        recipe = getattr(module, "recipe", None)
        if recipe and recipe.weights and recipe.forward and (every_recipe or recipe.straight_through):
            nearest = dataclasses.replace(recipe.weights, rounding="nearest")
            rounding[f"{prefix}.weight"] = Rounding(nearest, is_transposed(module))
    return rounding


def stored_weights(
    source: Pretrained, every_recipe: bool
) -> Iterator[tuple[str, torch.Tensor, Rounding | None]]:
    """Each parameter, and the rounding that belongs to it.

    Quantization-aware training means the rounded weights, so theirs always does. With `every_recipe`, so does
    that of any recipe's forward pass. A head that is rounded unlike the embedding is listed apart from it.
    """
    model = skeleton(source.spec)
    apply_quantization(model, source.quantization)
    rounding = _roundings(model, every_recipe)
    for name, _ in model.named_parameters():
        yield name, source.read(name), rounding.get(name)
    head, stored_as = head_names(model)
    if rounding.get(head) != rounding.get(stored_as):
        yield head, source.read(stored_as), rounding.get(head)


def final_weights(source: Pretrained, model: Model | None = None) -> dict[str, torch.Tensor]:
    """What `eval` scores and `export` writes. A rounding that `model` does by itself is left to it."""
    own = {} if model is None else _roundings(model, every_recipe=True)
    return {
        name: value if rounding is None or rounding == own.get(name) else rounding.round(value)
        for name, value, rounding in stored_weights(source, every_recipe=False)
    }


def describe_rounding(source: Pretrained) -> str | None:
    """How the weights that `eval` scores and `export` writes were rounded; None if they were not."""
    if source.is_rounded:
        return "weights rounded as they were packed"
    model = skeleton(source.spec)
    apply_quantization(model, source.quantization)
    layers = [name.removesuffix(".weight") for name in _roundings(model, every_recipe=False)]
    recipes = dict.fromkeys(model.get_submodule(name).recipe.name for name in layers)
    return f"weights rounded by {' and '.join(recipes)}, as in training" if recipes else None


def _device() -> torch.device:
    if not torch.cuda.device_count():
        return torch.device("cpu")
    from llm_quant.colossal.devices import choose_device  # here, since ColossalAI takes seconds to import

    return choose_device()


def load_model(
    source: Pretrained, quantization: dict[str, Choice] | None = None, as_trained: bool = False
) -> Model:
    """In fp32 with no recipe, or all as it was trained; then `quantization` on the layers that it names."""
    if as_trained and source.kind != "run":
        raise InputError(f"--as-trained needs a run folder: {source.name} does not say how it was trained.")
    changes: dict[str, Any] = {} if as_trained else dict.fromkeys(COMPONENT_DTYPES, torch.float32)
    model = skeleton(dataclasses.replace(source.spec, **changes))
    if as_trained:
        apply_quantization(model, source.quantization)
    apply_quantization(model, quantization)
    device = _device()
    weights = final_weights(source, model)
    if head_names(model)[0] in weights:
        model.head.weight = nn.Parameter(torch.empty_like(model.head.weight))
    for name, param in model.named_parameters():
        value = weights.pop(name).to(device, param.dtype).contiguous()
        torch.utils.swap_tensors(param, nn.Parameter(value))
    return model.to(device).eval()


@dataclass(frozen=True)
class Score:
    loss: float
    perplexity: float
    tokens: int  # that were predicted
    windows: int
    window: int
    stride: int


def window_starts(tokens: int, window: int, stride: int) -> range:
    """The last window may be short, but has something new to predict."""
    return range(0, max(1, tokens - max(1, window - stride)), stride)


@torch.no_grad()
def evaluate(
    model: Model, tokens: np.ndarray, starts: range, window: int, advance: Callable[[int], None]
) -> Score:
    """Where windows overlap, each token is predicted once, in the first window that can."""
    device, overlap = model.head.weight.device, window - starts.step
    total, predicted = 0.0, 0
    rows = max(1, _BATCH_TOKENS // window)
    for first in range(0, len(starts), rows):
        batch = starts[first : first + rows]
        ids = torch.zeros(len(batch), min(window, len(tokens) - batch[0]), dtype=torch.int64)
        labels = torch.full_like(ids, Head.IGNORE)
        for row, start in enumerate(batch):
            text = torch.from_numpy(tokens[start : start + window].astype(np.int64))
            seen = max(1, overlap if start else 0)
            ids[row, : len(text)], labels[row, seen : len(text)] = text, text[seen:]
        count = int((labels != Head.IGNORE).sum())
        total += model(ids.to(device), labels.to(device)).item() * count
        predicted += count
        advance(len(batch))
    loss = total / predicted
    return Score(
        loss, math.inf if loss > 700 else math.exp(loss), predicted, len(starts), window, starts.step
    )


@torch.no_grad()
def generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str,
    *,
    window: int,
    max_tokens: int,
    temperature: float = 0.8,
    top_k: int = 40,
    seed: int = 0,
) -> str:
    """The text that follows the prompt, up to the end of a document. Temperature 0 takes the likeliest."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    ids = tokenizer.encode(prompt) or [tokenizer.eos_id]
    given = len(ids)
    for _ in range(max_tokens):
        with model.head.register_forward_pre_hook(lambda _, args: args[0][:, -1:]):  # the last position only
            logits = model(torch.tensor([ids[-window:]], device=model.head.weight.device))
        logits = logits[0, -1, : tokenizer.vocab_size].float().cpu()  # the rest only pad
        if not logits.isfinite().all():
            raise Diverged(
                "The model's predictions are not finite, so there is nothing to sample. "
                "If its run diverged, give an earlier checkpoint."
            )
        best = logits.topk(min(top_k, len(logits)) if temperature else 1)
        weights = ((best.values.double() - best.values[0]) / (temperature or 1)).exp()
        choice = torch.multinomial(weights, 1, generator=generator)
        if (chosen := int(best.indices[choice])) == tokenizer.eos_id:
            break
        ids.append(chosen)
    return tokenizer.decode(ids[given:])
