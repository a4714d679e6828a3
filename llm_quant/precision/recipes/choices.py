"""A `quantization` setting: reading it, and which of its entries each layer gets."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

import torch

from llm_quant.errors import InputError, did_you_mean, parsing, prefixing
from llm_quant.precision.formats.dtypes import find_dtype
from llm_quant.precision.patterns import COMPONENTS, Named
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
    return parse_quantization({part: setting_of(text) for part, text in split_flags(flags).items()})


def split_flags(flags: list[str]) -> dict[str, str | None]:
    """Return each flag's recipe as it was written, by its part."""
    texts = {}
    for flag in flags:
        part = flag.partition("(")[0].rpartition("=")[0]
        text = flag.removeprefix(f"{part}=")
        texts[part or "decoder"] = None if text.lower() == "none" else text
    return texts


def setting_of(text: str | None) -> str | dict[str, Any] | None:
    """Return a config's value for a recipe that may have options, as in `w4a16(group_size=64)`."""
    if text is None or "(" not in text:
        return text
    with parsing(f"--quantization {text}: write a recipe's options as in 'w4a16(group_size=64)'."):
        try:
            call: Any = ast.parse(text.strip(), mode="eval").body
        except SyntaxError:
            raise ValueError(text) from None
        if call.args or not all(each.arg for each in call.keywords):
            raise ValueError(text)
        options = {
            each.arg: each.value.id if isinstance(each.value, ast.Name) else ast.literal_eval(each.value)
            for each in call.keywords
        }
        return {"type": call.func.id, **options}


def _parse_choice(value: Any) -> Choice:
    if value is None or isinstance(value, Recipe):
        return value
    if isinstance(value, Mapping):
        if "type" not in value or "name" in value:
            raise InputError('Name the recipe with type, as in dict(type="int8", grad_weight=False).')
        options = dict(value)
        return recipe(options.pop("type"), **options)
    return find_dtype(value) or recipe(value)


def any_learns_scales(choices: dict[str, Choice]) -> bool:
    return any(isinstance(each, Recipe) and each.learn_scales for each in choices.values())


def choose_layers(
    choices: dict[str, Choice], layers: list[Named], match: Callable[[str], list[Named]]
) -> dict[Named, str]:
    """Return the key that decides each layer. Components apply first, then patterns, and the last wins."""
    winners: dict[Named, str] = {}
    for key in sorted(choices, key=lambda key: key not in COMPONENTS):
        matched = match(key)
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
