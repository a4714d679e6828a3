"""`compare` judges only runs that are alike, and a sweep keeps its points so."""

import json

import pytest

from llm_quant.experiments.compare import compare
from tests.experiments.compare.folders import edit, write_variant
from tests.experiments.sweeps import sweep, write_sweep
from tests.train import TEXT, TINY, Folder, train

# 40 windows of 16 tokens, which is enough for a verdict.
VALIDATED = {"SPLIT": (9, 1, 0), "EVAL_BATCHES": 10}


def train_seeds(root, name, **settings):
    for seed in (1, 2):
        train(root / f"{name}-seed{seed}", {**VALIDATED, "MAX_STEPS": 4, "SEED": seed, **settings})


def test_a_lengthened_run_is_not_judged_against_a_straight_one(tmp_path):
    train_seeds(tmp_path, "fp32", MAX_STEPS=2)
    train_seeds(tmp_path, "fp32")
    train_seeds(tmp_path, "straight", **{"model.dtype": "bf16"})
    train_seeds(tmp_path, "alike", **{"model.dtype": "bf16"}, MAX_STEPS=2)
    train_seeds(tmp_path, "alike", **{"model.dtype": "bf16"})
    comparison = compare(tmp_path)
    straight = comparison["straight"]
    assert (straight.verdict, straight.gap) == ("not comparable: changed in mid-run", None)
    assert ["schedule changed after step 2" in each for each in comparison.warnings].count(True) == 1
    assert straight not in comparison.recommendation.within
    assert comparison["alike"].gap.pairs == 2


def test_runs_from_weights_that_changed_are_not_judged(tmp_path):
    source, runs = tmp_path / "source", tmp_path / "runs"
    train(source, {"MAX_STEPS": 1})
    train_seeds(runs, "fp32", INIT_FROM=source)
    train_seeds(runs, "before", **{"model.dtype": "bf16"}, INIT_FROM=source.rename(tmp_path / "moved"))
    train(source, {"MAX_STEPS": 2})
    train_seeds(runs, "after", **{"model.dtype": "bf16"}, INIT_FROM=source)
    comparison = compare(runs)
    assert comparison["after"].verdict == "not comparable: other starting weights"
    assert comparison["before"].gap.pairs == 2


def test_a_handful_of_validation_tokens_gives_no_verdict(tmp_path, capsys):
    few = dict(SPLIT=(len(TEXT.read_bytes()), 4, 0))
    train_seeds(tmp_path, "fp32", **few)
    assert "4 validation tokens, of which each validation scores 3" in capsys.readouterr().out
    train_seeds(tmp_path, "bf16", **{"model.dtype": "bf16"}, **few)
    comparison = compare(tmp_path)
    assert (comparison["bf16"].verdict, comparison["bf16"].gap) == ("too few validation tokens to tell", None)
    assert [each.label for each in comparison.recommendation.within] == ["fp32"]
    assert any("Validated on 3 tokens" in each for each in comparison.warnings)


@pytest.mark.parametrize(
    ("tolerance", "verdict"), [(0.02, "undecided"), (0.064, "undecided"), (0.066, "no measurable difference")]
)
def test_an_interval_wider_than_the_tolerance_is_undecided(tmp_path, tolerance, verdict):
    write_variant(tmp_path, "fp32")
    write_variant(tmp_path, "noisy", (0.02617, -0.02617, 0), dtype="bf16")
    noisy = compare(tmp_path, tolerance=tolerance)["noisy"]
    assert noisy.gap.high == pytest.approx(0.065, abs=1e-4) and noisy.verdict == verdict


@pytest.mark.parametrize("change", [dict(tf32=True), dict(settings={"hooks": ["HalveTheRate"]})])
def test_seeds_that_trained_otherwise_are_not_pooled(tmp_path, change):
    edit(write_variant(tmp_path, "fp32")[2] / "config.json", **change)
    assert sorted(len(each.variant.runs) for each in compare(tmp_path).results) == [1, 2]


def test_lengthening_moves_outdated_points_aside_only_when_it_starts_them(tmp_path, capsys):
    out, grid = tmp_path / "out", write_sweep(tmp_path, "")
    sweep(grid, out, "--dry-run", "--seeds", 1)
    before = train(out / "grid-seed1", {"SEED": 1}).rows
    sweep(grid, out, "--dry-run", "--seeds", 1, "--set=MAX_STEPS=12")
    assert "will start again" in capsys.readouterr().err and Folder(out / "grid-seed1").rows == before
    sweep(grid, out, "--dry-run", "--slurm", "--seeds", 1, "--set=MAX_STEPS=12")
    assert Folder(out / "superseded/10-steps/grid-seed1").rows == before and not (out / "grid-seed1").exists()


@pytest.mark.parametrize("setting", ["LR_DECAY=linear", "MAX_STEPS=5", "WARMUP_STEPS=3"])
def test_a_sweep_takes_no_new_seed_under_another_schedule(tmp_path, capsys, setting):
    out, grid = tmp_path / "out", write_sweep(tmp_path, "")
    train(out / "grid-seed1", {"SEED": 1})
    sweep(grid, out, "--dry-run", "--seeds", 1, 2, f"--set={setting}", code=2)
    assert "trained under another schedule" in capsys.readouterr().err


def test_a_sweep_takes_no_new_seed_from_weights_that_changed(tmp_path, capsys):
    source, out = tmp_path / "source", tmp_path / "out"
    train(source, {"MAX_STEPS": 1})
    train(out / "tiny-seed1", {"SEED": 1, "INIT_FROM": source})
    train(source, {"MAX_STEPS": 2})
    sweep(TINY, out, "--dry-run", "--seeds", 1, 2, f"--set=INIT_FROM={source}", code=2)
    assert "the weights behind INIT_FROM have changed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_lengthened_sweep_ends_in_the_points_of_a_long_one(tmp_path):
    out = tmp_path / "out"
    train(out / "tiny-seed1", {"SEED": 1, "MAX_STEPS": 5})
    sweep(TINY, out, "--seeds", 1)
    assert Folder(out / "tiny-seed1").results == train(tmp_path / "whole", {"SEED": 1}).results
    assert len(compare(out).results) == 1
    assert json.loads((out / "superseded/5-steps/tiny-seed1/summary.json").read_text())["steps"] == 5
