"""Convert settings and weights between our GPT and transformers' GPT-2, GPT-NeoX, Llama and Qwen3."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from llm_quant.errors import InputError
from llm_quant.models.gpt.families import FAMILIES, GPT2, HEAD, LLAMA, NEOX, QKV, QWEN3, Family, is_llama
from llm_quant.models.gpt.mup import Scaling
from llm_quant.models.gpt.spec import GPTSpec
from llm_quant.models.protocol import Derived, Place, Weights
from llm_quant.models.rope_settings import with_older_rope

_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu", "silu": "silu"}
_ALSO_CALLED = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}
_OUR_ACTIVATIONS = {theirs: ours for ours, theirs in _ACTIVATIONS.items()} | _ALSO_CALLED
# Our arguments that have only one value in a Llama or a Qwen3.
_LLAMA_BLOCK = dict(
    norm="rms", gated_mlp=True, rotary_pct=1, parallel_residual=False, apply_post_layernorm=False
)


def family_of(spec: GPTSpec) -> Family:
    """A Llama or Qwen3 if it has any of their options, a GPT-NeoX if positions are rotary, else a GPT-2."""
    if spec.is_like_llama:
        return QWEN3 if spec.qk_norm else LLAMA
    return NEOX if spec.rotary_pct else GPT2


def spec_from_transformers(config: dict[str, Any]) -> GPTSpec:
    if (kind := config.get("model_type", "gpt2")) not in tuple(FAMILIES):
        raise InputError(
            f"its model_type is {kind!r}, and only GPT-2, GPT-NeoX, Llama and Qwen3 can be read."
        )
    family, config = FAMILIES[kind], with_older_rope(config)
    for key, ours in family.fixed.items():
        _require(key, config.get(key, ours), ours)
    if (activation := config.get(*family.activation)) not in _OUR_ACTIVATIONS:
        raise InputError(f"its {family.activation[0]} {activation!r} is not one of ours.")
    arguments = {ours: config.get(*theirs) for ours, theirs in family.settings.items()}
    if is_llama(kind):
        arguments.update(_LLAMA_BLOCK, qk_norm=family is QWEN3, dropout=0.0, embedding_dropout=0.0)
    spec = GPTSpec.from_arguments(**arguments, activation=_OUR_ACTIVATIONS[activation])
    if family_of(spec) is not family:
        raise InputError("its rotary_pct is 0, and a GPT-NeoX without positions cannot be read.")
    if is_llama(kind):
        head_size = config.get("head_dim") or (128 if spec.qk_norm else spec.head_size)
        _require("head_dim", head_size, spec.head_size)
        _require("mlp_bias", config.get("mlp_bias") or False, spec.bias)
        _require("rope_scaling", config.get("rope_scaling") or None, None)
        _require("use_sliding_window", config.get("use_sliding_window") or False, False)
    if (inner := config.get(*family.mlp_size)) is None:
        return spec
    if type(inner) is not int or inner < 1:
        raise InputError(f"its {family.mlp_size[0]} is {inner!r}, and not a positive whole number.")
    # Half a unit over, so that the product with the width never rounds down.
    return dataclasses.replace(spec, mlp_ratio=(inner + 0.5) / spec.hidden_size)


def _require(key: str, theirs: Any, ours: Any) -> None:
    if theirs != ours:
        raise InputError(f"its {key} is {theirs!r}, and only {ours!r} can be read.")


def to_transformers(spec: GPTSpec, weights: Weights) -> tuple[dict[str, Any], Weights]:
    """The config and the tensors of the transformers model that computes what this GPT does."""
    settings, family = spec_to_transformers(spec), family_of(spec)
    if not spec.is_like_llama:  # GPT-2 and GPT-NeoX always have biases
        shapes = dataclasses.replace(spec, bias=True).shapes()
        weights = weights | {name: torch.zeros(shapes[name]) for name in shapes if name not in weights}
    converted: Weights = {}
    for name, value in weights.items():
        converted.update(zip(family.names_of(name), _in_their_layout(name, value, spec), strict=True))
    return settings, converted


def places(spec: GPTSpec) -> dict[str, Place | Derived]:
    """Find which rows of ours each of their tensors holds, by converting the rows' numbers."""
    family, own = family_of(spec), spec.shapes()
    shapes = own if spec.is_like_llama else dataclasses.replace(spec, bias=True).shapes()
    found: dict[str, Place | Derived] = {}
    for name, shape in {**shapes, HEAD: shapes["embed.word_embeddings.weight"]}.items():
        if name not in own and name != HEAD:  # GPT-2 and GPT-NeoX always have biases
            found[family.names_of(name)[0]] = Derived(shape, functools.partial(_zeros, shape))
            continue
        numbers = torch.arange(shape[0], device="cpu")
        factors = _with_multipliers(name, torch.ones(shape[0], device="cpu"), spec)
        transposed = family is GPT2 and _is_conv1d(name, shape)
        for theirs, rows in zip(family.names_of(name), _their_rows(name, numbers, spec), strict=True):
            moved, scaled = not rows.equal(numbers), bool((factors[rows] != 1).any())
            found[theirs] = Place(
                name, rows if moved else None, factors[rows] if scaled else None, transposed
            )
    return found


