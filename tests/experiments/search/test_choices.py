"""Costs, proposals and the written setting, without training."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_quant.config import load_config
from llm_quant.experiments.search.assignment import ALL, BACKWARD, Pick, as_setting, as_source
from llm_quant.experiments.search.costs import MatmulTime, ModelMemory
from llm_quant.experiments.search.proposal import Forecast, cheapest
from llm_quant.precision.layers.apply import QuantizableLayers
from llm_quant.run_setup.check.run import check_run
from tests.train import TINY, train

PICKS = [None, Pick("nvfp4"), Pick("nvfp4", BACKWARD), Pick("fp8", ("forward",))]


def setup_of(*overrides):
    return check_run(load_config(TINY, ["model.dtype=bf16", *overrides]), 1)


@pytest.fixture(scope="module")
def deep():
    setup = setup_of("model.depth=12")
    return list(MatmulTime(setup, None).layers), QuantizableLayers(setup.spec.skeleton())


@given(data=st.data())
@settings(max_examples=40, deadline=None, derandomize=True)
def test_the_written_setting_gives_each_layer_its_pick(deep, data):
    names, layers = deep
    by_kind = data.draw(st.lists(st.sampled_from(PICKS), min_size=4, max_size=4))
    assignment = dict(zip(names, itertools.cycle(by_kind), strict=False))
    assignment |= data.draw(st.dictionaries(st.sampled_from(names), st.sampled_from(PICKS)))
    exec(as_source(assignment), written := {})
    assert (written["quantization"] or {}) == as_setting(assignment)
    chosen = {
        layer.name: recipe for layer, recipe in layers.choose(written["quantization"]).items() if recipe
    }
    assert chosen == {name: pick.build() for name, pick in assignment.items() if pick}


def test_whole_blocks_and_kinds_take_one_line(deep):
    edges = {name: None if name.split(".")[1] in ("0", "11") else Pick("fp8") for name in deep[0]}
    assert as_setting(edges) == {"decoder": "fp8", "blocks.0": None, "blocks.11": None}
    assert as_setting({name: Pick("fp8") if "linear_2" in name else None for name in deep[0]}) == {
        "blocks.*.mlp.linear_2": "fp8"
    }


@pytest.mark.parametrize(
    ("gpu", "recipe", "speed_up"),
    [
        ("B200", "nvfp4", 4),
        ("B200", "mxfp8", 2),
        ("H100", "fp8", 2),
        ("H100", "fp8_blockwise", 2),
        ("A100-80GB", "int8", 2),
        *(("H100", name, 1) for name in ("nvfp4", "mxfp8", "int4_qat")),
        ("A100", "fp8", 1),
    ],
)
def test_time_falls_by_the_peaks_in_the_blocks_matmuls_alone(gpu, recipe, speed_up):
    blocks, head, attention = 6 * 2 * 12 * 32**2, 6 * 256 * 32, 12 * 2 * 32 * 16
    vectors = 6 * (2 * 13 + 2) * 32
    expected = (1 - 1 / speed_up) * blocks / (blocks + head + attention + vectors)
    assert MatmulTime(setup_of(), gpu).most_saved(recipe) == pytest.approx(expected, abs=1e-3)


def test_memory_falls_by_about_what_a_run_measures(tmp_path):
    shape = {"model.dtype": "bf16", "BATCH_SIZE": 32, "MAX_STEPS": 2}
    costs = ModelMemory(setup_of("BATCH_SIZE=32"), None)
    harms = {"nvfp4": {layer: dict.fromkeys(ALL, 1.0) for layer in costs.layers}}
    assignment = cheapest(costs, Forecast(harms), 100)
    assert set(assignment.values()) == {None, Pick("nvfp4", ("grad_weight",))}
    plain, packed = (
        train(tmp_path / name, shape | own).summary
        for name, own in {"plain": {}, "packed": {"quantization": as_setting(assignment)}}.items()
    )
    saved = (plain["activation_bytes"] - packed["activation_bytes"]) / (
        plain["activation_bytes"] + plain["state_bytes"]
    )
    assert 1 - costs.of(assignment) == pytest.approx(saved, rel=0.25)


@pytest.mark.parametrize("seed", range(5))
def test_a_proposal_is_near_the_best_of_all_assignments(seed):
    chance, costs = random.Random(seed), MatmulTime(setup_of("model.depth=1"), "B200")
    harms = {"nvfp4": {layer: {each: chance.lognormvariate(0, 1) for each in ALL} for layer in costs.layers}}
    forecast = Forecast(harms)
    allowed = forecast.gap(dict.fromkeys(costs.layers, Pick("nvfp4"))) / 3
    options = itertools.product(*([None, *costs.options(layer, ["nvfp4"])] for layer in costs.layers))
    every = (dict(zip(costs.layers, each, strict=True)) for each in options)
    best = min(costs.of(each) for each in every if forecast.gap(each) <= allowed)
    proposal = cheapest(costs, forecast, allowed)
    assert forecast.gap(proposal) <= allowed and 1 - costs.of(proposal) >= 0.9 * (1 - best)


def test_branches_set_what_each_kind_of_harm_is_worth_and_none_is_free():
    forecast = Forecast({"nvfp4": {"layer": {"forward": 0.01, "grad_input": 0.02, "grad_weight": 0.03}}})
    whole, backward = {"layer": Pick("nvfp4")}, {"layer": Pick("nvfp4", BACKWARD)}
    assert forecast.fitted([(whole, 0.07), (backward, 0.01)], 0.001).factors == pytest.approx((6, 0.2))
    assert forecast.fitted([(whole, 0.07), (backward, -0.01)], 0.001).gap(backward) == pytest.approx(0.001)
