"""What config.json says about a run: all that it resolved to, and what it ran on."""

import dataclasses
import importlib.metadata
import platform
from typing import Any

import torch

import llm_quant
from llm_quant.data import Corpus
from llm_quant.precision import describe_precision
from llm_quant.precision.formats.dtypes import parse_dtype
from llm_quant.precision.layers.describe import matmul_shares
from llm_quant.runs.schedule import Schedule
from llm_quant.training.check.run import Setup
from llm_quant.training.cpu_peak import cpu_name, peak_per_rank
from logging_hooks import peak_tflops, redact
from logging_hooks.redaction import scrub

_PACKAGES = ("torch", "colossalai", "titans", "transformers", "bitsandbytes", "wandb")


def describe_device(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        return {"type": "cuda", "name": torch.cuda.get_device_name(device)}
    return {"type": "cpu", "name": cpu_name(), "threads": torch.get_num_threads()}


def describe_peak(
    given: float | None, devices: list[dict[str, Any]], shares: dict[str, float]
) -> dict[str, Any]:
    """The peak behind MFU, and where it is from. Every rank calls it."""
    peak, source = given, "config"
    if not given and devices[0]["type"] == "cpu":
        peak, source = peak_per_rank(shares), "measured"
    elif not given:
        is_uniform = len({device["name"] for device in devices}) == 1
        peak, source = peak_tflops(devices[0]["name"], shares) if is_uniform else None, "datasheet"
    return {"peak_tflops": peak, "peak_source": peak and source}


def describe_run(
    setup: Setup, corpus: Corpus, schedule: Schedule, steps_per_epoch: int, devices: list[dict[str, Any]]
) -> dict[str, Any]:
    config, spec, layout = setup.config, setup.spec, setup.layout
    model, device_type = setup.skeleton(), devices[0]["type"]
    shares = matmul_shares(model, device_type, spec.attention_flops(config.seq_length))
    precision = [
        {
            **dataclasses.asdict(part),
            "update": config.optimizer.update_rule(parse_dtype(part.stored, "dtype"), config.weight_update),
        }
        for part in describe_precision(model, device_type)
    ]
    return {
        "name": config.path.stem,
        "config_file": str(config.path.resolve()),
        "settings": redact(config.values),
        "model": redact({"type": setup.model.name, **spec.to_arguments()}),
        "params": spec.params,
        "flops_per_token": spec.flops_per_token(config.seq_length),
        "precision": precision,
        "optimizer": redact({"type": config.optimizer.name, **config.optimizer.arguments}),
        "seed": config.seed,
        "seq_length": config.seq_length,
        "global_batch": layout.global_batch,
        "schedule": dataclasses.asdict(schedule),
        "steps_per_epoch": steps_per_epoch,
        "layout": {"summary": str(layout), "world_size": layout.world_size, **layout.to_json()},
        "compile": config.compile,
        "data": {
            "source": scrub(corpus.source),
            "validation_source": config.val_data and scrub(config.val_data),
            "fingerprint": corpus.fingerprint,
            "tokenizer": scrub(setup.tokenizer.name),
            "vocab_size": setup.tokenizer.vocab_size,
            "train_tokens": len(corpus.train),
            "validation_tokens": len(corpus.validation),
        },
        "devices": devices,
        **describe_peak(config.peak_tflops, devices, shares),
        "versions": {
            "llm-quant": llm_quant.__version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _PACKAGES},
        },
    }
