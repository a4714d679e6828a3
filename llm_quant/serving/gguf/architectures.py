"""The models that llama.cpp computes as transformers does: their settings, tensor names and row orders."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import gguf
import torch

from llm_quant.errors import InputError
from llm_quant.models.rope_settings import Settings, with_older_rope

EMBEDDING, HEAD, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"

_OTHERWISE = "Change that, or export it without --format for a server that reads transformers' folders."
_GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_SILU = ("silu", "swish")
GPT2_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
}


@dataclass(frozen=True)
class Family:
    name: str  # in llama.cpp
    computes: dict[str, tuple[Any, ...]]  # the values that it takes a setting to have, the usual one first
    outside: dict[str, str]  # its names for the modules outside the blocks, by transformers'
    blocks: str
    inside: dict[str, str]
    rope_types: tuple[str, ...] = ("linear",)
    ties_head: bool = True  # it can use the embedding as the head


_GPT2 = Family(
    "gpt2",
    {
        "activation_function": _GELU,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    {
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.ln_f": "output_norm",
        "lm_head": "output",
    },
    "transformer.h",
    {
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    },
)
_NEOX = Family(
    "gptneox",
    {"hidden_act": _GELU, "attention_bias": (True,)},
    {"gpt_neox.embed_in": "token_embd", "gpt_neox.final_layer_norm": "output_norm", "embed_out": "output"},
    "gpt_neox.layers",
    {
        "input_layernorm": "attn_norm",
        "attention.query_key_value": "attn_qkv",
        "attention.dense": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
    },
    ties_head=False,
)
_LLAMA = Family(
    "llama",
    {"hidden_act": _SILU},
    {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"},
    "model.layers",
    {
        "input_layernorm": "attn_norm",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    },
    rope_types=("linear", "llama3"),
)
_QWEN2 = replace(
    _LLAMA,
    name="qwen2",
    computes={"hidden_act": _SILU, "use_sliding_window": (False,)},
    rope_types=("linear",),
)
_QWEN3 = replace(
    _QWEN2,
    name="qwen3",
    computes={**_QWEN2.computes, "attention_bias": (False,)},
    inside={**_QWEN2.inside, "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"},
)
FAMILY_NAMES = "GPT-2, GPT-NeoX, Llama, Qwen2 or Qwen3"
FAMILIES = {"gpt2": _GPT2, "gpt_neox": _NEOX, "llama": _LLAMA, "qwen2": _QWEN2, "qwen3": _QWEN3}


class Architecture:
    """A model of transformers as llama.cpp sees it. One that it would compute differently is refused."""

    def __init__(self, config: Settings) -> None:
        if (kind := config.get("model_type")) not in FAMILIES:
            raise InputError(f"its model_type is {kind!r}, and not {FAMILY_NAMES}. {_OTHERWISE}")
        self.family = FAMILIES[kind]
        self.config = {GPT2_KEYS.get(key, key): value for key, value in with_older_rope(config).items()}
        self.width, self.depth = self.config["hidden_size"], self.config["num_hidden_layers"]
        self.heads = self.config["num_attention_heads"]
        self.kv_heads = self.config.get("num_key_value_heads") or self.heads
        self.head_size = self.config.get("head_dim") or self.width // self.heads
        self.scaling = self.config.get("rope_scaling") or {}
        self.rope_type = self.scaling.get("rope_type", self.scaling.get("type", "default"))
        for key, allowed in self.family.computes.items():
            self._require(key, self.config.get(key, allowed[0]), allowed)
        self._require("rope_type", self.rope_type, ("default", *self.family.rope_types))
        if self.family is _QWEN2:
            self._require("head_dim", self.head_size, (self.width // self.heads,))

    def _require(self, key: str, value: Any, allowed: tuple[Any, ...]) -> None:
        if value not in allowed:
            raise InputError(
                f"its {key} is {value!r}, and llama.cpp's {self.family.name} computes only "
                f"{' or '.join(map(repr, allowed))}. {_OTHERWISE}"
            )

    @property
    def rotated(self) -> int:
        """How many of a head's dimensions positions rotate. transformers rounds an odd number up."""
        size = self._rotary_size()
        return size + size % 2

    def _rotary_size(self) -> int:
        if self.family is _NEOX:
            return int(self.head_size * self.config["rotary_pct"])
        return 0 if self.family is _GPT2 else self.head_size

    def differences(self) -> list[str]:
        """Say where llama.cpp will depart from this model, whoever converts it."""
        if "gelu" in (self.config.get("activation_function"), self.config.get("hidden_act")):
            return ["llama.cpp computes GELU by its tanh approximation, which is off by up to 0.0005."]
        return []

    def tensor_names(self) -> dict[str, str]:
        """Return llama.cpp's name for each tensor that such a model may have, by transformers' name."""
        modules = self.family.outside | {
            f"{self.family.blocks}.{index}.{theirs}": f"blk.{index}.{name}"
            for index in range(self.depth)
            for theirs, name in self.family.inside.items()
        }
        parts = ("weight", "bias")
        return {f"{theirs}.{part}": f"{name}.{part}" for theirs, name in modules.items() for part in parts}

    def layer(self, name: str) -> Literal["linear", "conv1d", "embedding"]:
        """Return the kind of transformers' layer that holds this matrix."""
        if name.endswith("_embd.weight"):
            return "embedding"
        return "conv1d" if self.family is _GPT2 and name != HEAD else "linear"

    def row_order(self, name: str) -> torch.Tensor | None:
        """Return which of transformers' rows each row of the GGUF tensor is; None if they are the same."""
        layer = name.split(".")[-2]
        if self.family is _LLAMA and layer in ("attn_q", "attn_k"):
            # It rotates neighbouring dimensions, where transformers pairs a head's two halves.
            heads = self.heads if layer == "attn_q" else self.kv_heads
            return torch.arange(heads * self.head_size).view(heads, 2, -1).transpose(1, 2).flatten()
        if self.family is _NEOX and layer == "attn_qkv":  # it wants all queries first
            return torch.arange(3 * self.width).view(self.heads, 3, -1).transpose(0, 1).flatten()
        return None

    def rope_factors(self) -> torch.Tensor | None:
        """Return what Llama 3's scaling divides each rotary frequency by. llama.cpp reads it as a tensor."""
        if self.rope_type != "llama3":
            return None
        exponents = torch.arange(0, self.head_size, 2, dtype=torch.float64) / self.head_size
        wavelengths = 2 * math.pi * self.config["rope_theta"] ** exponents
        turns = self.scaling["original_max_position_embeddings"] / wavelengths
        low, high = self.scaling["low_freq_factor"], self.scaling["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return (1 / ((1 - kept) / self.scaling["factor"] + kept)).float()

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(self.width)
        writer.add_block_count(self.depth)
        writer.add_feed_forward_length(config.get("intermediate_size") or 4 * self.width)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        if self.family is _GPT2:
            writer.add_layer_norm_eps(config["layer_norm_epsilon"])
        elif self.family is _NEOX:
            writer.add_layer_norm_eps(config["layer_norm_eps"])
            writer.add_parallel_residual(config["use_parallel_residual"])
            base = config.get("rope_theta") or config["rotary_emb_base"]  # transformers 4 prefers the first
            self._describe_rope(writer, base)
        else:
            writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
            self._describe_rope(writer, config["rope_theta"])

    def _describe_rope(self, writer: gguf.GGUFWriter, base: float) -> None:
        size = self._rotary_size()
        writer.add_rope_dimension_count(self.rotated)
        writer.add_rope_freq_base(base ** (self.rotated / size) if size else base)  # the same frequencies
        if self.rope_type == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.scaling["factor"])
