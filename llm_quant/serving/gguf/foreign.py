"""Rebuild transformers' config and tokenizer from llama.cpp's keys, for a file that another tool wrote."""

import json
from typing import Any

import gguf
import tokenizers
from gguf import TokenType
from tokenizers import decoders, normalizers, pre_tokenizers

from llm_quant.errors import InputError
from llm_quant.models.rope_settings import Settings
from llm_quant.serving.gguf import blocks
from llm_quant.serving.gguf.architectures import (
    EMBEDDING,
    FAMILIES,
    FAMILY_NAMES,
    GPT2_KEYS,
    ROPE_FACTORS,
    Architecture,
)
from llm_quant.serving.gguf.container import Container
from llm_quant.serving.gguf.vocabulary import BYTE_LEVEL, token_ids

_KEYS = gguf.Keys.Tokenizer
_INSTEAD = "Use the model's own folder or hub name."
_ALSO_CALLED = {
    **dict.fromkeys(("mpt", "olmo", "phi-2"), "gpt-2"),
    **dict.fromkeys(("llama3", "llama-v3"), "llama-bpe"),
    **dict.fromkeys(("starcoder", "refact"), "smollm"),
    **dict.fromkeys(("deepseek-r1-qwen", "stablelm2"), "qwen2"),
    "smaug-bpe": "dbrx",
}
# Those of every Llama 3, which differ only in their factor.
_LLAMA3 = dict(low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192)


def describe(container: Container) -> Settings:
    """Return what our own files hold under `OWN_KEY`."""
    return {"config": _config(container), "window": 0, "tokenizer": _tokenizer(container.metadata)}


def _config(container: Container) -> Settings:
    metadata, tensors = container
    name = metadata[gguf.Keys.General.ARCHITECTURE]
    kind = next((kind for kind, family in FAMILIES.items() if family.name == name), None)
    if kind is None:
        raise InputError(f"its architecture is {name!r}, and not {FAMILY_NAMES}. {_INSTEAD}")
    keys = {key.removeprefix(f"{name}."): value for key, value in metadata.items()}
    width, heads = keys["embedding_length"], keys["attention.head_count"]
    config = {
        "model_type": kind,
        "vocab_size": tensors[EMBEDDING].shape[0],
        "hidden_size": width,
        "num_hidden_layers": keys["block_count"],
        "num_attention_heads": heads,
        "intermediate_size": keys["feed_forward_length"],
        "max_position_embeddings": keys["context_length"],
        "tie_word_embeddings": False,
    }
    if kind == "gpt2":
        theirs = {usual: key for key, usual in GPT2_KEYS.items()}
        config = {theirs.get(key, key): value for key, value in config.items()}
        return {**config, "layer_norm_epsilon": keys["attention.layer_norm_epsilon"]}
    head_size, base = keys.get("attention.key_length", width // heads), keys.get("rope.freq_base", 10000.0)
    rotated = keys.get("rope.dimension_count", head_size)
    if kind == "gpt_neox":
        config.update(hidden_act="gelu_new", layer_norm_eps=keys["attention.layer_norm_epsilon"])
        config.update(rotary_pct=rotated / head_size, rotary_emb_base=base)
        config.update(use_parallel_residual=keys["use_parallel_residual"])
    else:
        config.update(rms_norm_eps=keys["attention.layer_norm_rms_epsilon"], rope_theta=base)
        config.update(head_dim=head_size, num_key_value_heads=keys.get("attention.head_count_kv", heads))
    if kind == "llama":
        config.update(attention_bias="blk.0.attn_q.bias" in tensors, mlp_bias="blk.0.ffn_up.bias" in tensors)
    scaling, factor = keys.get("rope.scaling.type", "linear"), keys.get("rope.scaling.factor") or 1
    if scaling not in ("none", "linear"):
        raise InputError(f"its rope scaling is {scaling!r}, which cannot be read. {_INSTEAD}")
    if scaling == "linear" and factor != 1:
        config["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    if ROPE_FACTORS in tensors:
        stored: Any = blocks.unpack(tensors[ROPE_FACTORS])
        is_alone = "rope_scaling" not in config and kind == "llama"
        config["rope_scaling"] = {"rope_type": "llama3", "factor": float(stored.max()), **_LLAMA3}
        if not is_alone or not stored.allclose(Architecture(config).rope_factors(), rtol=1e-4):
            raise InputError(f"its {ROPE_FACTORS} are not those of Llama 3's scaling. {_INSTEAD}")
    return config


def _tokenizer(metadata: dict[str, Any]) -> Settings:
    model, pre = metadata[_KEYS.MODEL], metadata.get(_KEYS.PRE, "default")
    pre = _ALSO_CALLED.get(pre, pre)
    if model == "llama":
        backend = _sentencepiece(metadata)
    elif model == "gpt2" and pre in BYTE_LEVEL.values():
        backend = _byte_level(metadata, *next(key for key, name in BYTE_LEVEL.items() if name == pre))
    else:
        raise InputError(f"its tokenizer ({model}, {pre}) is not one that can be read. {_INSTEAD}")
    tokens, kinds = metadata[_KEYS.LIST], metadata[_KEYS.TOKEN_TYPE]
    for token, kind in zip(tokens, kinds, strict=True):
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            is_special = kind != TokenType.USER_DEFINED
            backend.add_tokens([tokenizers.AddedToken(token, special=is_special, normalized=False)])
    roles = {"bos": _KEYS.BOS_ID, "eos": _KEYS.EOS_ID, "unk": _KEYS.UNK_ID, "pad": _KEYS.PAD_ID}
    settings = {f"{role}_token": tokens[metadata[key]] for role, key in roles.items() if key in metadata}
    settings["add_bos_token"] = metadata.get(_KEYS.ADD_BOS, model == "llama" or pre == "llama-bpe")
    if _KEYS.CHAT_TEMPLATE in metadata:
        settings["chat_template"] = metadata[_KEYS.CHAT_TEMPLATE]
    stops = [metadata[key] for key in (_KEYS.EOS_ID, _KEYS.EOT_ID, _KEYS.EOM_ID) if key in metadata]
    generation = {"eos_token_id": stops}
    return {"rules": json.loads(backend.to_str()), "settings": settings, "generation": generation}


def _bpe(vocab: dict[str, int], merges: list[Any], **options: bool) -> tokenizers.Tokenizer:
    usable = [(left, right) for left, right in merges if {left, right, left + right} <= vocab.keys()]
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocab, usable, **options))


def _byte_level(
    metadata: dict[str, Any], steps: tuple[str, ...], ignore_merges: bool
) -> tokenizers.Tokenizer:
    named = {
        "gpt2 words, bytes": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        "digits": pre_tokenizers.Digits(individual_digits=True),
    }
    merges = [merge.split(" ") for merge in metadata[_KEYS.MERGES]]
    backend = _bpe(token_ids(metadata), merges, ignore_merges=ignore_merges)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [named.get(step) or pre_tokenizers.Split(tokenizers.Regex(step), "isolated") for step in steps]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(metadata: dict[str, Any]) -> tokenizers.Tokenizer:
    """Merge any two tokens that spell a third, in the order of its score."""
    vocab, scores = token_ids(metadata), metadata[_KEYS.SCORES]
    best_first = sorted(vocab, key=lambda token: -scores[vocab[token]])
    merges = [(token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token))]
    backend = _bpe(vocab, merges, byte_fallback=True)
    spaces = int(metadata.get(_KEYS.ADD_PREFIX, True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * spaces + [normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", spaces)]
    )
    return backend
