"""Round, calibrate, distil. Each stage is exported and scored from its file, and is done only once."""

import dataclasses
import logging
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from llm_quant.checkpoints.export import export
from llm_quant.checkpoints.loading import with_final_weights
from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.checkpoints.source import Pretrained
from llm_quant.colossal.devices import choose_device
from llm_quant.compat.allocator import keep_freed_memory
from llm_quant.config import RunConfig
from llm_quant.data.scratch import scratch_folder
from llm_quant.errors import RunError
from llm_quant.experiments.quantize import distil
from llm_quant.experiments.quantize.layers import Assignment, as_quantization
from llm_quant.experiments.quantize.task import CALIBRATED, DISTILLED, ROUNDED, Task
from llm_quant.inference.evaluate import evaluate_batches
from llm_quant.inference.load import load_model
from llm_quant.inference.sensitivity import TOKENS
from llm_quant.models.protocol import Model
from llm_quant.serving.calibration import calibrate, calibration_steps, own_samples

logger = logging.getLogger(__name__)

# Takes a label and a total, and gives a function to call with the amount just done.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


class Stages:
    """The work of rank 0, which must hold the workspace's lock."""

    def __init__(self, task: Task, progress: Progress) -> None:
        self.task, self._progress, self.state = task, progress, task.read_state()
        self.state.once("dtype", distil.fastest_dtype)

    def assignment(self) -> Assignment:
        if (budget := self.task.budget) is None:
            return self.task.layers.assignment()

        def choose() -> dict[str, int]:
            windows = self.windows()
            windows = windows[:: max(1, windows.numel() // TOKENS)]
            with self._progress("Measuring the layers' sensitivity", len(windows)) as advance:
                return budget.choose(_load(self.task.source), windows, advance)

        return budget.assignment(self.state.once("rungs", choose))

    def windows(self) -> torch.Tensor:
        """Return the text to calibrate on: the model's own samples, and then the user's."""
        task, length = self.task, self.task.text.window
        if not task.samples.exists():
            count, tokenizer = task.text.own_windows, task.source.tokenizer()
            with self._progress("Sampling the model's own text", count * length) as advance:
                ids = own_samples(self._on_host(), tokenizer, count, length, advance, choose_device())
            with scratch_folder(task.workspace) as scratch:
                np.save(scratch / task.samples.name, ids.int().numpy())
                (scratch / task.samples.name).replace(task.samples)
        return torch.cat([torch.from_numpy(np.load(task.samples)), task.text.calibration])

    def calibrate(self) -> None:
        rounded = dataclasses.replace(self.task.source, quantization=as_quantization(self.assignment()))

        def calibrated() -> Pretrained:
            windows, model = self.windows(), self._on_host()
            with self._progress("Calibrating", calibration_steps(model, windows)) as advance:
                codes = calibrate(model, rounded.quantization, windows, advance, choose_device())
            return dataclasses.replace(rounded, rounded=codes)

        self._stage(ROUNDED, lambda: rounded)
        self._stage(CALIBRATED, calibrated)

    def take_run(self) -> None:
        def trained() -> Pretrained:
            run = open_pretrained(str(self.task.out))
            # With the original's settings, such as its dropout and its length, and not those of training.
            start = self.task.open(CALIBRATED)
            return dataclasses.replace(run, spec=start.spec, window=start.window)

        self._stage(DISTILLED, trained)

    def serve(self, stage: str) -> None:
        """Copy a stage's export to where the user expects the result. It appears only once it is complete."""
        path, served = self.task.path_of(stage), self.task.served
        if not served.exists():
            with scratch_folder(self.task.out) as scratch:
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, scratch / served.name)
                (scratch / served.name).replace(served)

    def _stage(self, stage: str, make: Callable[[], Pretrained]) -> None:
        task, path = self.task, self.task.path_of(stage)
        if stage in self.state and task.served.exists():  # the user may have deleted what is no longer needed
            return
        if not path.exists():
            model = make()
            logger.info(f"Writing the {stage} model")
            export(model, path, format=task.format, dtype=task.dtype)
        self.state.once(stage, lambda: self._score(stage))

    def _score(self, stage: str) -> dict[str, Any]:
        batches, path = self.task.text.held_out, self.task.path_of(stage)
        size = sum(file.stat().st_size for file in ([path] if path.is_file() else path.glob("*.safetensors")))
        if size > (self.task.request.size or size):
            raise RunError(f"{path} has {size:,} bytes, which is more than --size and than was foreseen.")
        with self._progress(f"Scoring the {stage} model", batches.windows) as advance:
            model, reference = _load(self.task.open(stage)), _load(self.task.source)
            score = evaluate_batches(model, batches, advance, reference)
        logger.info(
            f"Its KL divergence is {score.kl:.3g}, and its top-1 agreement {score.top1_agreement:.1%}"
        )
        return {"bytes": size, "kl": score.kl, "top1_agreement": score.top1_agreement, "loss": score.loss}

    def _on_host(self) -> Model:
        source = self.task.source
        keep_freed_memory(host := torch.device("cpu"))
        return with_final_weights(source.spec.in_fp32().skeleton(), source, host)


def _load(source: Pretrained) -> Model:
    model = load_model(source)
    keep_freed_memory(model.head.weight.device)
    return model


def distilling_config(task: Task) -> RunConfig:
    """Return the run's config, on any rank. The recipes are those that the calibrated export holds."""
    student = task.open(CALIBRATED)
    return task.distillation(task.read_state().get("dtype")).config(student, student.quantization)