def _zeros(shape: torch.Size, read: Any) -> torch.Tensor:
    return torch.zeros(shape)


def spec_to_transformers(spec: GPTSpec) -> dict[str, Any]:
    _check_has_counterpart(spec)
    family = family_of(spec)
    settings = {
        **family.fixed,
        "architectures": [family.architecture],
        **{theirs: getattr(spec, ours) for ours, (theirs, _) in family.settings.items()},
        family.mlp_size[0]: spec.mlp_size,
        family.activation[0]: _ACTIVATIONS[str(spec.activation)],
    }
    if spec.is_like_llama:
        settings.update(num_key_value_heads=spec.kv_heads, head_dim=spec.head_size)
        settings.update({"sliding_window": None} if spec.qk_norm else {"mlp_bias": spec.bias})
    return settings


def _check_has_counterpart(spec: GPTSpec) -> None:
    if not isinstance(spec.activation, str):
        raise InputError("transformers has no counterpart of your own model.activation.")
    if spec.is_like_llama:
        needed = {**_LLAMA_BLOCK, "bias": False} if spec.qk_norm else _LLAMA_BLOCK
        lacking = [f"model.{key} = {value!r}" for key, value in needed.items() if getattr(spec, key) != value]
        if lacking:
            raise InputError(
                "transformers has no counterpart of this block. The nearest, "
                f"{family_of(spec).architecture}, has {' and '.join(lacking)}."
            )
    elif spec.apply_post_layernorm:
        raise InputError("transformers' GPT-2 has no counterpart of model.apply_post_layernorm.")
    elif spec.parallel_residual and not spec.rotary_pct:
        raise InputError("transformers has no counterpart of model.parallel_residual with learned positions.")


def weight_from_transformers(name: str, read: Callable[[str], torch.Tensor], spec: GPTSpec) -> torch.Tensor:
    family = family_of(spec)
    parts = [read(each) for each in family.names_of(name)]
    if len(parts) > 1:  # we keep a key and its value beside the queries that use them
        return torch.cat([part.unflatten(0, (spec.kv_heads, -1)) for part in parts], 1).flatten(0, 1)
    (value,) = parts
    if family is GPT2:
        return _regrouped(name, value.T if _is_conv1d(name, value.shape) else value, 3, spec.num_heads)
    return value


def _in_their_layout(name: str, value: torch.Tensor, spec: GPTSpec) -> list[torch.Tensor]:
    """One of our weights as transformers stores it: a tensor for each of `Family.names_of`."""
    parts = _their_rows(name, _with_multipliers(name, value, spec), spec)
    is_transposed = family_of(spec) is GPT2 and _is_conv1d(name, value.shape)
    return [(part.T if is_transposed else part).contiguous() for part in parts]


def _their_rows(name: str, value: torch.Tensor, spec: GPTSpec) -> list[torch.Tensor]:
    if spec.is_like_llama and QKV in name:
        group = spec.num_heads // spec.kv_heads
        by_key = value.unflatten(0, (spec.kv_heads, group + 2, spec.head_size))
        return [part.flatten(0, 2).clone() for part in by_key.split([group, 1, 1], 1)]
    return [_regrouped(name, value, spec.num_heads, 3) if family_of(spec) is GPT2 else value]


def _with_multipliers(name: str, value: torch.Tensor, spec: GPTSpec) -> torch.Tensor:
    """Fold μP's factors into a weight, since transformers has no μP."""
    if spec.mup_base_width is None:
        return value
    scaling = Scaling.of(spec)
    if spec.qk_norm and "q_norm" in name:
        return value * scaling.query
    if QKV in name and not spec.qk_norm:
        value = value.clone(memory_format=torch.contiguous_format)
        value.unflatten(0, (spec.kv_heads, -1, spec.head_size))[:, :-2] *= scaling.query
        return value
    # The head takes the embedding's factor too, so that the two can stay tied. The last norm undoes it.
    if name == HEAD or name.startswith("embed."):
        return value * scaling.embedding
    return value * (scaling.output / scaling.embedding) if name.startswith("norm.") else value


def _is_conv1d(name: str, shape: torch.Size) -> bool:
    return name.startswith("blocks.") and len(shape) == 2


def _regrouped(name: str, value: torch.Tensor, outer: int, inner: int) -> torch.Tensor:
    """Reorder QKV rows. We keep each head's query, key and value together; GPT-2 has all queries first."""
    if QKV not in name:
        return value
    return value.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)
