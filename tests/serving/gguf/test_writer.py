"""Decoded by the gguf package, an export is the trained weights. What llama.cpp cannot serve is refused."""

import dataclasses
import logging

import gguf
import pytest
import torch

from llm_quant.checkpoints.export import served_of
from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.checkpoints.rounding import final_weights
from llm_quant.data.tokens.tokenizer import ByteTokenizer
from llm_quant.errors import InputError
from llm_quant.inference.load import load_model
from llm_quant.models.gpt import convert
from llm_quant.models.gpt.families import HEAD
from llm_quant.serving.gguf import file_size
from tests.serving.gguf.samples import (
    MIXED,
    TEMPLATE,
    everywhere,
    exported,
    model,
    tokenizer_of,
    with_key_bias,
)

FAMILIES = ["gpt2", "neox tied, in sequence", "llama", "qwen3"]


def in_transformers(source):
    weights = final_weights(source)
    if not source.spec.family.startswith("Quant"):
        return weights
    if source.spec.rotary_pct and not source.spec.is_like_llama:  # llama.cpp's GPT-NeoX needs a head
        weights.setdefault(HEAD, weights["embed.word_embeddings.weight"])
    return convert.to_transformers(source.spec, weights)[1]


def decoded_and_trained(source, path):
    """Pair the tensors by the package's own names, in the layouts of llama.cpp's converter."""
    reader = gguf.GGUFReader(path)
    family = reader.fields["general.architecture"].contents()
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, 2)
    stored = {each.name: each for each in reader.tensors}
    for theirs, value in in_transformers(source).items():
        name = names.get_name(theirs, try_suffixes=(".weight", ".bias"))
        if family == "gpt2" and name.startswith("blk.") and value.dim() == 2:
            value = value.T
        if family == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            half = source.spec.head_size // 2
            value = value.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
        if family == "gptneox" and "attn_qkv" in name:
            value = torch.cat([part.flatten(0, 1) for part in value.unflatten(0, (4, 3, -1)).unbind(1)])
        tensor = stored.pop(name)
        yield tensor, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)), value.float()
    assert not stored


def assert_exact(source, path):
    """Return the types of the matrices."""
    types = set()
    for tensor, decoded, trained in decoded_and_trained(source, path):
        assert decoded.equal(trained), tensor.name
        types.update([tensor.tensor_type.name] if trained.dim() == 2 else [])
        assert trained.dim() == 2 or tensor.tensor_type.name == "F32"
    return types


@pytest.mark.parametrize("name", [*FAMILIES, pytest.param("their qwen2", marks=pytest.mark.slow)])
def test_each_family_decodes_to_its_trained_weights(name, tmp_path):
    source = model(name, MIXED)
    assert assert_exact(source, exported(source, tmp_path)) == {"Q8_0", "IQ4_NL", "Q4_0"}


@pytest.mark.parametrize("recipe", ["q5_0", "tq2_0"])
def test_each_other_type_decodes_to_its_trained_weights(recipe, tmp_path):
    source = model("llama", everywhere(recipe), width=256, mlp_ratio=2)
    assert assert_exact(source, exported(source, tmp_path)) == {recipe.upper()}


def test_a_head_that_is_rounded_unlike_its_embedding_is_written_apart(tmp_path):
    source = model("llama", dict(embed="q4_0", head="q8_0"))
    assert assert_exact(source, exported(source, tmp_path)) == {"Q4_0", "Q8_0", "F32"}


@pytest.mark.parametrize(
    ("recipe", "width", "kind"),
    [("int4_qat", 64, "Q4_0"), ("int8_qat", 64, "Q8_0"), ("ternary", 256, "TQ2_0"), ("ternary", 64, "Q4_0")],
)
def test_other_recipes_keep_their_codes_and_say_that_scales_were_rounded(
    recipe, width, kind, tmp_path, caplog
):
    source = model("llama", everywhere(recipe), width=width, mlp_ratio=1)
    for tensor, decoded, trained in decoded_and_trained(source, exported(source, tmp_path)):
        assert tensor.tensor_type.name == (kind if trained.dim() == 2 else "F32")
        torch.testing.assert_close(decoded, trained, rtol=2**-11, atol=0)
    assert "were rounded to fp16" in caplog.text


def test_no_recipe_means_the_dtype_that_loses_nothing_or_the_chosen_one(tmp_path):
    source = model("llama")
    assert assert_exact(source, exported(source, tmp_path)) == {"F32"}
    narrow = dataclasses.replace(source, kind="transformers", read=lambda name: source.read(name).bfloat16())
    assert assert_exact(narrow, exported(narrow, tmp_path, "narrow.gguf")) == {"BF16"}
    chosen = exported(source, tmp_path, "chosen.gguf", dtype=torch.float16)
    for _, decoded, trained in decoded_and_trained(source, chosen):
        assert decoded.equal(trained.half().float() if trained.dim() == 2 else trained)


def test_the_size_is_known_without_reading_a_weight(tmp_path):
    source = model("neox tied, in sequence", {"*.mlp.*": "q4_0", "*.attn.*": "q8_0"})
    served = served_of(source, torch.float16)
    unread = {name: entry._replace(read=pytest.fail) for name, entry in served.tensors.items()}
    forecast = file_size(dataclasses.replace(served, tensors=unread))
    assert exported(source, tmp_path, dtype=torch.float16).stat().st_size == forecast


