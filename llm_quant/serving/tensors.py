"""A model as every export sees it: transformers' config, and its tensors by transformers' names.

Each tensor is read only when it is asked for, and a quantized matrix keeps its codes and scales throughout.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from llm_quant.compat.transformers_5 import Readers
from llm_quant.data import Tokenizer
from llm_quant.errors import InputError
from llm_quant.models.protocol import Derived, Model, Place, Spec
from llm_quant.precision import Quantizer, Recipe
from llm_quant.precision.anatomy import is_transposed
from llm_quant.precision.formats.dtypes import DTYPES, dtype_name
from llm_quant.precision.formats.tensor import Rounded
from llm_quant.precision.layers.apply import QuantizableLayers, is_embedding
from llm_quant.precision.layers.expert_weights import ExpertWeights
from llm_quant.precision.recipes.choices import Choice


class Coded(NamedTuple):
    """A matrix on its quantizer's grid, as (out, in)."""

    quantizer: Quantizer
    rounded: Rounded

    def dequantize(self) -> torch.Tensor:
        return self.rounded.dequantize()

    def row_scales(self) -> torch.Tensor:
        """Return the scales as (rows, blocks, 1), even if the whole tensor shares one."""
        return self.rounded.scales.expand(*self.rounded.values.shape[:2], 1)

    def take_rows(self, rows: torch.Tensor) -> "Coded":
        values, scales = self.rounded.values[rows], self.row_scales()[rows]
        return Coded(self.quantizer, self.rounded._replace(values=values, scales=scales))


Value = torch.Tensor | Coded


class Entry(NamedTuple):
    """One tensor. A matrix is always (out, in), though transformers stores a "conv1d" transposed."""

    shape: torch.Size
    read: Callable[[], Value]
    recipe: Recipe | None = None  # that of a matrix which reads as `Coded`
    layer: Literal["linear", "conv1d", "embedding"] | None = None  # of which it is the weight
    factors: torch.Tensor | None = None  # μP's, by row, which `read` has folded in already

    @property
    def stored_shape(self) -> list[int]:
        return list(self.shape)[:: -1 if self.layer == "conv1d" else 1]

    def read_wide(self) -> torch.Tensor:
        """Return the tensor as transformers stores it, with any codes decoded."""
        value = self.read()
        value = value.dequantize() if isinstance(value, Coded) else value
        return value.T if self.layer == "conv1d" else value


@dataclass(frozen=True)
class Served:
    config: dict[str, Any]  # transformers' config.json
    tensors: dict[str, Entry]  # a head that is tied to the embedding is not listed
    tokenizer: Tokenizer
    window: int  # the longest sequence that it was trained on; 0 if a file does not say
    dtype: torch.dtype | None = None  # that the user chose for what stays wide
    own_dtypes: frozenset[torch.dtype] = frozenset()  # of the model's parameters
    tied_head: tuple[str, Entry] | None = None  # its name and entry, for a format that cannot tie it
    rounded_stacks: tuple[str, ...] = ()  # experts on a grid, which the files hold only as one wide tensor

    def wide_dtype(self, also: Callable[[Coded], torch.Tensor] | None = None) -> torch.dtype:
        """Return the chosen dtype, or else the narrowest of the model's own that loses nothing.

        `also` gives what a format stores in that dtype for a quantized matrix, such as its scales.
        """
        if self.dtype is not None:
            return self.dtype
        exact = [dtype for dtype in DTYPES.values() if dtype in self.own_dtypes and dtype != torch.float32]
        for entry in self.tensors.values():
            if exact and (also or entry.recipe is None):
                value = entry.read()
                wide = also(value) if also and isinstance(value, Coded) else value
                exact = [dtype for dtype in exact if is_exact_in(dtype, wide)]
        return exact[0] if exact else torch.float32


def is_exact_in(dtype: torch.dtype, value: Any) -> bool:
    return (
        value.dtype == dtype or not value.is_floating_point() or value.to(dtype).to(value.dtype).equal(value)
    )


