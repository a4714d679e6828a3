"""What a sweep plans, what it refuses, and what it writes before anything runs."""

import json
import shutil

import pytest

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.experiments.sweep import grid
from llm_quant.experiments.sweep.grid import read_grid
from llm_quant.experiments.sweep.snapshot import Snapshots
from tests.experiments.sweeps import AWKWARD, SECRET, config_of, files_with, states, sweep, write_sweep
from tests.memory_cap import run_capped
from tests.train import TEXT, TINY, train, write_config

ROOT = TINY.parents[1]


def plan(tmp_path, text, *flags, **options):
    return sweep(write_sweep(tmp_path, text), tmp_path / "out", "--dry-run", *flags, **options)


def test_axes_multiply_seed_by_seed_without_the_excluded(tmp_path):
    text = """
import torch
settings = {"MAX_STEPS": 3}
axes = {
    "precision": {"fp32": {}, "int8": {"model.dtype": torch.bfloat16, "quantization": "int8"}},
    "SEED": range(1, 3),
    "optimizer.lr": [1e-3, 0.01],
}
exclude = [{"precision": "int8", "optimizer.lr": 0.01}]
"""
    manifest = plan(tmp_path, text)
    variants = ["fp32-lr=0.001", "fp32-lr=0.01", "int8-lr=0.001"]
    assert list(manifest.points) == [f"{variant}-seed{seed}" for seed in (1, 2) for variant in variants]
    config = config_of(manifest, "int8-lr=0.001-seed2")
    assert (config.seed, config.max_steps, config.optimizer.lr) == (2, 3, 1e-3)
    assert config.model["dtype"] == "bf16" and config.quantization["decoder"].name == "int8"
    assert set(states(tmp_path / "out").values()) == {"pending"}


def test_exclude_can_be_a_function(tmp_path):
    text = 'MOST = 2\naxes = {"model.depth": [1, 2, 3]}\nexclude = lambda point: point["model.depth"] > MOST'
    assert list(plan(tmp_path, text).points) == ["depth=1", "depth=2"]


def test_config_files_are_named_after_themselves(tmp_path):
    other = write_config(tmp_path, "BATCH_SIZE = 2")
    assert list(sweep([TINY, other], tmp_path / "a", "--dry-run").points) == ["tiny", "own"]
    seeded = sweep([TINY, other], tmp_path / "b", "--dry-run", "--seeds", 7, 8)
    assert list(seeded.points) == ["tiny-seed7", "own-seed7", "tiny-seed8", "own-seed8"]


def test_ranks_follow_the_layout_unless_given(tmp_path):
    text = 'axes = {"layout": {"one": {}, "tp": {"parallel.tensor.size": 2}, "dp": {"ranks": 4}}}'
    assert [point.ranks for point in plan(tmp_path, text).points.values()] == [1, 2, 4]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('axes = {"model.num_heads": [4, 5]}', [], "Run num_heads=5: "),
        ('axes = {"MAX_STEP": [1]}', [], "Did you mean MAX_STEPS?"),
        (
            'axes = {"model.dtype": ["bf16", "bfloat16"]}',
            [],
            "dtype=bf16 and dtype=bfloat16 are the same run",
        ),
        ('axes = {"SAVE_STEPS": [1, 2]}', [], "are the same run"),
        ('axes = {"WEIGHT_UPDATE": ["master", "nearest"]}', [], "are the same run"),
        ('axes = {"SEED": [1, 1]}', [], "2 runs are called grid-seed1"),
        ('axes = {\n"SEED": 3}', [], "grid.py, line 3: axes['SEED'] = 3: it must be a list of values"),
        ('axes = {"SEED": []}', [], "a list of values"),
        ('axes = {"SEED": {"a": 1}}', [], "a list of values."),
        ("seeds = [1, 2]", [], "Seeds are an axis"),
        ('axes = {"SEED": [1]}', ["--set=SEED=2"], "both the command line and the axis SEED"),
        ('axes = {"a": {"x": {"SEED": 1}}, "SEED": [2]}', [], "both the axis a and the axis SEED"),
        ('axes = {"SEED": [1]}\nexclude = [{"SEED": 2}]', [], "one of [1]"),
        ('axes = {"SEED": [1]}\nexclude = [{"SEEDS": 1}]', [], "Did you mean SEED?"),
        ('axes = {"SEED": [1]}\nexclude = [{"SEED": 1}]', [], "leaves no run"),
        ('axes = {"SEED": [1]}\nexclude = lambda point: point["x"]', [], "exclude failed: KeyError"),
        ('axis = {"SEED": [1]}', [], "Did you mean axes?"),
        ("MAX_STEPS = 3", [], 'settings = {"MAX_STEPS": ...}'),
        ('axes = {"loss": [print]}', [], "Build other objects in the base config"),
        ('axes = {"p": {"logs": {}}}', [], "uses that name itself"),
        ('axes = {"BATCH_SIZE": [4, 4000]}', [], "Run BATCH_SIZE=4000: The corpus has"),
        ('base = "gone.py"', [], "base: there is no"),
        ("axes = {", [], "line 2"),
        ("", ["--partition=gpu"], "Add --slurm"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, capsys, text, flags, message):
    plan(tmp_path, text, *flags, code=2)
    error = capsys.readouterr().err
    assert message in error and error.count("llm-quant: ") == 1
    assert not (tmp_path / "out").exists()


