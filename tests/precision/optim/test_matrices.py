"""Which matrices Muon finds in a model."""

import itertools

import pytest
import torch
import transformers
from torch import nn

from llm_quant.errors import InputError
from llm_quant.models import QuantGPT
from llm_quant.precision import Muon
from llm_quant.precision.optim.matrices import matrices_in
from tests.precision.tools import relative_error

LLAMA = dict(norm="rms", gated_mlp=True, activation="silu", rotary_pct=1.0, bias=False, tie_embeddings=False)
SMALL = dict(vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, pad_token_id=0)
GROUPED = dict(num_key_value_heads=2, intermediate_size=48)
EXPERTS = dict(GROUPED, num_local_experts=2, num_experts_per_tok=1)
MAMBA_2 = dict(num_heads=4, head_dim=16, n_groups=1, state_size=8, chunk_size=4)
DBRX = dict(
    d_model=32,
    attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0),
    ffn_config=dict(ffn_hidden_size=32, moe_num_experts=2),
)
# A family, its settings, a fused weight, and the rows of the matrices in that.
FUSED = [
    ("gpt2", {}, "c_attn", [32] * 3),
    ("gpt_neox", {}, "query_key_value", [32] * 3),
    ("bloom", {}, "query_key_value", [32] * 3),
    ("persimmon", dict(intermediate_size=48), "query_key_value", [32] * 3),
    ("falcon", dict(multi_query=False), "query_key_value", [32] * 3),
    ("falcon", {}, "query_key_value", [32, 8, 8]),
    ("falcon", dict(new_decoder_architecture=True, num_kv_heads=2), "query_key_value", [32, 16, 16]),
    ("gpt_bigcode", {}, "c_attn", [32, 8, 8]),
    ("gpt_bigcode", dict(multi_query=False), "c_attn", [32] * 3),
    ("mpt", {}, "Wqkv", [32] * 3),
    ("codegen", dict(rotary_dim=4), "qkv_proj", [32] * 3),
    ("phi3", GROUPED, "qkv_proj", [32, 16, 16]),
    ("phi3", GROUPED, "gate_up_proj", [48] * 2),
    ("glm", GROUPED, "gate_up_proj", [48] * 2),
    ("dbrx", DBRX, "Wqkv", [32, 16, 16]),
    ("mamba", {}, "in_proj", [64] * 2),
    ("mamba", {}, "x_proj", [2, 16, 16]),
    ("mamba2", MAMBA_2, "in_proj", [64, 64, 8, 8, 4]),
    ("granitemoe", EXPERTS, ("input_linear", "gate_up_proj"), [48] * 4),
    ("llama4_text", dict(EXPERTS, intermediate_size_mlp=48), "gate_up_proj", [48] * 4),
]


def rows(matrices, weight):
    return [view.shape[:2].numel() for view in matrices.views(weight.detach())]


