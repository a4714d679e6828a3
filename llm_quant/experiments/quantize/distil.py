"""The training run that distils: `config/quantize.py`, with what follows from the request."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from llm_quant import config as configs
from llm_quant.checkpoints.source import Pretrained
from llm_quant.config import RunConfig, load_config
from llm_quant.config.overrides import Override
from llm_quant.errors import InputError
from llm_quant.experiments.quantize.layers import Assignment, bits, quantizes_decoder
from llm_quant.models.protocol import Spec
from llm_quant.precision import Recipe
from llm_quant.precision.formats.dtypes import is_native
from llm_quant.precision.layers.apply import QuantizableLayers
from llm_quant.precision.layers.learnt_scales import GAIN
from llm_quant.precision.recipes.choices import Choice

CONFIG = Path(configs.__file__).with_name("quantize.py")
TOKENS, _STEP_TOKENS = 32768, 512

_OWN_KEYS = {
    **dict.fromkeys(("MAX_STEPS", "NUM_EPOCHS"), "--tokens"),
    **dict.fromkeys(("DATA", "VAL_DATA", "SPLIT", "DATA_RULES", "SEQ_LEN", "SEQ_LENGTH"), "--data"),
    **dict.fromkeys(("INIT_FROM", "BRANCH_FROM", "TEACHER", "TOKENIZER", "model.pretrained"), "MODEL"),
    **dict.fromkeys(("quantization", "quantization_schedule"), "--quantization"),
    "LOG_PATH": "--out",
}


def refuse_own_keys(overrides: Sequence[str]) -> None:
    for override in map(Override.parse, overrides):
        if flag := _OWN_KEYS.get(override.name) or _OWN_KEYS.get(override.key):
            raise InputError(f"--set {override.key}: quantize sets that itself, from {flag}.")


def check_has_scales(assignment: Assignment, overrides: Sequence[str]) -> None:
    if not quantizes_decoder(assignment) and "FREEZE" not in (
        Override.parse(each).name for each in overrides
    ):
        raise InputError(
            "Distilling trains the decoder's scales, and --quantization gives the decoder no recipe. "
            "Give it one, or add --tokens 0."
        )


def fastest_dtype() -> str:
    return "bf16" if is_native(torch.bfloat16, "cuda" if torch.cuda.device_count() else "cpu") else "fp32"


@dataclasses.dataclass(frozen=True)
class Distillation:
    teacher: str
    data: str
    window: int
    tokens: int
    ranks: int
    dtype: str
    overrides: Sequence[str]

    def config(self, student: Pretrained, quantization: dict[str, Choice]) -> RunConfig:
        """Return the config that trains the scales of `student`, which has these recipes."""
        own = {
            "model": _model(student.spec, self.dtype),
            "INIT_FROM": student.name,
            "TEACHER": self.teacher,
            "DATA": self.data,
            "SEQ_LENGTH": self.window,
            "BATCH_SIZE": max(1, _STEP_TOKENS // (self.window * self.ranks)),
        }
        config = load_config(CONFIG, [*(f"{key}={value!r}" for key, value in own.items()), *self.overrides])
        steps = -(-self.tokens // (config.batch_size * config.accumulation * self.ranks * self.window))
        learning: dict[str, Any] = {
            key: dataclasses.replace(each, learn_scales=True)
            for key, each in quantization.items()
            if isinstance(each, Recipe)
        }
        shown = {"MAX_STEPS": steps, "quantization": {key: each.name for key, each in learning.items()}}
        optimizer = config.optimizer
        if not (optimizer.groups or optimizer.takes_names):
            optimizer = dataclasses.replace(optimizer, groups=_rates(student.spec, learning, optimizer.lr))
        return dataclasses.replace(
            config, max_steps=steps, quantization=learning, optimizer=optimizer, values=config.values | shown
        )


def _rates(spec: Spec, quantization: dict[str, Choice], rate: float) -> dict[str, dict[str, Any]]:
    """Halve the rate for each bit above 4, as that halves the error which the scales can make up for."""
    return {
        f"{layer.path}.{GAIN}": {"lr": rate * 2.0 ** (4 - bits(recipe))}
        for layer, recipe in QuantizableLayers(spec.skeleton()).choose(quantization).items()
        if layer.component == "decoder" and recipe is not None and bits(recipe) > 4
    }


def model_type(spec: Spec) -> str:
    return "TransformersLM" if "config" in spec.to_arguments() else "QuantGPT"


def _model(spec: Spec, dtype: str) -> dict[str, Any]:
    """Return the `model` of a config for this spec. It has no dropout, which the served one lacks too."""
    arguments = spec.to_arguments()
    # transformers' settings come with the weights.
    model = {} if "config" in arguments else {k: v for k, v in arguments.items() if not k.endswith("dtype")}
    for key, value in arguments.get("config", arguments).items():
        if re.search("dropout|pdrop", key) and type(value) is float:
            model[key] = 0.0
    # The embedding and the norms may stay wide in the export, and so must not be rounded on their way there.
    return {
        **model,
        "type": model_type(spec),
        "dtype": dtype,
        "embed_dtype": "fp32",
        "layernorm_dtype": "fp32",
    }
