import copy
import pickle

import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from llm_quant.errors import InputError
from llm_quant.models import QuantGPT
from llm_quant.precision import RECIPES, Quantizer, Recipe, apply_quantization, describe_precision
from llm_quant.precision.inspection.describe import Part, matmul_shares
from tests.precision.tools import assert_equal, gradients, relative_error, set_native

LAYERS = ("attn.query_key_value", "attn.dense", "mlp.linear_1", "mlp.linear_2")
EMBEDDINGS = ("embed.word_embeddings", "embed.position_embeddings")


def gpt(quantization=None, depth=2, **arguments):
    sizes = dict(vocab_size=32, max_position_embeddings=4, hidden_size=8, num_heads=2)
    model = QuantGPT(**sizes, depth=depth, **arguments)
    apply_quantization(model, quantization)
    return model


def applied(model):
    return {name: each.recipe.name for name, each in model.named_modules() if getattr(each, "recipe", None)}


def in_blocks(name, blocks, layers=LAYERS):
    return {f"blocks.{block}.{layer}": name for block in blocks for layer in layers}


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (None, {}),
        ("int8", in_blocks("int8", [0, 1])),
        (Recipe("mine", Quantizer("e2m3")), in_blocks("mine", [0, 1])),
        (dict(head="fp8", embed="int4_qat"), {"head": "fp8", **dict.fromkeys(EMBEDDINGS, "int4_qat")}),
        (dict(head=dict(type="int8", grad_weight=False)), {"head": "int8(grad_weight=False)"}),
        ({"*.mlp": "int8"}, in_blocks("int8", [0, 1], LAYERS[2:])),
        ({"blocks.0": None, "decoder": "int8"}, in_blocks("int8", [1])),
        ({"decoder": "int8", "blocks.1.*": "fp32"}, in_blocks("int8", [0])),
        (
            {"blocks.0": "fp8", "*.linear_?": "int8"},
            in_blocks("fp8", [0], LAYERS[:2]) | in_blocks("int8", [0, 1], LAYERS[2:]),
        ),
    ],
)
def test_components_apply_first_and_then_patterns_in_order(quantization, expected):
    assert applied(gpt(quantization)) == expected


def test_block_1_is_not_block_10():
    assert applied(gpt({"blocks.1": "int8"}, depth=11)) == in_blocks("int8", [1])


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"head": "int8", "blocks.7": "int8"}, r"'blocks\.7'\] matches no linear"),
        (dict(decodr="int8"), "Did you mean decoder"),
        (dict(layernorm="int8"), r"'layernorm'\] matches no linear"),
        (dict(head="int88"), r"'head'\]: There is no recipe 'int88'. Did you mean int8"),
        (dict(head=8), "no recipe 8"),
        (dict(head=dict(type="int8", group=4)), "no option 'group'"),
        (dict(head=dict(name="int8")), r'dict\(type="int8"'),
        (dict(head=dict(group_size=4)), r'dict\(type="int8"'),
        (["int8"], "expected a dict"),
        ({0: "int8"}, "expected a dict"),
        ({"decoder": "int8", "blocks": "fp8"}, r"'decoder'\] has no effect"),
        ({"decoder": "int8", "blocks.0": "bf16"}, r"asks for bf16, but blocks\.0\.attn\S+ is fp32"),
        (dict(embed=Recipe("mine", activations=Quantizer("int8"))), "has only weights"),
    ],
)
def test_a_bad_setting_is_refused_and_changes_nothing(quantization, message):
    model = gpt()
    with pytest.raises(InputError, match=message):
        apply_quantization(model, quantization)
    assert applied(model) == {}


@pytest.mark.parametrize("kind", [nn.Linear, Conv1D])
def test_a_foreign_layer_computes_with_its_rounded_weight(kind):
    layer = nn.Linear(40, 6) if kind is nn.Linear else Conv1D(6, 40)
    nn.init.normal_(layer.bias)
    as_rows = (lambda weight: weight) if kind is nn.Linear else torch.t
    reference, x = copy.deepcopy(layer), torch.randn(2, 3, 40)
    with torch.no_grad():
        rows = as_rows(reference.weight)
        rows.copy_(RECIPES["int4_qat"].weights.quantize(rows).dequantize())
    apply_quantization(layer, "int4_qat")
    for each in layer, reference:
        each(x).square().sum().backward()
    torch.testing.assert_close(layer(x), reference(x))
    torch.testing.assert_close(gradients(layer), gradients(reference))


