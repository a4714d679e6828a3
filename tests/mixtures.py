"""Tiny mixtures of experts in each layout of transformers, and the same with separate layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from llm_quant.compat.transformers_5 import is_transformers_5

SMALL = dict(vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, pad_token_id=0)
SMALL |= dict(num_key_value_heads=2, intermediate_size=64, num_experts_per_tok=2, initializer_range=0.2)
QWEN = dict(num_experts=4, moe_intermediate_size=64)
# In some a matrix is square, so that its shape does not tell which way it lies.
FAMILIES = {
    "mixtral": dict(num_local_experts=4),
    "qwen2_moe": dict(QWEN, shared_expert_intermediate_size=32),
    "qwen3_moe": QWEN,
    "olmoe": dict(num_experts=4),
    "deepseek_v3": dict(
        n_routed_experts=4,
        moe_intermediate_size=32,
        first_k_dense_replace=0,
        n_group=1,
        topk_group=1,
        **dict.fromkeys(
            ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16
        ),
    ),
    "gpt_oss": dict(num_local_experts=4, head_dim=16, intermediate_size=32),
    "llama4_text": dict(num_local_experts=4, head_dim=16, intermediate_size=32, intermediate_size_mlp=32),
    "granitemoe": dict(num_local_experts=4),
    "aria_text": dict(moe_num_experts=4, moe_topk=2, head_dim=16, intermediate_size=32),
    "dbrx": dict(
        d_model=32,
        **dict.fromkeys(("num_key_value_heads", "intermediate_size", "num_experts_per_tok")),
        attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0),
        ffn_config=dict(ffn_hidden_size=32, moe_num_experts=4, moe_top_k=2),
    ),
}
FUSED = list(FAMILIES)[0 if is_transformers_5() else 6 :]
needs_5 = pytest.mark.skipif(not is_transformers_5(), reason="needs transformers 5")


def settings(family, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    given = dict(model_type=family, **SMALL | FAMILIES[family] | changes)
    return {key: value for key, value in given.items() if value is not None}


def mixture(family, **changes):
    """transformers' own model, whose experts differ in size by as much as would show a shared scale."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings(family, **changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, param in model.named_parameters():
        if "norm" not in name:
            param.data.normal_(0, 0.2)
    for module in model.modules():
        for index, matrices in enumerate(matrices_of(module, lambda param: param.data)):
            for part, matrix in enumerate(matrices):
                matrix *= 1.7 ** (part - index)
    return model


def matrices_of(module, value):
    """For each expert, its matrices as (out, in): views of `value(parameter)`."""
    kind, own = (
        type(module).__name__,
        {name: value(each) for name, each in module.named_parameters(recurse=False)},
    )
    if kind == "DbrxExpertGLU":
        return list(zip(own["w1"].chunk(4), own["v1"].chunk(4), own["w2"].T.chunk(4, 1), strict=True))
    if kind == "GptOssExperts":
        return [
            (a.T[::2], a.T[1::2], b.T) for a, b in zip(own["gate_up_proj"], own["down_proj"], strict=True)
        ]
    if "gate_up_proj" in own:
        stacks = (own[name].mT if "Llama4" in kind else own[name] for name in ("gate_up_proj", "down_proj"))
        return [(*a.chunk(2), b) for a, b in zip(*stacks, strict=True)]
    if kind in ("GraniteMoeParallelExperts", "AriaGroupedExpertsGemm"):
        stack = own["weight"].mT if "Aria" in kind else own["weight"]
        return [each.chunk(1 if len(each) == SMALL["hidden_size"] else 2) for each in stack]
    return []


class SeparateExperts(nn.Module):
    """Takes the place of a module with stacks. It follows the loop of transformers 4's Mixtral."""

    def __init__(self, fused):
        super().__init__()
        self.kind, self.experts = type(fused).__name__, nn.ModuleList()
        for matrices in matrices_of(getattr(fused, "mlp", fused), torch.Tensor.detach):
            self.experts.append(nn.ModuleList(nn.Linear(*each.T.shape, bias=False) for each in matrices))
            for layer, matrix in zip(self.experts[-1], matrices, strict=True):
                layer.weight = nn.Parameter(matrix.contiguous().clone())
        if self.kind == "GptOssExperts":
            self.gate_up_proj_bias, self.down_proj_bias = fused.gate_up_proj_bias, fused.down_proj_bias

    def expert(self, index, x):
        gate, up, down = self.experts[index]
        if self.kind != "GptOssExperts":
            return down(F.silu(gate(x)) * up(x))
        bias = self.gate_up_proj_bias[index]
        gated, other = (gate(x) + bias[::2]).clamp(max=7), (up(x) + bias[1::2]).clamp(-7, 7)
        return down((other + 1) * (gated * torch.sigmoid(gated * 1.702))) + self.down_proj_bias[index]

    def forward(self, x, *routing):
        if not routing:  # Llama 4 gives each expert a copy of every token
            halves = [
                (gate(rows), up(rows)) for (gate, up, _), rows in zip(self.experts, x.chunk(4), strict=True)
            ]
            return torch.cat(
                [each[2](up * F.silu(gate)) for each, (gate, up) in zip(self.experts, halves, strict=True)]
            )
        if len(routing) == 1:  # the tokens come sorted, with each expert's count
            pairs = zip(self.experts, x.split([int(each) for each in routing[0]]), strict=True)
            return torch.cat([torch.cat([layer(rows) for layer in layers], 1) for layers, rows in pairs])
        chosen, weights = routing if len(routing) == 2 else routing[:0:-1]
        rows = x.flatten(0, -2)
        total = torch.zeros_like(rows)
        for index in range(4):
            ranks, tokens = torch.where(index == chosen.T)
            total.index_add_(0, tokens, self.expert(index, rows[tokens]) * weights[tokens, ranks, None])
        return total.view_as(x)


def with_separate_experts(model):
    model = copy.deepcopy(model)
    for path, module in list(model.named_modules()):
        if matrices_of(module, torch.Tensor.detach):
            path = path.removesuffix(".mlp")  # DBRX's loop is in the parent
            model.set_submodule(path, SeparateExperts(model.get_submodule(path)))
            if path.endswith("input_linear"):  # so that Granite's block still shows as a mixture
                model.get_submodule(path.rpartition(".")[0]).experts = nn.ModuleList()
    return model


def by_matrix(model, value):
    """`value` of each parameter, with the experts' by matrix, so that fused and separate ones line up."""
    experts, others = [], {}
    for path, module in model.named_modules():
        experts += [matrix for matrices in matrices_of(module, value) for matrix in matrices]
        if isinstance(module, SeparateExperts):
            experts += map(value, module.experts.parameters())
        for name, param in module.named_parameters(recurse=False):
            is_separate = path.count("experts") + path.count("_linear.") > 1
            if "bias" in name or not (is_separate or matrices_of(module, value)):
                others[f"{path}.{name}"] = value(param)
    return {**others, **dict(enumerate(experts))}
