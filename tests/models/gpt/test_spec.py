import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from llm_quant.errors import InputError
from llm_quant.models import GPTSpec, QuantGPT, quant_gpt2_small
from tests.models.tools import NEOX, tiny_gpt, tokens


def count(model):
    return sum(param.numel() for param in model.parameters())


def test_the_small_model_has_its_known_size_and_takes_no_memory_on_meta():
    with torch.device("meta"):
        model = quant_gpt2_small(max_position_embeddings=256)
    assert count(model) == model.spec.params == 123_886_080
    assert model.spec.flops_per_token(256) == 770_448_384
    assert all(param.is_meta for param in model.parameters())


@pytest.mark.parametrize(
    "arguments", [{}, dict(bias=False), dict(mlp_ratio=2.7, depth=3), dict(head_dtype="bf16"), NEOX], ids=str
)
def test_the_predicted_parameter_count_is_the_real_one(arguments):
    model = tiny_gpt(**arguments)
    assert model.spec.params == count(model)


@pytest.mark.parametrize("arguments", [{}, NEOX, dict(tie_embeddings=False)], ids=str)
def test_flops_are_those_that_torch_counts(arguments):
    model, ids = tiny_gpt(**arguments), tokens()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(ids, ids).backward()
    vectors = sum(param.numel() for param in model.parameters() if param.dim() == 1)  # in N, in no matmul
    assert counter.get_total_flops() / ids.numel() == model.spec.flops_per_token(10) - 6 * vectors


def test_a_spec_survives_json():
    spec = GPTSpec.from_arguments(dtype=torch.bfloat16, head_dtype="fp16", activation=F.relu, padding_idx=0)
    assert spec.dtypes == {torch.bfloat16, torch.float16}
    assert GPTSpec.from_arguments(**json.loads(json.dumps(spec.to_arguments()))) == spec


def test_only_the_extensions_in_use_are_stored():
    spec = GPTSpec(**NEOX, mup_base_width=64)
    assert GPTSpec.from_arguments(**spec.to_arguments()) == spec
    assert spec.to_arguments().keys() - GPTSpec().to_arguments().keys() == {*NEOX, "mup_base_width"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(hiden_size=8), "model.hiden_size is not an argument.*Did you mean hidden_size"),
        (dict(zzz=1), "It takes vocab_size"),
        (dict(num_heads=7), "model.num_heads = 7 does not divide model.hidden_size = 768.* is 6"),
        (dict(depth=0), "model.depth = 0"),
        (dict(depth=True), "model.depth = True"),
        (dict(vocab_size=100.0), "model.vocab_size = 100.0"),
        (dict(dropout=1), "model.dropout = 1"),
        (dict(attention_dropout="0.1"), "model.attention_dropout = '0.1'"),
        (dict(mlp_ratio=0), "model.mlp_ratio = 0"),
        (dict(mlp_ratio=1e-4), "model.mlp_ratio = 0.0001"),
        (dict(mlp_ratio=math.inf), "model.mlp_ratio = inf"),
        (dict(bias="no"), "model.bias = 'no'"),
        (dict(padding_idx=50304), "model.padding_idx = 50304"),
        (dict(padding_idx=1.0), "model.padding_idx = 1.0"),
        (dict(activation="tanh"), "model.activation = 'tanh'.*gelu"),
        (dict(activation_offload=True), "set model.checkpoint"),
        (dict(rotary_pct=25), "model.rotary_pct = 25: it must be from 0 to 1"),
        (dict(rotary_pct=0.01), "whole pairs of a head's 64"),
        (dict(rotary_pct=1, hidden_size=36), "whole pairs of a head's 3"),
        (dict(rotary_base=500), "model.rotary_base has no effect without model.rotary_pct"),
        (dict(parallel_residual=True, apply_post_layernorm=True), "exclude each other"),
        (dict(init_std=0), "model.init_std = 0"),
        (dict(mup_base_width=True), "model.mup_base_width = True"),
        (dict(mup_output_multiplier=2), "no effect without model.mup_base_width"),
        (dict(mup_base_width=64, mup_without="bias"), "model.mup_without = 'bias'.*attention"),
        (dict(dtype="int8"), "model.dtype = 'int8'"),
        (dict(layernorm_dtype=torch.float64), "model.layernorm_dtype = torch.float64"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with torch.device("meta"), pytest.raises(InputError, match=message):
        QuantGPT(**arguments)
