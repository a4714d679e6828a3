import pickle
import random
import statistics
from types import SimpleNamespace

import pytest
import torch

from logging_hooks import Loop, SpeedHook, paused, peak_tflops, ranks, record, run_summary
from tests.logging_hooks.tools import (
    Collect,
    EachStep,
    FakeTime,
    batches,
    fail_at,
    fit,
    launch,
    make_trainer,
    report_error,
    stock,
)
from tests.ranks import run_ranks


@pytest.fixture
def time(monkeypatch):
    monkeypatch.setattr(record, "perf_counter", FakeTime())
    return record.perf_counter


def gpt2_small_on_a40():
    launch()
    time = record.perf_counter = FakeTime()
    peak = peak_tflops("NVIDIA A40", {"bf16": 1})
    speed = SpeedHook(tokens_per_sample=256, flops_per_token=770_448_384, peak_tflops=peak)
    readers = [stock.ThroughputHook(tflop_per_step=1), stock.LogMetricByStepHook()]
    sink = Collect()
    fit(time.steps_take(0.074377), *readers, speed, sink, steps=1)
    return getattr(sink, "rows", None)


def test_two_a40s_beside_the_stock_hooks():
    (row,), other_rank = run_ranks(gpt2_small_on_a40, 2)
    assert round(row["samples_per_sec"], 2) == 107.56
    assert row["tokens_per_sec"] == pytest.approx(107.56 * 256, rel=1e-4)
    assert (round(row["tflops"], 1), round(row["mfu"], 1)) == (10.6, 7.1)
    assert other_rank is None


def test_unknown_rates_are_absent(time):
    fit(time.steps_take(2), SpeedHook(samples_per_step=10), sink := Collect(), steps=1)
    assert sink.rows[0]["samples_per_sec"] == 5
    assert not {"tokens_per_sec", "tflops", "mfu"} & set(sink.rows[0])


def test_pauses_are_left_out_even_when_nested(time):
    def save(trainer, step):
        with paused(trainer):
            time.advance(100)
            with paused(trainer):
                time.advance(100)
            time.advance(100)

    fit(time.steps_take(1, 2), EachStep(save), SpeedHook(), sink := Collect(), steps=2)
    assert sink.column("step_time_s") == [1, 2]


def test_work_queued_on_a_gpu_counts_where_it_was_queued(time, monkeypatch):
    queue = []

    def synchronize():
        while queue:
            time.advance(queue.pop())

    def update_and_validate(trainer, step):
        queue.append(step)
        if step == 2:
            with paused(trainer):
                queue.append(100)

    monkeypatch.setattr(ranks, "on_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(query=lambda: not queue))
    fit(EachStep(update_and_validate), SpeedHook(), sink := Collect())
    assert sink.column("step_time_s") == [1, 2, 3]


def test_hooks_count_but_opening_sinks_and_stock_evaluation_do_not(time):
    class Slow(stock.BaseHook):
        def before_train(self, trainer):
            time.advance(100)

        def after_test_iter(self, trainer, *outputs):
            time.advance(100)

        def after_train_iter(self, trainer, *outputs):
            time.advance(0.5)

    hooks = time.steps_take(1, 1), SpeedHook(), Slow(priority=200), (sink := Collect())
    fit(*hooks, steps=1, epochs=2, test_dataloader=batches(2))
    assert sink.column("step_time_s") == [1, 1.5]


@pytest.mark.parametrize(
    ("seconds", "mean", "median"),
    [((9,), 9, 9), ((9, 8), 8, 8), ((9, 8, 7), 7, 7), ((9, 8, 7, 1), 1, 1), ((9, 9, 9, 1, 2, 27), 10, 2)],
)
def test_rates_are_work_over_time_after_the_warm_up(time, seconds, mean, median):
    trainer = fit(time.steps_take(*seconds), SpeedHook(), steps=len(seconds))
    assert run_summary(trainer) == pytest.approx(
        {"samples_per_sec": 4 / mean, "step_time_s": mean, "median_step_time_s": median}
    )


def test_a_stall_lowers_every_rate_and_mfu(time):
    seconds = [5, 5, 5, *[0.125] * 8, 19]
    speed = SpeedHook(samples_per_step=10, tokens_per_sample=100, flops_per_token=2e9, peak_tflops=4)
    summary = run_summary(fit(time.steps_take(*seconds), speed, steps=len(seconds)))
    tokens_per_sec = 9 * 1000 / 20
    assert summary["tokens_per_sec"] == pytest.approx(tokens_per_sec)
    assert (summary["tflops"], summary["mfu"]) == pytest.approx((0.9, 22.5))


def test_steps_of_unequal_work_count_by_their_work():
    speed = SpeedHook()
    for step, (samples, seconds) in enumerate([(8, 9)] * 3 + [(8, 1), (2, 4)], 1):
        speed.recall({"step": step, "step_time_s": seconds, "samples_per_sec": samples / seconds})
    speed.after_train(trainer := make_trainer())
    assert run_summary(trainer)["samples_per_sec"] == pytest.approx(10 / 5)


def test_rates_leave_out_the_warm_up_of_every_start(time):
    history = []
    for seconds in ((9, 9, 9, 1), (9, 9), (9, 9, 9, 2), (9, 9, 9, 6)):
        hooks = time.steps_take(*seconds), (speed := SpeedHook()), (sink := Collect())
        for row in history:
            speed.recall(row)
        trainer = fit(*hooks, steps=len(seconds), start=len(history))
        history += sink.rows
    assert [row["step"] for row in history] == list(range(1, 15))
    assert [row["resumed_from"] for row in history if "resumed_from" in row] == [4, 6, 10]
    assert run_summary(trainer)["step_time_s"] == 3


def test_the_median_of_a_long_run_is_good_to_four_digits_and_takes_no_more_room():
    generator, speed, sizes = random.Random(0), SpeedHook(), []
    seconds = [generator.gauss(0.25, 0.01) for _ in range(100_000)]
    for step, value in enumerate(seconds, 1):
        speed.recall({"step": step, "step_time_s": value})
        if step in (10_000, 100_000):
            sizes.append(len(pickle.dumps(speed)))
    speed.after_train(trainer := make_trainer())
    assert run_summary(trainer)["step_time_s"] == pytest.approx(statistics.fmean(seconds[3:]))
    assert run_summary(trainer)["median_step_time_s"] == pytest.approx(
        statistics.median(seconds[3:]), abs=1e-4
    )
    assert sizes[1] < 1.2 * sizes[0]


def test_a_failed_run_has_its_rates_when_the_sinks_close(time):
    trainer = make_trainer()
    with pytest.raises(RuntimeError):
        fit(sink := Collect(), time.steps_take(5, 2, 1), fail_at(3), SpeedHook(), trainer=trainer)
    report_error(trainer)
    report_error(trainer)
    assert sink.closed == [
        ({"status": "failed", "step_time_s": 2, "median_step_time_s": 2, "samples_per_sec": 2}, True)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(samples_per_step=0), "samples_per_step must be a positive"),
        (dict(peak_tflops=float("nan")), "peak_tflops must be a positive"),
        (dict(flops_per_token=1), "needs tokens_per_sample"),
        (dict(peak_tflops=1), "needs flops_per_token"),
    ],
)
def test_useless_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Loop([SpeedHook(**arguments)]).__enter__()
