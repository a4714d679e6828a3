"""The servers' grids against the `gguf` and `compressed-tensors` packages."""

import importlib.util

import gguf
import pytest
import torch

from llm_quant.compat.compiler import running_eagerly
from llm_quant.precision import RECIPES
from tests.precision.tools import SERVING, assert_equal, relative_error


def weights(dtype=torch.float32):
    matrix = torch.randn(64, 512) * torch.logspace(-2, 0, 64).unsqueeze(1)
    return matrix.to(dtype).float()


def by_gguf(name, matrix):
    """Return the blocks that `gguf` makes of a matrix, and their values."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    blocks = gguf.quantize(matrix.numpy(), kind)
    values = torch.from_numpy(gguf.dequantize(blocks, kind))
    return torch.from_numpy(blocks).view(len(matrix), -1, gguf.GGML_QUANT_SIZES[kind][1]), values


@pytest.mark.parametrize("name", ["q8_0", "q5_0", "q4_0"])
def test_the_scales_are_llama_cpps_and_no_code_is_worse(name):
    """It divides by the scale before that is rounded to fp16, so a few of its codes are not the nearest."""
    ours = RECIPES[name].weights.round(matrix := weights())
    blocks, theirs = by_gguf(name, matrix)
    assert_equal(ours.scales, blocks[..., :2].contiguous().view(torch.float16).float())
    assert (ours.dequantize() != theirs).float().mean() < 0.02
    assert relative_error(ours.dequantize(), matrix) <= relative_error(theirs, matrix)


@pytest.mark.parametrize("name", ["q8_0", "q5_0", "q4_0", "tq2_0"])
def test_llama_cpps_own_rounding_leaves_our_weights_as_they_are(name):
    ours = RECIPES[name].weights.round(weights()).dequantize()
    assert_equal(by_gguf(name, ours)[1], ours)


@pytest.fixture
def schemes(require):
    require(importlib.util.find_spec("compressed_tensors"), "compressed-tensors")
    with running_eagerly():  # it compiles its cast to fp4
        yield importlib.import_module("compressed_tensors.quantization")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [name for name in SERVING if RECIPES[name].server == "compressed-tensors"])
def test_compressed_tensors_rounds_weights_alike_under_our_scales(name, dtype, schemes):
    quantizer, matrix = RECIPES[name].weights, weights(dtype)
    ours, arguments = quantizer.round(matrix), schemes.preset_name_to_scheme(name, []).weights
    assert (arguments.group_size, arguments.num_bits) == (quantizer.block_size, quantizer.format.bits)
    divisor = torch.tensor([128.0]) if name == "nvfp4a16" else None
    theirs = schemes.fake_quantize(matrix, ours.scales.squeeze(2), None, arguments, global_scale=divisor)
    assert (ours.dequantize() != theirs).sum() <= (dtype == torch.float32)  # within 2**-21 of a tie


@pytest.mark.parametrize("name", ["w8a8", "fp8_dynamic"])
def test_compressed_tensors_rounds_each_token_alike(name, schemes):
    layer, x = torch.nn.Linear(512, 1), weights().unsqueeze(0)
    arguments = schemes.preset_name_to_scheme(name, []).input_activations
    layer.quantization_status = schemes.QuantizationStatus.FROZEN
    theirs = schemes.forward_quantize(layer, x, "input", arguments)
    assert_equal(RECIPES[name].activations.round(x[0]).dequantize(), theirs[0])


@pytest.mark.parametrize("name", SERVING)
def test_every_scale_is_a_value_of_the_stored_dtype(name):
    quantizer = RECIPES[name].weights
    rounded = quantizer.round(torch.randn(64, 512) * torch.logspace(-12, 9, 64).unsqueeze(1))
    assert rounded.dequantize().isfinite().all()
    assert_equal(rounded.scales.to(quantizer.scale_dtype).float(), rounded.scales)
