"""The figures, verdicts, recommendations and warnings of runs with known losses."""

import json
import math
import random

import pytest

from llm_quant.errors import InputError
from llm_quant.experiments.compare import compare
from llm_quant.experiments.compare.advice import advice
from tests.experiments.compare.folders import edit, write_run, write_sweep, write_variant

FAST = dict(dtype="bf16", speed=5000, memory=2**20)


def picks(comparison):
    chosen = comparison.recommendation
    return tuple(result and result.label for result in (chosen.fastest, chosen.smallest))


def test_a_sweep_gets_its_figures_verdicts_and_recommendation(tmp_path):
    comparison = compare(write_sweep(tmp_path))
    assert [(result.label, result.verdict) for result in comparison.results] == [
        ("fp32", "baseline"),
        ("bf16", "no measurable difference"),
        ("int8", "worse by 0.0110"),
        ("fp4", "worse by 0.1100"),
    ]
    assert (comparison.baseline.val_loss, comparison.baseline.val_loss_sd) == pytest.approx((2, 0.1))
    int8, margin = comparison["int8"], 4.302653 * 0.001 / math.sqrt(3)
    assert (int8.gap.low, int8.gap.high) == pytest.approx((0.011 - margin, 0.011 + margin))
    assert (int8.cost("tokens_per_sec"), int8.cost("mfu"), int8.bytes_per_param) == (3000, None, 8)
    assert picks(comparison) == ("int8", "bf16")
    assert comparison.warnings == []


def test_the_whole_interval_must_be_within_the_tolerance(tmp_path):
    write_sweep(tmp_path)
    assert picks(compare(tmp_path, tolerance=0.012))[0] == "bf16"  # int8's mean is, and its upper end is not
    assert picks(compare(tmp_path, tolerance=0.012, confidence=0.6))[0] == "int8"
    assert picks(compare(tmp_path, tolerance=0)) == ("fp32", "fp32")


def test_an_undecided_variant_is_not_recommended(tmp_path):
    write_variant(tmp_path, "fp32")
    write_variant(tmp_path, "noisy", (0.1, -0.1, 0), **FAST)
    comparison = compare(tmp_path)
    assert comparison["noisy"].verdict == "undecided"
    assert picks(comparison) == ("fp32", "fp32")
    assert advice(comparison)[-1].startswith("More seeds") and "noisy" in advice(comparison)[-1]


def test_an_emulated_speed_is_never_the_fastest(tmp_path):
    comparison = compare(write_sweep(tmp_path), tolerance=1)
    assert comparison["fp4"] in comparison.recommendation.within
    assert picks(comparison)[0] == "int8"
    alone = compare(*tmp_path.glob("fp4*"))
    assert picks(alone) == (None, "fp4")
    assert "×" not in advice(compare(tmp_path, baseline="fp4"))[0]


def test_a_speed_that_the_host_bounds_is_not_ranked(tmp_path):
    for file in write_sweep(tmp_path).glob("int8*/summary.json"):
        edit(file, host_bound=True)
    comparison = compare(tmp_path)
    assert comparison["int8"] in comparison.recommendation.within and picks(comparison)[0] == "bf16"
    (warning,) = comparison.warnings
    assert "waited for Python" in warning and warning.endswith("int8.")


@pytest.mark.parametrize(
    ("path", "verdict"),
    [
        ("COMPILE", "no measurable difference"),
        ("SAVED_ACTIVATIONS", "not comparable: stopped packing activations"),
    ],
)
def test_a_variant_that_gave_up_a_fast_path_is_not_ranked(tmp_path, path, verdict):
    write_variant(tmp_path, "fp32")
    edit(write_variant(tmp_path, "other", **FAST)[1] / "summary.json", dropped_fast_paths={path: 7})
    comparison = compare(tmp_path)
    assert comparison["other"].verdict == verdict and picks(comparison) == ("fp32", "fp32")
    assert [f"Went on without {path}" in each for each in comparison.warnings] == [True]


def test_a_native_recipe_on_an_emulated_dtype_is_told_apart_from_an_emulated_recipe(tmp_path):
    write_sweep(tmp_path)
    for file in [*tmp_path.glob("int8*/config.json"), *tmp_path.glob("fp4*/config.json")]:
        embed, decoder = json.loads(file.read_text())["precision"]
        edit(file, precision=[{**embed, "native": False}, decoder])
    (warning,) = compare(tmp_path).warnings
    assert warning.endswith("such as fp32: int8.")

    edit(tmp_path / "int8-seed1/config.json", devices=[{"type": "cuda", "name": "Newer"}])
    for seed in (2, 3):
        edit(tmp_path / f"int8-seed{seed}/config.json", precision=[{**embed, "native": False}, decoder])
    assert not any("dtype" in warning for warning in compare(tmp_path).warnings)


def test_speeds_far_apart_between_seeds_get_a_warning(tmp_path):
    write_sweep(tmp_path)
    edit(tmp_path / "bf16-seed2/summary.json", tokens_per_sec=1600)
    edit(tmp_path / "int8-seed2/summary.json", tokens_per_sec=1000)
    (warning,) = compare(tmp_path).warnings
    assert warning.endswith("doubt the ranking: int8 (3.0 ×).")
    assert not any("ranking" in warning for warning in compare(*tmp_path.glob("int8*")).warnings)


def test_identical_variants_have_no_measurable_difference(tmp_path):
    write_variant(tmp_path, "fp32")
    write_variant(tmp_path, "again")
    comparison = compare(tmp_path)
    assert comparison["again"].verdict == "no measurable difference"
    assert "2 variants are plain fp32. The baseline is fp32" in comparison.warnings[0]


