"""Quantizers against torchao 0.12, value for value."""

import pytest
import torch
import torch.nn.functional as F

if not torch.__version__.startswith("2.5."):
    pytest.skip("torchao 0.12 is installed beside torch 2.5 only", allow_module_level=True)

from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated
from torchao.prototype.mx_formats import mx_tensor
from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from torchao.prototype.quantized_training.bitnet import get_bitnet_scale, quantize_bitnet_weight
from torchao.prototype.quantized_training.int8 import quantize_int8_rowwise
from torchao.quantization import quant_primitives

from llm_quant.precision import RECIPES, Quantizer, recipe
from tests.precision.tools import assert_equal, relative_error


@pytest.fixture(autouse=True)
def _mx_dtypes(monkeypatch):
    """torchao uses these two only as labels on bytes, and torch 2.5 lacks them."""
    if not hasattr(torch, "float4_e2m1fn_x2"):
        monkeypatch.setattr(torch, "float8_e8m0fnu", torch.uint8, raising=False)
        monkeypatch.setattr(torch, "float4_e2m1fn_x2", "fp4", raising=False)
        monkeypatch.setattr(mx_tensor, "SUPPORTED_ELEM_DTYPES", [*mx_tensor.SUPPORTED_ELEM_DTYPES, "fp4"])


def in_whole_blocks(oracle, block):
    """torchao refuses a last block that is not full. Zeros fill it without changing its scale."""
    return lambda x: oracle(F.pad(x, (0, -x.shape[1] % block)))[:, : x.shape[1]]


def int8_rowwise(x):
    codes, scales = quantize_int8_rowwise(x)
    return codes * scales[:, None]


def float8(dtype, granularity, **options):
    def oracle(x):
        factors = tensor_to_scale(x, dtype, scaling_granularity=granularity, axiswise_dim=-1, **options)
        return to_fp8_saturated(x * factors, dtype).float() * factors.reciprocal()

    return oracle


def mx(element, mode=mx_tensor.ScaleCalculationMode.FLOOR):
    def oracle(x):
        dtype = getattr(torch, element, element)
        scales, codes = mx_tensor.to_mx(x, dtype, 32, mode)
        return mx_tensor.to_dtype(codes, scales, dtype, 32, torch.float32, False, False)

    return in_whole_blocks(oracle, 32)


def nvfp4(x, overall=None):
    # NVIDIA's scale for the tensor. See the test of torchao's own choice below.
    overall = overall or x.abs().max().clamp(min=1e-20) / (448 * 6)
    scales, packed = nvfp4_quantize(x, per_tensor_scale=overall)
    return f4_unpacked_to_f32(unpack_uint4(packed)) * (overall * scales.float()).repeat_interleave(16, 1)


def bitnet(x):
    scale = get_bitnet_scale(x)
    return quantize_bitnet_weight(x, scale) * scale


def symmetric(largest, group):
    # torchao's default range also has -8 or -128. Without it, a group's largest magnitude stays exact.
    def oracle(x):
        block, limits = (1, group), (torch.int8, -largest, largest)
        mapping = quant_primitives.MappingType.SYMMETRIC
        scales, zeros = quant_primitives.choose_qparams_affine(x, mapping, block, *limits, eps=1e-20)
        codes = quant_primitives.quantize_affine(x, block, scales, zeros, *limits)
        return quant_primitives.dequantize_affine(codes, block, scales, zeros, *limits)

    return in_whole_blocks(oracle, group)


