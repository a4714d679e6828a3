"""What `quantize` is asked: checked before any work begins, and stored so that it can resume."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from llm_quant.checkpoints.export import served_of
from llm_quant.checkpoints.pairing import predicting_settings
from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.checkpoints.rounding import roundings
from llm_quant.checkpoints.source import Pretrained
from llm_quant.data.corpus import fingerprint_of
from llm_quant.errors import InputError
from llm_quant.experiments.quantize import distil
from llm_quant.experiments.quantize.layers import Assignment, Layers, as_quantization, server_of
from llm_quant.experiments.quantize.size import Budget
from llm_quant.experiments.quantize.text import Text, calibration_tokens
from llm_quant.experiments.resumable import State
from llm_quant.models.stored import read_transformers
from llm_quant.precision.recipes.choices import parse_quantization_flags
from llm_quant.precision.recipes.storage import to_json
from llm_quant.run_setup.check.run import check_run
from llm_quant.serving.formats import GGUF, serving_format
from llm_quant.serving.refusals import refusal
from llm_quant.serving.tensors import Served, wide_readers

FORMAT = 1
STAGES = ROUNDED, CALIBRATED, DISTILLED = ("rounded", "calibrated", "distilled")
TRAINED = "trained with"  # in the state, once distilling has ended
REPORT_JSON, REPORT_TEXT = "report.json", "report.md"


class Request(NamedTuple):
    model: str
    data: str
    quantization: list[str]
    out: Path
    tokens: int | None
    size: int | None
    overrides: Sequence[str]
    calibration_tokens: int | None = None


class Task:
    def __init__(self, request: Request, ranks: int) -> None:
        self.request, self.out, self._ranks = request, request.out, ranks
        self.tokens = distil.TOKENS if request.tokens is None else request.tokens
        given = parse_quantization_flags(request.quantization)
        self.format = server_of(given)
        self._suffix = ".gguf" if self.format == GGUF else ""
        self.served = self.out / f"model{self._suffix}"
        self.workspace = self.out / "stages"
        self.samples = self.workspace / "samples.npy"
        distil.refuse_own_keys(request.overrides)
        if request.overrides and not self.tokens:
            raise InputError("--set changes the run that distils, and --tokens 0 has none. Leave one out.")
        if self.out.exists() and not self.out.is_dir():
            raise InputError(f"{self.out} is a file, and --out is the folder that gets {self.served.name}.")

        self.source = _as_plain(original := open_pretrained(request.model))
        tokenizer = self.source.tokenizer()
        self.layers = Layers(self.source.spec, given)
        self.dtype = _stored_dtype(self.source)
        if reason := refusal(self._describe(assignment := self.layers.assignment()), self.format):
            raise InputError(f"{self.source.name} cannot be served as {self.format}: {reason}")
        self.budget = Budget(self.layers, request.size, self.size_of, self.dtype) if request.size else None
        wanted = request.calibration_tokens or calibration_tokens(self.source.spec)
        self.text = Text(request.data, tokenizer, wanted, self.source.window)
        if self.tokens:  # the original stands in for the calibrated model, which is yet to be made
            distil.check_has_scales(assignment, request.overrides)
            grids = {key: each and dataclasses.replace(each, server=None) for key, each in assignment.items()}
            config = self.distillation(distil.fastest_dtype()).config(original, as_quantization(grids))
            check_run(config, ranks)
        self._asked = {
            "MODEL": fingerprint_of(
                self.source.digest(), predicting_settings(self.source.spec), tokenizer.fingerprint
            ),
            "--data": self.text.fingerprint,
            "--quantization": to_json(given),
            "--size": request.size,
            "--calibration-tokens": wanted,
        }
        # These may change until distilling has ended, so that one that fails does not cost the calibration.
        self.training = {"--tokens": self.tokens, "--set": fingerprint_of(*sorted(request.overrides))}
        ended = self.read_state().get(TRAINED) or self.training
        if changed := " and ".join(key for key, value in self.training.items() if ended[key] != value):
            raise InputError(f"{self.out} was made with another {changed}. Restore that, or change --out.")

    def read_state(self) -> State:
        stages = (path.relative_to(self.out) for path in (self.samples, *map(self.path_of, STAGES)))
        of_run = ("config.json", "metrics.jsonl", "summary.json", "checkpoints", "tokenizer")
        own = [self.served.name, REPORT_JSON, REPORT_TEXT, *of_run, *map(str, stages)]
        return State(self.out, "quantization", FORMAT, self._asked, own)

    def path_of(self, stage: str) -> Path:
        return self.workspace / f"{stage}{self._suffix}"

    def open(self, stage: str) -> Pretrained:
        """Open a stage's export as the original's kind of model, so that it is exported alike again."""
        return open_pretrained(str(self.path_of(stage)), "the export", distil.model_type(self.source.spec))

    def distillation(self, dtype: str) -> distil.Distillation:
        request, window = self.request, self.text.sample_length
        return distil.Distillation(
            request.model,
            request.data,
            window,
            self.tokens,
            self._ranks,
            dtype,
            request.overrides,
        )

    def size_of(self, assignment: Assignment) -> int:
        return serving_format(self.format).file_size(self._describe(assignment))

    def _describe(self, assignment: Assignment) -> Served:
        return served_of(
            dataclasses.replace(self.source, quantization=as_quantization(assignment)), self.dtype
        )


def _as_plain(source: Pretrained) -> Pretrained:
    """Return the model as a plain export holds it: rounded if it was trained so, and with μP folded in."""
    source = dataclasses.replace(source, own_tokenizer=source.tokenizer())  # read once
    spec, read = source.spec, source.read
    if roundings(source) or spec.mup_base_width:
        served = served_of(source)
        spec, read, _ = read_transformers(
            source.name, served.config, distil.model_type(spec), wide_readers(served)
        )
    return dataclasses.replace(source, spec=spec, read=read, quantization={}, rounded=lambda name: None)


def _stored_dtype(source: Pretrained) -> torch.dtype:
    """Return the dtype for what stays wide. It is fixed beforehand, so that every stage has the same size."""
    dtypes = {source.read(name).dtype for name in source.spec.shapes()}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32
