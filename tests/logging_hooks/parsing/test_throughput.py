import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logging_hooks import parse_throughput


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("128 sample_per_sec", (128, None)),
        ("31.25 sample_per_sec, 7.5 Tflops", (31.25, 7.5)),
        ("2.5e+06 sample_per_sec, 3e-07 Tflops", (2.5e6, 3e-7)),
        ("inf sample_per_sec", (math.inf, None)),
        ("61.5", (61.5, None)),
        (b"\xff 9 sample_per_sec", (9, None)),
        ("7: 12.5 sample_per_sec,\n          3.25 Tflops", (12.5, 3.25)),
        ("\x1b[1;36m12.5\x1b[0m sample_per_sec", (12.5, None)),
        ("[throughput=3 sample_per_sec, 1 Tflops]\r[loss=2, throughput=5 sample_per_sec]", (5, None)),
        ("[Epoch 2 / Train]: Loss = 3.1 | LR = 0.001 | Throughput = 88.25", (88.25, None)),
        ("Throughput = 88.25 sample_per_sec, 2 Tflops", (88.25, 2)),
        ("[Epoch 2 / Train]: Throughput = 88\n[Epoch 2 / Test]: Throughput = 400", (88, None)),
        ("[Epoch 2 / Test]: Throughput = 400\n[Epoch 3 / Train]: Throughput = 89", (89, None)),
        ("[Epoch 2 / Train]: Throughput = 0", (None, None)),
        ("sample_per_sec, Tflops", (None, None)),
        ("1.2.3 sample_per_sec", (None, None)),
        ("", (None, None)),
        (None, (None, None)),
    ],
)
def test_forms(text, expected):
    result = parse_throughput(text)
    assert (result.samples_per_sec, result.tflops) == expected


@settings(derandomize=True, database=None, deadline=None)
@given(st.floats(0, 1e30), st.floats(0, 1e30))
def test_whatever_colossalai_formats_is_read_back(samples, tflops):
    text = f"{samples:.5g} sample_per_sec, {tflops:.5g} Tflops"
    assert parse_throughput(text) == pytest.approx((samples, tflops), rel=1e-4)


PIECES = [
    "1",
    ".",
    "e",
    "-",
    " ",
    ",",
    "nan",
    "٣",
    "ı",
    "sample_per_sec",
    "Tflops",
    "Throughput = ",
    "[Test]",
]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_it_never_raises(text):
    assert all(value is None or isinstance(value, float) for value in parse_throughput(text))


@pytest.mark.parametrize("piece", ["1", "1.", "1 ", " ", "[Epoch ", "\x1b[", "Throughput = "])
def test_long_repetitive_text_is_got_through(piece):
    # Quadratic matching would take minutes.
    assert parse_throughput("1 " + piece * 20_000 + "; 5 sample_per_sec") == (5, None)
