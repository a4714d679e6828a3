"""The names that the package exports, and the arguments that its hooks keep."""

import subprocess
import sys

import pytest

import logging_hooks
from logging_hooks.record import given_arguments


def test_every_exported_name_resolves():
    assert {"Sink", "WandBHook", "parse_log"} <= set(logging_hooks.__all__)
    assert all(getattr(logging_hooks, name).__name__ == name for name in logging_hooks.__all__)
    assert not hasattr(logging_hooks, "NoSuchHook")


def test_reading_results_imports_no_torch():
    script = """
import sys
from logging_hooks import parse_throughput, peak_tflops, read_metrics, redact, strict_json
print(sorted({"torch", "wandb", "llm_quant"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("PeakMemoryHook", {}),
        ("PhaseHook", {}),
        ("SpeedHook", dict(tokens_per_sample=8)),
        ("TensorBoardHook", dict(log_steps=2)),
        ("TerminalHook", dict(log_steps=2)),
        ("TraceHook", dict(skip=1, steps=3)),
        ("WandBHook", {}),
        ("WandBHook", dict(run_id="mine", tags=["a"])),
        ("WeightNormHook", dict(every=5)),
    ],
)
def test_a_hook_tells_what_it_was_given_and_nothing_that_it_made_up(monkeypatch, name, arguments):
    monkeypatch.setenv("WANDB_RUN_ID", "from-the-environment")
    assert given_arguments(getattr(logging_hooks, name)(**arguments)) == arguments
