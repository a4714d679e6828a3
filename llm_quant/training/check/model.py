"""From the `model` setting to the model that it asks for."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from llm_quant.config import RunConfig
from llm_quant.errors import InputError, did_you_mean
from llm_quant.models import GPTSpec, QuantGPT
from llm_quant.models.changes import Writes, first_change, frozen_names
from llm_quant.models.gpt.sizes import SIZES
from llm_quant.models.gpt.spec import COMPONENT_DTYPES
from llm_quant.models.protocol import Model, Spec, skeleton
from llm_quant.models.transformers.model import TransformersLM
from llm_quant.models.transformers.spec import TransformersSpec
from llm_quant.precision.formats.dtypes import dtype_name, find_dtype

logger = logging.getLogger(__name__)

_OURS = {"QuantGPT": {}, **{f"quant_{name}": size for name, size in SIZES.items()}}
_TITANS = {"GPT": {}, **SIZES}
_WHAT_TRAINS = (
    "`train` takes QuantGPT, quant_gpt2_*, titans' gpt2_*, and TransformersLM with model.config or "
    "model.pretrained. For a model of your own, use QuantPlugin in a script (docs/plugin.md)."
)


@dataclass(frozen=True)
class Architecture:
    name: str
    spec: Spec
    is_titans: bool  # titans' own model, with its initialisation
    frozen: tuple[str, ...] = ()  # the sorted names of the parameters that do not train
    stands_in: bool = False  # ours, in place of titans' own, which takes no pipeline


def is_transformers(config: RunConfig) -> bool:
    return config.model["type"] in (TransformersLM, TransformersLM.__name__)


def resolve_model(config: RunConfig, defaults: dict[str, Any]) -> Architecture:
    """`defaults` are model arguments that hold unless the config has its own."""
    arguments = {key: value for key, value in config.model.items() if value is not None}
    factory = arguments.pop("type", None)
    arguments = {**defaults, **arguments}
    if config.amp_mode and find_dtype(arguments.get("dtype", "fp32")) == torch.float32:
        arguments["dtype"] = torch.float16  # ColossalAI's modes cast a model that was built in fp32
    name = factory if isinstance(factory, str) else getattr(factory, "__name__", type(factory).__name__)
    home = getattr(factory, "__module__", "")
    is_titans = name in _TITANS and (isinstance(factory, str) or home.startswith("titans."))
    stands_in = is_titans and config.parallel.pipeline > 1
    if stands_in:
        logger.warning(
            f"titans' own {name} takes no pipeline, so it runs as {quantized_twin(name)}: the same "
            "architecture, which starts from GPT-2's initial weights and not from titans'."
        )
        factory = name = quantized_twin(name)
        is_titans = False
    spec: Spec
    frozen: tuple[str, ...] = ()
    if is_transformers(config):
        arguments.pop("pretrained", None)  # the run's INIT_FROM
        spec = TransformersSpec.from_arguments(**arguments)
        _warn_of_unused(config.model, spec)
    elif is_titans:
        spec = GPTSpec.from_arguments(**{**_TITANS[name], **arguments})
    elif isinstance(factory, str) or home.startswith("llm_quant.models."):
        if name not in _OURS:
            hint = did_you_mean(name, [*_OURS, *_TITANS, TransformersLM.__name__]) or f" {_WHAT_TRAINS}"
            raise InputError(f"model.type = {name!r} is not a model.{hint}")
        spec = GPTSpec.from_arguments(**{**_OURS[name], **arguments})
    elif home.startswith("transformers."):
        raise InputError(f"model.type = {name} is transformers' own. {_WHAT_TRAINS}")
    else:
        spec, frozen = _read_factory(name, factory, arguments)

    if isinstance(spec, TransformersSpec):
        name = spec.anatomy.architecture
        if spec.holds_logits:
            logger.warning(
                f"{name} adds a bias to its logits, or scales or caps them, so the loss holds a whole "
                "batch's logits. That takes more memory."
            )
    if is_titans and len(spec.dtypes) > 1:
        raise InputError(
            f"model.type = {name} is titans' own model, which has one dtype. Give it only `dtype`, "
            f"or use {quantized_twin(name)}, which takes one per component."
        )
    if config.amp_mode and torch.float16 not in spec.dtypes:
        logger.warning("fp16.mode is not used: the model has dtypes of its own, and none is fp16.")
    elif config.amp_mode:
        dtypes = ", ".join(f"{key}={dtype_name(getattr(spec, key))}" for key in COMPONENT_DTYPES)
        logger.warning(f"fp16.mode = {config.amp_mode} runs as {dtypes}, with dynamic loss scaling.")
    return Architecture(name, spec, is_titans, frozen, stands_in)


def quantized_twin(name: str) -> str:
    return f"quant_{name}" if name in SIZES else "QuantGPT"


def _warn_of_unused(given: dict[str, Any], spec: TransformersSpec) -> None:
    for key, value in given.items():
        if value is None and spec.config.get(key) is not None and not hasattr(GPTSpec, key):
            logger.warning(
                f"model.{key} = None means not set, so it stays {spec.config[key]!r}. "
                "To switch it off, give the None inside model.config."
            )
    own = given.get("config")
    named = own.get("torch_dtype") if isinstance(own, Mapping) else getattr(own, "torch_dtype", None)
    if named is not None and given.get("dtype") is None and find_dtype(named) not in spec.dtypes:
        logger.warning(f"model.config's torch_dtype = {named} is not used. Set model.dtype.")


def _read_factory(name: str, factory: Any, arguments: dict[str, Any]) -> tuple[Spec, tuple[str, ...]]:
    """The spec of what a function of the user's returns, and the parameters that it froze."""
    with Writes() as writes:
        model = _call(name, factory, arguments)
        fresh = skeleton(model.spec)
    if change := first_change(model, fresh, writes):
        what, advice = change
        raise InputError(
            f"model.type = {name} changes {what}, and a run keeps only a model's arguments and which "
            f"parameters are frozen. {advice}"
        )
    if not any(param.requires_grad for param in model.parameters()):
        raise InputError(f"model.type = {name} freezes every parameter, so there is nothing to train.")
    if frozen := frozen_names(model, fresh):
        count = sum(model.get_parameter(each).numel() for each in frozen)
        listed = ", ".join(frozen[:3]) + (f" and {len(frozen) - 3} more" if len(frozen) > 3 else "")
        logger.warning(f"{count:,} of {model.spec.params:,} parameters are frozen: {listed}.")
    return model.spec, frozen


def _call(name: str, factory: Any, arguments: dict[str, Any]) -> Model:
    try:
        with torch.device("meta"):
            model = factory(**arguments)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"model.type = {name} cannot be built: {type(error).__name__}: {error}") from None
    if type(model) not in (QuantGPT, TransformersLM):
        raise InputError(f"model.type = {name} gives a {type(model).__name__}. {_WHAT_TRAINS}")
    if getattr(model, "pretrained", None):
        raise InputError(f"model.type = {name} loads weights. Use type=TransformersLM and model.pretrained.")
    return model
