"""Between our GPT with today's block and transformers' Llama, or with `qk_norm` its Qwen3."""

from collections.abc import Callable
from typing import Any

import torch

from llm_quant.errors import InputError
from llm_quant.models.gpt.spec import LLAMA_ARGUMENTS, GPTSpec
from llm_quant.models.protocol import Weights

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
# What both always have.
_NEEDED = {
    "norm": "rms",
    "gated_mlp": True,
    "rotary_pct": 1,
    "parallel_residual": False,
    "apply_post_layernorm": False,
}
_SETTINGS = {  # ours, theirs, and their default
    "vocab_size": ("vocab_size", 32000),
    "max_position_embeddings": ("max_position_embeddings", 2048),
    "hidden_size": ("hidden_size", 4096),
    "depth": ("num_hidden_layers", 32),
    "num_heads": ("num_attention_heads", 32),
    "attention_dropout": ("attention_dropout", 0.0),
    "layernorm_epsilon": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
    "rotary_base": ("rope_theta", 10000.0),
    "bias": ("attention_bias", False),
}
_NAMES = {
    "embed.word_embeddings": "embed_tokens",
    "blocks.": "layers.",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
    "attn.": "self_attn.",
    "dense": "o_proj",
    "gate": "gate_proj",
    "linear_1": "up_proj",
    "linear_2": "down_proj",
}
_JOINED = "query_key_value"


def is_like_llama(spec: GPTSpec) -> bool:
    return bool(spec.extensions.keys() & LLAMA_ARGUMENTS)


def names_of(name: str) -> list[str]:
    """One, or for queries, keys and values three."""
    if name == "head.weight":
        return ["lm_head.weight"]
    for ours, theirs in _NAMES.items():
        name = name.replace(ours, theirs)
    return [f"model.{name.replace(_JOINED, f'{each}_proj')}" for each in ("qkv" if _JOINED in name else "-")]


def settings_of(spec: GPTSpec, activation: str) -> dict[str, Any]:
    needed = {**_NEEDED, "bias": False} if spec.qk_norm else _NEEDED
    kind = "qwen3" if spec.qk_norm else "llama"
    if lacking := [
        f"model.{key} = {value!r}" for key, value in needed.items() if getattr(spec, key) != value
    ]:
        raise InputError(
            f"transformers has no counterpart of this block. The nearest, {ARCHITECTURES[kind]}, has "
            f"{' and '.join(lacking)}."
        )
    return {
        "model_type": kind,
        "architectures": [ARCHITECTURES[kind]],
        **{theirs: getattr(spec, ours) for ours, (theirs, _) in _SETTINGS.items()},
        **({"sliding_window": None} if spec.qk_norm else {"mlp_bias": spec.bias}),
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_size,
        "intermediate_size": spec.mlp_size,
        "hidden_act": activation,
    }


def spec_of(config: dict[str, Any], activation: str) -> GPTSpec:
    arguments = {ours: config.get(*theirs) for ours, theirs in _SETTINGS.items()}
    spec = GPTSpec.from_arguments(
        **arguments,
        **_NEEDED,
        activation=activation,
        num_kv_heads=config.get("num_key_value_heads"),
        qk_norm=config["model_type"] == "qwen3",
        # Half a unit over, so that the product with the width never rounds down.
        mlp_ratio=(config["intermediate_size"] + 0.5) / arguments["hidden_size"],
        dropout=0.0,
        embedding_dropout=0.0,
    )
    same = {
        "head_dim": spec.head_size,
        "mlp_bias": spec.bias,
        "rope_scaling": None,
        "use_sliding_window": False,
    }
    unset = {"head_dim": 128 if spec.qk_norm else spec.head_size, "mlp_bias": False}
    for key, ours in same.items():
        if (theirs := config.get(key) or unset.get(key, ours)) != ours:
            raise InputError(f"its {key} is {theirs!r}, and only {ours!r} can be read.")
    return spec


def weights_of(name: str, value: torch.Tensor, spec: GPTSpec) -> Weights:
    parts = [value]
    if _JOINED in name:
        group = spec.num_heads // spec.kv_heads
        by_key = value.unflatten(0, (spec.kv_heads, group + 2, spec.head_size))
        parts = [part.flatten(0, 2).clone() for part in by_key.split([group, 1, 1], 1)]
    return dict(zip(names_of(name), parts, strict=True))


def read_weight(name: str, read: Callable[[str], torch.Tensor], spec: GPTSpec) -> torch.Tensor:
    parts = [read(each) for each in names_of(name)]
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.unflatten(0, (spec.kv_heads, -1)) for part in parts], 1).flatten(0, 1)