def test_the_chat_template_and_generation_settings_go_with_it(tmp_path):
    tokenizer = tokenizer_of("llama 3")
    (start,), (turn,) = tokenizer.start_ids, tokenizer.encode("<|im_start|>")
    tokenizer = tokenizer.with_generation({"eos_token_id": [tokenizer.eos_id, turn], "temperature": 0.5})
    fields = gguf.GGUFReader(exported(model(tokenizer=tokenizer), tmp_path)).fields
    expected = {
        "tokenizer.chat_template": TEMPLATE,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.bos_token_id": start,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_id,
        "tokenizer.ggml.eot_token_id": turn,
        "general.sampling.temp": 0.5,
    }
    assert {key: fields[key].contents() for key in expected} == expected


def test_named_templates_and_a_count_that_is_a_float_go_with_it(tmp_path):
    tokenizer = tokenizer_of("gpt2").with_generation({"top_k": 50.0})
    tokenizer.settings["chat_template"] = {"default": TEMPLATE, "rag": 'é "\\\r\n'}
    fields = gguf.GGUFReader(exported(model(tokenizer=tokenizer), tmp_path)).fields
    keys = ("general.sampling.top_k", "tokenizer.chat_template", "tokenizer.chat_template.rag")
    assert [fields[key].contents() for key in keys] == [50, *tokenizer.settings["chat_template"].values()]


def test_what_llama_cpp_does_slightly_differently_is_said(tmp_path, caplog):
    source = model("gpt2", "bitnet", tokenizer_of("gpt2", normalizer={"type": "NFC"}))
    with caplog.at_level(logging.WARNING):
        exported(source, tmp_path)
    assert all(each in caplog.text for each in ("tanh approximation", "NFC", "rounds activations"))


def test_only_the_part_of_a_large_key_bias_that_softmax_ignores_is_left_out(tmp_path, caplog):
    source = with_key_bias(model("neox", MIXED), slice(8, None), 1000)
    path = exported(source, tmp_path)
    assert "In 1 block, the keys' bias" in caplog.text and "-ctk" not in caplog.text
    ids = torch.arange(32)[None]
    found = load_model(open_pretrained(str(path)))(ids)
    torch.testing.assert_close(found, load_model(source)(ids), atol=1e-3, rtol=0)
    assert_exact(with_key_bias(source, slice(8, None), 0), path)


@pytest.mark.parametrize("name", ["neox tied, in sequence", "llama with biases"])
def test_a_large_key_bias_that_is_rotated_stays_with_a_warning(name, tmp_path, caplog):
    source = with_key_bias(model(name), slice(None), 1000)
    assert_exact(source, exported(source, tmp_path))
    assert "-ctk f32" in caplog.text and "written as 0" not in caplog.text


def assert_refused(source, folder, message):
    with pytest.raises(InputError, match=message):
        exported(source, folder)
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gpt2", dict(activation="relu"), "activation_function is 'relu'"),
        ("llama", dict(activation="gelu"), "hidden_act is 'gelu'"),
        ("gpt2", dict(apply_post_layernorm=True), "apply_post_layernorm"),
        ("gpt2", dict(width=48, quantization="q4_0"), "48 weights.* multiple of 32"),
        ("gpt2", dict(quantization="tq2_0"), "64 weights.* multiple of 256"),
        ("llama", dict(quantization="fp8_dynamic"), "no type of GGUF holds fp8_dynamic.* Use one of"),
        ("llama", dict(quantization=dict(type="q4_0", group_size=16)), "no type of GGUF holds"),
    ],
)
def test_a_model_that_it_cannot_hold_is_refused(name, settings, message, tmp_path):
    assert_refused(model(name, **settings), tmp_path, message)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("their qwen2", dict(model_type="mistral"), "model_type is 'mistral'"),
        ("their llama", dict(rope_scaling=dict(rope_type="dynamic", factor=2.0)), "rope_type is 'dynamic'"),
        ("their qwen3", dict(rope_scaling=dict(rope_type="yarn", factor=2.0)), "rope_type is 'yarn'"),
        ("their qwen2", dict(use_sliding_window=True, max_window_layers=1), "use_sliding_window"),
        ("their qwen3", dict(attention_bias=True), "attention_bias is True"),
        ("their gpt2", dict(scale_attn_by_inverse_layer_idx=True), "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_model_of_transformers_that_it_would_compute_differently_is_refused(
    name, settings, message, tmp_path
):
    assert_refused(model(name, **settings), tmp_path, message)


@pytest.mark.parametrize(
    ("kind", "rules", "message"),
    [
        ("gpt2", dict(normalizer={"type": "Lowercase"}), "Lowercase"),
        ("gpt2", dict(pre_tokenizer={"type": "Whitespace"}), "Whitespace"),
        ("gpt2", dict(model={"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}), "WordLevel model"),
        ("gpt2", dict(model={"type": "BPE", "vocab": {"a": 0}, "merges": [], "unk_token": "a"}), "unknown"),
        ("llama 2", dict(model={"type": "BPE", "vocab": {"a": 0}, "merges": []}), "no token for some bytes"),
    ],
)
def test_a_tokenizer_that_it_would_not_follow_is_refused(kind, rules, message, tmp_path):
    assert_refused(model(tokenizer=tokenizer_of(kind, **rules)), tmp_path, message)


@pytest.mark.parametrize("template", ["a\ud83d", [dict(name="default", template="a\ud83d")]], ids=ascii)
def test_a_chat_template_that_is_not_unicode_is_refused(template, tmp_path):
    tokenizer = ByteTokenizer({"chat_template": template})
    assert_refused(model(tokenizer=tokenizer), tmp_path, r"lone surrogate '\\ud83d'")
