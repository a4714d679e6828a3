import math
import shutil
from statistics import fmean

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

from logging_hooks import TensorBoardHook
from tests.logging_hooks.tools import EachStep, fit
from tests.train import train, write_config
from tests.wandb_tools import read_offline_runs


def scalars(folder, tag):
    """As the reader behind TensorBoard's pages has them, and as the one that scripts use."""
    pages = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    found = [(event.step, make_ndarray(event.tensor_proto).item()) for event in pages.Tensors(tag)]
    scripts = event_accumulator.EventAccumulator(str(folder)).Reload()
    assert str(found) == str([(event.step, event.value) for event in scripts.Scalars(tag)])
    return found


def test_numbers_are_on_the_disk_after_each_step_and_text_gets_a_notice(tmp_path, capsys):
    seen = []
    numbers = EachStep(lambda _, step: {"loss": step / 2, "norm": math.inf, "note": "text"})
    reading = EachStep(lambda *_: seen.append(len(scalars(tmp_path, "loss"))), priority=200)
    fit(numbers, TensorBoardHook(tmp_path), reading, steps=3)
    assert seen == [1, 2, 3]
    assert scalars(tmp_path, "loss") == [(1, 0.5), (2, 1.0), (3, 1.5)]
    assert scalars(tmp_path, "norm")[0] == (1, math.inf)
    assert capsys.readouterr().err.count("note is left out") == 1


@pytest.mark.slow
def test_a_resumed_run_gives_one_curve_at_the_interval(tmp_path):
    settings = dict(TENSORBOARD=True, LOG_STEPS=4, SAVE_STEPS=6, EVAL_STEPS=7)
    run = train(tmp_path, settings, wandb="offline")
    shutil.rmtree(run.checkpoints[0])  # as if killed after step 10, with step 6 saved
    (tmp_path / "summary.json").unlink()
    train(tmp_path, settings, wandb="offline")
    losses = run.column("loss")
    assert len(losses) == 10 and run.rows[6]["resumed_from"] == 6
    steps, means = zip(*scalars(tmp_path / "tensorboard", "loss"), strict=True)
    assert steps == (4, 7, 8, 10)
    assert means == pytest.approx([fmean(losses[a:b]) for a, b in ((0, 4), (4, 7), (4, 8), (8, 10))])
    assert [step for step, _ in scalars(tmp_path / "tensorboard", "val_loss")] == [7, 10]
    sent = [(row["step"], row["loss"]) for start in read_offline_runs(tmp_path) for row in start.history]
    assert sent == [(step, pytest.approx(mean)) for step, mean in zip(steps, means, strict=True)]  # to W&B


def test_listing_the_hook_changes_its_arguments(tmp_path):
    config = write_config(tmp_path, f"hooks = [dict(type='TensorBoardHook', directory='{tmp_path}/board')]")
    train(tmp_path / "run", dict(TENSORBOARD=True, LOG_STEPS=2, MAX_STEPS=3), config=config)
    assert [step for step, _ in scalars(tmp_path / "board", "loss")] == [2, 3]
    assert not (tmp_path / "run" / "tensorboard").exists()
