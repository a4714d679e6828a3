"""The hooks on ColossalAI's stock Trainer, beside its stock hooks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import logging_hooks
from tests.logging_hooks.tools import (
    BATCH_SIZE,
    Collect,
    EachStep,
    batches,
    fit,
    launch,
    make_trainer,
    stock,
)
from tests.ranks import run_ranks
from tests.wandb_tools import read_offline_run


def observe(trainer):
    """What the stock hooks report, and the time they took it from."""
    seconds = trainer._timer.get_timer("Train-step").get_elapsed_time()
    return {"seconds": seconds, **trainer.states.get("step_metrics", {})}


def stock_script(tflop_per_step, by_step):
    rank = launch(BATCH_SIZE=BATCH_SIZE, NUM_EPOCHS=2)
    seen = []
    # Whether the stock hooks read their metric before or after ours, neither may inflate the other.
    hooks = [stock.LossHook(), stock.ThroughputHook(tflop_per_step=tflop_per_step)]
    hooks += [stock.LogMetricByStepHook(priority=by_step)]
    hooks += [EachStep(lambda trainer, step: seen.append(observe(trainer)), priority=999)]
    fit(*hooks, logging_hooks.WandBHook(), steps=2, epochs=2, seed=rank)
    return seen


@pytest.mark.parametrize(
    ("tflop_per_step", "by_step"), [(3, 10), (0, 500)], ids=["read-before", "read-after"]
)
def test_wandb_hook_alone_on_two_ranks(tmp_path, tflop_per_step, by_step):
    seen = run_ranks(stock_script, 2, tflop_per_step, by_step, env={"WANDB_DIR": str(tmp_path)})
    run = read_offline_run(tmp_path)
    assert [row["step"] for row in run.history] == [1, 2, 3, 4]
    for row, first, second in zip(run.history, *seen, strict=True):
        seconds = (first["seconds"] + second["seconds"]) / 2
        printed = logging_hooks.parse_throughput(first["throughput"])
        assert row["per_step_metrics.samples_per_sec"] == pytest.approx(2 * BATCH_SIZE / seconds)
        assert row["samples_per_sec"] == pytest.approx(printed.samples_per_sec, rel=1e-4)
        tflops = pytest.approx(printed.tflops, rel=1e-4) if tflop_per_step else None
        assert row.get("per_step_metrics.Tflops") == tflops
        assert row["loss"] == pytest.approx((first["loss"] + second["loss"]) / 2)
        assert row["peak_memory_bytes"] == max(row[f"memory/rank_{rank}_peak_bytes"] for rank in (0, 1)) > 0
    assert {"WORLD_SIZE=2", "NUM_EPOCHS=2", "BATCH_SIZE4"} <= set(run.tags)
    assert run.config.items() >= {"BATCH_SIZE": 4, "num_gpus_per_node": 2, "total_gpus": 2}.items()
    assert run.summary.items() >= {"after_train": True, "status": "finished", "steps": 4}.items()
    assert run.exit_code == 0


def count_collectives():
    launch()
    calls, counts = [], []
    for name in ("all_gather", "all_reduce", "broadcast", "barrier"):
        real = getattr(dist, name)
        setattr(dist, name, lambda *args, real=real, **kwargs: calls.append(real) or real(*args, **kwargs))
    hooks = logging_hooks.SpeedHook(), logging_hooks.PeakMemoryHook(), logging_hooks.WeightNormHook()
    fit(*hooks, Collect(), Collect(), EachStep(lambda *_: counts.append(len(calls)), priority=999))
    return counts


def test_one_collective_a_step():
    assert run_ranks(count_collectives, 2) == [[1, 2, 3], [1, 2, 3]]


def pipeline_script():
    from colossalai.legacy.engine.schedule import PipelineSchedule

    torch.cuda.current_device = lambda: "cpu"
    rank = launch(parallel=dict(pipeline=2))
    stage = nn.Linear(8, 16) if rank else nn.Embedding(16, 8)
    trainer = make_trainer(stage, PipelineSchedule(num_microbatches=2))
    seen, sink = [], Collect()
    hooks = stock.LossHook(), stock.ThroughputHook(), stock.LogMetricByStepHook()
    watch = EachStep(lambda trainer, step: seen.append(observe(trainer)), priority=999)
    fit(*hooks, logging_hooks.WeightNormHook(), sink, watch, trainer=trainer, steps=1)
    return seen[0] if rank else sink.rows[0]


def test_the_last_pipeline_stage_reports_through_rank_zero(capsys):
    row, last_stage = run_ranks(pipeline_script, 2)
    assert row["loss"] == pytest.approx(last_stage["loss"])
    assert row["samples_per_sec"] == pytest.approx(BATCH_SIZE / last_stage["seconds"])
    assert capsys.readouterr().out.count("Weight norms are not recorded") == 1


def test_lr_is_the_one_the_step_used():
    trainer = make_trainer()
    halving = torch.optim.lr_scheduler.ExponentialLR(trainer.engine.optimizer.optim, 0.5)
    fit(stock.LRSchedulerHook(halving, by_epoch=False), sink := Collect(), trainer=trainer)
    assert sink.column("lr") == [0.1, 0.05, 0.025]


def test_what_the_trainer_recorded_is_kept_and_users_can_add_to_it():
    values = {"loss": 1.5, "lr": 2.5, "mine/tensor": torch.tensor(3.0), "unmeasured": None}
    fit(EachStep(lambda *_: values), sink := Collect(), steps=1)
    assert sink.rows == [{"step": 1, "loss": 1.5, "lr": 2.5, "mine/tensor": 3.0}]
    assert type(sink.rows[0]["mine/tensor"]) is float


@pytest.mark.parametrize(
    ("text", "rates"),
    [
        ("10.117 sample_per_sec", [10.117, None]),
        ("215.12 sample_per_sec, 24.82 Tflops", [215.12, 24.82]),
        ("inf sample_per_sec, 0 Tflops", [None, None]),
        (object(), [None, None]),
    ],
)
def test_throughput_that_a_hook_offers_only_as_text(text, rates):
    report = EachStep(lambda trainer, step: trainer.states.update(step_metrics={"throughput": text}))
    fit(report, sink := Collect(), steps=1)
    assert sink.column("samples_per_sec") + sink.column("tflops") == pytest.approx(rates)


def test_stock_evaluation_reaches_the_summary():
    fit(loss := stock.LossHook(), sink := Collect(), test_dataloader=batches(3, seed=1))
    ((summary, failed),) = sink.closed
    assert summary["val_loss"] == pytest.approx(loss.test_loss.get_accumulated_value())
    assert (summary["loss"], failed) == (sink.rows[-1]["loss"], False)
