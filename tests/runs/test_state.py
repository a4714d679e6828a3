"""`status`, `compare` and `read_state` tell the same facts of every kind of folder."""

import fcntl
import functools
import json
import pkgutil
import shutil
import subprocess
import sys

import pytest

import llm_quant.runs
from llm_quant.cli.main import main
from llm_quant.experiments.compare import compare, to_json
from llm_quant.experiments.sweep.manifest import Array, Manifest, Point
from llm_quant.runs.folder import RunFolder
from llm_quant.runs.state import read_state
from tests.experiments.compare import folders
from tests.experiments.compare.folders import edit
from tests.experiments.sweeps import status

# Each state in the words of `status` and of `compare`, where those are not its own.
write_run = functools.partial(folders.write_run, steps=10)
WORDS = {
    "not started": ("pending", "not started"),
    "queued": ("queued", "not started"),
    "killed": ("failed", "interrupted"),
    "damaged": ("failed", "damaged"),
}


def ended(status, **summary):
    return lambda run: edit(write_run(run, status=status) / "summary.json", **summary)


def without(*names):
    def make(run):
        write_run(run)
        for name in names:
            (run / name).unlink()

    return make


def holding(name, text):
    return lambda run: (write_run(run) / name).write_text(text)


def absent(run):
    pass


def assert_all_agree(sweep, name, step, words=None):
    (run,) = json.loads(to_json(compare(sweep)))["variants"][0]["runs"]
    point = status(sweep)["a"]
    assert (point["state"], run["status"]) == (words or WORDS.get(name, (name, name)))
    assert point["step"] == run.get("steps", 0) == step
    if name is not None:
        state = read_state(RunFolder(sweep / "a"))
        assert (state.name, state.step) == (name, step)


@pytest.fixture
def sweep(tmp_path):
    Manifest(tmp_path, points={"a": Point("a", "a.py", [], 1, 10, "")}).write()
    (tmp_path / "logs").mkdir()
    return tmp_path


FOLDERS = {
    "finished": (ended("finished"), "finished", 10),
    "stopped": (ended("stopped"), "stopped", 5),
    "failed": (ended("failed"), "failed", 5),
    "diverged": (ended("diverged"), "diverged", 5),
    "diverged in the last validation": (ended("finished", val_loss="nan"), "diverged", 10),
    "lengthened, with no step since": (ended("finished", steps=4), "stopped", 4),
    "killed": (lambda run: write_run(run, status=None), "killed", 5),
    "killed before a step": (without("summary.json", "metrics.jsonl"), "killed", 0),
    "no metrics": (without("metrics.jsonl"), "finished", 10),
    "no config": (without("config.json"), "damaged", 10),
    "torn config": (holding("config.json", "{"), "damaged", 10),
    "newer format": (holding("config.json", '{"run_folder_format": 99}'), "damaged", 10),
    "torn summary": (holding("summary.json", "{"), "damaged", 10),
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_the_commands_agree_on_a_folder_in_a_sweep_and_outside(sweep, kind):
    make, name, step = FOLDERS[kind]
    make(sweep / "a")
    assert_all_agree(sweep, name, step)
    (sweep / "sweep.json").unlink()
    assert_all_agree(sweep, name, step)


@pytest.mark.parametrize(
    ("make", "log", "name", "step"),
    [
        (absent, "", "not started", 0),
        (absent, "== started\n== exit code 75\n", "stopped", 0),
        (absent, "== started\nllm-quant: DATA is gone.\n== exit code 2\n", "failed", 0),
        (absent, "== started\n== exit code 137\n", "killed", 0),
        (absent, "== started\n== exit code 0\n", "not started", 0),
        (ended("stopped"), "== started\n== exit code 1\n", "failed", 5),
        (ended("failed"), "== started\n== exit code 137\n", "failed", 5),
        (ended("finished"), "== started\n== exit code 1\n", "finished", 10),
    ],
)
def test_the_commands_agree_on_what_only_a_points_log_shows(sweep, make, log, name, step):
    make(sweep / "a")
    (sweep / "logs/a.log").write_text(log)
    assert_all_agree(sweep, name, step)


def test_a_start_that_has_not_replaced_the_old_summary_is_running(sweep):
    with RunFolder(write_run(sweep / "a", status="stopped")).locked():
        assert_all_agree(sweep, "running", 5)
    with (sweep / "logs/a.log").open("w") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        shutil.rmtree(sweep / "a")
        assert_all_agree(sweep, "running", 0)


@pytest.mark.parametrize(
    ("task", "words"),
    [("PENDING", ("queued", "not started")), ("RUNNING", ("running",) * 2), ("CANCELLED", ("stopped",) * 2)],
)
def test_the_commands_agree_on_what_only_the_queue_shows(sweep, monkeypatch, task, words):
    Manifest(sweep, "", {"a": Point("a", "a.py", [], 1, 10, "")}, [Array("job", ["a"])]).write()
    (sweep / "logs/a.log").write_text("== submitted array1.sbatch\n")
    (sweep / "logs/squeue").write_text(f"#!/bin/sh\necho 'job|7|0|{task}|None'\n")
    (sweep / "logs/squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(sweep))  # where SLURM cannot be asked
    assert_all_agree(sweep, "queued", 0)
    monkeypatch.setenv("PATH", str(sweep / "logs"))
    assert_all_agree(sweep, None, 0, words)


def test_an_imported_log_has_not_failed(tmp_path):
    (tmp_path / "log").write_text("iter 4: loss 3.5000, time 100.00ms, mfu 10.00%\n")
    assert main(["parse-log", str(tmp_path / "log"), f"--out={tmp_path / 'a'}"]) == 0
    assert_all_agree(tmp_path, "imported", 5)


def test_a_users_own_log_is_not_taken_for_a_sweeps(sweep):
    (sweep / "sweep.json").unlink()
    write_run(sweep / "a", status="stopped")
    (sweep / "logs/a.log").write_text("== exit code 1\n")
    assert_all_agree(sweep, "stopped", 5)


def test_the_package_loads_neither_torch_nor_colossalai():
    modules = [each.name for each in pkgutil.iter_modules(llm_quant.runs.__path__, "llm_quant.runs.")]
    code = f"import sys, {', '.join(modules)}; assert not {{'torch', 'colossalai'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
