"""A back end that is added in one file, this one, serves layers, the head, the start-up table and `plan`."""

import pytest
import torch
from torch import nn

from llm_quant.experiments.plan.shape import _shared_bytes
from llm_quant.precision import RECIPES, Quantizer, Recipe, apply_quantization, describe_precision
from llm_quant.precision.linear.backends import choose
from llm_quant.precision.linear.backends.backend import Backend, Operand
from tests.models.tools import tiny_gpt, tokens
from tests.precision.linear.test_matmuls import errors, operands, products
from tests.precision.tools import gradients, record_calls, relative_error, set_native

INT4 = Recipe("all int4", *[Quantizer("int4")] * 3)


class Int4(Backend):
    def accepts(self):
        return self.left == self.right == Quantizer("int4")

    def operand(self, quantizer, rounded, is_transposed):
        return Operand(rounded.values[:, 0].int(), rounded.scales[:, 0])

    def multiply(self, left, right):
        return (left.values @ right.values.T) * left.scales * right.scales.T


@pytest.fixture
def add_backend(monkeypatch):
    """Call it to add the back end. The list that it returns gets each of its matmuls."""

    def add():
        monkeypatch.setattr(choose, "BACKENDS", [Int4, *choose.BACKENDS])
        return record_calls(monkeypatch, Int4, "multiply")

    return add


def test_a_layer_uses_it_for_the_quantizers_that_it_accepts(add_backend):
    given = operands()
    emulated, calls = products(INT4, *given), add_backend()
    assert max(errors(products(INT4, *given), emulated)) < 1e-6
    products(RECIPES["fp8"], *given)
    assert [backend.product for backend, *_ in calls] == ["forward", "grad_input", "grad_weight"]


def test_the_heads_loss_uses_it(add_backend):
    model, batch = tiny_gpt(depth=1), tokens()
    apply_quantization(model, dict(head=INT4))

    def step():
        model.zero_grad()
        model(batch, batch).backward()
        return torch.cat([each.flatten() for each in gradients(model).values()])

    emulated, calls = step(), add_backend()
    assert relative_error(step(), emulated) < 1e-5
    assert [backend.product for backend, *_ in calls] == ["forward", "grad_input", "grad_weight"]


def test_the_start_up_table_and_plan_ask_it(add_backend):
    layer = nn.Linear(8, 8)
    apply_quantization(layer, INT4)

    def reported():
        (part,) = describe_precision(layer, "cpu")
        return part.computed, part.native, _shared_bytes(layer, INT4) / layer.weight.numel()

    assert reported() == ("fp32", False, 4)
    add_backend()
    assert reported() == ("int4", True, 1)


def test_quantization_aware_int8_is_reported_as_the_plain_matmul_that_it_runs(monkeypatch):
    set_native(monkeypatch, torch.int8)
    layer, calls = nn.Linear(8, 8), record_calls(monkeypatch, torch, "_int_mm")
    apply_quantization(layer, Recipe("qat", Quantizer("int8"), Quantizer("int8")))
    layer(torch.randn(4, 8))
    (part,) = describe_precision(layer, "cpu")
    assert (part.computed, part.native, calls) == ("fp32", False, [])
