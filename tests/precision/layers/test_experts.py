"""Recipes on experts that share a tensor."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.errors import InputError
from llm_quant.precision import RECIPES, Muon, apply_quantization, describe_precision, recipe
from llm_quant.precision.inspection.diagnostics import measuring, summarize
from llm_quant.precision.layers.apply import QuantizableLayers
from tests.mixtures import FUSED, by_matrix, mixture, needs_5, with_separate_experts

IDS = torch.randint(1, 64, (2, 24), generator=torch.Generator().manual_seed(0))
QUICK = (FUSED[0], "gpt_oss", "granitemoe")
LEARNING = recipe("q4_0", learn_scales=True)


def loss_of(model, ids=IDS):
    torch.manual_seed(0)
    logits = model(input_ids=ids, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), ids.flip(1).flatten())


def passes(model, quantization, ids=IDS):
    """The loss and gradients of a second pass, in which delayed scaling has a history."""
    apply_quantization(model, quantization)
    for scale in (2, 1):
        model.zero_grad()
        (loss := scale * loss_of(model, ids)).backward()
    return {"loss": loss, **by_matrix(model, lambda param: param.grad if param.requires_grad else param)}


def assert_as_separate_layers(family, quantization, ids=IDS):
    model = mixture(family)
    apart = passes(with_separate_experts(model), quantization, ids)
    fused = passes(model, quantization, ids)
    torch.testing.assert_close(fused, apart, rtol=1e-5, atol=1e-7)
    return fused


@pytest.mark.parametrize("family", FUSED)
def test_a_recipe_gives_what_it_gives_on_separate_layers(family):
    """Under `fp8_delayed` each matrix has one scale, and a history, for each role."""
    fused = assert_as_separate_layers(family, "fp8_delayed")
    outside = passes(mixture(family), {"*attn": "fp8_delayed"})
    assert not fused[0].allclose(outside[0], rtol=1e-2)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        pytest.param(family, name, marks=[] if (family, name) == (FUSED[0], "nvfp4") else [pytest.mark.full])
        for family in FUSED
        if family in QUICK
        for name in RECIPES
    ],
)
def test_so_does_every_recipe(family, name):
    assert_as_separate_layers(family, name)


@pytest.mark.parametrize("quantization", ["int8", LEARNING], ids=["int8", "learnt"])
def test_an_expert_without_a_token_gets_zero_gradients(quantization):
    model = mixture("granitemoe")
    found = passes(model, quantization, IDS[:1, :1])
    assert all(param.grad is not None for param in model.parameters() if param.requires_grad)
    assert sum(not value.any() for key, value in found.items() if isinstance(key, int)) == 2 * 3


def test_learnt_scales_get_the_gradients_of_separate_layers():
    model = mixture("llama4_text")
    gains = []
    for each in (with_separate_experts(model), model):
        apply_quantization(each, {"*.experts": LEARNING})
        loss_of(each).backward()
        gains.append([param.grad for name, param in each.named_parameters() if name.endswith("log_gain")])
    assert len(gains[0]) == 4 * 3
    torch.testing.assert_close(*gains)


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[] if each in QUICK else [pytest.mark.full]) for each in FUSED]
)
def test_muon_steps_as_on_separate_layers(family):
    model, moved = mixture(family), []
    for each in (with_separate_experts(model), model):
        before, optimizer = by_matrix(each, lambda param: param.detach().clone()), Muon(each.parameters())
        if each is model and hasattr(model, "set_experts_implementation"):
            model.set_experts_implementation("eager")  # it adds up in the same order
        loss_of(each).backward()
        for param in list(each.parameters()):
            param.grad = param.grad if param in optimizer.matrices else None  # Adam's step would be compiled
        optimizer.step()
        moved.append(
            {key: value - before[key] for key, value in by_matrix(each, torch.Tensor.detach).items()}
        )
    for key, apart in moved[0].items():
        assert (moved[1][key] - apart).norm() <= 0.03 * apart.norm(), key  # it multiplies in bf16
        is_router = any(part in ("gate", "router", "shared_expert_gate") for part in str(key).split("."))
        assert apart.any() if isinstance(key, int) else not (is_router and apart.any()), key


def with_recipes(model):
    return [
        layer.path.partition(".0.")[2] for layer, each in QuantizableLayers(model).recipes().items() if each
    ]


@pytest.mark.parametrize(
    ("family", "router"),
    [("qwen2_moe", "*.mlp.gate"), ("deepseek_v3", "*.gate"), ("llama4_text", "*.router")],
)
def test_a_router_stays_wide_unless_a_pattern_matches_only_routers(family, router):
    model = mixture(family)
    wide = loss_of(model)
    for key in ("decoder", "model.layers.0"):
        apply_quantization(model, {key: "int8"})
        assert not [name for name in with_recipes(model) if name.endswith(("gate", "router"))]
    apply_quantization(model, {"decoder": None, router: "int4_qat"})
    assert len(with_recipes(model)) == 1
    rounded = mixture(family)
    weight = next(each for name, each in rounded.named_parameters() if name.endswith(f"{router[1:]}.weight"))
    weight.data = RECIPES["int4_qat"].weights.round(weight.data).dequantize()
    assert loss_of(model).item() == pytest.approx(loss_of(rounded).item(), abs=1e-5) != wide.item()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.experts.3", ["3.gate_proj", "3.up_proj", "3.down_proj"]),
        ("*.experts.*.up_proj", [f"{expert}.up_proj" for expert in range(4)]),
        ("*.gate_up_proj", [f"{expert}.{part}_proj" for expert in range(4) for part in ("gate", "up")]),
    ],
)
def test_a_pattern_names_an_expert_a_matrix_or_a_stack(pattern, expected):
    apply_quantization(model := mixture("llama4_text"), {pattern: "int8"})
    assert with_recipes(model) == [f"feed_forward.experts.{each}" for each in expected]


def test_the_model_keeps_its_parameters_and_can_be_copied_and_freed_of_its_recipes():
    model = mixture("granitemoe")
    plain, keys = loss_of(model), list(model.state_dict())
    apply_quantization(model, "int8")
    assert list(model.state_dict()) == keys
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert loss_of(other).equal(loss_of(model)) and not loss_of(other).equal(plain)
        loss_of(other).backward()
        assert all(param.grad is None for param in model.parameters())
    apply_quantization(model, {"decoder": None})
    assert loss_of(model).equal(plain)


def test_autocast_holds_for_the_experts():
    model = mixture("llama4_text")
    losses = []
    for each in (with_separate_experts(model), model):
        apply_quantization(each, "int8")
        with torch.autocast("cpu", torch.bfloat16):
            losses.append(loss_of(each))
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("family", ["granitemoe", pytest.param("gpt_oss", marks=needs_5)])
def test_the_table_and_diagnostics_count_the_experts(family):
    model, found = mixture(family), []
    for each in (with_separate_experts(model), model):
        apply_quantization(each, "int8")
        with measuring(each, None, {}) as sums:
            loss_of(each).backward()
        found.append(summarize(sums))
    pooled = [{key: each[key] for key in each if key.startswith("diagnostics/decoder/")} for each in found]
    assert pooled[0] == pytest.approx(pooled[1], rel=1e-4) and len(found[0]) == len(found[1])
    parts = describe_precision(model, "cpu")
    assert sum(part.params for part in parts) == sum(param.numel() for param in model.parameters())
    (wide,) = [part for part in parts if part.component == "decoder" and not part.recipe]
    assert "router" in wide.names and wide.params < 200


class OwnExperts(nn.Module):
    is_transposed = False

    def __init__(self, multiply):
        super().__init__()
        self.stack, self.forward_with = nn.Parameter(torch.randn(2, 8, 16)), multiply

    def forward(self, x):
        return self.forward_with(x, self.stack)


@pytest.mark.parametrize(
    ("multiply", "reason"),
    [
        (lambda x, stack: torch.einsum("ti,eoi->eto", x, stack), "gives it to einsum"),
        (lambda x, stack: F.linear(x, stack[1, :4]), r"multiplies by a part of shape \[4, 16\]"),
        (lambda x, stack: x @ stack[torch.tensor([1, 0])].mT, "copies the matrices"),
        (lambda x, stack: F.linear(x, stack[1].mul(2)), "copies the matrices"),
    ],
)
def test_a_use_of_a_stack_that_no_recipe_reaches_is_refused_by_name(multiply, reason):
    apply_quantization(experts := OwnExperts(multiply), "int8")
    with pytest.raises(InputError, match=f"OwnExperts.stack, since its forward pass {reason}"):
        experts(torch.randn(3, 16))
    assert isinstance(experts.stack, nn.Parameter)


def test_experts_of_your_own_take_a_recipe():
    experts, x = OwnExperts(lambda x, stack: x @ stack[1].float().T), torch.randn(3, 16)
    apply_quantization(experts, "ternary")
    rounded = RECIPES["ternary"].weights.round(experts.stack[1].detach()).dequantize()
    torch.testing.assert_close(experts(x), x @ rounded.T)
