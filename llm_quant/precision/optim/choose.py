"""The `optimizer` setting."""

from dataclasses import replace
from typing import Any

import torch

from llm_quant import values
from llm_quant.errors import InputError, did_you_mean, prefixing
from llm_quant.precision.optim.adam import Adam
from llm_quant.precision.optim.muon import Muon
from llm_quant.precision.optim.spec import OptimizerSpec

# These run as our Adam: whether weight decay is decoupled, and its default.
_ADAMS = {
    "Adam": (False, 0.0),
    "AdamW": (True, 0.01),
    "HybridAdam": (True, 0.0),
    "FusedAdam": (True, 0.0),
    "CPUAdam": (True, 0.0),
    "Adam8bit": (True, 0.0),  # bitsandbytes decouples it whatever the name
    "AdamW8bit": (True, 0.01),
    "AdamW4bit": (True, 0.01),
}
_MUONS = ("Muon", "Muon8bit", "Muon4bit")
_ADAM_HOMES = ("torch.", "colossalai.", "bitsandbytes.")
_KERNEL_CHOICES = ("fused", "foreach", "set_grad_none")  # they change no result, and ours is always fused
_AS_DEFAULT = {"amsgrad": False, "maximize": False, "bias_correction": True, "nvme_offload_fraction": 0}
_DEFAULT_RATE = 6e-4  # GPT-3 Small's


def read_optimizer(setting: Any, lr: float | None, weight_decay: float | None) -> OptimizerSpec:
    """Parse the setting. The config file's `lr` and `weight_decay` fill in what the dict leaves out."""
    arguments = values.options("optimizer", setting or {})
    groups = values.options("optimizer.groups", arguments.pop("groups", None) or {})
    spec = _read_kind(arguments, lr, weight_decay)
    if groups and spec.takes_names:
        raise InputError(f"optimizer.groups is not for {spec.name}, which makes its own from the names.")
    return replace(
        spec, groups={pattern: _read_group(pattern, each, spec) for pattern, each in groups.items()}
    )


def _read_group(pattern: str, setting: Any, spec: OptimizerSpec) -> dict[str, Any]:
    key = f"optimizer.groups[{pattern!r}]"
    return _checked(key, values.options(key, setting, spec.sample.defaults))


def _checked(key: str, own: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _CHECKS[name](f"{key}.{name}", each) if name in _CHECKS else each for name, each in own.items()
    }


def _betas(key: str, betas: Any) -> tuple[float, ...]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise values.refuse(key, betas, "a pair, such as (0.9, 0.95)")
    return tuple(values.fraction(key, beta) for beta in betas)


_CHECKS: dict[str, values.Check] = {
    "lr": values.positive,
    "betas": _betas,
    "eps": values.positive,
    "weight_decay": values.non_negative,
    "momentum": values.fraction,
    "nesterov": values.flag,
}


def _read_kind(arguments: dict[str, Any], lr: float | None, weight_decay: float | None) -> OptimizerSpec:
    kind = arguments.pop("type", "AdamW")
    arguments["lr"] = values.positive("optimizer.lr", arguments.get("lr", lr or _DEFAULT_RATE))
    if weight_decay is not None:
        arguments.setdefault("weight_decay", weight_decay)
    name = kind if isinstance(kind, str) else getattr(kind, "__name__", repr(kind))
    is_adam = name in _ADAMS and (isinstance(kind, str) or kind.__module__.startswith(_ADAM_HOMES))
    beyond_ours = any(arguments.get(key, default) != default for key, default in _AS_DEFAULT.items())
    packing = dict(eight_bit=name.endswith("8bit"), four_bit=name.endswith("4bit"))
    if is_adam and not beyond_ours:
        return OptimizerSpec(name, _adam_arguments(name, arguments) | packing, Adam)

    if kind in (*_MUONS, Muon):
        return OptimizerSpec(name, _muon_arguments(arguments) | packing, Muon)

    factory = getattr(torch.optim, kind, None) if isinstance(kind, str) else kind
    if not callable(factory):
        hint = did_you_mean(
            name, [*_ADAMS, *_MUONS, *(each for each in dir(torch.optim) if each[0].isupper())]
        )
        raise InputError(f"optimizer.type = {kind!r} is not an optimizer.{hint}")
    spec = OptimizerSpec(name, arguments, factory)
    with prefixing(f"optimizer: {name} cannot be built with these arguments", Exception):
        _ = spec.sample
    return spec


def _muon_arguments(given: dict[str, Any]) -> dict[str, Any]:
    defaults = dict(betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1, momentum=0.95, nesterov=True)
    return _checked("optimizer", defaults | values.options("optimizer", given, _CHECKS))


def _adam_arguments(name: str, given: dict[str, Any]) -> dict[str, Any]:
    known = ["lr", "betas", "eps", "weight_decay", "adamw_mode", *_KERNEL_CHOICES, *_AS_DEFAULT]
    values.options("optimizer", given, known)
    decoupled, weight_decay = _ADAMS[name]
    defaults = dict(lr=_DEFAULT_RATE, betas=(0.9, 0.999), eps=1e-8, weight_decay=weight_decay)
    checked = _checked("optimizer", {key: given.get(key, default) for key, default in defaults.items()})
    checked["decoupled"] = values.flag("optimizer.adamw_mode", given.get("adamw_mode", decoupled))
    return checked
