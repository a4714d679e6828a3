"""A token's share of the experts, and what is counted and estimated from it."""

import pytest
import torch

from llm_quant.config import load_config
from llm_quant.experiments.search.assignment import Pick, as_setting
from llm_quant.experiments.search.costs import MatmulTime
from llm_quant.inference.sensitivity import sensitivities
from llm_quant.models import TransformersLM
from llm_quant.precision.layers.apply import QuantizableLayers, weights_met
from llm_quant.precision.recipes.choices import parse_quantization
from llm_quant.run_setup.check.run import check_run
from tests.mixtures import FAMILIES, FUSED, mixture, settings, with_separate_experts
from tests.train import TINY


@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_meets_two_of_four_experts(family):
    model = mixture(family)
    met, found = weights_met(model), QuantizableLayers(model)
    shares = {
        layer.path: met[each] / each.weight.numel() for layer, each in found.modules.items() if each in met
    }
    routed = {path for path in shares if ".experts." in path or "_linear." in path}
    assert len(routed) == 4 * 3 and found.routers
    assert shares == {path: 0.5 if path in routed else 1 for path in shares}


def setup_of(*overrides):
    model = dict(type="TransformersLM", config=settings("granitemoe", vocab_size=256))
    return check_run(load_config(TINY, [f"model={model}", *overrides]), 1)


def test_flops_and_the_costs_of_a_search_count_that_share():
    experts, attention = 2 * 3 * 32 * 64, 4 * 32 * 32
    setup = setup_of()
    assert setup.spec.params - setup.spec.multiplied_params == experts + 256 * 32
    assert setup.flops_per_token - setup_of("FREEZE=['*_moe']").flops_per_token == 2 * (experts + 4 * 32)

    costs, pick = MatmulTime(setup, "H100"), Pick("fp8")
    chosen = {name: None if "attn" in name else pick for name in costs.layers}
    assert (1 - costs.of(chosen)) / costs.most_saved("fp8") == pytest.approx(experts / (experts + attention))
    chosen[list(chosen)[-1]] = None
    written = QuantizableLayers(setup.spec.skeleton()).choose(as_setting(chosen))
    assert {layer.name for layer in written if written[layer]} == {name for name in chosen if chosen[name]}


def test_sensitivity_finds_what_it_finds_on_separate_layers():
    torch.manual_seed(0)
    model, found = TransformersLM(settings(FUSED[0])), []
    ids = torch.randint(1, 64, (2, 16))
    for each in (with_separate_experts(model), model):
        torch.manual_seed(0)
        layers = sensitivities(each, parse_quantization("fp8"), ids, lambda _: None)
        found.append(
            [
                (one.cost, one.grad_input_error, one.grad_weight_error)
                for one in layers
                if ".experts." in one.name
            ]
        )
    assert len(found[0]) == 4 * 3 and all(cost for cost, *_ in found[0])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-8)
