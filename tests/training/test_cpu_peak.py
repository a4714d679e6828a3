import itertools
import os

import pytest
import torch

from llm_quant.run_setup import cpu_peak
from llm_quant.run_setup.cpu_peak import Seat, best_peak_tflops, core_shares, measure_peak_tflops
from tests.logging_hooks.tools import FakeTime
from tests.train import train, write_config

cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has a datasheet")


@pytest.fixture
def rates(monkeypatch, tmp_path):
    """What the next measurements give, in an empty cache."""
    monkeypatch.setenv("LLM_QUANT_CACHE", str(tmp_path / "cache"))
    pending = []
    monkeypatch.setattr(cpu_peak, "measure_peak_tflops", lambda precision, threads: pending.pop(0))
    best_peak_tflops.cache_clear()
    yield pending
    best_peak_tflops.cache_clear()


def test_the_rate_is_that_of_the_fastest_matmul_and_nothing_else_changes(monkeypatch):
    time, durations = FakeTime(), itertools.cycle([0.05, 0.04, 0.01, 0.03])
    monkeypatch.setattr(cpu_peak.time, "perf_counter", time)
    monkeypatch.setattr(torch, "mm", lambda *_, out: time.advance(next(durations)))
    state = torch.get_rng_state()
    assert measure_peak_tflops("fp32", 2) == pytest.approx(2 * 512**3 / 0.01 / 1e12)
    assert torch.get_num_threads() == 1 and torch.get_rng_state().equal(state)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "int8"])
def test_only_what_the_cpu_computes_in_has_a_peak(precision):
    is_native = cpu_peak.is_native(cpu_peak._DTYPES[precision], "cpu")
    assert bool(measure_peak_tflops(precision, 1, seconds=0)) == is_native
    assert measure_peak_tflops("fp8", 1) is None


def start(precision="fp32", threads=1):
    best_peak_tflops.cache_clear()
    return best_peak_tflops(precision, threads)


def test_a_busy_moment_is_outvoted(rates):
    rates += [0.2, 1.0, 0.3, 0.4, 0.5]
    assert [start(), start(), start(), start(threads=2), start("bf16")] == [0.2, 1.0, 1.0, 0.4, 0.5]


def test_a_damaged_or_unwritable_cache_leaves_the_fresh_measurement(rates, tmp_path, monkeypatch):
    rates += [9.0, 1.0, 2.0]
    start()
    (file,) = (tmp_path / "cache").iterdir()
    file.write_text("fast")
    assert start() == 1.0
    monkeypatch.setenv("LLM_QUANT_CACHE", str(file))
    assert start() == 2.0


@pytest.mark.parametrize(
    ("seats", "shares"),
    [
        ([Seat("a", (0, 1), 1, 1)] * 2, [1, 1]),
        ([Seat("a", (0, 1), 2, 1)] * 2, [0.5, 0.5]),
        ([Seat("a", (0, 1), 1, 1)] * 8, [0.25] * 8),
        ([Seat("a", (0, 1), 2, 1), Seat("b", (0, 1), 2, 1), Seat("a", (2,), 1, 1)], [1, 1, 1]),
        ([Seat("a", (0, 1), 1, 2)] * 2, [0.5, 0.5]),
    ],
    ids=["a core each", "twice the threads", "more ranks than cores", "apart", "hyperthreads"],
)
def test_ranks_that_share_cores_share_the_peak(seats, shares):
    assert core_shares(seats) == pytest.approx(shares)


@cpu_only
def test_precisions_are_weighted_by_time(rates):
    rates += [1.0, 3.0, None]
    assert cpu_peak.peak_per_rank({"fp32": 0.5, "bf16": 0.5}) == pytest.approx(1.5)
    assert cpu_peak.peak_per_rank({"fp32": 0.5, "fp8": 0.5}) is None


@cpu_only
def test_a_run_says_that_its_peak_is_measured(rates, tmp_path, capsys):
    rates += [0.5]
    run = train(tmp_path / "run", {"MAX_STEPS": 2})
    assert run.column("mfu") == pytest.approx([200 * tflops for tflops in run.column("tflops")])
    assert run.summary["peak_source"] == run.config["peak_source"] == "measured"
    assert "MFU, of the measured peak" in capsys.readouterr().out


@cpu_only
@pytest.mark.slow
def test_two_ranks_on_one_core_get_half_of_it_each(rates, tmp_path):
    rates += [1000.0]  # which no real measurement beats
    alone = start()
    pinning = f"import os\nos.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])"
    run = train(tmp_path / "run", {"MAX_STEPS": 1}, 2, write_config(tmp_path, pinning))
    assert run.config["peak_tflops"] == pytest.approx(alone / 2)