def test_transformers_gpt2_keeps_its_parameters_and_keys():
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)).eval()
    reference, params, ids = copy.deepcopy(model), list(model.parameters()), torch.randint(32, (2, 8))
    apply_quantization(model, dict(embed="int8_qat", decoder="int8", head="fp8"))
    convs = (f"transformer.h.0.{name}" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"))
    tables = dict.fromkeys(("transformer.wte", "transformer.wpe"), "int8_qat")
    assert applied(model) == {**tables, **dict.fromkeys(convs, "int8"), "lm_head": "fp8"}
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert_equal(model.state_dict(), reference.state_dict())
    for each in model, reference:
        each(ids, labels=ids).loss.backward()
    for param, exact in zip(params, reference.parameters(), strict=True):
        assert 1e-4 < relative_error(param.grad, exact.grad) < 0.15


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_recipe_and_uses_its_own_weights(clone):
    model, x = nn.Sequential(nn.Linear(8, 8, bias=False)), torch.randn(4, 8)
    apply_quantization(model, "ternary")
    twin = clone(model)
    twin[0].weight.data *= 2
    assert_equal(twin(x), 2 * model(x))


def test_none_takes_a_recipe_off_again():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    plain = model(x)
    apply_quantization(model, "ternary")
    assert relative_error(model(x), plain) > 0.1
    apply_quantization(model, dict(decoder=None))
    assert_equal(model(x), plain)


def test_under_autocast_a_foreign_layer_acts_as_one_stored_in_that_dtype():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    apply_quantization(model, "fp8")
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    assert_equal(y, model.bfloat16()(x.bfloat16()))


def test_a_layer_whose_forward_we_would_bypass_is_not_claimed():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Doubled(8, 8), nn.MultiheadAttention(8, 2), nn.Linear(8, 8))
    apply_quantization(model, "int8")
    assert applied(model) == {"2": "int8"}


EMBED, BLOCK, NORMS = (32 + 4) * 8, 12 * 8 * 8 + 9 * 8, 5 * 2 * 8


def test_the_description_says_what_each_part_really_runs_in(monkeypatch):
    set_native(monkeypatch, torch.bfloat16, torch.int8)
    quantization = {"blocks.0": "int8", "blocks.1": dict(type="int8", forward=False), "embed": "int8_qat"}
    model = gpt(quantization, dtype="bf16", layernorm_dtype="fp32", head_dtype="fp16")
    assert describe_precision(model, "cpu") == [
        Part("embed", "bf16", "bf16", "int8_qat", False, EMBED, 2),
        Part("decoder", "bf16", "int8", "int8", True, BLOCK, 4, "blocks.0"),
        Part("decoder", "bf16", "bf16 + int8", "int8(forward=False)", True, BLOCK, 4, "blocks.1"),
        Part("layernorm", "fp32", "fp32", None, True, NORMS, 5),
        Part("head", "bf16", "fp32, rounded to fp16", None, False, 0, 1),
    ]


@pytest.mark.parametrize(
    ("quantization", "names"),
    [
        ({"decoder": "int8", "blocks.[45]": None}, ["blocks.0-3", "blocks.4-5"]),
        ({"blocks.*.mlp": "int8"}, ["blocks.0-5.attn", "blocks.0-5.mlp"]),
        (
            {"blocks.[023].attn.dense": "int8"},
            [
                "blocks.{0,2-3}.attn.query_key_value, blocks.{0,2-3}.mlp, blocks.{1,4-5}",
                "blocks.{0,2-3}.attn.dense",
            ],
        ),
    ],
)
def test_the_description_names_the_layers_that_each_recipe_reached(quantization, names):
    model = QuantGPT(vocab_size=32, hidden_size=8, num_heads=2, depth=6)
    apply_quantization(model, quantization)
    assert [part.names for part in describe_precision(model, "cpu") if part.component == "decoder"] == names


def test_without_instructions_everything_is_described_as_emulated(monkeypatch):
    set_native(monkeypatch)
    parts = describe_precision(gpt("int8", dtype="bf16"), "cpu")
    assert {(part.computed, part.native) for part in parts} == {("fp32, rounded to bf16", False)}
    assert sum(part.params for part in parts) == EMBED + 2 * BLOCK + NORMS


def test_flops_are_shared_out_by_the_precision_they_run_in(monkeypatch):
    model = gpt(dict(decoder=dict(type="int8", grad_weight=False), head="fp8_blockwise"), dtype="bf16")
    decoder, head, attention = 2 * (2 * 12 * 8 * 8), 2 * 32 * 8, 1000  # of one product, but for attention
    total = 3 * (decoder + head) + attention
    set_native(monkeypatch, torch.bfloat16, torch.int8)
    assert matmul_shares(model, "cpu", attention) == pytest.approx(
        {"int8": 2 * decoder / total, "bf16": (decoder + attention) / total, "fp32": 3 * head / total}
    )
    set_native(monkeypatch)
    assert matmul_shares(model, "cpu", attention) == {"fp32": 1}


@torch.no_grad()
def test_torchs_own_transformer_keeps_its_recipe_in_inference():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), torch.randn(2, 4, 16)
    apply_quantization(layer, "ternary")
    torch.testing.assert_close(layer.train()(x), layer.eval()(x))
