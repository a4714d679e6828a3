"""A run's metadata: all that it resolved to, and what it ran on."""

import dataclasses
import importlib.metadata
import os
import platform
import secrets
from typing import Any

import torch

import llm_quant
from llm_quant.colossal.world import gather
from llm_quant.data import Blend, Corpus, ValidationLoader
from llm_quant.precision import describe_precision
from llm_quant.precision.formats.dtypes import parse_dtype
from llm_quant.precision.inspection.describe import matmul_shares, uses_tf32
from llm_quant.run_setup.check.identity import hooks_digest
from llm_quant.run_setup.check.run import Setup
from llm_quant.run_setup.check.savers import savers_in
from llm_quant.run_setup.cpu_peak import cpu_name, peak_per_rank
from llm_quant.runs.folder import Metadata
from llm_quant.runs.identity import Identity
from llm_quant.runs.schedule import Schedule
from llm_quant.runs.stages import OPTIMIZER_REVISION
from logging_hooks import peak_tflops, redact
from logging_hooks.redaction import scrub

_PACKAGES = ("torch", "colossalai", "titans", "transformers", "wandb")


def _describe_device(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        return {"type": "cuda", "name": torch.cuda.get_device_name(device)}
    return {"type": "cpu", "name": cpu_name(), "threads": torch.get_num_threads()}


def _describe_peak(given: float | None, devices: list[dict[str, Any]], shares: dict[str, float]) -> Metadata:
    """The peak behind MFU, and where it is from."""
    peak, source = given, "config"
    if not given and devices[0]["type"] == "cpu":
        peak, source = peak_per_rank(shares), "measured"
    elif not given:
        is_uniform = len({device["name"] for device in devices}) == 1
        peak, source = peak_tflops(devices[0]["name"], shares) if is_uniform else None, "datasheet"
    return {"peak_tflops": peak, "peak_source": peak and source}


def _describe_stage(setup: Setup, entry: int, devices: list[dict[str, Any]]) -> Metadata:
    config, model, device_type = setup.config, setup.skeleton(entry), devices[0]["type"]
    precision = [dataclasses.asdict(part) for part in describe_precision(model, device_type)]
    for part in precision:
        stored = parse_dtype(part["stored"], "dtype")
        part["update"] = config.optimizer.update_rule(stored, config.weight_update)
    shares = matmul_shares(model, device_type, setup.spec.attention_flops(config.seq_length))
    return {"precision": precision, **_describe_peak(config.peak_tflops, devices, shares)}


def describe_run(setup: Setup, identity: Identity, schedule: Schedule, device: torch.device) -> Metadata:
    """As for a first start, and without `describe_data`'s part. Every rank calls it."""
    config, spec, layout = setup.config, setup.spec, setup.layout
    devices = gather(_describe_device(device))
    stages = {step: _describe_stage(setup, schedule.entry(step), devices) for step in schedule.stage_starts}
    return {
        "name": config.path.stem,
        "config_file": str(config.path.resolve()),
        "settings": redact(config.values),
        "model": redact({"type": setup.model.name, **spec.to_arguments()}),
        "params": spec.params,
        "flops_per_token": setup.flops_per_token,
        **stages.pop(1),
        "later_precision": [{"first_step": step, **stage} for step, stage in stages.items()],
        "optimizer": redact({"type": config.optimizer.name, **config.optimizer.settings}),
        "revisions": {OPTIMIZER_REVISION: config.optimizer.revision},
        "savers": savers_in(config),
        "seed": config.seed,
        "seq_length": config.seq_length,
        "global_batch": layout.global_batch,
        "schedule": schedule.to_json(),
        "layout": {"summary": str(layout), "world_size": layout.world_size, **layout.to_json()},
        "compile": config.compiles_on(device.type),
        "tf32": uses_tf32(device.type),
        "deterministic": config.deterministic,
        "devices": devices,
        "versions": {
            "llm-quant": llm_quant.__version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _PACKAGES},
        },
        "identity": identity,
        "hooks_digest": gather(hooks_digest(config))[0],  # a config may give hooks to rank 0 alone
        "earlier_stages": [],
        "earlier_hooks": [],
        "finished_at": [],
        "steps_logged": 0,
        "wandb_id": os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6),
    }


def describe_data(setup: Setup, corpus: Corpus | Blend, rules: int, validation: ValidationLoader) -> Metadata:
    return {
        "data": {
            "source": scrub(corpus.source),
            "validation_source": setup.config.val_data and scrub(setup.config.val_data),
            "fingerprint": corpus.fingerprint,
            "tokenizer": scrub(setup.tokenizer.name),
            "vocab_size": setup.tokenizer.vocab_size,
            "train_tokens": corpus.train_tokens,
            "validation_tokens": corpus.validation_tokens,
            "rules": rules,
            "sources": corpus.sources,
        },
        "validation": {"windows": validation.windows, "length": validation.seq_length},
    }
