"""Codes at their true width."""

import math

import numpy as np
import pytest
import torch

from llm_quant.precision import RECIPES, Format, QuantizedTensor, Quantizer
from llm_quant.precision.formats.format import FORMATS, FP16
from tests.precision.formats.test_formats import ORACLES, grid
from tests.precision.tools import assert_equal, on_each_device

OWN = [
    Format("int3", 3, 3),
    Format("int6", 6, 31),
    Format("int7", 7, 63),
    Format("int12", 12, 2047),
    Format("e1m2", 4, 3.5, mantissa_bits=2, min_exponent=1),
    Format("e3m0", 4, 16, mantissa_bits=0, min_exponent=-2),
    Format("e3m4", 8, 15.5, mantissa_bits=4, min_exponent=-2),
]


def split_bits(codes, width, count):
    bits = np.unpackbits(codes.view(torch.uint8).numpy(), bitorder="little")[: count * width]
    return (bits.reshape(count, width).astype(int) << np.arange(width)).sum(1).tolist()


@pytest.mark.parametrize("name", ["e2m1", "e2m3", "e3m2", "e4m3", "e5m2", "int8", "fp16"])
def test_every_code_is_the_standard_bit_pattern(name):
    form = FORMATS.get(name, FP16)
    values = grid(form)
    expected = values.numpy().astype(ORACLES[name]).view(np.uint16 if form.bits == 16 else np.uint8)
    assert split_bits(form.encode(values), form.bits, len(values)) == expected.tolist()
    assert_equal(form.decode(form.encode(values), values.shape), values)


@on_each_device
@pytest.mark.parametrize("block", ["tensor", "row", 16])
@pytest.mark.parametrize("form", [*FORMATS.values(), *OWN], ids=lambda form: form.name)
def test_packing_loses_nothing_and_takes_the_formats_bits(form, block, device):
    quantizer = Quantizer(form, block)
    for shape in (5, 45), (1, 1), (8, 64):
        x = (torch.randn(shape) * torch.randn(shape).exp()).to(device)
        packed = quantizer.quantize(x)
        assert_equal(packed.to("cpu").dequantize(), quantizer.round(x).dequantize())
    assert packed.nbytes == 8 * 64 * form.bits / 8 + 4 * {"tensor": 1, "row": 8, 16: 32}[block]


def test_a_format_that_understates_its_bits_is_given_enough():
    quantizer, x = Quantizer(Format("wide", 4, 300)), torch.randn(3, 50)
    assert_equal(quantizer.quantize(x).dequantize(), quantizer.round(x).dequantize())


@pytest.mark.parametrize("name", ["int4", "e2m1", "e3m2"])
def test_a_nan_spoils_no_neighbour_in_its_byte(name):
    quantizer, x = Quantizer(name, 3), torch.randn(1, 9)
    x[0, 4] = math.nan
    assert_equal(quantizer.quantize(x).dequantize(), quantizer.round(x).dequantize())


@pytest.mark.parametrize(
    ("form", "codes", "bits"),
    [
        (FORMATS["ternary"], [0b10_10_01_00, 0b00], 2),
        (FORMATS["int4"], [0x70, 0x8E, 0x06], 4),
        (FORMATS["int8"], [0, 127, 254, 128, 126], 8),
        (Format("int6", 6, 31), [0, 31, 62, 32, 30], 8),
    ],
)
def test_an_export_is_unsigned_and_fills_bytes_from_their_lowest_bits(form, codes, bits):
    x = torch.tensor([[-form.largest, 0.0, form.largest, 1, -1]])
    parts, about = Quantizer(form).quantize(x).to_export()
    assert_equal(parts, {"codes": torch.tensor(codes, dtype=torch.uint8), "scales": torch.ones(1, 1, 1)})
    assert about == {"bits": bits, "offset": form.largest, "shape": [1, 1, 5], "columns": 5}
    assert_equal(QuantizedTensor.from_export(**parts, about=about).dequantize(), x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvfp4", "int4_qat"])
def test_packing_traces_whole(name):
    quantizer, x = RECIPES[name].weights, torch.randn(4, 64)
    traced = torch.compile(lambda x: quantizer.quantize(x).dequantize(), backend="eager", fullgraph=True)
    assert_equal(traced(x), quantizer.round(x).dequantize())
    torch.compiler.reset()
