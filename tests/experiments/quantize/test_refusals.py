"""Bad input ends with one message, before anything is written."""

import argparse

import pytest

from llm_quant.cli.quantize import _file_size
from tests.experiments.quantize.commands import quantize, tiny


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ([], dict(recipe="int8"), "No server reads int8. Give --quantization one of q8_0"),
        ([], dict(recipe="none"), "There is no recipe"),
        ([], dict(recipe="q4_0(rounding=stochastic)"), "quantize chooses how to round"),
        (["--quantization=head=w8a8"], {}, "no export could hold both"),
        (["--quantization=blocks.7=q8_0"], {}, "matches no linear or embedding layer"),
        ([], dict(recipe="tq2_0"), "a multiple of 256"),
        ([], dict(data="nothing.txt"), "nothing.txt"),
        (["--size=1kB"], {}, "is too small: with q4_0 this model takes at least"),
        (["--size=1GB"], dict(recipe="q8_0"), "holds the decoder unquantized"),
        ([], dict(recipe="head=q8_0"), "Give it one, or add --tokens 0"),
        (["--set=MAX_STEPS=3"], {}, "quantize sets that itself, from --tokens"),
        (["--set=LEARNING_RAT=1"], {}, "Did you mean LEARNING_RATE"),
        (["--set=LEARNING_RATE=1", "--tokens=0"], {}, "--tokens 0 has none"),
    ],
)
def test_bad_settings(tmp_path, capsys, flags, options, message):
    quantize(tiny(), tmp_path / "out", *flags, code=2, **options)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_missing_model_and_too_little_text(tmp_path, capsys):
    quantize(tmp_path / "absent", tmp_path / "out", code=2)
    assert "MODEL" in capsys.readouterr().err
    (tmp_path / "short.txt").write_text("A few words.")
    quantize(tiny(), tmp_path / "out", data=tmp_path / "short.txt", code=2)
    assert "Give more text" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_no_file_of_the_users_is_replaced(tmp_path, capsys):
    (tmp_path / "model.gguf").write_text("mine")
    quantize(tiny(), tmp_path, code=2)
    quantize(tiny(), tmp_path / "model.gguf", code=2)
    quantize(tiny(), tiny(), code=2)
    said = capsys.readouterr().err
    assert said.count("would be replaced") == 2 and "is a file" in said
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["checkpoints", "tokenizer", "summary.json"])
def test_a_folder_that_the_run_would_refuse_is_refused_before_calibrating(tmp_path, capsys, name):
    (tmp_path / name).mkdir()
    quantize(tiny(), tmp_path, code=2)
    assert f"{name} is not a quantization's" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_sizes():
    sizes = {"105454080": 105454080, "105.5MB": 105500000, "1.005 kB": 1005, "2GiB": 2**31, "1e8": 10**8}
    assert {text: _file_size(text) for text in sizes} == sizes
    for text in ("0", "-1", "big", "5 bits", "nan"):
        with pytest.raises(argparse.ArgumentTypeError):
            _file_size(text)
