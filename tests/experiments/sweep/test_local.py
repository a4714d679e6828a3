"""Sweeps that run on this machine, in real processes."""

import errno
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest
import torch

from llm_quant.errors import InputError
from llm_quant.experiments.plan import target
from llm_quant.experiments.sweep import local
from llm_quant.experiments.sweep.local import run_locally
from tests.cluster import wait_until
from tests.experiments.sweeps import (
    AWKWARD,
    SECRET,
    files_with,
    logs,
    start_sweep,
    states,
    status,
    sweep,
    write_sweep,
)
from tests.processes import PATIENCE, WAIT_FOR_A_STOP, assert_all_end, command_lines, family_of
from tests.train import TINY, Folder, arguments, assert_same_weights, train, with_hook
from tests.wandb_tools import read_offline_run


@pytest.mark.parametrize(
    ("flags", "expected", "notice"),
    [
        ([], ["3", "3", "3"], None),
        (["--jobs=2", "--ranks=2"], ["3,1", "3,1", "3,1"], "--jobs 2 runs as 1"),
        (["--jobs=3"], ["3", "1", "2"], None),
    ],
)
def test_points_take_the_first_free_gpus(tmp_path, monkeypatch, capsys, flags, expected, notice):
    given = []

    class EndsAtOnce:
        def __init__(self, manifest, point, environment, node):
            self.node = node
            given.append(environment["CUDA_VISIBLE_DEVICES"])

        def poll(self):
            return 0

    cuda = SimpleNamespace(device_count=lambda: 3, is_available=lambda: True)
    monkeypatch.setattr(target, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(local, "Launch", EndsAtOnce)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,2")
    sweep(TINY, tmp_path / "out", "--seeds", 1, 2, 3, *flags, code=75)
    assert given == expected
    assert re.findall(r"--jobs \d runs as \d", capsys.readouterr().err) == ([notice] if notice else [])


def test_a_driver_that_is_too_old_is_refused_before_any_point(monkeypatch):
    def refuse(device):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    with pytest.raises(InputError, match="cannot use GPU 0"):
        local.find_gpus([])


@pytest.mark.slow
def test_one_failure_stops_nothing_and_only_it_runs_again(tmp_path, capsys):
    out = tmp_path / AWKWARD
    body = "if step == 2 and trainer.engine.optimizer.param_groups[0]['lr'] < 1e-3: raise OSError('no luck')"
    file = write_sweep(
        tmp_path,
        'axes = {"optimizer.lr": {"bad": 1e-4, "wild": 1e30, "good": 1e-2}}',
        with_hook(tmp_path, body),
    )
    manifest = sweep(file, out, code=1)
    assert states(out) == {"bad": "failed", "wild": "diverged", "good": "finished"}
    assert f"bad: OSError: no luck\n  log: {out}/logs/bad.log" in capsys.readouterr().out
    assert "diverged at step" in status(out)["wild"]["cause"]
    assert_same_weights(Folder(out / "good"), train(tmp_path / "alone"))

    with_hook(tmp_path, "pass")
    sweep(file, out, code=3)
    assert states(out)["bad"] == "finished"
    assert [manifest.log(name).read_text().count("== started") for name in manifest.points] == [2, 1, 1]
    runs = [read_offline_run(out / name) for name in ("wild", "good")]
    assert [(run.name, run.group) for run in runs] == [("wild", manifest.group), ("good", manifest.group)]


@pytest.mark.slow
def test_a_failed_rank_shows_its_cause_and_no_secret(tmp_path, monkeypatch, capfd):
    out = tmp_path / AWKWARD
    monkeypatch.setenv("MY_API_KEY", SECRET)
    monkeypatch.setenv("MY_NOTE", AWKWARD)
    body = """
from colossalai.legacy.core import global_context as gpc
assert gpc.config.HF_TOKEN == os.environ["MY_API_KEY"] + "!"
if rank == 1: raise OSError(os.environ["MY_NOTE"])
"""
    config = with_hook(tmp_path, body)
    config.write_text(f"{config.read_text()}\nHF_TOKEN = '{SECRET}!'")
    sweep(config, out, "--ranks=2", code=1)
    assert status(out)["own"]["cause"] == f"OSError: {AWKWARD}", logs(out)
    assert Folder(out / "own").config["layout"]["world_size"] == 2
    assert not files_with(SECRET, out) and SECRET not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("number", "ranks"),
    [
        pytest.param(signal.SIGKILL, 2, marks=pytest.mark.full),
        pytest.param(signal.SIGINT, 1, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, 2, marks=pytest.mark.full),
        pytest.param(signal.SIGKILL, 1, marks=pytest.mark.full),
    ],
)
def test_ranks_save_and_end_with_the_sweep(tmp_path, monkeypatch, number, ranks):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    out = tmp_path / "out"
    config = with_hook(tmp_path, WAIT_FOR_A_STOP)
    config.write_text(f"{config.read_text()}\nHF_TOKEN = ''\nEVAL_BATCHES = 1 + len(HF_TOKEN)")
    job = start_sweep(config, out, f"--ranks={ranks}", f"--set=HF_TOKEN={SECRET}", "--seeds", 1, 2)
    try:
        wait_until(lambda: len(Folder(out / "own-seed1").rows) == 2, explain=lambda: logs(out))
        assert states(out) == {"own-seed1": "running", "own-seed2": "pending"}
        family = family_of(job)
        assert SECRET not in command_lines(family)
    finally:
        job.send_signal(number)
    assert job.wait(PATIENCE) == (-number if number == signal.SIGKILL else 75)
    assert_all_end(family)
    assert states(out) == {"own-seed1": "stopped", "own-seed2": "pending"}, logs(out)
    assert Folder(out / "own-seed1").checkpoints


