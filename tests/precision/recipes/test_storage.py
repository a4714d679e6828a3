"""Recipes as JSON. released.json is what commit 54532e5 wrote for `RELEASED`."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch

from llm_quant.errors import InputError
from llm_quant.precision import RECIPES, Format, Quantizer, Recipe, recipe
from llm_quant.precision.recipes.storage import quantization_from_json, to_json


def first_definitions():
    """As the changelog spells them."""
    text, names = (Path(__file__).parents[3] / "CHANGELOG.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names)
    return {each.name: each for each in names.values() if isinstance(each, Recipe)}


RELEASED = {
    **{name: recipe(name) for name in ("int8", "fp8")},
    **first_definitions(),
    **{name: recipe(name) for name in ("int8_qat", "int4_qat", "ternary")},
    "switched": recipe("int8", grad_weight=False),
    "changed": recipe("int4_qat", activations=Quantizer("e4m3", 16, "nv", "stochastic"), group_size=64),
    "own": Recipe(
        "own",
        weights=Quantizer(Format("int7", 7, 63, dtype=torch.int8)),
        gradients=Quantizer(Format("e1m2", 4, 3.5, mantissa_bits=2, min_exponent=1), 32, "mx"),
    ),
    "none": None,
}
STORED = json.loads(Path(__file__).with_name("released.json").read_text())


def as_json(choice):
    return json.loads(json.dumps(to_json({"decoder": choice})))["decoder"]


def clipping(share):
    def clipped(blocks, number_format):
        return share * blocks.amax() / number_format.largest

    return Recipe("mine", Quantizer("int4", 32, clipped))


def test_what_the_release_could_express_is_written_as_it_was():
    assert json.dumps(to_json(RELEASED)) == json.dumps(STORED)
    assert as_json(torch.bfloat16) == "bf16"


def test_every_built_in_recipe_survives_json():
    assert quantization_from_json(json.loads(json.dumps(to_json(RECIPES)))) == RECIPES


def test_what_the_release_wrote_is_read_with_defaults():
    assert quantization_from_json(STORED) == RELEASED


@pytest.mark.parametrize("second", [None, Quantizer("e4m3", 16)], ids=str)
def test_an_operands_own_quantizer_is_written_and_read(second):
    chosen = dataclasses.replace(recipe("int8"), weights_for_grad_input=second)
    assert as_json(chosen).keys() - STORED["int8"].keys() == {"weights_for_grad_input"}
    assert quantization_from_json({"head": as_json(chosen)}) == {"head": chosen}


def test_a_field_of_the_future_is_written_only_where_it_is_set():
    @dataclasses.dataclass(frozen=True)
    class Later(Quantizer):
        rotation: int = 0

    assert as_json(Recipe("int8_qat", Later("int8"))) == STORED["int8_qat"]
    assert as_json(Recipe("int8_qat", Later("int8", rotation=16)))["weights"]["rotation"] == 16


def test_a_users_rule_is_known_by_what_it_does():
    def clipped(blocks, number_format):
        return blocks.amax() / 14

    assert as_json(clipping(0.5)) == as_json(Recipe("mine", Quantizer("int4", 32, clipped)))
    assert as_json(clipping(0.5)) != as_json(clipping(0.501))


def test_the_fingerprint_of_stored_runs_never_changes():
    assert as_json(clipping(0.5))["weights"]["scaling"] == {"name": "clipped", "fingerprint": -3.5571}


def test_a_rule_that_draws_is_known_too_and_leaves_the_random_numbers_alone():
    chosen = Recipe("mine", Quantizer("int4", 32, lambda blocks, _: blocks.amax() * (1 + torch.rand(()))))
    state, first = torch.get_rng_state(), as_json(chosen)
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(5)
    assert as_json(chosen) == first


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda blocks: blocks.amax(), "takes 1 positional argument"),
        (lambda blocks, _: blocks.values.abs(), "shape of blocks.amax"),
    ],
)
def test_a_faulty_rule_is_refused_before_any_run(rule, message):
    with pytest.raises(InputError, match=f"scaling rule <lambda> failed: .*{message}"):
        as_json(Recipe("mine", Quantizer("int4", 32, rule)))