@pytest.mark.parametrize(("family", "settings", "layer", "expected"), FUSED)
@torch.no_grad()
def test_the_parts_are_the_projections_that_transformers_computes_with(family, settings, layer, expected):
    """Without its queries a model is as without its keys, and without its gate as without what that gates."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **settings)
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.arange(1, 9)[None]
    weight = next(p for name, p in model.named_parameters() if name.removesuffix(".weight").endswith(layer))
    for name, param in model.named_parameters():
        param.normal_(0, 0 if name.endswith("bias") else 0.5)
    found, whole = matrices_in(model), weight.clone()
    assert rows(found[weight], weight) == expected
    assert (
        model.get_input_embeddings().weight not in found and model.get_output_embeddings().weight not in found
    )

    def logits_without(part):
        weight.copy_(whole)
        if part is not None:
            experts = found[weight].shape[0]
            for view in found[weight].views(weight)[part * experts : (part + 1) * experts]:
                view.zero_()
        return model(ids, use_cache=False).logits

    full, without = logits_without(None), [logits_without(part) for part in range(len(found[weight].split))]
    assert any(
        relative_error(first, second) < 1e-6 < 1e-4 < relative_error(first, full)
        for first, second in itertools.combinations(without, 2)
    )


@pytest.mark.skipif("gpt_oss" not in transformers.CONFIG_MAPPING, reason="needs a later transformers")
@torch.no_grad()
def test_gates_may_alternate_with_what_they_gate():
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**SMALL, **EXPERTS))
    mlp, x = model.model.layers[0].mlp, torch.randn(1, 8, 32)
    weight, found = mlp.experts.gate_up_proj, matrices_in(model)
    assert mlp(x)[0].any() and mlp.experts.gate_up_proj_bias not in found
    for gate in found[weight].views(weight)[:2]:
        gate.zero_()
    assert not mlp(x)[0].any() and weight.any()


def moved(model, loss):
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    loss.backward()
    Muon(model.parameters(), lr=0.01, weight_decay=0).step()
    return {name: param.detach() - before[name] for name, param in model.named_parameters()}


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_our_gpt_moves_as_a_llama_whose_queries_keys_and_values_lie_apart(kv_heads):
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, depth=1, num_heads=4, vocab_size=64, max_position_embeddings=32)
    ours, ids = QuantGPT(**sizes, **LLAMA, num_kv_heads=kv_heads).eval(), torch.randint(64, (8, 32))
    config, weights = ours.to_transformers({name: p.detach().clone() for name, p in ours.named_parameters()})
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).eval()
    llama.load_state_dict(weights)
    steps = ours.to_transformers(moved(ours, ours(ids, ids)))[1]
    for name, expected in moved(llama, llama(ids, labels=ids).loss).items():
        assert relative_error(steps[name], expected) < 0.05, name


class Own(nn.Module):
    """Nothing in it has a name that we know. Its MLP is as wide as its vocabulary."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(64, 16), nn.Parameter(torch.zeros(8, 16))
        self.out = nn.Linear(16, 64)
        gated = nn.Sequential(nn.Linear(16, 48), nn.GLU(), nn.Linear(24, 16))
        self.layers = nn.ModuleList([nn.TransformerEncoderLayer(16, 2, 64), gated])


@pytest.mark.parametrize(
    "given",
    [
        nn.Module.parameters,
        lambda model: [dict(params=[each]) for each in model.parameters()],
        lambda model: nn.DataParallel(model).parameters(),
    ],
)
def test_in_a_loop_of_ones_own_it_takes_the_blocks_matrices_and_no_other(given):
    model = Own()
    matrices = Muon(given(model)).matrices
    assert {name: rows(matrices[p], p) for name, p in model.named_parameters() if p in matrices} == {
        "layers.0.self_attn.in_proj_weight": [16, 16, 16],
        "layers.0.self_attn.out_proj.weight": [16],
        "layers.0.linear1.weight": [64],
        "layers.0.linear2.weight": [16],
        "layers.1.0.weight": [24, 24],
        "layers.1.2.weight": [16],
    }


@pytest.mark.parametrize(("kind", "count"), [(nn.Sequential, 1), (lambda *each: nn.ModuleList(each), 2)])
def test_a_model_without_an_embedding_has_a_head_too_unless_it_is_a_list_of_blocks(kind, count):
    model = kind(nn.Linear(8, 16), nn.Linear(16, 4))
    assert set(Muon(model.parameters()).matrices) == {layer.weight for layer in list(model)[:count]}


def test_a_group_that_is_added_later_is_treated_alike():
    model = Own()
    optimizer = Muon(model.layers[0].parameters())
    optimizer.add_param_group(dict(params=[model.tokens.weight, *model.layers[1].parameters()]))
    assert optimizer.matrices == Muon(model.parameters()).matrices


def test_a_layer_that_is_fused_in_an_unknown_way_is_refused_until_it_declares_its_split():
    model = nn.ModuleDict(dict(query_key_value=nn.Linear(16, 48), dense=nn.Linear(16, 16)))
    with pytest.raises(InputError, match=r"48 outputs of query_key_value .* `muon_split`"):
        Muon(model.parameters())
    model.query_key_value.muon_split = (8, 8, 8)
    weight = model.query_key_value.weight
    _, keys, _ = Muon(model.parameters()).matrices[weight].views(weight)
    assert keys.flatten(0, 1).equal(torch.cat([weight[8:16], weight[32:40]]))
