"""GPT-NeoX's options, against transformers' model."""

import pytest
import torch
import transformers

from llm_quant.errors import InputError
from llm_quant.models import QuantGPT
from llm_quant.models.gpt import convert
from tests.models.tools import NEOX, all_gradients, in_transformers, name_in, randomized, tiny_gpt, tokens


def theirs(**settings):
    sizes = dict(vocab_size=50, hidden_size=48, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.GPTNeoXConfig(**sizes, intermediate_size=100, **settings)
    return randomized(transformers.GPTNeoXForCausalLM(config)).eval()


def ours_from(reference):
    spec = convert.spec_from_transformers(reference.config.to_dict())
    stored = {**reference.state_dict(), "embed_out.weight": reference.get_output_embeddings().weight.data}
    model, read = QuantGPT(**vars(spec)).eval(), stored.__getitem__
    for name, param in model.named_parameters():
        param.data = convert.weight_from_transformers(name, read, spec)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(rotary_pct=1.0, rotary_emb_base=50),
        dict(rotary_pct=0.3),  # 7 of 24 dimensions
        dict(use_parallel_residual=False, hidden_act="gelu_fast"),
        dict(tie_word_embeddings=True),
    ],
    ids=str,
)
def test_given_transformers_weights_we_give_its_logits_and_gradients(settings):
    reference, ids = theirs(**settings), tokens()
    model, expected = ours_from(reference), reference(ids, labels=ids)
    assert model.spec.params == reference.num_parameters()
    torch.testing.assert_close(model(ids), expected.logits, atol=2e-5, rtol=0)
    expected.loss.backward()
    model(ids, ids).backward()
    for name, param in model.named_parameters():
        other = reference.get_parameter(name_in(reference, name, model.spec))
        torch.testing.assert_close(param.grad, other.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "arguments", [NEOX, dict(rotary_pct=1.0, rotary_base=100), dict(tie_embeddings=False)], ids=str
)
def test_transformers_gives_our_logits(arguments):
    model = randomized(tiny_gpt(**arguments))
    torch.testing.assert_close(in_transformers(model)(tokens()).logits, model(tokens()), atol=2e-5, rtol=0)


def test_checkpointing_changes_no_gradient():
    models = [tiny_gpt(**NEOX, checkpoint=checkpoint) for checkpoint in (False, True)]
    for model in models:
        model(tokens(), tokens()).backward()
    assert all_gradients(models[0]).equal(all_gradients(models[1]))


def test_an_untied_head_is_stored_in_its_own_dtype():
    model = tiny_gpt(**NEOX, head_dtype="bf16")
    model(tokens(), tokens()).backward()
    assert model.head.weight.grad.dtype == torch.bfloat16
    assert model.embed.word_embeddings.weight.grad.dtype == torch.float32


def test_bf16_keeps_late_positions_apart():
    arguments = dict(NEOX, max_position_embeddings=1024, rotary_pct=1.0, depth=1, init_std=0.5)
    ids = torch.randint(50, (1, 1024))
    exact, rounded = (tiny_gpt(**arguments, dtype=dtype)(ids)[0, 512:] for dtype in ("fp32", "bf16"))
    assert (rounded - exact).norm() / exact.norm() < 0.03


def test_the_rotary_settings_of_transformers_5_are_read():
    rope = dict(rope_type="default", rope_theta=500, partial_rotary_factor=0.5)
    spec = convert.spec_from_transformers(dict(model_type="gpt_neox", rope_parameters=rope))
    assert (spec.rotary_pct, spec.rotary_base) == (0.5, 500)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(rope_scaling=dict(type="linear", factor=2.0)), "rope_scaling"),
        (dict(rope_parameters=dict(rope_type="yarn")), "rope_scaling is .*yarn"),
        (dict(attention_bias=False), "attention_bias"),
        (dict(rotary_pct=0), "rotary_pct is 0"),
        (dict(hidden_act="mish"), "hidden_act 'mish'"),
        (dict(intermediate_size="wide"), "intermediate_size"),
    ],
    ids=str,
)
def test_a_neox_that_ours_cannot_equal_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        convert.spec_from_transformers(dict(model_type="gpt_neox", **settings))


def test_a_mix_that_transformers_lacks_is_not_exported():
    with pytest.raises(InputError, match="parallel_residual with learned positions"):
        convert.spec_to_transformers(tiny_gpt(parallel_residual=True).spec)
