"""The tools of a patch: one that lasts for a block, and one that only a single module sees."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of a module, class or instance within the block. The attribute must exist."""
    was_own, before = name in vars(owner), vars(owner).get(name, getattr(owner, name))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in vars(owner) and not was_own:  # it was inherited
            delattr(owner, name)
        else:
            setattr(owner, name, before)


class Overlay:
    """A proxy of `original` with some attributes replaced. All other users keep the original as it is."""

    def __init__(self, original: Any, **changes: Any) -> None:
        vars(self).update(changes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def rebind(module: str, **names: Any) -> None:
    """Replace globals of `module`. Fails if it has no such name, as the change would then do nothing."""
    namespace = vars(importlib.import_module(module))
    assert names.keys() <= namespace.keys(), f"{module} lacks one of {', '.join(names)}"
    namespace.update(names)
