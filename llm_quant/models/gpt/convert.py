"""Between our GPT and transformers' GPT-2 and GPT-NeoX, and through `llama` its Llama and Qwen3."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from llm_quant.errors import InputError
from llm_quant.models.gpt import llama
from llm_quant.models.gpt.mup import Scaling
from llm_quant.models.gpt.spec import GPTSpec
from llm_quant.models.protocol import Weights
from llm_quant.models.transformers.rotary import with_older_rope

HEAD = "head.weight"  # a name of its own only where the head is not the embedding
_IN_A_BLOCK = ("norm1", "attn", "attn.query_key_value", "attn.dense", "norm2", "mlp.linear_1", "mlp.linear_2")
_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu", "silu": "silu"}
_ALSO_CALLED = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}
_OUR_ACTIVATIONS = {theirs: ours for ours, theirs in _ACTIVATIONS.items()} | _ALSO_CALLED


@dataclass(frozen=True)
class _Family:
    architecture: str
    fixed: dict[str, Any]  # what our GPT has no setting for
    settings: dict[str, tuple[str, Any]]  # ours, theirs, and their default
    activation: tuple[str, str]
    mlp_size: tuple[str, int | None]
    body: str
    head: str
    names: dict[str, str]

    def name_of(self, name: str) -> str:
        if name == HEAD:
            return self.head
        for ours, theirs in self.names.items():
            name = name.replace(ours, theirs)
        return f"{self.body}.{name}"


_GPT2 = _Family(
    architecture="GPT2LMHeadModel",
    fixed={"model_type": "gpt2", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    settings={
        "vocab_size": ("vocab_size", 50257),
        "max_position_embeddings": ("n_positions", 1024),
        "hidden_size": ("n_embd", 768),
        "depth": ("n_layer", 12),
        "num_heads": ("n_head", 12),
        "dropout": ("resid_pdrop", 0.1),
        "embedding_dropout": ("embd_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "layernorm_epsilon": ("layer_norm_epsilon", 1e-5),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    activation=("activation_function", "gelu_new"),
    mlp_size=("n_inner", None),
    body="transformer",
    head="lm_head.weight",
    names={
        "embed.word_embeddings": "wte",
        "embed.position_embeddings": "wpe",
        "blocks.": "h.",
        "norm.": "ln_f.",
        "norm1": "ln_1",
        "norm2": "ln_2",
        "query_key_value": "c_attn",
        "dense": "c_proj",
        "linear_1": "c_fc",
        "linear_2": "c_proj",
    },
)
_NEOX = _Family(
    architecture="GPTNeoXForCausalLM",
    fixed={"model_type": "gpt_neox", "attention_bias": True, "rope_scaling": None},
    settings={
        "vocab_size": ("vocab_size", 50432),
        "max_position_embeddings": ("max_position_embeddings", 2048),
        "hidden_size": ("hidden_size", 6144),
        "depth": ("num_hidden_layers", 44),
        "num_heads": ("num_attention_heads", 64),
        "embedding_dropout": ("hidden_dropout", 0.0),
        "dropout": ("hidden_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "layernorm_epsilon": ("layer_norm_eps", 1e-5),
        "tie_embeddings": ("tie_word_embeddings", False),
        "rotary_pct": ("rotary_pct", 0.25),
        "rotary_base": ("rotary_emb_base", 10000),
        "parallel_residual": ("use_parallel_residual", True),
    },
    activation=("hidden_act", "gelu"),
    mlp_size=("intermediate_size", 24576),
    body="gpt_neox",
    head="embed_out.weight",
    names={
        "embed.word_embeddings": "embed_in",
        "blocks.": "layers.",
        "norm.": "final_layer_norm.",
        "norm1": "input_layernorm",
        "norm2": "post_attention_layernorm",
        "attn.": "attention.",
        "linear_1": "dense_h_to_4h",
        "linear_2": "dense_4h_to_h",
    },
)
_FAMILIES = {"gpt2": _GPT2, "gpt_neox": _NEOX}


def _family(spec: GPTSpec) -> _Family:
    return _NEOX if spec.rotary_pct else _GPT2


def _our_activation(config: dict[str, Any], key: str, default: str) -> str:
    if (activation := config.get(key, default)) not in _OUR_ACTIVATIONS:
        raise InputError(f"its {key} {activation!r} is not one of ours.")
    return _OUR_ACTIVATIONS[activation]


def spec_from_transformers(config: dict[str, Any]) -> GPTSpec:
    if (kind := config.get("model_type", "gpt2")) in tuple(llama.ARCHITECTURES):
        return llama.spec_of(with_older_rope(config), _our_activation(config, "hidden_act", "silu"))
    if kind not in tuple(_FAMILIES):
        raise InputError(
            f"its model_type is {kind!r}, and only GPT-2, GPT-NeoX, Llama and Qwen3 can be read."
        )
    family, config = _FAMILIES[kind], with_older_rope(config)
    for key, value in family.fixed.items():
        if config.get(key, value) != value:
            raise InputError(f"its {key} is {config[key]!r}, and only {value!r} can be read.")
    arguments = {ours: config.get(*theirs) for ours, theirs in family.settings.items()}
    spec = GPTSpec.from_arguments(**arguments, activation=_our_activation(config, *family.activation))
    if _family(spec) is not family:
        raise InputError("its rotary_pct is 0, and a GPT-NeoX without positions cannot be read.")
    if (inner := config.get(*family.mlp_size)) is None:
        return spec
    if type(inner) is not int or inner < 1:
        raise InputError(f"its {family.mlp_size[0]} is {inner!r}, and not a positive whole number.")
    # Half a unit over, so that the product with the width never rounds down.
    return dataclasses.replace(spec, mlp_ratio=(inner + 0.5) / spec.hidden_size)


def to_transformers(spec: GPTSpec, weights: Weights) -> tuple[dict[str, Any], Weights]:
    """A Llama if it has any of its options, a GPT-NeoX if positions are rotary, and else a GPT-2."""
    if llama.is_like_llama(spec):
        settings = llama.settings_of(spec, _ACTIVATIONS[str(spec.activation)])
        each = (
            llama.weights_of(name, _with_multipliers(name, value, spec), spec)
            for name, value in weights.items()
        )
        return settings, {name: value for parts in each for name, value in parts.items()}
    settings = spec_to_transformers(spec)
    shapes = dataclasses.replace(spec, bias=True).shapes()  # which these two always have
    zeros = {name: torch.zeros(shape) for name, shape in shapes.items() if name not in weights}
    return settings, {
        transformers_name(name, spec): weight_to_transformers(name, value, spec)
        for name, value in {**weights, **zeros}.items()
    }


def spec_to_transformers(spec: GPTSpec) -> dict[str, Any]:
    if spec.apply_post_layernorm:
        raise InputError("transformers' GPT-2 has no counterpart of model.apply_post_layernorm.")
    if spec.parallel_residual and not spec.rotary_pct:
        raise InputError("transformers has no counterpart of model.parallel_residual with learned positions.")
    family = _family(spec)
    return {
        **family.fixed,
        "architectures": [family.architecture],
        **{theirs: getattr(spec, ours) for ours, (theirs, _) in family.settings.items()},
        family.mlp_size[0]: spec.mlp_size,
        family.activation[0]: _ACTIVATIONS[str(spec.activation)],
    }


def transformers_name(name: str, spec: GPTSpec) -> str:
    return _family(spec).name_of(name)


def transformers_names(name: str, spec: GPTSpec) -> list[str]:
    return llama.names_of(name) if llama.is_like_llama(spec) else [transformers_name(name, spec)]


@functools.cache
def our_layer_names(model_type: str, depth: int) -> dict[str, str]:
    """By transformers' names of the same modules. Empty for a family that our GPT cannot be."""
    if model_type not in _FAMILIES:
        return {}
    names = ["embed.word_embeddings", "embed.position_embeddings", "norm"]
    names += [f"blocks.{index}.{name}" for index in range(depth) for name in _IN_A_BLOCK]
    return {_FAMILIES[model_type].name_of(f"{name}.").removesuffix("."): name for name in names}


