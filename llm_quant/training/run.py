"""One start of a run, on one rank: from a checked config to a summary."""

import contextlib
import dataclasses
import functools
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from rich.console import Console

from llm_quant.checkpoints.saving import find_checkpoint, save_checkpoint
from llm_quant.colossal import Trainer, World, launch
from llm_quant.colossal.placement import Placement
from llm_quant.colossal.world import gather
from llm_quant.data import RULES, Corpus, TrainLoader, ValidationLoader, open_corpus
from llm_quant.errors import InputError
from llm_quant.precision.layers.describe import uses_tf32
from llm_quant.precision.recipes.storage import quantization_to_json
from llm_quant.runs.folder import RunFolder, new_folder
from llm_quant.runs.resume import check_resume, has_other_start, schedule_changes
from llm_quant.runs.schedule import Schedule
from llm_quant.runs.stages import SHAPING_THE_COST, STARTING_WEIGHTS, differing_in, earlier_stages
from llm_quant.runs.upgrade import upgraded_summary
from llm_quant.signals import StopSignals
from llm_quant.training.build.allocator import return_freed_memory
from llm_quant.training.build.engine import build_engine, launch_config
from llm_quant.training.build.numerics import numerics
from llm_quant.training.check.identity import check_continues, check_ranks_agree, identity
from llm_quant.training.check.run import Setup
from llm_quant.training.hooks.defaults import build_hooks
from llm_quant.training.hooks.validation import ValidationStepHook
from llm_quant.training.metadata import describe_device, describe_run
from llm_quant.training.watchdog import Watchdog
from logging_hooks import run_summary
from logging_hooks.jsonl import iter_metrics
from logging_hooks.record import RATES, Record

logger = logging.getLogger(__name__)

_COSTS = ("step_time_s", *RATES, "peak_memory_bytes", "memory/")  # how the names of these metrics start


class Report(Protocol):
    """Where a run speaks. Every rank calls it; which of them are heard is its own affair."""

    console: Console

    def error(self, text: str) -> None: ...
    def started(self, record: dict[str, Any], folder: RunFolder) -> None: ...
    def ended(self, record: dict[str, Any], summary: dict[str, Any], folder: RunFolder) -> None: ...