def narrowed(name: str, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast a tensor that stays wide, and refuse a dtype that it overflows."""
    if not value.is_floating_point() or value.dtype == dtype:
        return value
    cast = value.to(dtype)
    if dtype == torch.float16 and not cast.isfinite().equal(value.isfinite()):
        raise InputError(f"{name} has values beyond the range of {dtype_name(dtype)}. Use --dtype bf16.")
    return cast


def to_served(
    spec: Spec,
    quantization: dict[str, Choice],
    read: Callable[[str], Any],
    tokenizer: Tokenizer,
    window: int,
) -> Served:
    """Describe a model by transformers' names, without reading a weight.

    `read` gives a parameter by our name, a tied head's too: a tensor, or a quantizer and its `Rounded`.
    Only quantization-aware training means the rounded weights, so other recipes leave an entry wide.
    """
    model = spec.skeleton()
    layers = QuantizableLayers(model)
    modules = {f"{layer.path}.weight": module for layer, module in layers.modules.items()}
    recipes = {
        f"{layer.path}.weight": recipe
        for layer, recipe in layers.choose(quantization).items()
        if recipe is not None and recipe.weights is not None and recipe.straight_through
    }
    read = functools.lru_cache(1)(read)  # Q, K and V may be rows of one matrix

    def read_wide(name: str) -> torch.Tensor:
        value = read(name)
        return value if torch.is_tensor(value) else Coded(*value).dequantize()

    def entry(place: Place | Derived) -> Entry:
        if isinstance(place, Derived):
            return Entry(place.shape, lambda: place.compute(read_wide))
        module, recipe = modules.get(place.parameter), recipes.get(place.parameter)
        is_ours_transposed = module is not None and is_transposed(module)
        whole = model.get_parameter(place.parameter) if module is None else module.weight
        shape = list(whole.shape)[:: -1 if is_ours_transposed else 1]
        shape[:1] = shape[:1] if place.rows is None else [len(place.rows)]
        layer: Any = None if module is None else "embedding" if is_embedding(module) else "linear"

        def read_it() -> Value:
            value = read(place.parameter)
            if torch.is_tensor(value):
                return _placed_wide(value.T if is_ours_transposed else value, place)
            return _placed_coded(Coded(*value), place)

        return Entry(
            torch.Size(shape), read_it, recipe, "conv1d" if place.transposed else layer, place.factors
        )

    places = model.places()
    tensors = {name: entry(place) for name, place in places.items()}
    head, stored_as = model.head_names()
    is_tied = head != stored_as and _grid(recipes.get(head)) == _grid(recipes.get(stored_as))
    their_head = next(name for name, place in places.items() if getattr(place, "parameter", None) == head)
    tied_head = (their_head, tensors.pop(their_head)) if is_tied else None
    config = {**model.transformers_config(), "tie_word_embeddings": is_tied}
    experts, placed = ExpertWeights(model), {getattr(place, "parameter", None) for place in places.values()}
    unplaced = (name for name in recipes if name in experts.projections and name not in placed)
    stacks = tuple(dict.fromkeys(map(experts.parameter_of, unplaced)))
    return Served(config, tensors, tokenizer, window, None, frozenset(spec.dtypes), tied_head, stacks)


def _grid(recipe: Recipe | None) -> Any:
    return recipe and (recipe.weights, recipe.forward_rotation)


def _placed_wide(value: torch.Tensor, place: Place) -> torch.Tensor:
    value = value if place.rows is None else value[place.rows]
    return value if place.factors is None else value * place.factors.view(-1, *[1] * (value.dim() - 1))


def _placed_coded(coded: Coded, place: Place) -> Coded:
    """Take a matrix's rows, and fold μP's factors into their scales, which leaves the codes as they are."""
    coded = coded if place.rows is None else coded.take_rows(place.rows)
    if place.factors is None:
        return coded
    scales = coded.row_scales() * place.factors.view(-1, 1, 1)
    return Coded(coded.quantizer, coded.rounded._replace(scales=scales))


def wide_readers(served: Served) -> Readers:
    """Return a reader of each tensor, as if transformers had stored it unquantized."""
    return {name: entry.read_wide for name, entry in served.tensors.items()}


def check_shapes(served: Served, spec: Spec) -> None:
    """Refuse an export whose tensors are not those of the model that it describes."""
    expected = to_served(spec, {}, lambda _: None, served.tokenizer, served.window).tensors
    for name, entry in served.tensors.items():
        if name in expected and (found := entry.stored_shape) != (shape := expected[name].stored_shape):
            raise InputError(f"{name} has shape {found}, and its settings say {shape}.")


class Codes:
    """The quantized matrices of an export that was read, by our names for a model's parameters."""

    def __init__(self, served: Served, model: Model) -> None:
        parts: dict[str, list[tuple[Place, Entry]]] = {}
        listed = dict(served.tensors)
        listed.update([served.tied_head] if served.tied_head else [])
        places = {name: place for name, place in model.places().items() if isinstance(place, Place)}
        for name, place in places.items():
            if name in listed:
                parts.setdefault(place.parameter, []).append((place, listed[name]))
        head, stored_as = model.head_names()
        parts.setdefault(head, parts[stored_as])
        # A matrix of ours whose parts lie on several grids has no codes of its own.
        self._parts = {
            name: each
            for name, each in parts.items()
            if all(entry.recipe and entry.recipe == each[0][1].recipe for _, entry in each)
        }
        self._layers = QuantizableLayers(model)

    def quantization(self) -> dict[str, Choice]:
        """Return the recipes as a `quantization` setting: by component where its layers agree."""
        by_component: dict[str, dict[str, Choice]] = {}
        for layer in self._layers.modules:
            parts = self._parts.get(f"{layer.path}.weight")
            group = layer.path if layer in self._layers.routers else layer.component  # which leaves them out
            by_component.setdefault(group, {})[layer.path] = parts[0][1].recipe if parts else None
        chosen: dict[str, Choice] = {}
        for component, recipes in by_component.items():
            first, *others = recipes.values()
            chosen.update({component: first} if all(each == first for each in others) else recipes)
        return {key: recipe for key, recipe in chosen.items() if recipe is not None}

    def __call__(self, name: str) -> Coded | None:
        if name not in self._parts:
            return None
        parts: list[Any] = [entry.read() for _, entry in self._parts[name]]
        rows = [place.rows for place, _ in self._parts[name] if place.rows is not None]
        if not rows:
            return parts[0]
        tensor_scales = {
            None if (each := part.rounded.tensor_scale) is None else float(each) for part in parts
        }
        if len(tensor_scales) > 1:
            return None
        values = torch.cat([part.rounded.values for part in parts])
        scales = torch.cat([part.row_scales() for part in parts])
        joined = Coded(parts[0].quantizer, parts[0].rounded._replace(values=values, scales=scales))
        return joined.take_rows(torch.cat(rows).argsort())