def test_the_limit_on_points_counts_all_files_and_seeds(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(grid, "_MOST_POINTS", 4)
    files = [TINY, write_config(tmp_path, "BATCH_SIZE = 2")]
    assert len(sweep(files, tmp_path / "fits", "--dry-run", "--seeds", 1, 2).points) == 4
    sweep(files, tmp_path / "out", "--dry-run", "--seeds", 1, 2, 3, code=2)
    assert "6 runs, and a sweep takes 4" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize(
    ("axes", "message"),
    [
        pytest.param('{"SEED": range(10**12)}', "has over 100,000 values", marks=pytest.mark.slow),
        pytest.param(
            'dict.fromkeys(["SEED", "MAX_STEPS", "model.depth"], range(1, 10_001))',
            "axes give 1,000,000,000,000 runs",
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_trillion_points_are_refused_in_little_memory(tmp_path, axes, message):
    file = write_sweep(tmp_path, f"axes = {axes}")
    result = run_capped("llm_quant.experiments.sweep.resume", 256, "sweep", file, f"--out={tmp_path}/out")
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "axis",
    [
        '"MAX_STEPS": [1, 2]',
        '"LR_DECAY": ["linear", "cosine"]',
        '"COMPILE": [False, True]',
        '"SPLIT": [(9, 1), (8, 2)]',
        '"NUM_MICRO_BATCHES": [1, 2]',
        '"model.checkpoint": [False, True]',
    ],
)
def test_schedule_data_and_speed_make_other_runs(tmp_path, axis):
    assert len({point.signature for point in plan(tmp_path, f"axes = {{{axis}}}").points.values()}) == 2


def test_the_corpus_is_tokenized_once_and_pinned(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LLM_QUANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DATA", str(TEXT))
    manifest = plan(tmp_path, "", "--seeds", 1, 2, data=None)
    assert capsys.readouterr().err.count("Tokenizing") == len(list(tmp_path.glob("cache/*.bin"))) == 1
    monkeypatch.delenv("DATA")
    assert config_of(manifest, "grid-seed2").data == str(TEXT)


def test_a_snapshot_outlives_its_files_and_keeps_their_place(tmp_path):
    folder = tmp_path / "configs"
    (folder / "sub").mkdir(parents=True)
    shutil.copy(TEXT, folder / "corpus.txt")
    data = 'from pathlib import Path\nDATA = Path(__file__).with_name("corpus.txt")\n'
    (folder / "parent.py").write_text(TINY.read_text() + data, encoding="utf-16")
    (folder / "sub/child.py").write_text("from ..parent import *\nMAX_STEPS = 7")
    manifest = sweep(folder / "sub/child.py", tmp_path / "out", "--dry-run", data=None)

    (folder / "sub/child.py").write_text("from ..parent import *\nMAX_STEPS = 9")
    assert sweep(folder / "sub/child.py", tmp_path / "out", "--dry-run", data=None).points["child"].steps == 9
    (folder / "parent.py").unlink()
    config = config_of(manifest, "child")
    assert (config.max_steps, config.batch_size, config.data) == (7, 4, str(folder / "corpus.txt"))


@pytest.mark.parametrize(
    "value", [AWKWARD, "2024", " none ", "two\nlines", "é[red]", (1, [2.5, {"a": None}])]
)
def test_values_arrive_as_written(tmp_path, value):
    base = write_config(tmp_path, "NOTE = 0\nSEED = len(repr(NOTE))")
    file = write_sweep(tmp_path, f'axes = {{"NOTE": [{value!r}]}}', base)
    manifest = sweep(file, tmp_path / "out", "--dry-run")
    (name,) = manifest.points
    assert config_of(manifest, name).values["NOTE"] == value
    assert not set(name) & set(" '\"$/\n[")


@pytest.mark.parametrize(
    "line",
    [
        f"HF_TOKEN = {SECRET!r}  # HF_TOKEN = {SECRET}x",
        f'HF_TOKEN = os.environ.get("NOT_SET", {SECRET!r})',
        f'HF_TOKEN = dict(api_key=("{SECRET[:9]}"\n    "{SECRET[9:]}"))["api_key"]',
        f'URL = "https://me:{SECRET}@host"\nHF_TOKEN = URL[11:-5]',
    ],
)
def test_a_snapshot_reads_its_secrets_from_the_environment(tmp_path, monkeypatch, line):
    snapshots = Snapshots()
    snapshot = snapshots.take(write_config(tmp_path, f"import os\n{line}"), [])
    snapshots.write(tmp_path / "out")
    assert not files_with(SECRET[9:], tmp_path / "out")
    for name, value in snapshots.secrets.items():
        monkeypatch.setenv(name, value)
    assert load_config(tmp_path / "out" / snapshot).values["HF_TOKEN"] == SECRET


def test_a_secret_that_cannot_be_left_out_is_refused(tmp_path, capsys):
    sweep(
        write_config(tmp_path, f'HF_TOKEN = "{SECRET}"\nmatch HF_TOKEN:\n    case "{SECRET}": pass'),
        tmp_path / "out",
        "--dry-run",
        code=2,
    )
    plan(tmp_path, f'axes = {{"HF_TOKEN": [{SECRET!r}]}}', code=2)
    error = capsys.readouterr().err
    assert "Read it from os.environ" in error and "in a folder's name" in error and SECRET not in error


def test_planning_again_keeps_what_is_done(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("EXPERIMENT_START_TIME", "first")
    plan(tmp_path, "", "--seeds", 1, 2)
    train(tmp_path / "out/grid-seed1", {"SEED": 1})
    monkeypatch.setenv("EXPERIMENT_START_TIME", "second")
    assert plan(tmp_path, "", "--seeds", 1, 3, "--set=model.checkpoint=True").group == "first"
    printed = capsys.readouterr()
    assert "1 of 2 runs to do" in printed.out and "finished with its earlier settings" in printed.err
    assert states(tmp_path / "out") == {"grid-seed1": "finished", "grid-seed3": "pending"}

    plan(tmp_path, "", "--seeds", 1, "--set=MAX_STEPS=12")
    assert "1 of 1 run to do" in capsys.readouterr().out
    plan(tmp_path, "", "--seeds", 1, "--set=model.depth=1", code=2)
    assert "model.depth was 2, and is now 1" in capsys.readouterr().err


def test_a_newer_or_damaged_manifest_is_refused(tmp_path, capsys):
    file = plan(tmp_path, "").path / "sweep.json"
    for content, message in ((json.dumps({"sweep_format": 99}), "newer llm-quant"), ("{", "is damaged")):
        file.write_text(content)
        assert main(["status", str(file.parent)]) == 2
        assert message in capsys.readouterr().err


def test_the_shipped_sweep_plans(tmp_path):
    manifest = sweep(ROOT / "configs/sweeps/precision.py", tmp_path / "out", "--dry-run")
    variants = ("fp32", "bf16", "int8", "mxfp4")
    assert list(manifest.points) == [f"{variant}-seed{seed}" for seed in (1, 2, 3) for variant in variants]


def test_a_pattern_keeps_its_name_whole_and_a_stored_variant_keeps_its_folders(tmp_path):
    axes = {"quantization.blocks.1": [None], "quantization.blocks.*.mlp": ["int8"], "SEED": [1, 2]}
    file = write_sweep(tmp_path, f"axes = {axes}")
    assert read_grid([file])[0].name == "blocks.1=None-blocks.all.mlp=int8-seed1"
    assert read_grid([file], stored=["1=None-mlp=int8-seed1"])[1].name == "1=None-mlp=int8-seed2"