@pytest.mark.full
def test_points_side_by_side_get_gpus_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    config = with_hook(tmp_path, "print('on', os.environ['CUDA_VISIBLE_DEVICES'])")
    manifest = sweep(config, tmp_path / "out", "--seeds", 1, 2, 3, "--dry-run")
    widths = []
    points = list(manifest.points.values())
    run_locally(manifest, points, {}, 3, ["98", "99"], lambda running: widths.append(len(running)), [])
    assert max(widths) == 2 and set(states(manifest.path).values()) == {"finished"}
    assert (
        "on 98" in manifest.log("own-seed1").read_text() and "on 99" in manifest.log("own-seed2").read_text()
    )


@pytest.mark.full
def test_a_forked_point_has_the_peak_of_a_run_by_itself(tmp_path):
    sweep(TINY, tmp_path / "out")
    command = [sys.executable, "-m", "llm_quant", *arguments(tmp_path / "alone")]
    subprocess.run(command, check=True, capture_output=True)
    forked, alone = (Folder(tmp_path / each).summary["peak_memory_bytes"] for each in ("out/tiny", "alone"))
    assert forked == pytest.approx(alone, rel=0.05)


@pytest.mark.slow
def test_a_log_that_cannot_be_written_ends_the_sweep(tmp_path, monkeypatch, capsys):
    def mark(log, text):
        if text.startswith(local.ENDED):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr(local, "mark", mark)
    sweep(TINY, tmp_path / "out", code=1)
    assert "No space left" in capsys.readouterr().err


@pytest.mark.slow
def test_points_share_their_imports_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # a fork would hang, had the imports started OpenMP's threads
    body = """
if step == 1:
    in_parallel = torch.ones(2**20).exp().sum().item() > 0
    print("parent", os.getppid(), "saw", getattr(torch, "left_behind", None), in_parallel)
    torch.left_behind = True
if step == 2 and os.environ["WANDB_NAME"] == "own-seed3": os.kill(os.getppid(), 9); time.sleep(60)
"""
    sweep(with_hook(tmp_path, body), tmp_path / "out", "--seeds", 1, 2, 3, 4, code=1)
    assert list(states(tmp_path / "out").values()) == ["finished", "finished", "failed", "finished"]
    seen = re.findall(r"parent (\d+) saw None True", logs(tmp_path / "out"))
    assert sorted(Counter(seen).values()) == [1, 3] and not any(map(psutil.pid_exists, map(int, seen)))
