"""What ColossalAI's sharding needs in order to keep a dtype per component, and to run on any backend."""

import functools
import warnings
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from colossalai.accelerator import get_accelerator
from colossalai.legacy.nn.layer.colossalai_layer import embedding, linear, normalization
from colossalai.legacy.nn.layer.vanilla import VanillaLayerNorm
from colossalai.shardformer.layer import _operation
from colossalai.zero.low_level import LowLevelZeroOptimizer
from colossalai.zero.low_level.bookkeeping import TensorBucket
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

from llm_quant.compat.overlay import Overlay, rebind

# Collectives that autograd can pass through.
gather_forward_split_backward = _operation.gather_forward_split_backward
reduce_forward, reduce_backward = _operation.reduce_forward, _operation.reduce_backward


class MixedDtypeZero(LowLevelZeroOptimizer):
    """ZeRO's partitioning and gradient reduction, without its optimizer step.

    The stock class refuses a CPU and mixed dtypes, and its step casts every weight to the first one's dtype.
    Buckets never span two groups, so a group per dtype keeps the reduction exact.
    """

    def __init__(
        self, params: Iterable[nn.Parameter], stage: int, group: dist.ProcessGroup | None, **options: Any
    ) -> None:
        by_dtype: dict[torch.dtype, list[nn.Parameter]] = {}
        for param in params:
            by_dtype.setdefault(param.dtype, []).append(param)
        super().__init__(
            torch.optim.SGD([{"params": each} for each in by_dtype.values()]),  # only holds the groups
            dp_process_group=group,
            partition_grad=stage == 2,
            master_weights=False,
            **options,
        )
        self.mixed_precision_mixin = None  # the caller scales the loss

    def _sanity_checks(self) -> None:
        pass

    def _add_to_bucket(self, param: nn.Parameter, group_id: int) -> None:
        """Under reentrant checkpointing, a shared weight's hook fires once for each use."""
        if not any(param is waiting for waiting in self.pid_to_bucket_store[id(param)]._param_list):
            super()._add_to_bucket(param, group_id)

    def _run_reduction(self) -> None:
        """A CPU has no second stream. With overlap, each bucket still goes as soon as it is full."""
        overlap = self._overlap_communication
        self._overlap_communication: bool = overlap and get_accelerator().name != "cpu"
        try:
            super()._run_reduction()
        finally:
            self._overlap_communication = overlap

    def reduce_gradients(self) -> None:
        """All that passes have left, and have not sent on their way.

        With overlap, the stock `backward` forgets a gradient from `no_sync` that the last pass did not add
        to, and makes the host wait. Here only the GPU does.
        """
        self._run_reduction()
        if not self._partition_grads:
            self._sync_grad()
        if self._overlap_communication and get_accelerator().name != "cpu":
            for store in self.pg_to_bucket_store.values():
                torch.cuda.current_stream().wait_stream(store.comm_stream)

    def own_gradients(self) -> dict[nn.Parameter, torch.Tensor]:
        """This rank's part of each reduced gradient, padded as its part of the parameter is."""
        gradients = {}
        for group, params in self._working_param_groups.items():
            for param in params:
                store = self.pid_to_grad_store[id(param)]
                if parts := store.get_partitioned_gradients_by_param_id(group, id(param)):
                    gradients[param] = parts[0 if self._partition_grads else store.local_rank]
        return gradients

    @torch.no_grad()
    def gather_weights(self) -> None:
        for params in self._working_param_groups.values():
            bucket = TensorBucket(self._reduce_bucket_size)
            for param in params:
                own = self.working_to_master_param[id(param)]
                bucket.add_to_bucket(own, allow_oversize=True, write_back_tensor=param)
                if bucket.is_full_or_oversized() or param is params[-1]:
                    bucket.all_gather(self.param_to_pg[param])


