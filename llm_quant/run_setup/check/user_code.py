"""The user's own code in a config: `loss` and `hooks`, as instances or as `dict(type=...)`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from colossalai.legacy.trainer import hooks as stock_hooks
from colossalai.legacy.trainer.hooks import BaseHook

import logging_hooks
from llm_quant.config import RunConfig
from llm_quant.errors import InputError, did_you_mean, prefixing
from logging_hooks.record import given_arguments

_DEFAULT_LOSS = "GPTLMLoss"

Deferred = tuple[Any, dict[str, Any]]  # a class and its arguments


def check_user_code(config: RunConfig) -> None:
    """Check the loss and the hooks. Only ours are built: ColossalAI's need the process groups."""
    _read_loss(config.loss)
    merged: dict[tuple[type, str], Any] = {}
    for index, hook in enumerate(read_hooks(config)):
        if not is_our_hook(hook):
            continue
        kind = kind_of(hook)
        if isinstance(hook, tuple):
            build(f"hooks[{index}]", hook)
        if kind is logging_hooks.JsonlHook:  # there may be several
            continue
        for key, value in (hook[1] if isinstance(hook, tuple) else given_arguments(hook)).items():
            if key != "config" and merged.setdefault((kind, key), value) != value:
                raise InputError(
                    f"hooks[{index}]: a run has one {kind.__name__}, and an earlier entry gives it "
                    f"another `{key}`. Keep one."
                )


def kind_of(hook: Deferred | BaseHook) -> type:
    return hook[0] if isinstance(hook, tuple) else type(hook)


def is_our_hook(hook: Deferred | BaseHook) -> bool:
    return kind_of(hook).__module__.startswith("logging_hooks.")


def has_own_loss(config: RunConfig) -> bool:
    return _read_loss(config.loss) is not None


def build_loss(config: RunConfig) -> Callable | None:
    """Build the config's loss, or return None for the default, which the model computes itself."""
    loss = _read_loss(config.loss)
    return build("loss", loss) if isinstance(loss, tuple) else loss


def build(key: str, deferred: Deferred) -> Any:
    kind, arguments = deferred
    with prefixing(f"{key}: {kind.__name__} cannot be built", TypeError, ValueError):
        return kind(**arguments)


def _read_loss(setting: Any) -> Deferred | Callable | None:
    if isinstance(setting, type | str):
        setting = {"type": setting}
    kind: Any = setting.get("type") if isinstance(setting, Mapping) else type(setting)
    is_titans = getattr(kind, "__module__", "").startswith("titans.") and kind.__name__ == _DEFAULT_LOSS
    if setting is None or is_titans or kind == _DEFAULT_LOSS:
        if isinstance(setting, Mapping) and (given := [key for key in setting if key != "type"]):
            raise InputError(
                f"loss.{given[0]} is not an argument of {_DEFAULT_LOSS}, which takes none. "
                "Remove it, or write a loss of your own."
            )
        return None
    if isinstance(setting, Mapping):
        return _deferred("loss", setting, {})
    if not callable(setting):
        raise InputError(f"loss = {setting!r}: it must be dict(type=...) or a function of logits and labels.")
    return setting


def read_hooks(config: RunConfig) -> list[Deferred | BaseHook]:
    hooks: list[Deferred | BaseHook] = []
    for index, entry in enumerate(config.hooks):
        key = f"hooks[{index}]"
        if isinstance(entry, BaseHook):
            hooks.append(entry)
            continue
        homes = {name: home for home in (stock_hooks, logging_hooks) for name in dir(home) if "Hook" in name}
        kind, arguments = _deferred(key, entry if isinstance(entry, Mapping) else {"type": entry}, homes)
        if not (isinstance(kind, type) and issubclass(kind, BaseHook)):
            raise InputError(f"{key}: {kind.__name__} is not a subclass of ColossalAI's BaseHook.")
        hooks.append((kind, arguments))
    return hooks


def _deferred(key: str, setting: Mapping[str, Any], homes: dict[str, Any]) -> Deferred:
    arguments = dict(setting)
    kind = arguments.pop("type", None)
    if isinstance(kind, str) and kind in homes:
        kind = getattr(homes[kind], kind)
    if not (inspect.isclass(kind) or inspect.isfunction(kind)):
        raise InputError(f"{key}: its type is {kind!r}, and must be a class.{did_you_mean(str(kind), homes)}")
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise InputError(f"{key}: {kind.__name__} cannot be built: {error}.") from None
    return kind, arguments
