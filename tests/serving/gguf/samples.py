"""Tiny models of each family, with weights large enough that a mix-up shows, and tokenizers of each kind."""

import functools
import json
import tempfile
from pathlib import Path

import tokenizers
import torch
from tokenizers import decoders, normalizers, pre_tokenizers

from llm_quant.checkpoints.export import export
from llm_quant.checkpoints.source import Pretrained
from llm_quant.data import load_tokenizer
from llm_quant.data.tokens.tokenizer import ByteTokenizer
from llm_quant.models.gpt.families import QKV
from llm_quant.models.gpt.spec import GPTSpec
from llm_quant.models.transformers.spec import TransformersSpec
from llm_quant.precision.recipes.choices import parse_quantization
from tests.train import TEXT

WINDOW = 64
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
AWKWARD = (
    "It's 1234567.89, I'LL say: they've  two   spaces\tand\r\nlines\n\n\n  end  \n 12 ½ ٣٤ x²\u00a0y "
    "café ÿÿÿ Ā 日本語 한국어 Привет 🙂👩\u200d👧 a\\nb $x+=1;// "
    "<|im_start|>user\n<tool> <|im_end|><|im_end \x01\x7f"
)
MIXED = {"embed": "q8_0", "head": "q8_0", "decoder": "iq4_nl", "*.mlp.*": "q4_0"}

_LLAMA_BLOCK = dict(norm="rms", gated_mlp=True, rotary_pct=1, activation="silu", num_kv_heads=2, bias=False)
_LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
# With a model_type it is a TransformersLM, and else a QuantGPT.
MODELS = {
    "gpt2": dict(),
    "neox": dict(rotary_pct=0.5, parallel_residual=True, tie_embeddings=False),
    "llama": _LLAMA_BLOCK,
    "qwen3": dict(_LLAMA_BLOCK, qk_norm=True, tie_embeddings=False),
    "their qwen2": dict(model_type="qwen2", num_key_value_heads=2, tie_word_embeddings=True),
}
VARIANTS = {
    "gpt2 untied, no bias": dict(tie_embeddings=False, bias=False, activation="gelu_tanh", mlp_ratio=2),
    "gpt2 mup": dict(mup_base_width=32, mup_attention_multiplier=2, mup_embedding_multiplier=2),
    "neox tied, in sequence": dict(rotary_pct=1, rotary_base=100, layernorm_epsilon=0.1),
    "llama with biases": dict(_LLAMA_BLOCK, bias=True, num_kv_heads=1, rotary_base=100),
    "their gpt2": dict(model_type="gpt2"),
    "their neox": dict(model_type="gpt_neox", rotary_pct=0.5, rotary_emb_base=100),
    "their neox, odd rotary size": dict(model_type="gpt_neox", rotary_pct=0.2),
    "their llama": dict(model_type="llama", head_dim=32, rope_scaling=dict(rope_type="linear", factor=4.0)),
    "their llama 3": dict(model_type="llama", rope_scaling=dict(rope_type="llama3", **_LLAMA3)),
    "their qwen3": dict(model_type="qwen3", head_dim=32, num_key_value_heads=1, rope_theta=100.0),
}


def spec_of(model_type=None, width=64, vocab_size=256, **settings):
    sizes = dict(vocab_size=vocab_size, max_position_embeddings=WINDOW, hidden_size=width)
    if model_type is None:
        return GPTSpec.from_arguments(**sizes, depth=2, num_heads=4, **settings)
    sizes.update(num_hidden_layers=2, num_attention_heads=4, bos_token_id=0, eos_token_id=0)
    if model_type != "gpt2":
        sizes.update(intermediate_size=2 * width)
    return TransformersSpec.from_arguments({"model_type": model_type, **sizes, **settings})


def model(name="llama", quantization=None, tokenizer=None, **settings):
    """Return trained weights, as a run would give them. Its likeliest tokens are printable."""
    tokenizer = tokenizer or ByteTokenizer()
    spec = spec_of(**{"vocab_size": tokenizer.vocab_size, **(MODELS | VARIANTS)[name], **settings})
    texts = [tokenizer.decode([index]) for index in range(spec.vocab_size)]
    is_plain = torch.tensor([text.isascii() and text.isprintable() and "<" not in text for text in texts])
    generator, weights = torch.Generator().manual_seed(0), {}
    for key, shape in spec.shapes().items():
        value = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            weights[key] = 0.2 * value + key.endswith("weight")
        else:
            weights[key] = value / spec.hidden_size**0.5
        if key in spec.skeleton().head_names():
            weights[key] *= torch.where(is_plain, 1, 0.2)[:, None]
    chosen = parse_quantization(quantization)
    return Pretrained(name, "run", spec, weights.__getitem__, None, WINDOW, chosen, own_tokenizer=tokenizer)


def with_key_bias(source, dimensions, value):
    """Set some dimensions of each head's key bias in the first block of a QuantGPT."""
    (name,) = [key for key in source.spec.shapes() if key.startswith("blocks.0.") and f"{QKV}.bias" in key]
    source.read(name).view(source.spec.kv_heads, -1, source.spec.head_size)[:, -2, dimensions] = value
    return source


def everywhere(recipe):
    return dict.fromkeys(("embed", "decoder", "head"), recipe)


def exported(source, folder, name="model.gguf", **options):
    export(source, folder / name, format="gguf", **options)
    return folder / name


def _words(digits):
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])


_GPT2_WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
_SPLITS = {
    "gpt2": _GPT2_WORDS,
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _GPT2_WORDS]),
    "llama 3": _words(r"\p{N}{1,3}"),
    "dbrx": _words(r"\p{N}{1,3}"),
    "qwen": _words(r"\p{N}"),
    "llama 2": pre_tokenizers.Metaspace(),
}
TOKENIZERS = ("bytes", *_SPLITS)


@functools.cache
def _rules(kind):
    """Merges are learnt across words and digits too, so that a wrong split gives other ids."""
    is_sentencepiece = kind == "llama 2"
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = (
        _SPLITS[kind] if is_sentencepiece else pre_tokenizers.ByteLevel(False, use_regex=False)
    )
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] if is_sentencepiece else []
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=pieces,
        initial_alphabet=[] if is_sentencepiece else pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=6,
        show_progress=False,
    )
    backend.train_from_iterator([*TEXT.read_text().splitlines(), *[AWKWARD[:72]] * 30], trainer)
    vocab, merges = (json.loads(backend.to_str())["model"][part] for part in ("vocab", "merges"))
    if is_sentencepiece:  # as transformers converts one: every way to spell a token is a merge
        cuts = [
            (token[:at], token[at:]) for token in sorted(vocab, key=vocab.get) for at in range(len(token))
        ]
        merges = [pair for pair in cuts if pair[0] in vocab and pair[1] in vocab]
    options = dict(ignore_merges=kind == "llama 3", byte_fallback=is_sentencepiece)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, list(map(tuple, merges)), **options))
    if is_sentencepiece:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    else:
        backend.pre_tokenizer, backend.decoder = _SPLITS[kind], decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    backend.add_tokens([tokenizers.AddedToken("<tool>", normalized=False)])
    return backend.to_str()


def tokenizer_of(kind, **changed_rules):
    """Return a tokenizer with a chat template. Those of Llama start a text with a BOS."""
    if kind == "bytes":
        return ByteTokenizer()
    settings = dict(bos_token="<s>", eos_token="<|im_end|>", chat_template=TEMPLATE)
    settings.update({"add_bos_token": True} if kind.startswith("llama") else {})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(json.loads(_rules(kind)) | changed_rules))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        return load_tokenizer(folder)
