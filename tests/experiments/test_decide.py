"""`sweep --until-decided`: its rounds on made-up losses, its error rate, and one real sweep."""

import functools
import json
import random

import numpy as np
import pytest

from benchmarks import stopping
from llm_quant.experiments.compare import compare
from llm_quant.experiments.compare.intervals import margin
from llm_quant.experiments.decide import until_decided
from llm_quant.experiments.sweep.grid import Candidate
from llm_quant.experiments.sweep.manifest import Manifest, read_manifest
from tests.experiments.compare.folders import write_run
from tests.experiments.sweeps import states, sweep, write_sweep
from tests.train import TINY, train

# Each variant's gap, and the noise in it.
LAWS = {"fp32": (0, 0), "clear": (0, 0.0001), "bad": (0.5, 0.001), "noisy": (0, 0.006), "edge": (0.02, 0.005)}


def made_up(rounds, steps, candidates, out):
    rounds.append([each.name for each in candidates])
    for each in candidates:
        if not (out / each.name).exists():
            loss = 2 + each.seed + random.Random(each.name).gauss(*LAWS[each.variant])
            recipe = None if each.variant == "fp32" else each.variant
            write_run(out / each.name, loss, seed=each.seed, recipe=recipe, steps=steps)
    Manifest(out, seed_budget=10).write()


def decide(out, steps=50):
    candidates = [Candidate(f"{name}-seed{n}", TINY, (), None, seed=n) for n in range(1, 11) for name in LAWS]
    rounds = []
    return until_decided(candidates, out, functools.partial(made_up, rounds, steps), 3, print), rounds


def test_seeds_go_only_to_open_verdicts_and_to_their_baseline(tmp_path):
    found, rounds = decide(tmp_path)
    seeds = {each.label: len(each.variant.runs) for each in found.results}
    assert 3 < seeds.pop("noisy") < 10 and seeds == {"fp32": 10, "clear": 3, "bad": 3, "edge": 10}
    assert [each.label for each in found.results if each.is_open] == ["edge"]
    assert decide(tmp_path)[1] == rounds


def test_short_runs_get_no_verdict_and_no_further_seeds(tmp_path, capsys):
    found, rounds = decide(tmp_path, steps=24)
    assert len(rounds) == 1 and [each.label for each in found.recommendation.within] == ["fp32"]
    assert found["clear"].verdict == "too short to tell" and found["bad"].is_within is False
    assert "more steps and not more seeds: " in capsys.readouterr().out


def test_compare_keeps_the_wider_intervals_however_the_runs_are_named(tmp_path):
    gap = decide(tmp_path)[0]["edge"].gap
    assert compare(tmp_path)["edge"].gap == compare(*tmp_path.glob("*-seed*"))["edge"].gap == gap
    (tmp_path / "sweep.json").unlink()
    assert compare(tmp_path)["edge"].gap.high < gap.high


@pytest.mark.parametrize(("confidence", "budget"), [(0.95, 3), (0.95, 10), (0.8, 6), (0.99, 30)])
def test_all_looks_hold_the_true_gap_together_even_beyond_the_budget(confidence, budget):
    gaps = np.random.default_rng(5).normal(size=(20_000, 40))
    missed = np.any(
        [
            abs(gaps[:, :n].mean(1)) > margin(n, confidence, budget) * gaps[:, :n].std(1, ddof=1)
            for n in range(3, 41)
        ],
        axis=0,
    ).mean()
    assert 0.75 * (1 - confidence) < missed < 1.1 * (1 - confidence)


@pytest.mark.slow
@pytest.mark.parametrize("truth", [0.01, 0.03])
def test_it_takes_fewer_seeds_than_a_fixed_design_of_its_power(truth):
    sweeps = stopping.draw(truth, 1000)
    ours = stopping.adaptive(sweeps, truth, stopping.BUDGET)
    assert ours.missed <= 0.05 and ours.seeds < stopping.fixed_seeds(sweeps, ours.decided)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tolerance=0.1"], "--tolerance is for --until-decided"),
        (["--until-decided", "--confidence=1"], "The confidence is 1"),
        (["--until-decided", "--baseline=fp23"], "There are: fp32; int8"),
        (["--until-decided", "--max-seeds=3", "--seeds", 1, 2, 3, 4], "between the 4 seeds"),
        (["--until-decided", "--set=SEED=1"], "both the command line and the axis SEED"),
    ],
)
def test_bad_input_is_refused_before_any_run(tmp_path, capsys, flags, message):
    file = write_sweep(tmp_path, 'axes = {"quantization": {"fp32": None, "int8": "int8"}}')
    assert sweep(file, tmp_path / "out", *flags, code=2) is None
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_real_sweep_stops_where_it_has_decided_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    axes = {"p": {"fp32": {}, "int8": {"quantization": "int8"}, "idle": {"optimizer.lr": 1e-9}}, "SEED": [7]}
    file, out = write_sweep(tmp_path, f"axes = {axes}"), tmp_path / "out"
    flags = ["--until-decided", "--max-seeds=4", "--tolerance=0", "--baseline=fp32", "--set=EVAL_BATCHES=10"]
    flags += [f"--set=INIT_FROM={train(tmp_path / 'start', {'MAX_STEPS': 1}).path}", "--set=MAX_STEPS=50"]
    manifest = sweep(file, out, *flags, "--set=SPLIT=8,2")
    expected = [f"{name}-seed{n}" for name in ("fp32", "int8", "idle") for n in (7, 8, 9)]
    assert states(out) == dict.fromkeys([*expected, "fp32-seed10", "int8-seed10"], "finished")
    assert "Open, with no seed left to add: int8." in capsys.readouterr().out

    sweep(file, out, *flags, "--set=SPLIT=8,2", "--max-seeds=5")
    assert "planned for 4 seeds" in capsys.readouterr().err and read_manifest(out).seed_budget == 4
    assert len(states(out)) == 13 and json.loads((out / "sweep.json").read_text())["sweep_format"] == 2
    assert {manifest.log(name).read_text().count("== started") for name in states(out)} == {1}
