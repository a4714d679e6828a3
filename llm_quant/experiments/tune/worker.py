"""One rank of a trial: the real training run, which reports each step and goes on until it is killed."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from rich.console import Console

from llm_quant import notices
from llm_quant.colossal.placement import Placement
from llm_quant.colossal.stock_hooks import BaseHook
from llm_quant.config import load_config
from llm_quant.errors import InputError, RunError
from llm_quant.run_setup.check.run import check_run
from llm_quant.run_setup.hooks.optimizer import DiagnosticsHook
from llm_quant.run_setup.run import Run
from llm_quant.signals import StopSignals
from logging_hooks import step_record
from logging_hooks.record import SINK
from logging_hooks.redaction import scrub

_ENDLESS = 10**9


class Order(NamedTuple):
    config: Path
    folder: Path
    world_size: int
    port: int
    reserved_limit: int
    environment: dict[str, str]


class Step(NamedTuple):
    seconds: float
    peak_memory_bytes: int
    is_update: bool  # a step that overflowed in fp16 skips the optimizer
    notice: str | None = None  # why the trial is not compiled, though it should be


def run_rank(order: Order, rank: int, tuner: Connection) -> None:
    """Sends a `Step` for each step, or the text of the error that ended it."""
    _detach(order, rank)
    reporter = _Reporter(tuner)
    try:
        if torch.cuda.is_available():  # this caps reserved memory; the tuner watches what is allocated
            share = order.reserved_limit / torch.cuda.get_device_properties(rank).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, share), rank)
        config = dataclasses.replace(
            load_config(order.config),
            hooks=(reporter,),  # the user's own may write or upload
            max_steps=_ENDLESS,
            eval_steps=0,
            save_steps=0,
            log_steps=1,
            tensorboard=False,
            quantization_schedule={},  # it times the first stage
            branch_from=None,
            peak_tflops=1.0,  # or it would be measured
        )
        placement = Placement(rank, order.world_size, port=order.port, local_rank=rank)
        with notices.sent_to(reporter.notice):
            run = Run(check_run(config, order.world_size), placement, order.folder / "run", reporter)
            run.train(StopSignals())
    except Exception as error:
        kind = "" if isinstance(error, InputError | RunError) else f"{type(error).__name__}: "
        reporter.error(f"{kind}{error}")


def _detach(order: Order, rank: int) -> None:
    os.setsid()  # so that the tuner can end the compiler's and the loader's workers with it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.set_start_method("fork", force=True)  # as in `train`; it leaves no named semaphores
    os.environ.clear()
    os.environ.update(order.environment)
    with (order.folder / f"rank{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    with contextlib.suppress(OSError):  # when memory runs out, the kernel is to kill this process first
        Path("/proc/self/oom_score_adj").write_text("1000")

    def end_with_the_tuner() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_tuner, daemon=True).start()


class _Reporter(BaseHook):
    """Both a hook and the run's `Report`. It prints nothing, and tells the tuner."""

    def __init__(self, tuner: Connection) -> None:
        super().__init__(priority=SINK + 1)
        self.console, self._tuner, self._uncounted = Console(quiet=True), tuner, 0
        self._not_compiled: str | None = None

    def error(self, text: str) -> None:
        self._tuner.send(scrub(text))

    def notice(self, text: str) -> None:
        if text.startswith("COMPILE is not used"):
            self._not_compiled = text

    def started(self, *_: Any) -> None:
        pass

    ended = started

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        record = step_record(trainer)
        for hook in trainer.hooks:
            if isinstance(hook, DiagnosticsHook):  # its step may take the most memory, so the warm-up has one
                hook.every = 1 if record["step"] == 1 else _ENDLESS
        if record["step"] == 1 and not torch.cuda.is_available():
            self._uncounted = _libraries_not_touched()
        peak = record["peak_memory_bytes"] + self._uncounted
        is_update = not trainer.engine.optimizer.skipped
        self._tuner.send(Step(record["step_time_s"], peak, is_update, self._not_compiled))


def _libraries_not_touched() -> int:
    """A forked process's resident set lacks the pages of libraries that only its parent's imports read."""
    own = {each.path: each.rss for each in psutil.Process().memory_maps()}
    parents = psutil.Process(os.getppid()).memory_maps()
    return sum(max(0, each.rss - own[each.path]) for each in parents if each.path in own and "/" in each.path)
