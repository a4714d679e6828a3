import pytest
import torch

from logging_hooks import (
    JsonlHook,
    Loop,
    PhaseHook,
    SpeedHook,
    TerminalHook,
    WandBHook,
    WeightNormHook,
    read_metrics,
)
from tests.wandb_tools import read_offline_run


def run_loop(hooks, fails=False, **options):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Loop(hooks, model=model, optimizer=optimizer, **options) as loop:
        for step in range(1, 4):
            loop.step(model(torch.ones(4)).sum() * 0 + step, **({"val_loss": 0.5} if step == 3 else {}))
        if fails:
            raise KeyError


def test_the_hooks_record_a_plain_loop(tmp_path, capsys):
    hooks = [SpeedHook(samples_per_step=8), PhaseHook(), JsonlHook(tmp_path / "rows.jsonl"), TerminalHook()]
    run_loop(hooks, steps_done=10)
    rows = read_metrics(tmp_path / "rows.jsonl")
    assert [(row["step"], row["loss"], row["lr"]) for row in rows] == [
        (11, 1, 0.1),
        (12, 2, 0.1),
        (13, 3, 0.1),
    ]
    assert all(row["samples_per_sec"] == pytest.approx(8 / row["step_time_s"]) for row in rows)
    assert rows[-1]["val_loss"] == 0.5 and "loss 3.000" in capsys.readouterr().out


@pytest.mark.slow
def test_wandb_learns_that_the_loop_failed(tmp_path):
    with pytest.raises(KeyError):
        run_loop([WandBHook(directory=tmp_path)], fails=True)
    run = read_offline_run(tmp_path)
    assert (len(run.history), run.exit_code, run.summary["val_loss"]) == (3, 1, 0.5)


def test_a_hook_that_needs_the_model_says_so():
    with pytest.raises(ValueError, match="WeightNormHook needs the model"), Loop([WeightNormHook()]):
        pass