class Run:
    """Creating it reads the data, and refuses what it can before the ranks meet.

    `is_out_given` is false where `out` is the config's LOG_PATH, which another config may share by accident.
    """

    def __init__(
        self, setup: Setup, placement: Placement, out: Path | None, report: Report, is_out_given: bool = True
    ) -> None:
        self.setup, self.placement, self.report = setup, placement, report
        config, self.out, self.is_out_given = setup.config, out, is_out_given
        self.identity = identity(setup)
        earlier = None if out is None else check_continues(RunFolder(out), self.identity)
        self.data_rules = config.data_rules or (earlier["data"]["rules"] if earlier else RULES)
        self.corpus = open_data(setup, self.data_rules)
        self.identity["DATA"] = self.corpus.fingerprint
        self.batches, self.validation = build_loaders(setup, self.corpus, placement.rank)
        self.schedule = Schedule.of(config, self.batches.steps_per_epoch)

    def train(self, signals: StopSignals, advise: Callable[[], str] = str) -> dict[str, Any]:
        """Returns the summary. With several ranks, an error ends the process: see `Watchdog`.

        `advise` says what to change after running out of memory.
        """
        config = self.setup.config
        world = launch(
            launch_config(self.setup), placement=self.placement, seed=config.seed, timeout=config.timeout
        )
        with contextlib.ExitStack() as held:
            if world.size == 1:
                held.callback(world.close)
            held.enter_context(numerics(config, world.device))
            with Watchdog(
                world, config.timeout, self.report.error, not self.placement.local_rank
            ) as watchdog:
                watchdog.advise = advise
                layout = self.setup.layout.to_json()
                check_ranks_agree(
                    gather({**self.identity, "the schedule": self.schedule, "the layout": layout})
                )
                folder = self._claim_folder(world, held)
                with folder.explaining_full_disk():
                    summary = self._train(world, folder, signals, watchdog)
                gather(None)  # the others may leave only once rank 0 has closed its sinks
            if world.size > 1:
                world.close()
        return summary

    def _claim_folder(self, world: World, held: contextlib.ExitStack) -> RunFolder:
        path = None
        if world.rank == 0:
            folder = new_folder(self.setup.config.path.stem) if self.out is None else RunFolder(self.out)
            held.enter_context(folder.locked())
            path = folder.path
        folder = RunFolder(gather(path)[0])
        if not folder.is_claimed():
            raise InputError(
                f"Rank {world.rank} cannot see {folder.path}. Choose an --out that all hosts share."
            )
        return folder

    def _train(
        self, world: World, folder: RunFolder, signals: StopSignals, watchdog: Watchdog
    ) -> dict[str, Any]:
        setup, config = self.setup, self.setup.config
        earlier = check_continues(folder, self.identity)
        checkpoint = find_checkpoint(folder, world)
        start = 0 if checkpoint is None else checkpoint.step
        ended = gather(folder.read_summary())[0] or {}
        record = self._describe(world)
        if earlier:
            check_resume(folder, earlier, record, start, ended, self.is_out_given)
            summary = upgraded_summary(folder, earlier, ended)
            if earlier["schedule"] == record["schedule"] and self._has_finished(start, summary):
                logger.warning(
                    f"This run has already finished its {ended['steps']} steps. To go on, raise MAX_STEPS."
                )
                self.report.ended(earlier, summary, folder)
                return summary
            _carry_over(earlier, record, start)
        gather(None)  # every rank has read config.json
        if world.rank == 0:
            record["steps_logged"] = max(record["steps_logged"], self._check_metrics(folder, start))
            folder.write_config(record)
            if not earlier:
                setup.tokenizer.save(folder.tokenizer)
        self.report.started(record, folder)
        self._log_start(start, earlier)
        trainer: Trainer | None = None

        def abort(error: BaseException) -> None:
            if trainer is not None:
                trainer.abort(error)
            if world.rank == 0 and not isinstance(error, InputError):
                folder.mark_failed(ended, steps=start, params=record["params"])

        watchdog.abort = abort
        return_freed_memory(world.device)
        trainer = Trainer(
            build_engine(setup, world, checkpoint),
            lr_factor=self.schedule.factor,
            eval_steps=config.eval_steps,
            save=functools.partial(self._save, world, folder, record),
            save_steps=config.save_steps,
            seed=config.seed,
            start_step=start,
        )
        del checkpoint  # its files stay mapped for as long as it lives
        if config.compile and not any(each._compiled_call_impl for each in trainer.engine.module.modules()):
            record["compile"] = False  # known only now, and a notice has said why
            if world.rank == 0:
                folder.write_config(record)
        # Only rank 0 writes, and it replaces the file while the others could still be reading it.
        validating = ValidationStepHook(self.validation)
        history = _earlier_rows(folder, record, start, validating.recall) if world.rank == 0 else ()
        hooks = [*build_hooks(setup, folder, record, history, self.report.console), validating]
        self.batches.seek(start)
        signals.connect(trainer.ask_to_stop)
        trainer.fit(self.batches, max_steps=self.schedule.steps, test_dataloader=self.validation, hooks=hooks)
        self.report.ended(record, run_summary(trainer), folder)
        return run_summary(trainer)

    def _has_finished(self, start: int, ended: dict[str, Any]) -> bool:
        """`start` is the step of the last checkpoint, or 0 if they were deleted."""
        steps = self.schedule.steps
        is_validated = ended.get("val_step", steps) == steps or not start
        return (
            ended.get("status") == "finished"
            and ended.get("steps") == steps
            and start in (0, steps)
            and is_validated
        )

    def _check_metrics(self, folder: RunFolder, start: int) -> int:
        """Returns the last step that was logged, which a kill leaves beyond the checkpoint."""
        found = last = 0
        for row in iter_metrics(folder.metrics_file):
            last = row["step"]
            found += last <= start
        if found != start:
            kept = ""
            if folder.metrics_file.exists():  # since the rows that cannot be read are about to be dropped
                copy = shutil.copy(folder.metrics_file, f"{folder.metrics_file}.damaged")
                kept = f" A copy is kept as {copy}."
            logger.warning(f"Warning: metrics.jsonl has {found:,} of {start:,} steps.{kept}")
        return last

    def _describe(self, world: World) -> dict[str, Any]:
        """config.json, as it would be for a first start."""
        devices = gather(describe_device(world.device))
        record = describe_run(self.setup, self.corpus, self.schedule, self.batches.steps_per_epoch, devices)
        record["data"]["rules"] = self.data_rules
        record["validation"] = {"windows": self.validation.windows, "length": self.validation.seq_length}
        record.update(tf32=uses_tf32(world.device.type), deterministic=self.setup.config.deterministic)
        record.update(identity=self.identity, earlier_stages=[], finished_at=[], steps_logged=0)
        record["wandb_id"] = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        return record

    def _log_start(self, start: int, earlier: dict[str, Any] | None) -> None:
        schedule = self.schedule
        for notice in self.setup.notices:
            logger.warning(notice)
        if schedule.warmup_steps > schedule.steps:
            logger.warning(
                f"Warning: the warm-up takes {schedule.warmup_steps:,} steps and the run {schedule.steps:,}, "
                f"so the rate reaches only {schedule.factor(schedule.steps):.1%} of its value. "
                "Set WARMUP_STEPS."
            )
        if not len(self.validation):
            logger.warning("There is no validation loss: SPLIT leaves no tokens for it.")
        if earlier:
            logger.warning(
                f"Continuing after step {start:,}." if start else "No step was saved, so the run starts over."
            )
            if start and (changed := schedule_changes(earlier["schedule"], dataclasses.asdict(schedule))):
                logger.warning(f"The schedule changes from here on: {', '.join(changed)}.")
            if start and has_other_start(earlier, self.identity):
                logger.warning(
                    "The weights behind INIT_FROM have changed. The run goes on from its own checkpoint."
                )

    def _save(self, world: World, folder: RunFolder, record: dict[str, Any], trainer: Trainer) -> None:
        config = self.setup.config
        about = {
            "model": self.setup.spec.to_arguments(),
            "quantization": quantization_to_json(config.quantization),
            "tokenizer": record["data"]["tokenizer"],
            **{key: record[key] for key in ("seq_length", "global_batch", "seed", "schedule", "wandb_id")},
        }
        optimizer, keep = trainer.engine.optimizer, config.keep_checkpoints
        save_checkpoint(folder, world, optimizer, trainer.cur_step, about, keep, record["finished_at"])