def fsdp_units(model: nn.Module) -> list[tuple[Any, Any]]:
    """Each that has parameters of its own, with the flat tensor that holds this rank's part of them."""
    units = FullyShardedDataParallel.fsdp_modules(model)
    return [(unit, unit._flat_param) for unit in units if unit._flat_param is not None]


def own_parts(flat: Any) -> Iterator[tuple[nn.Parameter, torch.Tensor, int]]:
    """Each parameter, a view of this rank's part of it, and where in the flattened parameter that starts."""
    for param, part in zip(flat._params, flat._shard_param_infos, strict=True):
        # Not the parameter itself: FSDP leaves the outermost ones gathered after a validation.
        values = flat.data.narrow(0, part.offset_in_shard or 0, part.numel_in_shard or 0)
        yield param, values.detach(), part.intra_param_start_idx or 0


def reduce_in_fp32(unit: FullyShardedDataParallel) -> None:
    """`register_comm_hook` refuses the hybrid strategies, and takes all units or none."""
    unit._comm_hook = functools.partial(_mean_in_fp32, unit)


def _mean_in_fp32(unit: Any, state: None, grad: torch.Tensor, own: torch.Tensor | None = None) -> None:
    """`own` gets this rank's part of the mean. A unit that is not sharded has none, and keeps the whole."""
    mean = grad.float().div_(unit.world_size)
    if own is None:
        dist.all_reduce(mean, group=unit.process_group)
    else:
        whole, mean = mean, torch.empty_like(own, dtype=torch.float32)
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        scatter(mean, whole, group=unit.process_group)
    if _is_hybrid(unit):
        dist.all_reduce(mean.div_(unit._inter_node_pg.size()), group=unit._inter_node_pg)
    (grad if own is None else own).copy_(mean)


def data_parallel_ranks(unit: Any) -> int:
    """How many ranks' gradients an FSDP unit averages."""
    return unit.world_size * (unit._inter_node_pg.size() if _is_hybrid(unit) else 1)


def _is_hybrid(unit: Any) -> bool:
    return unit.sharding_strategy in (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2)


def install() -> None:
    # ZeRO and the 2D to 3D layers call two collectives that a current torch has renamed, and warns about.
    if hasattr(dist, "all_gather_single"):
        gather, scatter = vars(dist)["all_gather_single"], vars(dist)["reduce_scatter_single"]
        renamed = Overlay(dist, all_gather_into_tensor=gather, reduce_scatter_tensor=scatter)
        for name in ("_utils", "low_level_optim"):
            rebind(f"colossalai.zero.low_level.{name}", dist=renamed)
        collective = "colossalai.legacy.communication.collective"
        rebind(collective, _all_gather_func=gather, _reduce_scatter_func=scatter)

    # It also warns of an argument that the plugins give DDP, and of a class that the pipeline sends.
    for subject in ("`broadcast_buffers`", r"`isinstance\(treespec, LeafSpec\)`"):
        warnings.filterwarnings("ignore", f"{subject} is deprecated", FutureWarning, module=r"colossalai\.")

    # The pipeline's test for NCCL reads `Backend.HCCL`, which exists only with Huawei's extension.
    rebind("colossalai.pipeline.p2p", _check_for_nccl_hccl_backend=lambda on: dist.get_backend(on) == "nccl")

    # The 1D layer norm is a fused CUDA extension that ColossalAI no longer ships. It shards nothing.
    normalization._parallel_layernorm["1d"] = VanillaLayerNorm

    # The 3D layers for vocabularies up to 2048 fail in the backward pass when their weight is tied.
    embedding._parallel_embedding["3d"] = embedding._vocab_parallel_embedding["3d"]
    linear._parallel_classifier["3d"] = linear._vocab_parallel_classifier["3d"]


def time_out_subgroups(timeout: timedelta) -> None:
    """ColossalAI creates its groups without a timeout, so they would take torch's default, not the job's."""
    rebind("torch.distributed.distributed_c10d", default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
