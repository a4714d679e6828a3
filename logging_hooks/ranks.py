"""This process's place in the job, and the collectives that the hooks use."""

import sys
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


def _group_size(mode: ParallelMode) -> int:
    return gpc.get_world_size(mode) if gpc.is_initialized(mode) else 1


def tensor_parallel_size() -> int:
    # Sequence parallelism is a mode of `parallel.tensor`, but has a group of its own.
    return max(_group_size(ParallelMode.TENSOR), _group_size(ParallelMode.SEQUENCE))


def pipeline_size() -> int:
    return _group_size(ParallelMode.PIPELINE)


def data_parallel_size() -> int:
    return world_size() // (tensor_parallel_size() * pipeline_size())


def on_gpu() -> bool:
    return get_accelerator().name == "cuda"


def notice(text: str) -> None:
    """Tell the user, once for the whole job."""
    if rank() == 0:
        print(scrub(text), file=sys.stderr, flush=True)


def _cpu_group() -> Any:
    # ColossalAI keeps a gloo group beside NCCL's. Using it leaves the device's queue undisturbed.
    return gpc.get_cpu_group(ParallelMode.GLOBAL) if gpc.is_initialized(ParallelMode.GLOBAL) else None


def gather_objects(value: Any) -> list[Any]:
    """Every rank's value. It takes two collectives, so it is not for every step."""
    gathered = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(gathered, value, group=_cpu_group())
    return gathered


def gather(values: Sequence[float | None]) -> list[list[float]]:
    """For each position, the values of the ranks that have one, in rank order. All ranks must call it."""
    if world_size() == 1:
        return [[] if value is None else [value] for value in values]

    group = _cpu_group()
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    # NaN is a value like any other here, so absence needs a flag. Doubles hold byte counts exactly.
    pairs = [(0.0, 0.0) if value is None else (1.0, value) for value in values]
    own = torch.tensor(pairs, dtype=torch.float64, device=device)
    table = own.new_empty(world_size(), *own.shape)
    dist.all_gather(list(table.unbind()), own, group=group)
    return [[value for present, value in column if present] for column in table.transpose(0, 1).tolist()]
