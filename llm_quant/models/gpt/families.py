"""The models of transformers that our GPT can be, with their names for our settings and layers."""

import functools
from dataclasses import dataclass, replace
from typing import Any

HEAD = "head.weight"  # a name of its own only where the head is not the embedding
QKV = "query_key_value"
_IN_A_BLOCK = ("norm1", "attn", f"attn.{QKV}", "attn.dense", "norm2", "mlp.linear_1", "mlp.linear_2")

Setting = tuple[str, Any]  # a key of their config, and its default


@dataclass(frozen=True)
class Family:
    architecture: str
    fixed: dict[str, Any]  # their settings that our GPT has only one value of
    settings: dict[str, Setting]  # by our name
    activation: Setting
    mlp_size: Setting
    body: str
    head: str
    names: dict[str, str]  # replacements, in this order, in the name of a parameter

    def names_of(self, name: str) -> list[str]:
        """Their names for one of our parameters: three for a Llama's queries, keys and values, else one."""
        if name == HEAD:
            return [self.head]
        for ours, theirs in self.names.items():
            name = name.replace(ours, theirs)
        parts = (
            [f"{each}_proj" for each in "qkv"]
            if is_llama(self.fixed["model_type"]) and QKV in name
            else [QKV]
        )
        return [f"{self.body}.{name.replace(QKV, part)}" for part in parts]


GPT2 = Family(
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
        QKV: "c_attn",
        "dense": "c_proj",
        "linear_1": "c_fc",
        "linear_2": "c_proj",
    },
)
NEOX = Family(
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
LLAMA = Family(
    architecture="LlamaForCausalLM",
    fixed={"model_type": "llama"},
    settings={
        "vocab_size": ("vocab_size", 32000),
        "max_position_embeddings": ("max_position_embeddings", 2048),
        "hidden_size": ("hidden_size", 4096),
        "depth": ("num_hidden_layers", 32),
        "num_heads": ("num_attention_heads", 32),
        "num_kv_heads": ("num_key_value_heads", None),
        "attention_dropout": ("attention_dropout", 0.0),
        "layernorm_epsilon": ("rms_norm_eps", 1e-6),
        "tie_embeddings": ("tie_word_embeddings", False),
        "rotary_base": ("rope_theta", 10000.0),
        "bias": ("attention_bias", False),
    },
    activation=("hidden_act", "silu"),
    mlp_size=("intermediate_size", 11008),
    body="model",
    head="lm_head.weight",
    names={
        "embed.word_embeddings": "embed_tokens",
        "blocks.": "layers.",
        "norm1": "input_layernorm",
        "norm2": "post_attention_layernorm",
        "attn.": "self_attn.",
        "dense": "o_proj",
        "gate": "gate_proj",
        "linear_1": "up_proj",
        "linear_2": "down_proj",
    },
)
QWEN3 = replace(LLAMA, architecture="Qwen3ForCausalLM", fixed={"model_type": "qwen3"})
FAMILIES = {family.fixed["model_type"]: family for family in (GPT2, NEOX, LLAMA, QWEN3)}


def is_llama(model_type: Any) -> bool:
    """Whether it is one of the families with a layer each for queries, keys and values."""
    return model_type in ("llama", "qwen3")


@functools.cache
def our_layer_names(model_type: str, depth: int) -> dict[str, str]:
    """Our names for the modules of a GPT-2 or GPT-NeoX, by transformers' names. Empty for other models."""
    if model_type not in FAMILIES or is_llama(model_type):
        return {}
    names = ["embed.word_embeddings", "embed.position_embeddings", "norm"]
    names += [f"blocks.{index}.{name}" for index in range(depth) for name in _IN_A_BLOCK]
    return {FAMILIES[model_type].names_of(f"{name}.")[0].removesuffix("."): name for name in names}