CASES = {
    "int8": (RECIPES["int8"].weights, int8_rowwise),
    "fp8": (RECIPES["fp8"].weights, float8(torch.float8_e4m3fn, ScalingGranularity.TENSORWISE)),
    "fp8 gradients": (RECIPES["fp8"].gradients, float8(torch.float8_e5m2, ScalingGranularity.TENSORWISE)),
    "fp8_rowwise": (
        RECIPES["fp8_rowwise"].gradients,
        float8(torch.float8_e4m3fn, ScalingGranularity.AXISWISE, round_scales_to_power_of_2=True),
    ),
    "mxfp8": (RECIPES["mxfp8"].weights, mx("float8_e4m3fn", mx_tensor.ScaleCalculationMode.RCEIL)),
    "mxfp8, OCP's": (Quantizer("e4m3", 32, "mx"), mx("float8_e4m3fn")),
    "mxfp4": (RECIPES["mxfp4"].weights, mx("float4_e2m1fn_x2")),
    "nv": (Quantizer("e2m1", 16, "nv"), in_whole_blocks(nvfp4, 16)),
    "int8_qat": (RECIPES["int8_qat"].weights, int8_rowwise),
    "int8_qat in groups": (recipe("int8_qat", group_size=16).weights, symmetric(127, 16)),
    "int4_qat": (RECIPES["int4_qat"].weights, symmetric(7, 32)),
    "ternary": (RECIPES["ternary"].weights, bitnet),
    "mxfp8 e5m2": (Quantizer("e5m2", 32, "mx"), mx("float8_e5m2")),
    "mxfp6 e2m3": (Quantizer("e2m3", 32, "mx"), mx("fp6_e2m3")),
    "mxfp6 e3m2": (Quantizer("e3m2", 32, "mx"), mx("fp6_e3m2")),
}


def matrices(rows, columns):
    normal = torch.randn(rows, columns)
    return {
        "normal": normal,
        "zeros": torch.zeros(rows, columns),
        "sparse": normal * (torch.rand(rows, columns) < 0.1),
        "zero rows": normal * (torch.arange(rows)[:, None] % 2),
        "huge": normal * 1e33,
        "small": normal * 1e-4,
        "outliers": normal * (3 * torch.randn(rows, columns)).exp(),
        "bf16": normal.bfloat16(),
        "fp16": normal.half(),
        "ties": torch.randint(-28, 29, (rows, columns)) * 0.75,
    }


def check(case, rows, columns):
    quantizer, oracle = CASES[case]
    for kind, x in matrices(rows, columns).items():
        # torchao rounds a bf16 matrix's int8 scales to bf16. We keep fp32 scales, so it is given fp32.
        wrong = quantizer.quantize(x).dequantize() != oracle(x.float())
        assert not wrong.any(), f"{wrong.sum()} values differ in the {kind} matrix"


@pytest.mark.parametrize("case", CASES)
def test_values_equal_torchaos(case):
    for rows, columns in (24, 96), (5, 45), (3, 7), (1, 1):
        check(case, rows, columns)


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_values_equal_torchaos_at_every_width(case):
    for columns in range(1, 131):
        check(case, columns % 17 + 1, columns)


def test_ternary_ties_fall_as_in_bitnet():
    for mean in torch.arange(1.0, 2000.0, 3):
        x = torch.tensor([[0.5, -0.5, 1.5, -1.5]]) * mean
        assert_equal(RECIPES["ternary"].weights.quantize(x).dequantize(), bitnet(x))


@pytest.mark.parametrize("case", ["int8", "fp8", "fp8_rowwise", "ternary"])
def test_unlike_torchao_we_keep_tiny_tensors(case):
    """Its floors under the scale (1e-12, and 1e-5 for BitNet) turn small gradients into zeros."""
    quantizer, oracle = CASES[case]
    x, tiny = torch.randn(8, 32), 2.0**-70
    assert not oracle(x * tiny).any()
    assert_equal(quantizer.quantize(x * tiny).dequantize(), oracle(x) * tiny)


def test_unlike_torchao_our_nvfp4_tensor_scale_follows_small_tensors():
    """Its helper leaves out the factor 6 and stops at 2**-6, which suits weights but not gradients."""
    x = torch.randn(8, 32) * 1e-5
    assert not nvfp4(x, per_tensor_amax_to_scale(x.abs().max())).any()
    assert relative_error(RECIPES["nvfp4"].activations.quantize(x).dequantize(), x) < 0.11
