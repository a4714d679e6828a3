import io
import math

import pytest
from rich.console import Console
from rich.text import Text

from logging_hooks import TerminalHook
from logging_hooks.sinks import terminal
from tests.logging_hooks.tools import EachStep, FakeTime, fail_at, fit, make_trainer, report_error

NUMBERS = {"loss": 2.5, "tokens_per_sec": 27535.0, "tflops": 10.607, "peak_memory_bytes": 3 * 2**29}
SHOW_CURSOR = "\x1b[?25h"


def show(monkeypatch, *hooks, on_terminal=False, **options):
    """The output of a run with steps of a second each, and a validation at step 3."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "monotonic", time := FakeTime())
    console = Console(file=io.StringIO(), width=80, force_terminal=on_terminal)
    numbers = EachStep(lambda trainer, step: {**NUMBERS, "val_loss": 3.25 if step == 3 else None})
    trainer = make_trainer()
    try:
        fit(
            EachStep(lambda *_: time.advance(1)),
            numbers,
            *hooks,
            TerminalHook(console),
            trainer=trainer,
            **options,
        )
    except RuntimeError:
        report_error(trainer)
    return console.file.getvalue()


def test_a_log_gets_the_first_and_last_steps_validations_and_a_line_every_few_seconds(monkeypatch):
    assert show(monkeypatch, steps=10).splitlines() == [
        "step  1/10  loss 2.500  27.5k tok/s  10.6 TFLOP/s  1.50 GiB",
        "step  3/10  loss 2.500  val 3.250  27.5k tok/s  10.6 TFLOP/s  1.50 GiB",
        "step  8/10  loss 2.500  27.5k tok/s  10.6 TFLOP/s  1.50 GiB  0m02s left",
        "step 10/10  loss 2.500  27.5k tok/s  10.6 TFLOP/s  1.50 GiB",
    ]


def test_a_resumed_run_counts_on_and_times_only_its_own_steps(monkeypatch):
    lines = show(monkeypatch, steps=6, start=1000, max_steps=9000).splitlines()
    assert lines[-1].startswith("step 1006/9000") and lines[-1].endswith("2h13m left")
    assert max(map(len, lines)) <= 80


def test_a_failed_run_shows_its_last_step(monkeypatch):
    nan = EachStep(lambda *_: {"loss": math.nan, "tokens_per_sec": math.nan})
    assert show(monkeypatch, nan, fail_at(3), steps=5).splitlines()[-1].startswith("step 2/5  loss nan")


@pytest.mark.parametrize("hooks", [(), (fail_at(5),)], ids=["finished", "failed"])
def test_a_terminal_gets_a_live_display_and_its_cursor_back(monkeypatch, hooks):
    output = show(monkeypatch, *hooks, on_terminal=True, steps=6)
    lines = [Text.from_ansi(line).plain for line in output.splitlines()]
    assert any(line.startswith("step 4/6  ━") and line.endswith("0m02s left") for line in lines)
    assert "loss 2.500   val 3.250   27.5k tok/s   10.6 TFLOP/s   1.50 GiB" in lines
    assert max(map(len, lines)) <= 80
    assert output.endswith(SHOW_CURSOR)