def test_variants_that_differ_only_by_chance_get_a_verdict_at_the_stated_rate(tmp_path):
    noise = random.Random(0)
    write_variant(tmp_path, "fp32")
    for index in range(200):
        write_variant(tmp_path, f"v{index}", [noise.gauss(0, 0.01) for _ in range(3)], lr=index)
    verdicts = [result.verdict for result in compare(tmp_path).results[1:]]
    assert 2 <= sum(" by " in each for each in verdicts) <= 19  # 10 ± 3 standard deviations


def test_few_or_unpaired_seeds_tell_nothing(tmp_path):
    write_variant(tmp_path, "fp32")
    write_variant(tmp_path, "one", [-0.5], **FAST)
    write_variant(tmp_path, "two", [-0.5, -0.501], dtype="fp16")
    for seed in (7, 8):
        write_run(tmp_path / f"apart-seed{seed}", seed=seed, lr=1, **FAST)
    comparison = compare(tmp_path)
    assert comparison["one"].verdict == comparison["apart"].verdict == "too few seeds to tell"
    assert (comparison["one"].gap.mean, comparison["apart"].gap) == (-0.5, None)
    assert comparison["two"].verdict == "better by 0.5005"
    assert picks(comparison) == ("fp32", "fp32")
    assert comparison.warnings == [
        "Seeds without a baseline result are in the mean but not in the gap: apart."
    ]


@pytest.mark.parametrize("ending", [dict(status="diverged"), dict(val_loss="nan"), dict(val_loss=math.inf)])
def test_one_diverged_seed_leaves_a_variant_without_a_mean(tmp_path, ending):
    write_variant(tmp_path, "fp32")
    edit(write_variant(tmp_path, "risky", **FAST)[2] / "summary.json", **ending)
    comparison = compare(tmp_path)
    risky = comparison["risky"]
    assert (risky.verdict, risky.val_loss, risky.gap) == ("diverged in 1 of 3 seeds", None, None)
    assert picks(comparison) == ("fp32", "fp32")
    assert "risky seed 3 at step 50" in comparison.warnings[0]

    against = compare(tmp_path, baseline="risky")
    assert against["fp32"].gap.pairs == 2
    assert picks(against) == ("fp32", "fp32")
    assert "The baseline diverged" in against.warnings[1]


@pytest.mark.parametrize(
    "difference, verdict, warning",
    [
        (dict(data="d2"), "not comparable: other data", "d2.txt, tokenizer bytes, against d1.txt"),
        (dict(steps=100), "no measurable difference", "Trained on 6,400 tokens and the baseline on 3,200"),
        (dict(device="Big"), "no measurable difference", "Other hardware (Big) than the baseline's (Chip)"),
    ],
)
def test_an_unfair_match_is_warned_of_and_not_recommended(tmp_path, difference, verdict, warning):
    write_variant(tmp_path, "fp32")
    write_variant(tmp_path, "other", **FAST, **difference)
    comparison = compare(tmp_path)
    assert comparison["other"].verdict == verdict
    assert [warning in each for each in comparison.warnings] == [True]
    assert picks(comparison) == ("fp32", "fp32")


@pytest.mark.parametrize(
    "file, change, warning",
    [
        ("config.json", dict(validation={"windows": 200, "length": 16}), "200 windows of 16 tokens"),
        ("config.json", dict(devices=[{"name": "Chip"}] * 2), "Other hardware (2 × Chip)"),
        ("config.json", dict(devices=None), "No hardware on record"),
        ("config.json", dict(precision=None), "natively"),
        ("summary.json", dict(tokens_per_sec=None), "No speed on record"),
        ("summary.json", dict(worse_than_guessing=True), "worse than guessing"),
    ],
)
def test_what_keeps_a_variant_from_being_the_fastest_is_said(tmp_path, file, change, warning):
    write_variant(tmp_path, "fp32")
    for run in write_variant(tmp_path, "other", **FAST):
        edit(run / file, **change)
    comparison = compare(tmp_path)
    assert [warning in each for each in comparison.warnings] == [True]
    assert picks(comparison)[0] == "fp32"


def test_speeds_on_different_hardware_are_not_pooled(tmp_path):
    write_variant(tmp_path, "fp32")
    for seed, (device, speed) in enumerate([("Chip", 500), ("Big", 9000), ("Big", 9000)], 1):
        write_run(tmp_path / f"mixed-seed{seed}", seed=seed, dtype="bf16", device=device, speed=speed)
    comparison = compare(tmp_path)
    assert comparison["mixed"].cost("tokens_per_sec") == 500
    assert "Seeds ran on different hardware" in comparison.warnings[0]


def test_among_peaks_that_are_close_the_smaller_state_wins(tmp_path):
    for run, peak in zip(write_variant(tmp_path, "fp32"), (100, 101, 104), strict=True):
        edit(run / "summary.json", peak_memory_bytes=peak)
    write_variant(tmp_path, "bf16", dtype="bf16", memory=106, state=8)
    write_variant(tmp_path, "hungry", dtype="fp16", memory=200, state=4)
    chosen = compare(tmp_path).recommendation
    assert [result.label for result in (chosen.smallest, *chosen.as_small)] == ["bf16", "fp32"]


def test_the_baseline_can_be_named_and_a_fallback_is_said(tmp_path):
    write_sweep(tmp_path)
    assert compare(tmp_path, baseline="int8")["fp32"].verdict == "better by 0.0110"
    assert compare(tmp_path, baseline=f"{tmp_path}/int8-seed2/").baseline.label == "int8"
    with pytest.raises(InputError, match="Did you mean bf16"):
        compare(tmp_path, baseline="bf-16")
    without = compare(*tmp_path.glob("[bi]*"))
    assert without.baseline.label == "bf16" and "--baseline" in without.warnings[0]
