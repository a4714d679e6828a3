"""A layer has our name, whichever class holds it."""

import math

import pytest
import torch
from torch import nn

from llm_quant.errors import InputError
from llm_quant.precision import apply_quantization
from llm_quant.precision.inspection.non_finite import first_non_finite


class Foreign(nn.Module):
    def __init__(self):
        super().__init__()
        first = nn.ModuleDict({"attention": nn.Linear(4, 4)})
        self.layers = nn.ModuleList([first, nn.ModuleDict({"cross_attn": nn.Linear(4, 4)})])

    def layer_name(self, module_name):
        return module_name.replace("layers", "blocks").replace("attention", "attn")

    def forward(self, x):
        return self.layers[1]["cross_attn"](self.layers[0]["attention"](x))


class Wrapper(nn.Module):
    """Holds a module under the name that DDP or FSDP does, and forwards attributes to it as FSDP does."""

    def __init__(self, key, module):
        super().__init__()
        self._modules[key] = module

    def __getattr__(self, name):
        (inner,) = self._modules.values()
        return inner if name in self._modules else getattr(inner, name)

    def forward(self, x):
        return next(self.children())(x)


def sharded(model):
    block = model.layers[0]
    block["attention"] = Wrapper("_fsdp_wrapped_module", block["attention"])
    return Wrapper("module", Wrapper("_fsdp_wrapped_module", model))


each_wrapping = pytest.mark.parametrize(
    "wrap",
    [lambda model: model, lambda model: Wrapper("module", model), sharded],
    ids=["bare", "ddp", "fsdp"],
)


def quantized(model):
    return [bool(getattr(each, "recipe", None)) for each in model.modules() if isinstance(each, nn.Linear)]


@each_wrapping
@pytest.mark.parametrize("pattern", ["blocks.0", "blocks.*.attn", "*layers.0", "*.attention"])
def test_a_pattern_matches_by_either_name(pattern, wrap):
    model = wrap(Foreign())
    apply_quantization(model, {pattern: "int8"})
    assert quantized(model) == [True, False]


def test_a_pattern_that_matches_paths_gains_no_layer_by_our_names():
    model = Foreign()
    apply_quantization(model, {"*attn": "int8"})
    assert quantized(model) == [False, True]


@each_wrapping
def test_messages_show_our_names(wrap):
    with pytest.raises(InputError, match=r"such as blocks\.0\.attn, blocks\.1\.cross_attn\."):
        apply_quantization(wrap(Foreign()), {"blocks.2": "int8"})
    with pytest.raises(InputError, match=r"but blocks\.0\.attn is fp32"):
        apply_quantization(wrap(Foreign()), {"*.attention": "bf16"})


@each_wrapping
def test_an_overflow_is_found_under_our_name(wrap):
    model = wrap(Foreign())
    with first_non_finite(model) as in_forward:
        model(torch.full((1, 4), math.inf))
    with first_non_finite(model) as in_backward:
        (next(model.parameters()) * math.inf).sum().backward()
    assert [each.what for each in in_forward + in_backward] == [
        "the output of blocks.0.attn",
        "the gradient of blocks.0.attn.weight",
    ]
