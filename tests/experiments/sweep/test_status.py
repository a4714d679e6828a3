"""What `status` makes of run folders and logs."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from llm_quant.cli.main import main
from llm_quant.cli.output import new_console
from llm_quant.cli.status import progress
from llm_quant.experiments.sweep.manifest import Manifest, Point
from llm_quant.experiments.sweep.status import Status
from llm_quant.runs.folder import RunFolder
from tests.experiments.compare.folders import config, edit, write_run
from tests.experiments.sweeps import status
from tests.train import train

TRACEBACK = 'Traceback (most recent call last):\n  File "x.py", line 1\n    f()\nKeyError: [red]x[/red]\n'
TIME_LIMIT = "slurmstepd-a: error: *** JOB 7 ON a CANCELLED AT 2025-01-01T00:00:00 DUE TO TIME LIMIT ***\n"


def lay_out(out, log, summary=None, names=("a",)):
    manifest = Manifest(out, "group", {name: Point(name, "x.py", [], 1, 10, name) for name in names})
    (out / "logs").mkdir()
    manifest.write()
    for name in names:
        manifest.log(name).write_text(log)
        (out / name).mkdir()
        (out / name / "config.json").write_text(json.dumps(config()))
        (out / name / "metrics.jsonl").write_text('{"step": 4, "loss": "nan"}\n{"step": 5, "lo')
        if summary:
            (out / name / "summary.json").write_text(json.dumps({"status": summary, "steps": 4}))


@pytest.mark.parametrize(
    ("log", "summary", "state", "cause"),
    [
        (f"== started\n{TRACEBACK}srun: error: task 0\n== exit code 1\n", "failed", "failed", "KeyError: "),
        (
            f"== started\nllm-quant: Rank 1 failed.\n{TRACEBACK}== exit code 1\n",
            "failed",
            "failed",
            "KeyError",
        ),
        ("== started\nllm-quant: DATA is gone.\n== exit code 2\n", "stopped", "failed", "DATA is gone."),
        ("== started\nllm-quant: It diverged.\n== exit code 3\n", "diverged", "diverged", "It diverged."),
        ("== started\nstep 4== exit code 137\n", None, "failed", "killed by SIGKILL"),
        ("== started\nmodule: not found\n== exit code 127\n", None, "failed", "127: module: not found"),
        (f"== started\n{TIME_LIMIT}", None, "failed", "DUE TO TIME LIMIT"),
        (f"== started\n{TRACEBACK}== exit code 1\n== started\n", None, "failed", "killed, with no message"),
        (f"== started\n{'step' * 20}\n" + "step\n" * 50_000 + "== exit code 75\n", "stopped", "stopped", ""),
        (
            "== started\n== exit code 1\n== submitted array2.sbatch\n",
            "failed",
            "stopped",
            "before it started",
        ),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_the_last_attempt_gives_state_and_cause(tmp_path, log, summary, state, cause):
    lay_out(tmp_path, log, summary)
    point = status(tmp_path)["a"]
    assert (point["state"], point["step"], point["steps"], point["loss"]) == (state, 4, 10, "nan")
    assert cause in point.get("cause", "") and point["log"] == str(tmp_path / "logs/a.log")


def test_a_locked_folder_is_running(tmp_path):
    lay_out(tmp_path, "== started\n")
    with RunFolder(tmp_path / "a").locked():
        assert status(tmp_path)["a"]["state"] == "running"


def test_users_text_stays_text(tmp_path, capsys):
    lay_out(tmp_path, f"== started\n{TRACEBACK[:-1]}\x1b[2J\n== exit code 1\n", names=["[bold]a"])
    assert main(["status", str(tmp_path)]) == 0
    assert "[bold]a: KeyError: [red]x[/red]\\x1b[2J\n  log: " in capsys.readouterr().out


def test_plain_runs_have_a_status_too(tmp_path, capsys):
    assert main(["status", str(tmp_path)]) == 2
    assert "holds no sweep and no run" in capsys.readouterr().err
    run = train(tmp_path / "one")
    for folder in (tmp_path, run.path):
        point = status(folder)["one"]
        assert (point["state"], point["step"], point["val_loss"]) == ("finished", 10, run.summary["val_loss"])


@pytest.mark.parametrize("value", [None, "x", "12", [1], {"a": 1}, 1e999])
def test_no_field_of_the_wrong_kind_is_a_crash(tmp_path, value):
    run = write_run(tmp_path / "a")
    for key in ("status", "steps", "val_loss"):
        (run / "summary.json").write_text(json.dumps({"status": "finished", "steps": 10, key: value}))
        (run / "metrics.jsonl").write_text(json.dumps({"step": value, "loss": value}))
        assert main(["status", str(tmp_path)]) == 0
    (run / "summary.json").write_text(json.dumps(value))
    edit(run / "config.json", schedule=value)
    assert main(["status", str(tmp_path)]) == 0


@pytest.mark.parametrize(
    "change", [{"steps": "10"}, {"name": None}, {"name": ""}, {"name": "../a"}, {"name": "a\0"}]
)
def test_a_manifest_that_was_edited_badly_gets_one_message(tmp_path, capsys, change):
    lay_out(tmp_path, "")
    (point,) = json.loads((tmp_path / "sweep.json").read_text())["points"]
    edit(tmp_path / "sweep.json", points=[point | change])
    assert main(["status", str(tmp_path)]) == 2
    assert "sweep.json is damaged" in capsys.readouterr().err


def test_an_exported_model_beside_the_runs_is_left_out(tmp_path, capsys):
    write_run(tmp_path / "a")
    (tmp_path / "export").mkdir()
    (tmp_path / "export/config.json").write_text('{"model_type": "gpt2"}')
    assert status(tmp_path).keys() == {"a"} and "Left out: " in capsys.readouterr().err


def test_an_ascii_locale_and_a_closed_pipe_give_no_traceback(tmp_path):
    lay_out(tmp_path, "", names=["é"])
    command = [sys.executable, "-m", "llm_quant", "status", tmp_path]
    done = subprocess.run(command, env={**os.environ, "PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert b"\\xe9" in done.stdout and not done.stderr
    plain = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert b"Set PYTHONUTF8=1" in subprocess.run(command, env=plain, capture_output=True).stderr
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as closed:
        closed.stdout.close()
        assert not closed.stderr.read()


@pytest.mark.slow
def test_a_thousand_points_need_no_torch(tmp_path):
    lay_out(tmp_path, "== started\n== exit code 75\n", "stopped", [f"p{index}" for index in range(1000)])
    command = [sys.executable, "-X", "importtime", "-m", "llm_quant", "status", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "1,000 runs: 1,000 stopped" in done.stdout
    assert not re.search(r"\| +(torch|numpy|colossalai)$", done.stderr, re.MULTILINE)


def test_a_log_hears_of_a_running_point_once_a_minute(monkeypatch, capsys):
    now = 0

    def read(name):
        return Status(name, "running", now, 200)

    monkeypatch.setattr("llm_quant.cli.status.time", SimpleNamespace(monotonic=lambda: now))
    with progress(new_console(), [read("a")], read) as watch:
        while now < 150:
            watch(["a"])
            now += 1
    assert capsys.readouterr().out.splitlines() == [f"a: running at step {step}/200" for step in (0, 60, 120)]
