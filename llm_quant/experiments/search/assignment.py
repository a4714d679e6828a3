"""Which recipe runs which matmuls of each layer, and the shortest `quantization` that says so."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

from llm_quant.precision.inspection.names import place_of
from llm_quant.precision.recipes.built_in import recipe
from llm_quant.precision.recipes.recipe import PRODUCTS, Recipe

ALL = tuple(PRODUCTS)
BACKWARD = ALL[1:]
TINY = 1e-12

Layer = TypeVar("Layer", bound=Hashable)
Option = TypeVar("Option", bound=Hashable)


class Pick(NamedTuple):
    """A layer's recipe, and which of its three matmuls use it."""

    recipe: str
    matmuls: tuple[str, ...] = ALL

    @property
    def switches(self) -> dict[str, bool]:
        return {matmul: False for matmul in ALL if matmul not in self.matmuls}

    @property
    def setting(self) -> Any:
        return {"type": self.recipe, **self.switches} if self.switches else self.recipe

    def build(self) -> Recipe:
        return recipe(self.recipe, **self.switches)


Assignment = dict[str, Pick | None]  # for every linear layer of the decoder, by name


def from_json(stored: dict[str, Any]) -> Assignment:
    return {layer: pick and Pick(pick[0], tuple(pick[1])) for layer, pick in stored.items()}


def knapsack(
    options: Mapping[Layer, Mapping[Option, tuple[float, float]]], allowed: float
) -> dict[Layer, Option]:
    """Pick an option for each layer, greedily by gain for its price. An option is a (gain, price).

    Each layer starts at its first option, and the prices may rise by `allowed` in all.
    """
    chosen = {layer: next(iter(picks)) for layer, picks in options.items()}
    while True:
        best, most = None, -math.inf
        for layer, picks in options.items():
            gained, paid = picks[chosen[layer]]
            for pick, (new_gained, new_paid) in picks.items():
                gain, price = new_gained - gained, new_paid - paid
                if gain > TINY and price <= allowed and (worth := gain / max(price, TINY)) > most:
                    best, most = (layer, pick, price), worth
        if best is None:
            return chosen
        chosen[best[0]] = best[1]
        allowed -= best[2]


def entries(assignment: Mapping[str, Option]) -> dict[str, Option]:
    """Cover the layers greedily: `decoder` gets the commonest pick, and patterns override it for the rest."""
    usual = Counter(assignment.values()).most_common(1)[0][0]
    written: dict[str, Option] = {"decoder": usual} if usual else {}
    groups: dict[str, list[str]] = {}
    for layer in assignment:
        for pattern in _patterns(layer):
            groups.setdefault(pattern, []).append(layer)
    groups = {key: group for key, group in groups.items() if len({assignment[each] for each in group}) == 1}
    wrong = {layer for layer, pick in assignment.items() if pick != usual}
    covered: set[str] = set()
    while wrong:
        # Groups never overlap, so that no entry is shadowed by a later one.
        free = (key for key in groups if covered.isdisjoint(groups[key]))
        best = max(free, key=lambda key: len(wrong.intersection(groups[key])))
        written[best] = assignment[groups[best][0]]
        wrong -= set(groups[best])
        covered |= set(groups[best])
    return written


def _patterns(layer: str) -> list[str]:
    """Return the patterns that match a layer. Its own name comes first, and so wins a tie."""
    if (place := place_of(layer)) is None:
        return [layer]
    parts = place[1].split(".")
    ends = [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
    return [*(f"blocks.{block}.{end}" for block in (place[0], "*") for end in ends), f"blocks.{place[0]}"]


def as_setting(assignment: Assignment) -> dict[str, Any]:
    return {pattern: pick and pick.setting for pattern, pick in entries(assignment).items()}


def as_source(assignment: Assignment) -> str:
    def show(pick: Pick | None) -> str:
        if pick is None or not pick.switches:
            return f'"{pick.recipe}"' if pick else "None"
        return f'dict(type="{pick.recipe}", {", ".join(f"{matmul}=False" for matmul in pick.switches)})'

    lines = [f'    "{pattern}": {show(pick)},\n' for pattern, pick in entries(assignment).items()]
    return f"quantization = {{\n{''.join(lines)}}}\n" if lines else "quantization = None\n"
