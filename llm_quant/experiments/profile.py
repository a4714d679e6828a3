"""`profile`: the first steps of a run, timed and traced, in a folder that is thrown away."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

from llm_quant.colossal.placement import Placement
from llm_quant.colossal.stock_hooks import BaseHook, SaveCheckpointHook, TensorboardHook
from llm_quant.colossal.world import World, gather
from llm_quant.data.scratch import scratch_folder
from llm_quant.errors import InputError, RunError, writing
from llm_quant.run_setup.check.run import Setup
from llm_quant.run_setup.check.user_code import kind_of, read_hooks
from llm_quant.run_setup.hooks.bottleneck import find_bottleneck
from llm_quant.run_setup.run import Report, Run
from llm_quant.runs.folder import RunFolder, new_folder, write_json
from llm_quant.signals import StopSignals
from logging_hooks import PhaseHook, Sink, TraceHook, read_metrics, strict_json
from logging_hooks.rates import WARMUP_STEPS, RateSummary

FORMAT = 1
_WRITERS = (Sink, SaveCheckpointHook, TensorboardHook)  # they may point at a real run's files
_MEMORY = ("memory/allocated_bytes", "memory/reserved_bytes", "memory/peak_reserved_bytes")
_FROM_SUMMARY = ("loss_scale", "skipped_steps", "nan_steps", "state_bytes", "peak_tflops", "peak_source")
_FROM_METADATA: Final = ("name", "params", "precision", "global_batch", "seq_length", "layout", "compile")


class _StopHook(BaseHook):
    """Stops the run at a step. Unlike a lower MAX_STEPS, that keeps the whole run's learning rates."""

    def __init__(self, step: int) -> None:
        super().__init__(priority=0)
        self._step = step

    def before_train_iter(self, trainer: Any) -> None:
        if trainer.cur_step + 1 == self._step:
            trainer.ask_to_stop()


class Profile(Run):
    """Warms up, times `steps`, traces `trace_steps` and saves once. Results go to `destination`."""

    def __init__(
        self,
        setup: Setup,
        placement: Placement,
        destination: Path | None,
        report: Report,
        steps: int,
        trace_steps: int,
    ) -> None:
        if destination is not None:
            _check_destination(destination)
        self.destination, self._real = destination, setup
        self._last_timed = WARMUP_STEPS + steps
        self._last = self._last_timed + trace_steps
        self._trace = {"type": TraceHook, "skip": self._last_timed, "steps": trace_steps}
        super().__init__(self._adapt(setup), placement, None, report)
        self.schedule = dataclasses.replace(self.schedule, steps=max(self.schedule.steps, self._last + 1))

    def _adapt(self, setup: Setup) -> Setup:
        hooks, notices = [], list(setup.notices)
        for entry, kind in zip(setup.config.hooks, map(kind_of, read_hooks(setup.config)), strict=True):
            if issubclass(kind, _WRITERS):
                notices.append(f"{kind.__name__} is left out of the profile: it writes for the real run.")
            elif not issubclass(kind, PhaseHook | TraceHook):
                hooks.append(entry)
        traced = self._last - self._last_timed
        notices.append(
            f"Profiling the first {self._last} steps: {WARMUP_STEPS} to warm up, "
            f"{self._last_timed - WARMUP_STEPS} timed and {traced} traced."
        )
        if setup.config.quantization_schedule or setup.config.branch_from:
            notices.append(
                "Not used: quantization_schedule, BRANCH_FROM. It profiles `quantization`, from step 1."
            )
        hooks += [PhaseHook(), _StopHook(self._last)]
        config = dataclasses.replace(
            setup.config,
            hooks=(*hooks, self._trace) if traced else tuple(hooks),
            eval_steps=self._last_timed if setup.config.eval_steps else 0,
            save_steps=0,
            diagnostics_steps=0,
            tensorboard=False,
            quantization_schedule={},
        )
        return dataclasses.replace(setup, config=config, trunk=None, notices=tuple(notices))

    def _claim_folder(self, world: World, held: contextlib.ExitStack) -> RunFolder:
        if world.rank == 0:
            self.destination = self.destination or new_folder(f"{self.setup.config.path.stem}-profile").path
            self.out = _scratch_folder(self.destination, self._scratch)
        self._trace["directory"] = self.destination = gather(self.destination)[0]
        return super()._claim_folder(world, held)

    def measure(self, signals: StopSignals, advise: Callable[[], str] = str) -> dict[str, Any] | None:
        """Train, and write and return the content of profile.json. Ranks other than 0 return None."""
        with contextlib.ExitStack() as self._scratch:
            self._scratch.callback(os.environ.update, dict(os.environ))
            self._scratch.callback(os.environ.clear)
            os.environ["WANDB_MODE"] = "disabled"
            summary = self.train(signals, advise)
            if summary["steps"] < self._last:
                raise RunError(f"The profile was stopped after {summary['steps']} of {self._last} steps.")
            if self.out is None or self.destination is None:
                return None
            profile = self._results(RunFolder(self.out), summary)
        write_json(self.destination / "profile.json", profile)
        return strict_json(profile)

    def _results(self, folder: RunFolder, summary: dict[str, Any]) -> dict[str, Any]:
        metadata = folder.read_metadata()
        assert metadata is not None
        self.metadata = metadata  # whole, for the report: the folder is about to go
        # Not the summary's rates and memory: tracing costs both.
        timed = read_metrics(folder.metrics_file)[: self._last_timed]
        rates = RateSummary()
        for record in timed:
            rates.add(record)
        return {
            "profile_format": FORMAT,
            "bottleneck": find_bottleneck(self._real, metadata, summary["phases"]),
            **{key: summary[key] for key in ("phases", "operators", *_FROM_SUMMARY) if key in summary},
            **rates.result(),
            **{key: timed[-1][key] for key in ("peak_memory_bytes", *_MEMORY) if key in timed[-1]},
            "run": {key: metadata[key] for key in (*_FROM_METADATA, "devices", "versions")},
        }


def _check_destination(path: Path) -> None:
    with contextlib.suppress(OSError):  # making the folder reports it
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. A profile needs a folder: choose another --out.")
        if RunFolder(path).config_file.exists():
            raise InputError(f"{path} holds a run, which a profile leaves alone. Choose another --out.")


def _scratch_folder(destination: Path, held: contextlib.ExitStack) -> Path:
    """Delete an earlier profile, and make the run's folder in `destination`, where all hosts see it."""
    with writing(destination):
        destination.mkdir(parents=True, exist_ok=True)
        for old in (destination / "profile.json", *destination.glob("trace-rank*.json")):
            old.unlink(missing_ok=True)
        return held.enter_context(scratch_folder(destination))
