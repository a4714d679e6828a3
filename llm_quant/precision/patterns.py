"""Patterns over names, as `quantization`, `FREEZE` and `optimizer.groups` take them."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol, TypeVar


class Named(Protocol):
    @property
    def component(self) -> str: ...
    @property
    def path(self) -> str: ...
    @property
    def name(self) -> str: ...


class Parameter(NamedTuple):
    component: str
    path: str  # in its model
    name: str  # the same in every family


T = TypeVar("T", bound=Named)


def matching(pattern: str, candidates: Sequence[T], components: Sequence[str]) -> list[T]:
    """Return what the pattern matches. Paths go before names, so a stored run's pattern gains no layers."""
    if pattern in components:
        return [each for each in candidates if each.component == pattern]
    by_path = [each for each in candidates if _matches(pattern, each.path)]
    return by_path or [each for each in candidates if _matches(pattern, each.name)]


def _matches(pattern: str, name: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
