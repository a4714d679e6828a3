"""What ColossalAI's sharding needs in order to keep a dtype per component, and to run on any backend."""

import warnings
from collections.abc import Callable, Iterable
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

from llm_quant.compat.patching import Overlay, rebind

# Collectives that autograd can pass through.
gather_forward_split_backward = _operation.gather_forward_split_backward
reduce_forward, reduce_backward = _operation.reduce_forward, _operation.reduce_backward


class MixedDtypeZero(LowLevelZeroOptimizer):
    """ZeRO's partitioning and gradient reduction, without its optimizer step.

    The stock class refuses a CPU and mixed dtypes, and its step casts every weight to the first one's dtype.
    Buckets never span two groups, so a group per dtype keeps the reduction exact.

    `reduce(grads, keep)` takes the place of its collectives. It gets a bucket's gradients by parameter, and
    at some point calls `keep` with this rank's part of each mean.
    """

    def __init__(
        self,
        params: Iterable[nn.Parameter],
        stage: int,
        group: dist.ProcessGroup | None,
        reduce: Callable[[dict[nn.Parameter, torch.Tensor], Callable], None] | None = None,
        **options: Any,
    ) -> None:
        self._reduce = reduce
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
        """Add a gradient once. Under reentrant checkpointing, a shared weight's hook fires for each use."""
        if not any(param is waiting for waiting in self.pid_to_bucket_store[id(param)]._param_list):
            super()._add_to_bucket(param, group_id)

    def _run_reduction(self) -> None:
        """Reduce the current bucket. A CPU has no second stream, so there it goes on the main one."""
        if self._reduce is not None:
            return self._hand_over(self._reduce)
        overlap = self._overlap_communication
        self._overlap_communication: bool = overlap and get_accelerator().name != "cpu"
        try:
            super()._run_reduction()
        finally:
            self._overlap_communication = overlap

    def _hand_over(self, reduce: Callable) -> None:
        (store,) = self.pg_to_bucket_store.values()
        params, group_id = store._param_list, store.current_group_id
        grads = {param: param.grad for param in params}
        store.reset_all()
        for param in params:
            param.grad = None

        def keep(parts: list[torch.Tensor]) -> None:
            for param, part in zip(params, parts, strict=True):
                self._add_grad(part, 1, group_id, id(param))

        if grads:
            reduce(grads, keep)

    def reduce_gradients(self) -> None:
        """Reduce the gradients that are still in buckets after the backward pass.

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
                    gradients[param] = parts[0 if len(parts) == 1 else store.local_rank]
        return gradients

    def own_part(self, param: nn.Parameter) -> torch.Tensor:
        """This rank's shard of `param`, as a flat view. It is padded, so all shards are of one size."""
        return self.working_to_master_param[id(param)]

    def all_parts(self, param: nn.Parameter) -> torch.Tensor:
        return self._working_param_to_padded_working_param[param]

    @torch.no_grad()
    def gather_weights(self, params: list[nn.Parameter]) -> None:
        for dtype in dict.fromkeys(param.dtype for param in params):
            bucket, alike = TensorBucket(self._reduce_bucket_size), [p for p in params if p.dtype == dtype]
            for param in alike:
                bucket.add_to_bucket(self.own_part(param), allow_oversize=True, write_back_tensor=param)
                if bucket.is_full_or_oversized() or param is alike[-1]:
                    bucket.all_gather(self.param_to_pg[param])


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
    """Make `timeout` the default of new process groups, since ColossalAI creates its own without one."""
    defaults = vars(dist.distributed_c10d)
    for name in defaults.keys() & {"default_pg_timeout", "default_pg_nccl_timeout"}:
        defaults[name] = timeout
