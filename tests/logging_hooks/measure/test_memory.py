import subprocess
import sys

import pytest
import torch

from logging_hooks import PeakMemoryHook, ranks, run_summary
from tests.logging_hooks.tools import (
    Collect,
    EachStep,
    fail_at,
    fit,
    launch,
    make_trainer,
    report_error,
    stock,
)
from tests.ranks import run_ranks

MIB = 2**20


def second_rank_spikes():
    rank = launch()

    def spike(trainer, step):
        if (rank, step) == (1, 2):
            torch.ones(200 * MIB, dtype=torch.uint8)

    trainer = fit(EachStep(spike), PeakMemoryHook(), sink := Collect())
    return getattr(sink, "rows", None), run_summary(trainer)


def test_the_peak_is_the_largest_ranks_and_outlasts_the_allocation():
    (rows, summary), _ = run_ranks(second_rank_spikes, 2)
    before, _, after = rows
    assert 150 * MIB < after["peak_memory_bytes"] - before["peak_memory_bytes"] < 250 * MIB
    assert after["peak_memory_bytes"] == after["memory/rank_1_peak_bytes"]
    assert after["memory/rank_0_peak_bytes"] < after["peak_memory_bytes"] - 150 * MIB
    assert summary["peak_memory_bytes"] == summary["peak_memory_bytes_by_rank"][1]


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_launchers_peak_is_not_inherited():
    child = "from logging_hooks.measure.memory import peak_resident_bytes; print(peak_resident_bytes())"
    launcher = f"import os, sys; b'x' * 2**31; os.execv(sys.executable, [sys.executable, '-c', {child!r}])"
    assert 0 < int(subprocess.check_output([sys.executable, "-c", launcher])) < 2**31


class Allocator:
    """Stands in for CUDA's statistics."""

    def __init__(self, monkeypatch):
        self.reset()
        monkeypatch.setattr(ranks, "on_gpu", lambda: True)
        monkeypatch.setattr(torch.cuda, "memory_stats", self.stats)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)

    def reset(self):
        self.peak = 10

    def use(self, size):
        self.peak = max(self.peak, size)

    def stats(self, device):
        assert device == 3
        return {
            "allocated_bytes.all.current": 10,
            "allocated_bytes.all.peak": self.peak,
            "reserved_bytes.all.current": 20,
            "reserved_bytes.all.peak": 2 * self.peak,
        }


def test_the_cuda_peak_survives_resets(monkeypatch):
    allocator = Allocator(monkeypatch)

    class Resets(stock.BaseHook):  # when LogMemoryByEpochHook does
        def before_train(self, trainer):
            allocator.reset()

        after_train_epoch = before_train

    allocator.use(50)  # building the model
    late_use = EachStep(lambda trainer, step: allocator.use(70 if step == 1 else 30), priority=999)
    fit(Resets(priority=10), PeakMemoryHook(), late_use, sink := Collect(), steps=1, epochs=2)
    assert sink.column("peak_memory_bytes") == [50, 70]
    assert sink.column("memory/peak_reserved_bytes") == [100, 140]
    assert (sink.rows[1]["memory/allocated_bytes"], sink.rows[1]["memory/reserved_bytes"]) == (10, 20)


@pytest.mark.parametrize("failing_step", [1, 2])
def test_the_step_that_failed_counts(monkeypatch, failing_step):
    allocator, trainer = Allocator(monkeypatch), make_trainer()
    use = EachStep(lambda trainer, step: allocator.use(100 * step))
    with pytest.raises(RuntimeError):
        fit(use, fail_at(failing_step), PeakMemoryHook(), trainer=trainer)
    monkeypatch.delattr(ranks, "gather_numbers")  # other ranks may be dead
    report_error(trainer)
    assert run_summary(trainer)["peak_memory_bytes"] == 100 * failing_step


def test_earlier_starts_count_towards_the_runs_peak():
    hook = PeakMemoryHook()
    hook.recall({"step": 1, "peak_memory_bytes": 2**50})
    trainer = fit(hook, start=1)
    assert run_summary(trainer)["peak_memory_bytes"] == 2**50


@pytest.mark.gpu
def test_a_real_cuda_peak():
    def spike(trainer, step):
        torch.empty(64 * MIB if step == 1 else 1, dtype=torch.uint8, device="cuda")

    trainer = make_trainer()
    trainer.engine.model.cuda()
    reset = EachStep(lambda *_: torch.cuda.reset_peak_memory_stats(), priority=999)
    fit(EachStep(spike), reset, PeakMemoryHook(), sink := Collect(), trainer=trainer)
    assert min(sink.column("peak_memory_bytes")) >= 64 * MIB
