"""Puts the stopwatch into our trainer."""

import json
import sys
from pathlib import Path
from typing import Any

from colossalai.legacy.trainer.hooks import BaseHook

from benchmarks.gpu_report.stopwatch import steps_to_time
from llm_quant.launcher.findings import tell
from logging_hooks import read_metrics, run_summary, step_record


class Timed(BaseHook):
    def __init__(self, run_folder: str, seconds: float) -> None:
        super().__init__(priority=0)
        self._folder, self._seconds = Path(run_folder), seconds

    def before_train(self, trainer: Any) -> None:
        run = json.loads((self._folder / "config.json").read_text())
        is_native = all(part["native"] for part in run["precision"])
        tell({"native": is_native, **{key: run[key] for key in ("flops_per_token", "peak_tflops")}})
        tell({"compiled": run["compile"]})
        self._steps = steps_to_time(run["global_batch"] * run["seq_length"], self._seconds, self._last_loss)

    def before_train_iter(self, trainer: Any) -> None:
        try:
            next(self._steps)
        except StopIteration:
            sys.exit()

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        if (error := step_record(trainer).get("self_check/gradient_error")) is not None:
            tell(
                {"gradient_error": error, "dropped": list(run_summary(trainer).get("dropped_fast_paths", ()))}
            )

    def _last_loss(self) -> float:
        return read_metrics(self._folder / "metrics.jsonl")[-1]["loss"]
