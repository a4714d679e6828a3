"""`--quantization [PART=]RECIPE`, where a recipe may have options."""

import pytest

from llm_quant.errors import InputError
from llm_quant.precision.recipes.built_in import recipe
from llm_quant.precision.recipes.choices import parse_quantization_flags


def test_a_recipe_takes_options_as_its_name_shows_them():
    grouped, other = recipe("w4a16", group_size=64), recipe("int8", scaling="pow2", grad_weight=False)
    flags = [grouped.name, f"blocks.*.mlp={other.name}", "head=None"]
    assert parse_quantization_flags(flags) == {"decoder": grouped, "blocks.*.mlp": other, "head": None}


@pytest.mark.parametrize(
    "text", ["w4a16(64)", "w4a16(group_size=", "a.b(c=1)", "int8(**x)", "int8(a=f())", "(1)"]
)
def test_options_that_cannot_be_read(text):
    with pytest.raises(InputError, match="write a recipe's options as in"):
        parse_quantization_flags([text])
