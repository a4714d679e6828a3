"""Today's block, against transformers' Llama and Qwen3."""

import itertools

import pytest
import torch
import transformers

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.errors import InputError
from llm_quant.models import QuantGPT

SIZES = dict(vocab_size=50, hidden_size=32, num_heads=4, depth=2, max_position_embeddings=16)
LLAMA = dict(norm="rms", gated_mlp=True, activation="silu", rotary_pct=1.0, bias=False)
IDS = torch.randint(50, (2, 16), generator=torch.Generator().manual_seed(0))


def scrambled(model):
    """So that no gain is 1 and no bias 0."""
    with torch.no_grad():
        for param in model.parameters():
            param.add_(torch.randn_like(param) * 0.2)
    return model.eval()


def theirs(kind, **options):
    sizes = dict(
        vocab_size=50, hidden_size=32, intermediate_size=53, num_hidden_layers=2, num_attention_heads=4
    )
    config = transformers.AutoConfig.for_model(
        kind, **{**sizes, "head_dim": 8, "num_key_value_heads": 2, **options}
    )
    return scrambled(transformers.AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", dict(num_key_value_heads=4, tie_word_embeddings=True, rope_theta=500.0)),
        ("llama", dict(num_key_value_heads=1, attention_bias=True, mlp_bias=True)),
        ("qwen3", {}),
    ],
)
def test_their_weights_give_their_logits(tmp_path, kind, options):
    (reference := theirs(kind, **options)).save_pretrained(tmp_path)
    source = open_pretrained(str(tmp_path), model_type="QuantGPT")
    model = source.spec.skeleton().eval()
    model.fill(source.weight, "cpu")
    assert isinstance(model, QuantGPT) and source.spec.params == reference.num_parameters()
    torch.testing.assert_close(model(IDS), reference(IDS).logits, atol=1e-5, rtol=1e-4)
    assert open_pretrained(str(tmp_path)).spec.family != "QuantGPT"  # unless a config asks, it stays theirs


@pytest.mark.parametrize("options", [dict(head_dim=16), dict(mlp_bias=True)])
def test_what_our_block_cannot_be_is_refused(tmp_path, options):
    theirs("llama", **options).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"its {next(iter(options))} is .*TransformersLM"):
        open_pretrained(str(tmp_path), model_type="QuantGPT")


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(bias=True),
        dict(num_kv_heads=2, mup_base_width=16),
        dict(qk_norm=True, num_kv_heads=1, mup_base_width=16),
    ],
)
def test_ours_exports_with_its_logits(options):
    model = scrambled(QuantGPT(**SIZES, **{**LLAMA, "tie_embeddings": False, **options}))
    config, tensors = model.to_transformers({name: each.detach() for name, each in model.named_parameters()})
    exported = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    ).eval()
    exported.load_state_dict(tensors)
    assert type(exported).__name__ == config["architectures"][0]
    torch.testing.assert_close(exported(IDS).logits, model(IDS), atol=1e-5, rtol=1e-4)


def test_a_block_without_a_counterpart_says_what_is_missing():
    with pytest.raises(
        InputError, match=r"LlamaForCausalLM, has model\.gated_mlp = True and model\.rotary_pct = 1"
    ):
        QuantGPT(**SIZES, norm="rms").to_transformers({})


def test_every_combination_counts_its_parameters():
    for norm, gated, heads, qk_norm, bias in itertools.product(
        ("layer", "rms"), (False, True), (1, 4), (False, True), (False, True)
    ):
        model = QuantGPT(**SIZES, norm=norm, gated_mlp=gated, num_kv_heads=heads, qk_norm=qk_norm, bias=bias)
        assert model.spec.params == sum(param.numel() for param in model.parameters())
        model(IDS, IDS).backward()
        assert all(param.grad is not None for param in model.parameters())


@pytest.mark.parametrize("options", [dict(num_kv_heads=3), dict(num_kv_heads=0), dict(norm="batch")])
def test_a_bad_option_is_refused(options):
    with pytest.raises(InputError, match=f"model.{next(iter(options))}"):
        QuantGPT(**SIZES, **options)