def _carry_over(earlier: dict[str, Any], record: dict[str, Any], start: int) -> None:
    """Give this start's config.json what it must remember of the starts before it."""
    record.update(wandb_id=earlier["wandb_id"], steps_logged=earlier.get("steps_logged", 0))
    record["earlier_stages"] = earlier_stages(earlier, record, start)
    was_last = [start] if start == earlier["schedule"]["steps"] < record["schedule"]["steps"] else []
    record["finished_at"] = sorted({*earlier["finished_at"], *was_last})
    if start:
        own = {key: value for key, value in record["identity"].items() if key != STARTING_WEIGHTS}
        began = {key: value for key, value in earlier["identity"].items() if key == STARTING_WEIGHTS}
        record["identity"] = own | began


def _earlier_rows(
    folder: RunFolder, record: dict[str, Any], start: int, recall: Callable[[Record], None]
) -> Iterator[Record]:
    """Without the speed and memory of steps on another layout or device, which are not this start's."""
    elsewhere = differing_in(record["earlier_stages"], SHAPING_THE_COST)
    last_elsewhere = elsewhere[-1]["last_step"] if elsewhere else 0
    for row in iter_metrics(folder.metrics_file):
        if row["step"] <= last_elsewhere:
            row = {name: value for name, value in row.items() if not name.startswith(_COSTS)}
        if row["step"] <= start:
            recall(row)
            yield row


def open_data(setup: Setup, rules: int | None = None) -> Corpus:
    config = setup.config
    rules = rules or config.data_rules or RULES
    return open_corpus(config.data, setup.tokenizer, config.split, val_data=config.val_data, rules=rules)


def build_loaders(setup: Setup, corpus: Corpus, rank: int) -> tuple[TrainLoader, ValidationLoader]:
    config, layout = setup.config, setup.layout
    common = dict(
        seq_length=config.seq_length,
        batch_size=layout.batch_size,
        rank=layout.data_rank(rank),
        world_size=layout.data,
        vocab_size=setup.tokenizer.vocab_size,
        workers=config.loader_workers,
    )
    return (
        TrainLoader(corpus.train, accumulation=layout.accumulation, seed=config.seed, **common),
        ValidationLoader(corpus.validation, max_windows=config.eval_batches * layout.global_batch, **common),
    )
