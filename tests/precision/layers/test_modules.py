from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from llm_quant.errors import InputError
from llm_quant.precision import RECIPES
from llm_quant.precision.formats.dtypes import is_native, parse_dtype
from llm_quant.precision.layers import modules as layers
from llm_quant.precision.layers.emulated_16_bit import EmulatedMatmuls
from llm_quant.precision.linear.function import linear
from tests.precision.tools import (
    assert_equal,
    in_16_bits,
    native_and_emulated,
    on_each_device,
    relative_error,
    set_native,
)


class MatmulDtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__.endswith("mm"):
            self.seen.add(args[0].dtype)
        return func(*args, **(kwargs or {}))


def assert_rounded_once(function, reference, shapes, dtype, device="cpu"):
    """The output and all gradients are within the dtype's rounding error of those in fp64."""
    inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    wide = [each.detach().double().requires_grad_() for each in inputs]
    y, exact = function(*inputs), reference(*wide)
    grad = (torch.randn(y.shape) + 1).to(device, dtype)
    ours = y, *torch.autograd.grad(y, inputs, grad)
    for actual, expected in zip(ours, (exact, *torch.autograd.grad(exact, wide, grad.double())), strict=True):
        assert actual.dtype == dtype
        assert relative_error(actual, expected) < torch.finfo(dtype).eps


@on_each_device
@in_16_bits
@native_and_emulated
def test_a_linear_layer_multiplies_in_fp32_only_where_it_must(dtype, native, device, monkeypatch):
    set_native(monkeypatch, *[dtype] * native)
    with MatmulDtypes() as matmuls:
        assert_rounded_once(linear, F.linear, [(2, 6, 16), (8, 16), (8,)], dtype, device)
    assert matmuls.seen - {torch.float64} == {dtype if native else torch.float32}


@in_16_bits
@native_and_emulated
def test_other_models_matmuls_are_emulated_likewise(dtype, native, monkeypatch):
    set_native(monkeypatch, *[dtype] * native)
    with MatmulDtypes() as matmuls, EmulatedMatmuls():
        assert_rounded_once(F.linear, F.linear, [(6, 16), (8, 16), (8,)], dtype)
        assert_rounded_once(torch.baddbmm, torch.baddbmm, [(2, 3, 4), (2, 3, 8), (2, 8, 4)], dtype)
    assert matmuls.seen - {torch.float64} == {dtype if native else torch.float32}


@on_each_device
@in_16_bits
def test_a_frequent_tokens_gradient_is_summed_in_fp32(dtype, device):
    ids = torch.randint(4, (2, 4096), device=device)
    assert_rounded_once(
        lambda weight: layers.embedding(ids, weight, padding_idx=2),
        lambda weight: F.embedding(ids, weight, padding_idx=2),
        [(6, 8)],
        dtype,
        device,
    )


@on_each_device
@in_16_bits
def test_a_norms_gradients_are_summed_in_fp32(dtype, device):
    norm = layers.LayerNorm(16)
    assert_rounded_once(
        lambda x, weight, bias: torch.func.functional_call(norm, dict(weight=weight, bias=bias), x),
        lambda x, weight, bias: F.layer_norm(x, (16,), weight, bias),
        [(4096, 16), (16,), (16,)],
        dtype,
        device,
    )


def test_a_recipe_rounds_an_embeddings_table_and_passes_its_gradient():
    weight, ids = torch.randn(4, 40, requires_grad=True), torch.tensor([[3, 1, 3, 0]])
    y = layers.embedding(ids, weight, 0, RECIPES["int4_qat"])
    assert_equal(y, RECIPES["int4_qat"].weights.quantize(weight.detach()).dequantize()[ids])
    y.sum().backward()
    assert_equal(weight.grad, torch.tensor([[0.0], [1], [0], [2]]).expand(4, 40))


@pytest.mark.parametrize("spelling", [torch.float16, "fp16", "FP16", "half", "torch.float16"])
def test_a_dtype_has_several_spellings(spelling):
    assert parse_dtype(spelling, "key") is torch.float16


@pytest.mark.parametrize("value", [torch.int8, torch.float64, "fp8", 16])
def test_other_dtypes_are_pointed_to_recipes(value):
    with pytest.raises(InputError, match=r"model\.dtype = .*recipe"):
        parse_dtype(value, "model.dtype")


def test_this_cpu_is_said_to_have_only_the_instructions_it_lists():
    info = Path("/proc/cpuinfo")
    flags = set(info.read_text().split()) if info.exists() else set()
    if "avx2" not in flags:
        pytest.skip("needs Linux on x86")
    assert is_native(torch.int8, "cpu") == ("avx512_vnni" in flags)
    assert is_native(torch.bfloat16, "cpu") == ("avx512_bf16" in flags)


@pytest.mark.slow
def test_a_layer_still_runs_once_a_graph_break_has_had_it_compiled_by_itself():
    layer, x = layers.Linear(4, 4), torch.randn(2, 4)
    compiled = torch.compile(layer.forward, backend="eager")(x)
    torch.compiler.reset()
    assert_equal(layer(x), compiled)
