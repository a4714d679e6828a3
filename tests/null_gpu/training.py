"""Runs of `llm-quant train` on the null GPU, and what their steps ask of it."""

import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from tests.null_gpu.inside import Counts, counts


class Step(NamedTuple):
    whole: Counts  # from its start to the next one's, with the hooks
    update: Counts  # the optimizer's own step
    waits_before_update: int  # from the end of the backward pass until the update is queued
    peak_bytes: int


class _Done(Exception):
    pass


class _Counter:
    def __init__(self, steps):
        self.steps, self._wanted, self._marks = [], steps, {}

    def marking(self, owner, name):
        """A patch that notes the counts before and after each call."""
        real = getattr(owner, name)

        def marked(*arguments, **options):
            self._marks[f"before {name}"] = counts()
            result = real(*arguments, **options)
            self._marks[f"after {name}"] = counts()
            return result

        return mock.patch.object(owner, name, marked)

    def end_step(self):
        at = self._marks
        self.steps.append(
            Step(
                whole=at["after _run_step"] - at["before _run_step"],
                update=at["after _update"] - at["before _norm"],
                waits_before_update=(at["after _update"] - at["after execute_schedule"]).waits,
                peak_bytes=torch.cuda.max_memory_allocated(),
            )
        )
        torch.cuda.reset_peak_memory_stats()
        if len(self.steps) == self._wanted:
            raise _Done


def count_steps(argv, steps=3):
    """The first steps of `llm-quant train ARGV`, which is then cut short."""
    from llm_quant.cli.main import main
    from llm_quant.colossal import Engine, Trainer
    from llm_quant.colossal.optimizer import QuantOptimizer

    torch.compiler.reset()
    counter = _Counter(steps)
    with (
        tempfile.TemporaryDirectory() as folder,
        counter.marking(Trainer, "_run_step"),
        counter.marking(Engine, "execute_schedule"),
        counter.marking(QuantOptimizer, "_norm"),
        counter.marking(QuantOptimizer, "_update"),
        mock.patch.object(Trainer, "_save_if_due", lambda _: counter.end_step()),
    ):
        try:
            code = main(["train", f"--out={Path(folder, 'run')}", *argv])
        except _Done:
            return counter.steps
    raise AssertionError(f"The run ended early, with exit code {code}.")


def run_command(argv):
    from llm_quant.cli.main import main

    torch.compiler.reset()
    return main(argv)
