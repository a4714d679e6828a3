"""Stored weights with the rounding that they were trained under: what `eval` scores and `export` writes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from llm_quant.checkpoints.pretrained import Pretrained
from llm_quant.models.protocol import Model
from llm_quant.precision import Hadamard, Quantizer, Recipe, apply_quantization
from llm_quant.precision.formats.tensor import Rounded
from llm_quant.precision.layers.apply import is_transposed, weighted_modules
from llm_quant.precision.linear.matmuls import LinearMatmuls
from llm_quant.precision.recipes.choices import Choice


@dataclass(frozen=True)
class Rounding:
    quantizer: Quantizer
    transposed: bool  # the weight is stored as (in, out), and its codes are (out, in)
    rotation: Hadamard | None = None
    recipe: Recipe | None = field(default=None, compare=False)  # the layer's

    def rounded(self, weight: torch.Tensor) -> Rounded:
        """Return the grid values and scales that an unrotated weight was trained with, as (out, in)."""
        assert self.rotation is None
        return self.quantizer.round(weight.T.contiguous() if self.transposed else weight)

    def round(self, weight: torch.Tensor) -> torch.Tensor:
        recipe = Recipe("stored", self.quantizer, forward_rotation=self.rotation)
        rounded = LinearMatmuls((weight.T if self.transposed else weight).float(), recipe).rounded_weight()
        return (rounded.T if self.transposed else rounded).contiguous()

    def latent(self, weight: torch.Tensor) -> torch.Tensor:
        """If `weight` is rounded already, return one that rounds to it. Return any other as it is.

        A scale from the mean magnitude counts the zeros, so ternary weights shrink with every rounding.
        """
        exact, rounded = weight.float(), self.round(weight)
        if _is_same(rounded, exact):
            return weight
        enlarged = exact * torch.where(rounded == 0, 1, exact / rounded)
        return enlarged if _is_same(self.round(enlarged), exact) else weight


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(torch.dist(first, second) <= 1e-4 * second.norm())


def _skeleton(source: Pretrained, quantization: dict[str, Choice]) -> Model:
    model = source.spec.skeleton()
    apply_quantization(model, quantization)
    return model


def _roundings(model: Model, every_recipe: bool) -> dict[str, Rounding]:
    rounding = {}
    for _, prefix, module in weighted_modules(model):
        recipe = getattr(module, "recipe", None)
        if recipe and recipe.weights and recipe.forward and (every_recipe or recipe.straight_through):
            nearest = dataclasses.replace(recipe.weights, rounding="nearest")
            rotation = recipe.forward_rotation
            if rotation is not None and rotation.is_random:
                rotation = Hadamard(rotation.size)
            rounding[f"{prefix}.weight"] = Rounding(nearest, is_transposed(module), rotation, recipe)
    return rounding


def _as_latent(model: Model) -> Callable[[str, torch.Tensor], torch.Tensor]:
    """Return what turns a parameter's value into one that the model's recipes do not round a second time."""
    rounding = _roundings(model, every_recipe=True)
    head, stored_as = model.head_names()
    if rounding.get(head) != rounding.get(stored_as):  # one value cannot suit both its uses
        rounding.pop(stored_as, None)
    return lambda name, value: rounding[name].latent(value) if name in rounding else value


def for_training(source: Pretrained, quantization: dict[str, Choice]) -> Pretrained:
    """Return `source` such that a run under `quantization` starts as the very model that was exported."""
    # It is built at the first weight, when the run's check has passed the recipes.
    prepare = functools.cache(lambda: _as_latent(_skeleton(source, quantization)))
    if not quantization:
        return source
    return dataclasses.replace(source, as_latent=lambda name, value: prepare()(name, value))


def roundings(source: Pretrained, every_recipe: bool = False) -> dict[str, Rounding]:
    """Return the rounding of each weight that has one, without reading any. A tied head has its own."""
    return _roundings(_skeleton(source, source.quantization), every_recipe)


def trained_value(source: Pretrained) -> Callable[[str], torch.Tensor | tuple[Quantizer, Rounded]]:
    """Return what reads a parameter as it was trained, on its grid if it has one. It takes a tied head."""
    model = _skeleton(source, source.quantization)
    rounding, (head, stored_as) = _roundings(model, every_recipe=False), model.head_names()

    def read(name: str) -> torch.Tensor | tuple[Quantizer, Rounded]:
        value = source.read(stored_as if name == head else name)
        if (own := rounding.get(name)) is None:
            return value
        return own.round(value) if own.rotation else (own.quantizer, own.rounded(value))

    return read


def stored_weights(
    source: Pretrained, every_recipe: bool
) -> Iterator[tuple[str, torch.Tensor, Rounding | None]]:
    """Yield each parameter's name and value, with the rounding that belongs to it.

    Quantization-aware training means the rounded weights, so theirs always does. With `every_recipe`, so does
    that of any recipe's forward pass. A head that is rounded unlike the embedding is listed apart from it.
    """
    model = _skeleton(source, source.quantization)
    rounding = _roundings(model, every_recipe)
    for name, _ in model.named_parameters():
        yield name, source.read(name), rounding.get(name)
    head, stored_as = model.head_names()
    if rounding.get(head) != rounding.get(stored_as):
        yield head, source.read(stored_as), rounding.get(head)


def final_weights(source: Pretrained, model: Model | None = None) -> dict[str, torch.Tensor]:
    """Return the weights that `eval` scores and `export` writes, but for what `model` rounds by itself."""
    own = {} if model is None else _roundings(model, every_recipe=True)
    weights = {
        name: value if rounding is None or rounding == own.get(name) else rounding.round(value)
        for name, value, rounding in stored_weights(source, every_recipe=False)
    }
    if model is not None:
        as_latent = _as_latent(model)
        for name, value in weights.items():
            weights[name] = as_latent(name, value)
    return weights


def describe_rounding(source: Pretrained) -> str | None:
    """Say how the weights that `eval` scores and `export` writes were rounded, if they were."""
    if source.kind == "packed":
        return "weights rounded as they were packed"
    model = _skeleton(source, source.quantization)
    layers = [name.removesuffix(".weight") for name in _roundings(model, every_recipe=False)]
    recipes = dict.fromkeys(model.get_submodule(name).recipe.name for name in layers)
    return f"weights rounded by {' and '.join(recipes)}, as in training" if recipes else None
