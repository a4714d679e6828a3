"""Patterns over names, as `quantization`, `FREEZE` and `optimizer.groups` take them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

COMPONENTS = ("embed", "decoder", "layernorm", "head")


class Named(NamedTuple):
    """A layer or a parameter, as patterns see it."""

    component: str
    path: str  # in its model
    name: str  # ours, which is the same in every family


def matching(pattern: str, candidates: Sequence[Named]) -> list[Named]:
    """Return what the pattern matches. Paths go before names, so a stored run's pattern gains no layers."""
    if pattern in COMPONENTS:
        return [each for each in candidates if each.component == pattern]
    by_path = [each for each in candidates if _matches(pattern, each.path)]
    return by_path or [each for each in candidates if _matches(pattern, each.name)]


def _matches(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
