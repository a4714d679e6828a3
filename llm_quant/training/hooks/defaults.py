"""The hooks of a run: ours by default, and the config's own."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

from colossalai.accelerator import get_accelerator
from colossalai.legacy.trainer.hooks import BaseHook
from rich.console import Console

from llm_quant.colossal.trainer import LATEST
from llm_quant.runs.folder import RunFolder, write_json
from llm_quant.training.build.allocator import keep_freed_memory
from llm_quant.training.check.run import Setup
from llm_quant.training.check.user_code import build, read_hooks
from llm_quant.training.hooks.bottleneck import find_bottleneck
from llm_quant.training.hooks.optimizer import DiagnosticsHook, ShardedWeightNormHook, StateSizeHook
from logging_hooks import (
    JsonlHook,
    PeakMemoryHook,
    PhaseHook,
    Sink,
    SpeedHook,
    TensorBoardHook,
    TerminalHook,
    TraceHook,
    WandBHook,
    WeightNormHook,
    run_summary,
)
from logging_hooks.record import MEASURE, SINK, Record, given_arguments


class OutcomeHook(BaseHook):
    """Starts the summary from what earlier starts did, and ends it with verdicts on the loss and the time."""

    def __init__(self, setup: Setup, record: dict[str, Any]) -> None:
        super().__init__(priority=MEASURE)
        self._setup, self._record = setup, record
        self._start: Record = {"steps": 0, "params": record["params"]}
        if record["peak_tflops"]:
            self._start.update(peak_tflops=record["peak_tflops"], peak_source=record["peak_source"])
        self._nan_steps = 0

    def recall(self, row: Record) -> None:
        self._start.update({key: row[key] for key in LATEST if key in row}, steps=row["step"])
        self._nan_steps += not math.isfinite(row.get("loss", 0))

    def before_train(self, trainer: Any) -> None:
        run_summary(trainer).update(self._start)
        trainer.nan_steps = self._nan_steps

    def after_train(self, trainer: Any) -> None:
        summary = run_summary(trainer)
        loss = summary.get("val_loss", summary.get("loss"))
        if summary["status"] == "finished" and loss is not None:
            summary["worse_than_guessing"] = loss > math.log(self._setup.tokenizer.vocab_size)
        if "phases" in summary:
            summary["bottleneck"] = find_bottleneck(self._setup, self._record, summary["phases"])


class SummaryHook(Sink):
    """summary.json exists only while no job is training, so that it never describes an earlier end."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(priority=SINK - 1)  # W&B may take seconds to close
        self._file = folder.summary_file

    def open(self, trainer: Any) -> None:
        self._file.unlink(missing_ok=True)

    def write(self, record: Record) -> None:
        pass

    def close(self, summary: Record, failed: bool) -> None:
        with contextlib.suppress(*[OSError] * failed):  # a full disk may be the failure
            write_json(self._file, summary)


class AllocatorHook(BaseHook):
    """Keeps freed memory from the second step on: the first makes the optimizer's state, and compiles."""

    def __init__(self, is_sharded: bool) -> None:
        super().__init__(priority=MEASURE)
        self._is_sharded, self._is_done = is_sharded, False

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        if not self._is_done:
            keep_freed_memory(get_accelerator().get_current_device(), self._is_sharded)
            self._is_done = True


def build_hooks(
    setup: Setup,
    folder: RunFolder,
    record: dict[str, Any],
    history: Iterable[Record],
    console: Console,
) -> list[BaseHook]:
    """`history` yields the rows of earlier starts. It is read once, and no hook keeps it."""
    config, layout = setup.config, setup.layout
    # A config that lists one of these changes its arguments, and does not add a second.
    defaults: dict[type, dict[str, Any]] = {
        SpeedHook: dict(
            samples_per_step=layout.global_batch,
            tokens_per_sample=config.seq_length,
            flops_per_token=record["flops_per_token"],
            peak_tflops=record["peak_tflops"],
        ),
        PeakMemoryHook: {},
        WeightNormHook: dict(every=1),
        TerminalHook: dict(console=console, log_steps=config.log_steps),
        WandBHook: dict(
            config={**config.values, "data_dir": config.data},
            config_file=config.path,
            directory=folder.path,
            run_id=record["wandb_id"],
            base_files=config.base_files,
            steps_logged=record["steps_logged"],
            log_steps=config.log_steps,
        ),
    }
    optional: dict[type, dict[str, Any]] = {
        PhaseHook: {},
        TraceHook: dict(directory=folder.path),
        TensorBoardHook: dict(directory=folder.path / "tensorboard", log_steps=config.log_steps),
    }
    if config.tensorboard:
        defaults[TensorBoardHook] = optional[TensorBoardHook]
    own: list[BaseHook] = []
    priorities: dict[type, int] = {}
    for index, hook in enumerate(read_hooks(config)):
        kind, arguments = hook if isinstance(hook, tuple) else (type(hook), None)
        if kind in optional:
            defaults[kind] = optional[kind]
        if kind in defaults:
            _merge(defaults[kind], given_arguments(hook) if arguments is None else arguments)
            if isinstance(hook, BaseHook):
                priorities[kind] = hook.priority
        else:
            own.append(hook if arguments is None else build(f"hooks[{index}]", (kind, arguments)))
    for built in own:
        if isinstance(built, WandBHook) and WandBHook in defaults:  # a job has one W&B run
            for key, value in _merge(defaults.pop(WandBHook), given_arguments(built)).items():
                setattr(built, key, value)

    hooks = [
        OutcomeHook(setup, record),
        AllocatorHook(layout.parallel.zero > 0),
        StateSizeHook(),
        SummaryHook(folder),
        JsonlHook(folder.metrics_file),
    ]
    if layout.is_cut:
        hooks.append(ShardedWeightNormHook(setup.skeleton(), **defaults.pop(WeightNormHook)))
    if config.diagnostics_steps:
        hooks.append(DiagnosticsHook(config.diagnostics_steps))
    for kind, arguments in defaults.items():
        hooks.append(built := build("hooks", (kind, arguments)))
        built.priority = priorities.get(kind, built.priority)
    hooks += own
    recalling = [hook for hook in hooks if isinstance(hook, Sink | OutcomeHook | SpeedHook | PeakMemoryHook)]
    for row in history:
        for hook in recalling:
            hook.recall(row)
    return hooks


def _merge(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A `config` for W&B adds to the file's values."""
    for key, value in given.items():
        defaults[key] = {**defaults[key], **(value or {})} if key == "config" else value
    return defaults
