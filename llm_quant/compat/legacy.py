"""Fixes for the defects of `colossalai.legacy` on any device."""

import contextlib
from typing import Any

import torch.distributed as dist
from colossalai.legacy.context import ParallelContext, ParallelMode
from colossalai.legacy.engine import Engine
from colossalai.legacy.engine.schedule import BaseSchedule
from colossalai.legacy.nn.layer.utils import common
from colossalai.legacy.utils.activation_checkpoint import checkpoint
from torch import nn

# How a stock schedule hands a batch, which may be a tensor, a tuple or a dict, to the model and to the loss.
call_model, call_criterion = BaseSchedule._call_engine, BaseSchedule._call_engine_criterion

_stock_destroy = ParallelContext.destroy
_retired: list[dist.ProcessGroup] = []


def install() -> None:
    ParallelContext.init_global_dist = _init_global_dist
    ParallelContext.destroy = _destroy
    Engine.step = _step
    common.CheckpointModule.train = _train
    common.checkpoint = checkpoint  # it imports the package of that name where it means the function


def _init_global_dist(self: Any, rank: int, world_size: int, backend: str, host: str, port: int) -> None:
    """Join the global process group, or adopt one that exists.

    The stock launch brackets every host as if it were IPv6, which Python's URL parser rejects. It also
    insists on creating the group, and so leaves no way to give it a timeout.
    """
    if not dist.is_initialized():
        address = f"[{host}]" if ":" in host else host
        dist.init_process_group(backend, f"tcp://{address}:{port}", rank=rank, world_size=world_size)
    ranks = list(range(world_size))
    cpu_group = None if dist.get_backend() == "gloo" else dist.new_group(ranks, backend="gloo")
    self._register_dist(rank, world_size, dist.group.WORLD, cpu_group, ranks, ParallelMode.GLOBAL)
    self.add_global_rank(ParallelMode.GLOBAL, rank)


def _destroy(self: Any) -> None:
    """Destroy the process groups, but leave it to the next `destroy` to free them.

    Freeing a gloo group joins its threads with the GIL held, and a thread that has just finished a
    collective needs the GIL to let go of its tensors.
    """
    with contextlib.suppress(AttributeError):  # a later torch may keep its groups elsewhere
        _retired[:] = dist.distributed_c10d._world.pg_map
    _stock_destroy(self)


def _step(self: Any) -> Any:
    """Step, clipping only if `clip_grad_norm` is set. The stock engine would clip gradients to norm 0."""
    self._all_reduce_gradients()
    if self._clip_grad_norm:
        self.optimizer.clip_grad_by_norm(self._clip_grad_norm)
    return self.optimizer.step()


def _train(self: Any, mode: bool = True) -> Any:
    """Set the mode, and switch checkpointing with it. The stock layer leaves it on in `eval()`, and warns."""
    self._use_checkpoint = mode and self.checkpoint
    return nn.Module.train(self, mode)
