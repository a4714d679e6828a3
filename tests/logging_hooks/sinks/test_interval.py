import io
import math

import pytest
from rich.console import Console

from logging_hooks import TerminalHook, WandBHook
from logging_hooks.sinks.base import Interval
from tests.logging_hooks.tools import Collect, EachStep, fail_at, fit, make_trainer, report_error

NUMBERS = EachStep(lambda _, step: {"loss": float(step), "lr": step, "val_loss": 9.0 if step == 6 else None})


def test_rows_hold_the_mean_loss_and_keep_validations_and_the_last_step():
    fit(NUMBERS, sink := Collect(log_steps=4), steps=10)
    assert sink.column("step") == sink.column("lr") == [4, 6, 8, 10]
    assert sink.column("loss") == [2.5, 5.5, 6.5, 9.5]
    assert sink.column("val_loss") == [None, 9.0, None, None]


def test_a_rate_is_the_work_over_the_time_and_nothing_rare_or_bad_is_lost():
    interval = Interval(2)
    assert not interval.add(
        {"step": 1, "step_time_s": 1.0, "tokens_per_sec": 12.0, "rare": 7, "loss": math.nan}
    )
    row = interval.add({"step": 2, "step_time_s": 3.0, "tokens_per_sec": 4.0, "loss": 1.0})
    assert math.isnan(row.pop("loss"))
    assert row == pytest.approx({"step": 2, "step_time_s": 2.0, "tokens_per_sec": 24 / 4, "rare": 7})


def test_a_failed_run_writes_its_last_step():
    trainer = make_trainer()
    with pytest.raises(RuntimeError):
        fit(NUMBERS, fail_at(4), sink := Collect(log_steps=10), trainer=trainer, steps=5)
    report_error(trainer)
    assert (sink.column("step"), sink.column("loss")) == ([3], [2.0])


@pytest.mark.parametrize("on_terminal", [False, True])
def test_the_terminal_gets_a_line_for_each_interval(monkeypatch, on_terminal):
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), width=80, force_terminal=on_terminal)
    fit(NUMBERS, TerminalHook(console, log_steps=2), steps=5)
    output = console.file.getvalue()
    assert output.count("/5  loss") == 3
    assert all(f"step {line}" in output for line in ("2/5  loss 1.500", "4/5  loss 3.500", "5/5  loss 5.000"))


@pytest.mark.parametrize("steps", [0, 2.5, True])
def test_the_interval_must_be_a_number_of_steps(steps):
    with pytest.raises(ValueError, match="log_steps must be a whole number"):
        WandBHook(log_steps=steps)
