"""How a rank's shards get their gradients, and how their updates reach the model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from colossalai.accelerator import get_accelerator
from colossalai.booster.plugin import TorchFSDPPlugin
from colossalai.booster.plugin.hybrid_parallel_plugin import HybridParallelModule
from colossalai.interface import ModelWrapper
from torch import nn
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.nn.parallel import DistributedDataParallel

from llm_quant.colossal.parallel.shards import Shard
from llm_quant.compat import sharding
from llm_quant.compat.plugins import with_fsdp_options
from llm_quant.models.protocol import WeightSource
from llm_quant.precision.layers.apply import weighted_modules
from llm_quant.precision.optim.sums import GradientSum, sum_dtype
from logging_hooks.timeline import WAITING, backward_phase, phase


class Partition:
    """The plain case: the optimizer updates the model's parameters themselves.

    A step's gradient is a sum of rounds. In a round, each rank sums the passes that it runs under `no_sync`
    and the one after them, and the ranks then average that. Either sum may be long, so each is kept apart.
    """

    def __init__(self, shards: list[Shard], averaged_in: list[torch.Tensor] | None = None) -> None:
        """`averaged_in` are the tensors whose `.grad` gets the ranks' mean, if not the shards' values."""
        self.shards = shards
        self.tied: list[nn.Parameter] = []  # of which a pipeline's first and last stage each have a copy
        self._passes = GradientSum(shard.param for shard in shards)
        self._rounds = GradientSum(averaged_in or [shard.values for shard in shards])
        self._in_no_sync = False

    def backward(self, tensors: Any, gradients: Any = None, **options: Any) -> None:
        with backward_phase(tensors):
            if not self._passes.terms:
                self._start_round()
            self._passes.make_room()
            if self._ends_round():
                self._passes.finish()
            self._backward(tensors, gradients, **options)
            if not self._in_no_sync and self._ends_round():
                self._rounds.settle()  # a loop may read `.grad` now

    def _start_round(self) -> None:
        self._rounds.make_room()
        for param in self.tied:
            if param.grad is not None:
                param.grad.div_(2)  # both stages hold the earlier rounds, and will add up what they hold

    def _ends_round(self) -> bool:
        """Whether the coming backward pass averages over ranks."""
        return not self._in_no_sync

    def _backward(self, tensors: Any, gradients: Any, **options: Any) -> None:
        torch.autograd.backward(tensors, gradients, **options)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        was_inside, self._in_no_sync = self._in_no_sync, True
        try:
            yield
        finally:
            self._in_no_sync = was_inside

    def end_pipeline_round(self, model: HybridParallelModule) -> None:
        """A pipeline runs all its passes under `no_sync`."""
        self._passes.finish()
        model.sync_shared_params()
        self._average(model.dp_group)
        self._rounds.settle()

    def _average(self, group: dist.ProcessGroup) -> None:
        for shard in self.shards if group.size() > 1 else ():
            if (grad := shard.param.grad) is not None:
                dist.all_reduce(share := _share(grad, group), group=group)
                grad.copy_(share)

    def attach_gradients(self) -> None:
        """Make `shard.values.grad` the gradient of the whole step."""
        self._passes.finish()
        self._rounds.finish()

    def publish_weights(self) -> None:
        """Bring the model up to date with the shards."""

    def sum_bytes(self) -> int:
        """The memory that fp32 sums have taken since `zero_grad`."""
        return self._passes.most_bytes + self._rounds.most_bytes

    def zero_grad(self) -> None:
        for shard in self.shards:
            shard.param.grad = shard.values.grad = None
        for each in (self._passes, self._rounds):
            each.clear()
            each.most_bytes = 0


class ReplicaPartition(Partition):
    """DDP, which averages during the backward pass, and decides in the forward pass whether it will."""

    def __init__(self, shards: list[Shard], ddp: DistributedDataParallel) -> None:
        super().__init__(shards)
        self._will_average = True
        ddp.register_forward_pre_hook(self._note_decision)
        if _widens(shards, ddp.process_group):
            ddp.register_comm_hook(ddp.process_group, _average_bucket)

    def _note_decision(self, ddp: DistributedDataParallel, inputs: Any) -> None:
        if torch.is_grad_enabled():
            self._will_average = ddp.require_backward_grad_sync

    def _ends_round(self) -> bool:
        return self._will_average


class ZeroPartition(Partition):
    """ZeRO 1 and 2: each rank of `group` updates an equal, flat part of every parameter."""

    def __init__(
        self, shards: list[Shard], stage: int, group: dist.ProcessGroup | None, options: dict[str, Any]
    ) -> None:
        trained = [shard for shard in shards if shard.param.requires_grad]
        self.stage = stage
        self.zero = sharding.MixedDtypeZero(
            (shard.param for shard in trained),
            stage,
            group,
            reduce_bucket_size=options["reduce_bucket_size"],
            overlap_communication=options["overlap_communication"],
            communication_dtype=torch.float32 if _widens(trained, group) else None,
        )
        for shard in trained:
            padded = self.zero.working_to_master_param[id(shard.param)]
            start = min(dist.get_rank(group) * len(padded), shard.param.numel())
            shard.narrow(padded[: shard.param.numel() - start], start)
        super().__init__(shards)

    def _ends_round(self) -> bool:
        return self.stage == 2 or not self._in_no_sync  # stage 2 never holds a whole gradient

    def _backward(self, tensors: Any, gradients: Any, **options: Any) -> None:
        with contextlib.nullcontext() if self._ends_round() else self.zero.no_sync():
            super()._backward(tensors, gradients, **options)
        if self._ends_round():
            self.zero.reduce_gradients()
        self._view_gradients()

    def _average(self, group: dist.ProcessGroup) -> None:
        self.zero.reduce_gradients()
        self._view_gradients()

    def _view_gradients(self) -> None:
        """ZeRO adds later rounds to the same memory."""
        gradients = self.zero.own_gradients()
        for shard in self.shards:
            if shard.values.grad is None and shard.param in gradients:
                shard.values.grad = gradients[shard.param][: len(shard.values)]

    @phase(WAITING)
    def publish_weights(self) -> None:
        self.zero.gather_weights()

    def zero_grad(self) -> None:
        super().zero_grad()
        self.zero.zero_grad()


class FullPartition(Partition):
    """ZeRO 3, by FSDP. Outside a block's forward and backward pass, only this rank's part of it exists."""

    def __init__(self, shards: list[Shard], model: ModelWrapper) -> None:
        by_param = {shard.param: shard for shard in shards}
        flats = []
        for unit, flat in sharding.fsdp_units(model):
            flats.append(flat)
            if sum_dtype(flat.dtype, sharding.data_parallel_ranks(unit)) != flat.dtype:
                sharding.reduce_in_fp32(unit)
            for param, values, start in sharding.own_parts(flat):
                by_param[param].narrow(values, start)
        ignored = [shard.param for shard in shards if shard.values is shard.param]
        super().__init__(shards, flats + ignored)

    def _ends_round(self) -> bool:
        return True  # it never holds a whole gradient

    def attach_gradients(self) -> None:
        super().attach_gradients()
        for shard in self.shards:
            grad = shard.param.grad  # on one rank, FSDP leaves it in the parameter's shape
            shard.values.grad = None if grad is None else grad.view_as(shard.values)


def _widens(shards: list[Shard], group: dist.ProcessGroup | None) -> bool:
    dtypes = {shard.param.dtype for shard in shards if shard.param.requires_grad}
    return any(sum_dtype(dtype, dist.get_world_size(group)) != dtype for dtype in dtypes)


def _share(grad: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """This rank's term of the mean. A ring adds one at a time, so a 16-bit sum drifts as the ranks grow."""
    ranks = dist.get_world_size(group)
    return grad.to(sum_dtype(grad.dtype, ranks)).div_(ranks)  # first, or an fp16 sum could overflow


