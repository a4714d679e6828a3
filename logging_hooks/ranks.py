"""This process's place in the job, the hooks' collectives, and their loggers."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from colossalai.accelerator import get_accelerator
from colossalai.legacy.context import ParallelMode
from colossalai.legacy.core import global_context as gpc

from logging_hooks.redaction import scrub


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def data_parallel_size() -> int:
    def size(mode: ParallelMode) -> int:
        return gpc.get_world_size(mode) if gpc.is_initialized(mode) else 1

    # Sequence parallelism is a mode of `parallel.tensor`, but has a group of its own.
    tensor = max(size(ParallelMode.TENSOR), size(ParallelMode.SEQUENCE))
    return world_size() // (tensor * size(ParallelMode.PIPELINE))


def on_gpu() -> bool:
    return get_accelerator().name == "cuda"


def get_logger(name: str) -> logging.Logger:
    """Return a logger that speaks only on rank 0 and redacts secrets, whichever handlers a script has."""

    def scrub_on_first_rank(entry: logging.LogRecord) -> bool:
        entry.msg, entry.args = scrub(entry.getMessage()), ()
        return rank() == 0

    logger = logging.getLogger(name)
    logger.addFilter(scrub_on_first_rank)  # on each logger: a parent's filters do not see its children's
    return logger


def host_group() -> dist.ProcessGroup | None:
    """Return the gloo group that ColossalAI keeps beside NCCL's. It leaves the device's queue undisturbed."""
    return gpc.get_cpu_group(ParallelMode.GLOBAL) if gpc.is_initialized(ParallelMode.GLOBAL) else None


def gather(value: Any) -> list[Any]:
    """Return every rank's `value`. This takes two collectives, so do not call it at every step."""
    gathered = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(gathered, value, group=host_group())
    return gathered


def gather_numbers(values: Sequence[float | None]) -> list[list[float]]:
    """All-gather `values`, and list for each position those that are not None, in rank order."""
    if world_size() == 1:
        return [[] if value is None else [value] for value in values]

    group = host_group()
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    # NaN is a value like any other here, so absence needs a flag. Doubles hold byte counts exactly.
    pairs = [(0.0, 0.0) if value is None else (1.0, value) for value in values]
    own = torch.tensor(pairs, dtype=torch.float64, device=device)
    table = own.new_empty(world_size(), *own.shape)
    dist.all_gather(list(table.unbind()), own, group=group)
    return [[value for present, value in column if present] for column in table.transpose(0, 1).tolist()]
