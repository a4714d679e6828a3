"""The hooks behind summary.json, which describes the whole run and not only its latest segment."""

import math
from typing import Any

from colossalai.legacy.trainer.hooks import BaseHook

from llm_quant.colossal.trainer import latest_of
from llm_quant.colossal.world import gather
from llm_quant.data import ValidationLoader
from llm_quant.run_setup.check.run import Setup
from llm_quant.run_setup.check.user_code import has_own_loss
from llm_quant.run_setup.hooks.bottleneck import find_bottleneck
from llm_quant.runs.folder import RunFolder, write_json
from llm_quant.runs.metadata import Metadata
from logging_hooks import Sink, run_summary, step_record
from logging_hooks.record import MEASURE, SINK, Record


class OutcomeHook(BaseHook):
    """Fills the summary from earlier segments, and ends it with verdicts on the loss and the time.

    It keeps `val_step` too, and validates a run whose end was moved to the step that it had reached.
    """

    def __init__(self, setup: Setup, metadata: Metadata, validation: ValidationLoader) -> None:
        super().__init__(priority=MEASURE + 1)  # the hooks that measure must be ready for that validation
        self._setup, self._metadata, self._validation = setup, metadata, validation
        self._start: Record = {"steps": 0, "params": metadata["params"]}
        if metadata["peak_tflops"]:
            self._start.update(peak_tflops=metadata["peak_tflops"], peak_source=metadata["peak_source"])
        self._nan_steps = 0

    def recall(self, record: Record) -> None:
        self._start.update(latest_of(record), steps=record["step"])
        self._nan_steps += not math.isfinite(record.get("loss", 0))
        if "val_loss" in record:
            self._start["val_step"] = record["step"]

    def before_train(self, trainer: Any) -> None:
        summary = run_summary(trainer)
        summary.update(self._start)
        trainer.nan_steps = self._nan_steps
        # Every rank validates or none does, and only rank 0 has read the earlier records.
        is_due = trainer.cur_step == trainer.max_steps != summary.get("val_step")
        if gather(is_due)[0] and len(self._validation):
            summary.update(trainer.validation_metrics(self._validation), val_step=trainer.cur_step)

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        if "val_loss" in (record := step_record(trainer)):
            run_summary(trainer)["val_step"] = record["step"]

    def after_train(self, trainer: Any) -> None:
        summary = run_summary(trainer)
        is_other_loss = has_own_loss(self._setup.config) or self._setup.teacher is not None
        loss = summary.get("val_loss", None if is_other_loss else summary.get("loss"))
        if summary["status"] == "finished" and loss is not None:
            summary["worse_than_guessing"] = loss > math.log(self._setup.tokenizer.vocab_size)
        if self._metadata["later_precision"] and summary.get("mfu"):  # the phases' peaks, weighted by time
            summary["peak_tflops"] = 100 * summary["tflops"] / summary["mfu"]
        if "phases" in summary:
            summary["bottleneck"] = find_bottleneck(self._setup, self._metadata, summary["phases"])


class SummaryHook(Sink):
    """Writes summary.json at the end, and deletes it at the start, so that it is never out of date."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(priority=SINK - 1)  # W&B may take seconds to close
        self._file = folder.summary_file

    def open(self, trainer: Any) -> None:
        self._file.unlink(missing_ok=True)

    def write(self, record: Record) -> None:
        pass

    def close(self, summary: Record, failed: bool) -> None:
        try:
            write_json(self._file, summary)
        except OSError:
            if not failed:  # or the full disk may be the failure itself, which is on its way to the user
                raise
