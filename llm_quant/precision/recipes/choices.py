"""A `quantization` setting: reading it, and which of its entries each layer gets."""

from collections.abc import Mapping
from typing import Any

import torch

from llm_quant.errors import InputError, did_you_mean, prefixing
from llm_quant.precision.formats.dtypes import find_dtype
from llm_quant.precision.patterns import COMPONENTS, Named, matching
from llm_quant.precision.recipes.built_in import recipe
from llm_quant.precision.recipes.recipe import Recipe

# A dtype or None stands for no recipe.
Choice = Recipe | torch.dtype | None


def parse_quantization(quantization: Any) -> dict[str, Choice]:
    """Read a `quantization` setting. A single recipe means the decoder."""
    if quantization is None:
        return {}
    if isinstance(quantization, str | Recipe) or (
        isinstance(quantization, Mapping) and "type" in quantization
    ):
        quantization = {"decoder": quantization}
    if not isinstance(quantization, Mapping) or not all(isinstance(key, str) for key in quantization):
        raise InputError(f'quantization = {quantization!r}: expected a dict, such as dict(decoder="int8").')
    choices = {}
    for key, value in quantization.items():
        with prefixing(f"quantization[{key!r}]"):
            choices[key] = _parse_choice(value)
    return choices


def parse_quantization_flags(flags: list[str]) -> dict[str, Choice]:
    """Read `--quantization` flags. Each is `[PART=]RECIPE`, and `none` exempts a part."""
    choices = (text.rpartition("=") for text in flags)
    return parse_quantization(
        {part or "decoder": None if name.lower() == "none" else name for part, _, name in choices}
    )


def _parse_choice(value: Any) -> Choice:
    if value is None or isinstance(value, Recipe):
        return value
    if isinstance(value, Mapping):
        if "type" not in value or "name" in value:
            raise InputError('Name the recipe with type, as in dict(type="int8", grad_weight=False).')
        options = dict(value)
        return recipe(options.pop("type"), **options)
    return find_dtype(value) or recipe(value)


def choose_layers(choices: dict[str, Choice], layers: list[Named]) -> dict[Named, str]:
    """Return the key that decides each layer. Components apply first, then patterns, and the last wins."""
    winners: dict[Named, str] = {}
    for key in sorted(choices, key=lambda key: key not in COMPONENTS):
        matched = matching(key, layers)
        if not matched:
            names = [layer.name for layer in layers]
            raise InputError(
                f"quantization[{key!r}] matches no linear or embedding layer."
                f"{did_you_mean(key, ['embed', 'decoder', 'head', *names])} Use embed, decoder, head "
                f"or a pattern over names such as {', '.join(names[:6])}."
            )
        winners.update(dict.fromkeys(matched, key))
    for key in choices.keys() - winners.values():
        raise InputError(
            f"quantization[{key!r}] has no effect: later entries cover all its layers. Remove it."
        )
    return winners
