"""From the `model` setting to the model that it asks for."""

from dataclasses import dataclass
from typing import Any

import torch

from llm_quant.config import RunConfig
from llm_quant.errors import InputError, did_you_mean
from llm_quant.models import GPTSpec, QuantGPT
from llm_quant.models.sizes import SIZES
from llm_quant.models.skeleton import Spec
from llm_quant.models.spec import COMPONENT_DTYPES
from llm_quant.models.transformers_lm import TransformersLM
from llm_quant.models.transformers_spec import TransformersSpec
from llm_quant.precision.dtypes import dtype_name, find_dtype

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


def resolve_model(config: RunConfig, defaults: dict[str, Any], notices: list[str]) -> Architecture:
    """`defaults` are model arguments that hold unless the config has its own."""
    arguments = {key: value for key, value in config.model.items() if value is not None}
    factory = arguments.pop("type", None)
    arguments = {**defaults, **arguments}
    if config.amp_mode and find_dtype(arguments.get("dtype", "fp32")) == torch.float32:
        arguments["dtype"] = torch.float16  # ColossalAI's modes cast a model that was built in fp32
    name = factory if isinstance(factory, str) else getattr(factory, "__name__", type(factory).__name__)
    home = getattr(factory, "__module__", "")
    is_titans = name in _TITANS and (isinstance(factory, str) or home.startswith("titans."))
    spec: Spec
    if is_transformers(config):
        arguments.pop("pretrained", None)  # the run's INIT_FROM
        spec = TransformersSpec.from_arguments(**arguments)
    elif is_titans:
        spec = GPTSpec.from_arguments(**{**_TITANS[name], **arguments})
    elif isinstance(factory, str):
        if name not in _OURS:
            hint = did_you_mean(name, [*_OURS, *_TITANS, TransformersLM.__name__]) or f" {_WHAT_TRAINS}"
            raise InputError(f"model.type = {name!r} is not a model.{hint}")
        spec = GPTSpec.from_arguments(**{**_OURS[name], **arguments})
    elif home.startswith("transformers."):
        raise InputError(f"model.type = {name} is transformers' own. {_WHAT_TRAINS}")
    else:
        spec = _call(name, factory, arguments)

    if isinstance(spec, TransformersSpec):
        name = spec.anatomy.architecture
        if spec.holds_logits:
            notices.append(
                f"{name} adds a bias to its logits, or scales or caps them, so the loss holds a whole "
                "batch's logits. That takes more memory."
            )
    if is_titans and len(spec.dtypes) > 1:
        raise InputError(
            f"model.type = {name} is titans' own model, which has one dtype. Give it only `dtype`, "
            f"or use {quantized_twin(name)}, which takes one per component."
        )
    if config.amp_mode and torch.float16 not in spec.dtypes:
        notices.append("fp16.mode is not used: the model has dtypes of its own, and none is fp16.")
    elif config.amp_mode:
        dtypes = ", ".join(f"{key}={dtype_name(getattr(spec, key))}" for key in COMPONENT_DTYPES)
        notices.append(f"fp16.mode = {config.amp_mode} runs as {dtypes}, with dynamic loss scaling.")
    return Architecture(name, spec, is_titans)


def quantized_twin(name: str) -> str:
    return f"quant_{name}" if name in SIZES else "QuantGPT"


def _call(name: str, factory: Any, arguments: dict[str, Any]) -> Spec:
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
    return model.spec
