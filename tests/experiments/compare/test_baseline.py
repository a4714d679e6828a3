"""The default baseline is the plainest variant, and a variant's precision says all that it rounds."""

import json

import pytest

from llm_quant.experiments.compare import compare, to_markdown
from llm_quant.experiments.compare.advice import answer
from tests.experiments.compare.folders import config, edit, write_variant
from tests.experiments.compare.test_scales import write_point
from tests.train import train

SENT = {"gradients": "int8"}
BRANCH = {
    "step": 5,
    "before": {"SAVED_ACTIVATIONS": "int4"},
    "precision": [{"first_step": 1, "precision": config()["precision"]}],
}
LOSSY = {
    "4-bit moments": dict(identity={"optimizer.four_bit": True}),
    "8-bit moments": dict(identity={"optimizer.type": "PagedLion8bit"}),
    "activations saved in int8": dict(identity={"SAVED_ACTIVATIONS": "int8"}),
    "activations saved in e2m1": dict(identity={"SAVED_ACTIVATIONS": {"format": "e2m1", "block": 16}}),
    "gradients sent in int8": dict(layout={"communication": SENT}),
    "gradients sent in int8 until step 5": dict(earlier_stages=[{"last_step": 5, "communication": SENT}]),
    "activations saved in int4 until step 5": dict(branch=BRANCH),
}


def change(runs, identity=None, **changes):
    for file in (run / "config.json" for run in runs):
        edit(file, identity=json.loads(file.read_text())["identity"] | (identity or {}), **changes)


@pytest.mark.parametrize("words", LOSSY)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_lossy_setting_is_named_and_is_no_baseline(tmp_path, words, dtype):
    change(write_variant(tmp_path, "baseline"), **LOSSY[words])
    write_variant(tmp_path, "the-plain-one", (0, 0), dtype=dtype)
    found = compare(tmp_path)
    assert found.baseline.label == "the-plain-one"
    assert found["baseline"].variant.example.precision == f"fp32, with {words}"
    said = [each.partition(" plain fp32")[0] for each in found.warnings if "plain fp32" in each]
    assert said == ([] if dtype == "fp32" else ["No variant with a result is"])


def test_variants_take_their_turn_as_the_baseline_from_the_plainest(tmp_path):
    variants = [
        (dict(), dict()),
        (dict(), dict(tf32=True)),
        (dict(dtype="bf16"), dict()),
        (dict(), dict(identity={"optimizer.eight_bit": True})),
        (dict(dtype="bf16"), dict(identity={"WEIGHT_UPDATE": "nearest"})),
        (dict(recipe="int8"), dict(identity={"optimizer.eight_bit": True})),
        (dict(recipe="nvfp4"), dict()),
        (dict(recipe="ternary"), dict()),
    ]
    names = ["x" * length for length in range(len(variants), 0, -1)]  # a tie would go to the shortest
    for name, (options, changes) in zip(names, variants, strict=True):
        change(write_variant(tmp_path, name, [0], **options), **changes)
    for start, name in enumerate(names):
        assert compare(*(tmp_path / f"{each}-seed1" for each in names[start:])).baseline.label == name
    assert not any("plain fp32" in each for each in compare(tmp_path).warnings)


def test_a_scale_whose_only_run_without_a_recipe_has_low_bit_moments_has_no_baseline(tmp_path):
    for size in (1, 2, 4):
        write_point(tmp_path, f"plain-{size}x", 1, 2, size)
        write_point(tmp_path, f"fp8-{size}x", 1, 2, size, recipe="fp8")
    change(tmp_path.glob("plain-4x*"), **LOSSY["4-bit moments"])
    assert compare(tmp_path)["fp8-4x"].verdict == "not comparable: no baseline of its size and length"


def test_trained_runs_that_save_memory_are_told_from_the_plain_one(tmp_path):
    train(tmp_path / "a", {"MAX_STEPS": 1, "optimizer.type": "AdamW4bit", "SAVED_ACTIVATIONS": "int8"})
    train(tmp_path / "plain", {"MAX_STEPS": 1})
    assert [each.variant.example.precision for each in compare(tmp_path).results] == [
        "fp32",
        "fp32, with 4-bit moments and activations saved in int8",
    ]


def test_a_recipe_on_part_of_the_decoder_is_approved_only_for_that_part(tmp_path):
    write_variant(tmp_path, "fp32")
    part = dict(component="decoder", stored="fp32", native=True)
    parts = [dict(part, recipe="nvfp4", params=80), dict(part, recipe=None, params=920)]
    change(write_variant(tmp_path, "nvfp4", recipe="nvfp4"), precision=parts)
    found = compare(tmp_path)
    assert "nvfp4 (on 8% of the decoder) is within 0.02 nats" in answer(found)
    assert "| quantized |" in to_markdown(found) and "| 8% |" in to_markdown(found)
