"""The insides of PyTorch's FSDP: where a unit's parameters lie, and how it reduces and gathers them.

Private names are looked up only inside the functions, so that a run without FSDP depends on none. One that
has gone raises an error, since skipping it would change what is sent or saved.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from llm_quant.compat.patching import rebind


def units(model: nn.Module) -> list[tuple[Any, Any]]:
    """Each FSDP unit that has parameters of its own, with this rank's shard of its flat parameter."""
    every = FullyShardedDataParallel.fsdp_modules(model)
    return [(unit, unit._flat_param) for unit in every if unit._flat_param is not None]


def own_parts(flat: Any) -> Iterator[tuple[nn.Parameter, torch.Tensor, int]]:
    """Each parameter, a view of this rank's part of it, and where in the flattened parameter that starts."""
    for param, part in zip(flat._params, flat._shard_param_infos, strict=True):
        # Not the parameter itself: FSDP leaves the outermost ones gathered after a validation.
        values = flat.data.narrow(0, part.offset_in_shard or 0, part.numel_in_shard or 0)
        yield param, values.detach(), part.intra_param_start_idx or 0


def spans(flat: Any) -> Iterator[tuple[torch.Size, int]]:
    """Each parameter's shape, and where it starts in the gathered flat tensor.

    The padding between them, which FSDP fills with 42, counts as a vector.
    """
    shapes, start = iter(flat._shapes), 0
    for size, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        yield torch.Size([size]) if is_padding else next(shapes), start
        start += size


def mend_offloading(unit: Any) -> None:
    """Let a unit on a CPU be saved. FSDP would move its weights to the CPU, and free that same memory."""
    if unit._handle.device.type == "cpu":
        rebind(unit._handle, to_cpu=contextlib.nullcontext)


def is_sharded(unit: Any) -> bool:
    return bool(unit._handle.uses_sharded_strategy)


def replicas_of(unit: Any) -> Any:
    """The group of ranks that hold the same shard, under a hybrid strategy; else None."""
    return unit._inter_node_pg if "HYBRID" in unit.sharding_strategy.name else None


def data_parallel_ranks(unit: Any) -> int:
    """How many ranks' gradients a unit averages."""
    replicas = replicas_of(unit)
    return unit.world_size * (1 if replicas is None else replicas.size())


def replace_reduction(unit: Any, reduce: Callable[[torch.Tensor, torch.Tensor | None], None]) -> None:
    """Have a unit reduce its gradients with `reduce(grad, own)`.

    That puts this rank's shard of the mean into `own`, or if that is None, all of the mean into `grad`.
    FSDP's `register_comm_hook` refuses the hybrid strategies, and takes all units or none.
    """
    rebind(unit, _comm_hook=lambda state, grad, own=None: reduce(grad, own))


def reduce_in_fp32(unit: Any, grad: torch.Tensor, own: torch.Tensor | None) -> None:
    mean = grad.float().div_(unit.world_size)
    if own is None:
        dist.all_reduce(mean, group=unit.process_group)
    else:
        whole, mean = mean, torch.empty_like(own, dtype=torch.float32)
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        scatter(mean, whole, group=unit.process_group)
    if (replicas := replicas_of(unit)) is not None:
        dist.all_reduce(mean.div_(replicas.size()), group=replicas)
    (grad if own is None else own).copy_(mean)


def replace_gather(
    unit: Any, gather: Callable[[torch.Tensor, torch.Tensor], None], is_wanted: Callable[[], bool]
) -> None:
    """Have a unit all-gather with `gather(whole, own)`, except in `state_dict` and `summon_full_params`."""
    handle = unit._handle
    plain, summoning = handle._all_gather_flat_param, type(handle._training_state).SUMMON_FULL_PARAMS

    def chosen(whole: torch.Tensor) -> torch.Tensor:
        if handle._training_state is summoning or not is_wanted():
            return plain(whole)
        gather(whole, handle.flat_param.data)
        return whole

    handle._all_gather_flat_param = chosen


def free_gathered(model: nn.Module) -> None:
    """Free the gathered weights, which the outermost unit keeps after a pass with no backward."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    for unit, _ in units(model):
        if not unit._handle.needs_unshard():
            _reshard(unit, unit._handle, True)