def weight_from_transformers(name: str, read: Callable[[str], torch.Tensor], spec: GPTSpec) -> torch.Tensor:
    if llama.is_like_llama(spec):
        return llama.read_weight(name, read, spec)
    value = read(transformers_name(name, spec))
    if _family(spec) is _NEOX:  # whose layout is ours
        return value
    return _regrouped(name, value.T if _is_conv1d(name, value) else value, 3, spec.num_heads)


def weight_to_transformers(name: str, value: torch.Tensor, spec: GPTSpec) -> torch.Tensor:
    value = _with_multipliers(name, value, spec)
    if _family(spec) is _GPT2:
        value = _regrouped(name, value, spec.num_heads, 3)
        value = value.T if _is_conv1d(name, value) else value
    return value.contiguous()


def _with_multipliers(name: str, value: torch.Tensor, spec: GPTSpec) -> torch.Tensor:
    """transformers has no μP, so its factors go into the weights."""
    if spec.mup_base_width is None:
        return value
    scaling = Scaling.of(spec)
    if spec.qk_norm and "q_norm" in name:
        return value * scaling.query
    if "query_key_value" in name and not spec.qk_norm:
        value = value.clone(memory_format=torch.contiguous_format)
        value.unflatten(0, (spec.kv_heads, -1, spec.head_size))[:, :-2] *= scaling.query
        return value
    # The head takes the embedding's factor too, so that the two can stay tied. The last norm undoes it.
    if name == HEAD or name.startswith("embed."):
        return value * scaling.embedding
    return value * (scaling.output / scaling.embedding) if name.startswith("norm.") else value


def _is_conv1d(name: str, value: torch.Tensor) -> bool:
    return name.startswith("blocks.") and value.dim() == 2


def _regrouped(name: str, value: torch.Tensor, outer: int, inner: int) -> torch.Tensor:
    """We keep each head's query, key and value together; they keep all queries, then all keys."""
    if "query_key_value" not in name:
        return value
    return value.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)
