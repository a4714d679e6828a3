"""Small models with recipes, and their exports as compressed-tensors and transformers see them."""

import dataclasses
import importlib
import json
import os

import pytest
import torch
import torch._dynamo
import transformers as hf
from safetensors.torch import load_file

from llm_quant.checkpoints.export import export
from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.data import load_tokenizer
from llm_quant.precision.recipes.choices import parse_quantization

SERVED = ("w4a16", "w8a8", "fp8_dynamic", "nvfp4a16")
SIZES = dict(
    vocab_size=256,
    max_position_embeddings=16,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
)
GROUPED = dict(num_key_value_heads=2)
FAMILIES = {
    "llama": dict(GROUPED, tie_word_embeddings=True),
    "qwen2": GROUPED,
    "qwen3": dict(GROUPED, head_dim=64),
    "gpt_neox": {},
    "gpt2": {},
}
IDS = torch.randint(1, 256, (4, 16), generator=torch.Generator().manual_seed(0))


def saved(folder, family="llama", dtype=torch.float32, **settings):
    """A model of transformers in which no two weights are alike, with the byte tokenizer."""
    ids = dict(bos_token_id=0, eos_token_id=0)
    config = hf.AutoConfig.for_model(family, **{**SIZES, **FAMILIES.get(family, {}), **ids, **settings})
    model = hf.AutoModelForCausalLM.from_config(config)
    for param in model.parameters():
        param.data.normal_(float(param.dim() == 1) / 2, 0.1)
    model.to(dtype).save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    return folder


def with_recipes(folder, quantization, model_type=None):
    source = open_pretrained(str(folder), model_type=model_type)
    return dataclasses.replace(source, quantization=parse_quantization(quantization))


def exported(source, folder, dtype=None):
    export(source, folder, format="compressed-tensors", dtype=dtype)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def import_package():
    """CI must have it."""
    is_required = os.environ.get("LLM_QUANT_REQUIRE_TOOLS")
    return (importlib.import_module if is_required else pytest.importorskip)("compressed_tensors")


@torch._dynamo.config.patch(disable=True)  # it would compile its unpacking of NVFP4
def decoded(folder):
    """Every tensor of a folder, with the quantized ones decoded by the compressed-tensors package."""
    package = import_package()
    tensors = load_file(folder / "model.safetensors")
    config = package.QuantizationConfig.model_validate(config_of(folder)["quantization_config"])
    schemes = {target: scheme for scheme in config.config_groups.values() for target in scheme.targets}
    for layer in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        assert layer not in config.ignore
        scheme = schemes.get(layer) or schemes["Linear"]
        names = [name for name in tensors if name.startswith(f"{layer}.weight")]
        parts = {name.removeprefix(f"{layer}."): tensors.pop(name) for name in names}
        compressor = package.BaseCompressor.load_from_registry(getattr(scheme.format, "value", scheme.format))
        if hasattr(compressor, "decompress_weight"):  # before version 0.15
            tensors[f"{layer}.weight"] = compressor.decompress_weight(parts, scheme.weights)
        else:
            tensors[f"{layer}.weight"] = compressor.decompress(parts, scheme)["weight"]
    return tensors


def assert_holds_trained_weights(folder, source):
    """The package decodes in the model's dtype, as a layer in training does."""
    export(source, plain := folder.with_name(f"{folder.name}-plain"))
    found, expected = decoded(folder), load_file(plain / "model.safetensors")
    for head, embedding in ("lm_head", "model.embed_tokens"), ("embed_out", "gpt_neox.embed_in"):
        if f"{head}.weight" in found:  # a quantized head is never tied
            expected.setdefault(f"{head}.weight", expected[f"{embedding}.weight"])
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].equal(value.to(found[name].dtype)), name


@torch.no_grad()
@torch._dynamo.config.patch(disable=True)
def logits_in_transformers(folder, ids=IDS):
    import_package()
    model = hf.AutoModelForCausalLM.from_pretrained(folder, torch_dtype="auto")
    return model(ids).logits.float()
