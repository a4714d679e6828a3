"""μP's rules one by one. tests/experiments/test_coord_check.py shows that together they work."""

import pytest
import torch

from llm_quant.models.gpt.mup import parameter_groups
from llm_quant.precision import Adam
from tests.models.tools import NEOX, in_transformers, randomized, tiny_gpt, tokens

MULTIPLIERS = dict(mup_embedding_multiplier=3.0, mup_attention_multiplier=2.0, mup_output_multiplier=5.0)


def test_at_the_base_width_with_heads_of_64_it_is_the_standard_model():
    standard, mup = (tiny_gpt(hidden_size=128, mup_base_width=base) for base in (None, 128))
    assert mup(tokens()).equal(standard(tokens()))


def test_only_the_blocks_matrices_start_smaller():
    standard, mup = (tiny_gpt(**NEOX, mup_base_width=base, init_std=0.08) for base in (None, 4))
    assert standard.head.weight.std().item() == pytest.approx(0.08, rel=0.1)
    for (name, param), before in zip(mup.named_parameters(), standard.parameters(), strict=True):
        factor = 0.5 if name.startswith("blocks.") and param.dim() == 2 else 1
        torch.testing.assert_close(param, before * factor)


def test_only_the_blocks_matrices_learn_more_slowly_and_all_decay_alike():
    model = tiny_gpt(**NEOX, mup_base_width=4)
    optimizer = Adam(parameter_groups(model, lr=0.1, weight_decay=0.5))
    before = [param.detach().clone() for param in model.parameters()]
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    for (name, param), start in zip(model.named_parameters(), before, strict=True):
        rate = 0.025 if name.startswith("blocks.") and param.dim() == 2 else 0.1
        torch.testing.assert_close(param, start * 0.95 - rate)
    assert [group["eps"] for group in optimizer.param_groups] == [1e-8 / 4] * 2


def test_a_coupled_decay_shrinks_with_the_gradients():
    def added(base):
        model = tiny_gpt(**NEOX, mup_base_width=base)
        groups = parameter_groups(model, lr=0.1, weight_decay=0.5, decoupled=False)
        return [group["weight_decay"] * group["params"][0].std().item() for group in groups]

    assert added(4) == pytest.approx([each / 4 for each in added(16)])


@pytest.mark.parametrize("heads", [1, 2, 4])
def test_attention_is_scaled_by_the_head_size_however_the_model_grows(heads):
    attention = tiny_gpt(num_heads=heads, mup_base_width=4, mup_attention_multiplier=3).blocks[0].attn
    x = torch.randn(2, 5, 16) * 30
    q, k, v = attention.query_key_value(x).view(2, 5, heads, 3, -1).transpose(1, 2).unbind(3)
    mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=3 / (16 / heads))
    torch.testing.assert_close(attention(x), attention.dense(mixed.transpose(1, 2).flatten(2)))


def test_logits_are_divided_by_the_width_and_the_loss_is_theirs():
    model, ids = randomized(tiny_gpt(mup_base_width=4, mup_output_multiplier=3)), tokens()
    logits = model.head(model.norm(model.run_blocks(model.embed(ids), model.blocks))) * 3 / 4
    torch.testing.assert_close(model(ids), logits)
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    torch.testing.assert_close(model(ids, ids), loss)


@pytest.mark.parametrize("arguments", [{}, NEOX, dict(rotary_pct=0.5)], ids=str)
def test_transformers_gives_the_same_logits_from_folded_weights(arguments):
    model = randomized(tiny_gpt(**arguments, **MULTIPLIERS, mup_base_width=6))
    expected = model(tokens())
    torch.testing.assert_close(in_transformers(model)(tokens()).logits, expected, atol=2e-5, rtol=0)
    assert model(tokens()).equal(expected)