def _average_bucket(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    grads = bucket.buffer()
    summed = dist.all_reduce(_share(grads, group), group=group, async_op=True).get_future()
    return summed.then(lambda done: grads.copy_(done.value()[0]))


def shard_fully(
    inner: TorchFSDPPlugin, model: nn.Module, shards: dict[nn.Parameter, Shard], source: WeightSource | None
) -> ModelWrapper:
    """Wrap each block by itself, filling one at a time if the model is on the meta device."""

    def fill(module: nn.Module) -> None:
        for param in module.parameters(recurse=False):
            if param.is_meta and source is not None:
                shards[param].fill(source, get_accelerator().get_current_device())

    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
    units = set(getattr(model, "blocks", None) or [block for each in lists for block in each])
    if len({param.dtype for param in shards}) > 1:  # a unit holds one dtype
        in_blocks = {module for unit in units for module in unit.modules()}
        # The head stays in the outermost unit: `predict` would pass by a wrapper of its own.
        outer_dtype = next(getattr(model, "head", model).parameters(), next(iter(shards))).dtype
        units |= {
            module
            for component, _, module in weighted_modules(model)
            if component == "layernorm"
            or (module not in in_blocks and next(module.parameters()).dtype != outer_dtype)
        }
    by_block = CustomPolicy(lambda module: module in units)
    policy = inner.fsdp_kwargs["auto_wrap_policy"] or by_block
    own = with_fsdp_options(inner, auto_wrap_policy=policy, param_init_fn=fill, use_orig_params=True)
    return own.configure(model)[0]
