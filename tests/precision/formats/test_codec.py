import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_quant.errors import InputError
from llm_quant.precision import Quantizer
from llm_quant.precision.communication import parse_communication
from llm_quant.precision.formats import codec as module
from llm_quant.precision.formats.codec import Codec, Dither
from llm_quant.precision.formats.format import FORMATS
from llm_quant.precision.formats.scaling import SCALE_FORMATS, SCALINGS
from llm_quant.precision.formats.stochastic import noise
from tests.precision.tools import on_each_device

OWN_SCALES = [name for name in SCALINGS if SCALE_FORMATS.get(name) != "e4m3" and name != "signed_max"]


def gradient_codec(name):
    return parse_communication("communication", dict(gradients=name)).gradients


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from(["row", 1, 3, 16, 20, 256]),
    st.sampled_from(OWN_SCALES),
    st.lists(st.integers(1, 700), min_size=1, max_size=4),
)
def test_what_arrives_is_what_the_quantizer_makes_of_each_tensor(number_format, block, scaling, sizes):
    quantizer = Quantizer(number_format, block, scaling)
    codec, tensors = Codec(quantizer), [torch.randn(size) * 10.0**index for index, size in enumerate(sizes)]
    message = codec.encode(codec.to_rows(tensors, multiple=3))
    assert message.dtype == torch.uint8 and message.shape[1] == codec.row_bytes and len(message) % 3 == 0
    for tensor, arrived in zip(
        tensors, codec.from_rows(codec.decode(message, torch.float32), sizes), strict=True
    ):
        # The reference rounds each scale up by its exponent and fraction, and not by its bits.
        rows = codec.to_rows([tensor])
        scales = quantizer.round(rows).whole_scales().double()
        fraction, exponent = scales.frexp()
        scales = ((16 * fraction).ceil() / 16).ldexp(exponent).float()
        steps = (rows.view(len(rows), scales.shape[1], -1) / scales).flatten()[: len(tensor)]
        scales = scales.expand(-1, -1, codec.width // scales.shape[1]).flatten()[: len(tensor)]
        differs = (arrived - quantizer.format.round(steps) * scales).abs() > 1e-6 * arrived.abs()
        assert differs.sum() <= 1  # a tie may fall either way


@pytest.mark.parametrize(
    ("name", "bits"), [("bf16", 16), ("fp8", 8.3125), ("int8", 8.3125), ("int4", 4.3125)]
)
def test_bits_a_value(name, bits):
    codec = gradient_codec(name)
    assert 8 * codec.encode(codec.to_rows([torch.randn(1024)])).numel() == bits * 1024


@on_each_device
@pytest.mark.parametrize("name", ["bf16", "fp8", "int8", "int4"])
def test_a_message_can_be_cut_anywhere_and_in_any_chunks(name, device, monkeypatch):
    codec, rows = gradient_codec(name), torch.randn(10, 256, device=device)
    dither = Dither(noise("rows", 10, rows.device), noise("columns", 256, rows.device))
    whole = codec.encode(rows, dither)
    values, mean = codec.decode(whole, torch.float32), codec.mean(whole.view(5, 2, -1), torch.float32)
    assert (values - rows).norm() < 0.25 * rows.norm()
    torch.testing.assert_close(mean, values.view(5, 2, -1).double().mean(0).float())
    monkeypatch.setitem(module._CHUNK, device, 3 * 256)
    assert codec.encode(rows, dither).equal(whole)
    assert codec.decode(whole[3:4], torch.float32).equal(values[3:4])
    assert codec.mean(whole.view(5, 2, -1), torch.float32).equal(mean)


@pytest.mark.parametrize("name", ["fp8", "int8", "int4"])
def test_gradients_round_without_bias(name):
    codec, row, draws = gradient_codec(name), torch.randn(1, 256), 4096
    dither = Dither(noise("rows", draws, row.device), noise("columns", 256, row.device))
    errors = codec.decode(codec.encode(row.expand(draws, -1), dither), torch.float32) - row
    assert errors.mean(0).norm() < 2 * errors[0].norm() / math.sqrt(draws)


@on_each_device
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("scaling", OWN_SCALES)
@pytest.mark.parametrize("number_format", ["int8", "int4", "e4m3", "e2m1"])
def test_what_is_not_finite_arrives_so(number_format, scaling, bad, device):
    codec, rows = Codec(Quantizer(number_format, 32, scaling)), torch.randn(2, 256, device=device)
    rows[0, 5] = bad
    arrived = codec.decode(codec.encode(rows), torch.float32)
    assert not arrived[0].isfinite().all() and arrived[1].isfinite().all()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("int8", r"dict\(gradients='int8'\)"),
        (dict(gradient="int8"), "gradient is not a setting.*gradients"),
        (dict(gradients="int3"), "communication.gradients = 'int3'"),
        (dict(weights=8), "communication.weights = 8"),
        (dict(gradients=Quantizer("int8", "tensor")), "no scale can span"),
        (dict(gradients=Quantizer("e2m1", 16, "two_level")), "no scale can span"),
        (dict(gradients=Quantizer("int4_full", 32, "signed_max")), "positive scales"),
        (dict(gradients=Quantizer("int8", 32, scale_dtype="fp16")), "takes no scale_dtype"),
        (dict(gradients=Quantizer("int8", 2**30)), "at most 4,096"),
        (dict(weights=Quantizer("int8", 64, rounding="stochastic")), "the same in every gather"),
    ],
)
def test_a_bad_setting_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        parse_communication("communication", value)
