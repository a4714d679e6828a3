"""Tells the user's functions and classes from a library's, and finds what an object's behaviour rests on."""

import dataclasses
import functools
import importlib.util
import inspect
import numbers
import re
import sys
from collections.abc import Collection
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from colossalai.legacy.trainer.hooks import BaseHook

from llm_quant.config import source
from llm_quant.run_setup.check.own_code import syntax
from llm_quant.run_setup.check.own_code.variables import Variables

_LIBRARIES = {"llm_quant", "logging_hooks", "torch", "colossalai", "titans", "transformers", "numpy"}
_WRAPPING = ("__func__", "__wrapped__", "fget", "func", "args", "keywords")
_WITH_SETTINGS = (BaseHook, torch.distributions.Distribution)
_WRAPPERS = (functools.partial, functools.partialmethod, functools.cached_property, property)


def is_from_library(value: Any) -> bool:
    """Return whether this is an installed package's function or class, which counts by its name."""
    if isinstance(value, FunctionType):  # `wraps` copies __module__
        return not is_own_function(value) and is_from_library(getattr(value, "__wrapped__", object))
    if inspect.isbuiltin(value):  # it may be bound, as an autograd function's `apply` is
        return isinstance(value.__self__, ModuleType | None) or is_from_library(value.__self__)
    return isinstance(value, type) and not is_own_module(value.__module__)


def is_own_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and is_own_module(value.__globals__.get("__name__"))


def is_own_module(name: str | None) -> bool:
    if name in (None, source.__name__):  # which a config runs under
        return True
    package = str(name).partition(".")[0]
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return False
    try:
        spec: Any = importlib.util.find_spec(package)
        place = Path(spec.origin or next(iter(spec.submodule_search_locations)))
    except (AttributeError, ValueError, TypeError):  # it was loaded from a path
        return True
    return {"site-packages", "dist-packages"}.isdisjoint(place.parts)


def members_of(kind: type) -> dict[str, Any]:
    """Return what the class's author wrote, without what Python and libraries add."""
    members = {key: each for key, each in vars(kind).items() if not key.startswith("__")}
    methods = _methods(kind)
    return _without_bookkeeping(members, methods.values()) | {key: vars(kind)[key] for key in methods}


def _methods(kind: type) -> dict[str, FunctionType]:
    """Return the class's own methods that have a source, as those that `dataclass` adds do not."""
    inner = {key: inspect.unwrap(getattr(each, "fget", each)) for key, each in vars(kind).items()}
    return {key: each for key, each in inner.items() if is_own_function(each) and syntax.definitions(each)}


def state_of(value: Any) -> dict[str, Any]:
    """Return the attributes that decide what an object does, without a library's bookkeeping."""
    attributes = dict(getattr(value, "__dict__", {}))
    own = [kind for kind in type(value).__mro__ if not is_from_library(kind)]
    if own:
        slots = [key for kind in own for key, each in vars(kind).items() if inspect.ismemberdescriptor(each)]
        methods = [method for kind in own for method in _methods(kind).values()]
        state = _without_bookkeeping(attributes | {key: getattr(value, key, None) for key in slots}, methods)
    elif hasattr(value, "__wrapped__") or isinstance(value, _WRAPPERS):
        return {key: getattr(value, key) for key in _WRAPPING if hasattr(value, key)}
    else:  # a logger or an open file has no settings, and a loss or a hook has
        has_settings = callable(value) or isinstance(value, _WITH_SETTINGS) or dataclasses.is_dataclass(value)
        public = [key for key in attributes if has_settings and key[0] != "_"]
        state = {key: attributes[key] for key in public if _is_setting(attributes[key])}
    if isinstance(value, torch.nn.Module):
        state.update(value.named_children())
        state.update([*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)])
    return state


def _is_setting(value: Any) -> bool:
    return callable(value) or isinstance(value, numbers.Number | str | tuple | torch.Tensor | torch.dtype)


def _without_bookkeeping(attributes: dict[str, Any], methods: Collection[FunctionType]) -> dict[str, Any]:
    """Drop attributes that are set from the clock, and private ones that the user's methods never name."""
    named = {word for method in methods for node in syntax.definitions(method) for word in syntax.words(node)}
    varying = {name for method in methods for name in Variables.seen_by(method).varying_attributes}
    return {
        key: each
        for key, each in attributes.items()
        if key not in varying and (key[0] != "_" or re.sub(r"^_\w+?(?=__)", "", key) in named)
    }
