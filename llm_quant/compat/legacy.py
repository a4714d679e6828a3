"""Defects of `colossalai.legacy` on any device."""

from typing import Any

import torch.distributed as dist
from colossalai.legacy.context import ParallelContext, ParallelMode
from colossalai.legacy.engine import Engine
from colossalai.legacy.nn.layer.utils import common
from colossalai.legacy.utils.activation_checkpoint import checkpoint
from torch import nn

_stock_destroy = ParallelContext.destroy
_retired: list[dist.ProcessGroup] = []


def install() -> None:
    ParallelContext.init_global_dist = _init_global_dist
    ParallelContext.destroy = _destroy
    Engine.step = _step
    common.CheckpointModule.train = _train
    common.checkpoint = checkpoint  # it imports the package of that name where it means the function


def _init_global_dist(self: Any, rank: int, world_size: int, backend: str, host: str, port: int) -> None:
    """The stock launch brackets every host as if it were IPv6, which Python's URL parser rejects.

    It also insists on creating the process group, and so leaves no way to give it a timeout.
    """
    if not dist.is_initialized():
        address = f"[{host}]" if ":" in host else host
        dist.init_process_group(backend, f"tcp://{address}:{port}", rank=rank, world_size=world_size)
    ranks = list(range(world_size))
    cpu_group = None if dist.get_backend() == "gloo" else dist.new_group(ranks, backend="gloo")
    self._register_dist(rank, world_size, dist.group.WORLD, cpu_group, ranks, ParallelMode.GLOBAL)
    self.add_global_rank(ParallelMode.GLOBAL, rank)


def _destroy(self: Any) -> None:
    """Freeing a gloo group joins its threads with the GIL held, and a thread that has just finished a
    collective needs the GIL to let go of its tensors. So a group is freed only by the next `destroy`.
    """
    _retired[:] = dist.distributed_c10d._world.pg_map
    _stock_destroy(self)


def _step(self: Any) -> Any:
    """With `clip_grad_norm` unset, the stock engine clips gradients to norm 0, and nothing trains."""
    self._all_reduce_gradients()
    if self._clip_grad_norm:
        self.optimizer.clip_grad_by_norm(self._clip_grad_norm)
    return self.optimizer.step()


def _train(self: Any, mode: bool = True) -> Any:
    """`eval()` reaches a layer as `train(False)`, which leaves checkpointing on, and it then warns."""
    self._use_checkpoint = mode and self.checkpoint
    return nn.Module.train(self, mode)
