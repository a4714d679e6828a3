"""ZeRO 3, on PyTorch's FSDP."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from colossalai.accelerator import get_accelerator
from colossalai.booster.plugin import TorchFSDPPlugin
from colossalai.interface import ModelWrapper
from torch import nn
from torch.distributed.fsdp.wrap import CustomPolicy

from llm_quant.colossal.parallel.partition import Partition
from llm_quant.colossal.parallel.quantized_collectives import Exchange, gather_rounded
from llm_quant.colossal.parallel.shards import Shard
from llm_quant.compat import fsdp
from llm_quant.compat.patching import patched
from llm_quant.errors import InputError
from llm_quant.models.protocol import WeightSource
from llm_quant.precision.anatomy import blocks_of
from llm_quant.precision.formats.codec import Codec
from llm_quant.precision.layers.apply import weighted_modules
from llm_quant.precision.optim.sums import sum_dtype


class FullPartition(Partition):
    """ZeRO 3: outside a block's forward and backward pass, only this rank's shard of it exists."""

    def __init__(self, shards: list[Shard], exchange: Exchange, model: ModelWrapper) -> None:
        by_param, units = {shard.param: shard for shard in shards}, fsdp.units(model)
        for unit, flat in units:
            fsdp.mend_offloading(unit)
            parts = list(fsdp.own_parts(flat))
            for param, values, start in parts:
                by_param[param].narrow(values, start)
            if exchange.communication.gradients:
                name = by_param[parts[0][0]].name
                fsdp.replace_reduction(unit, functools.partial(self._reduce_rounded, unit, name))
            elif sum_dtype(flat.dtype, fsdp.data_parallel_ranks(unit)) != flat.dtype:
                fsdp.replace_reduction(unit, functools.partial(fsdp.reduce_in_fp32, unit))
        ignored = [shard.param for shard in shards if shard.values is shard.param]
        super().__init__(shards, exchange, [flat for _, flat in units] + ignored)
        self._model = model
        self.sharded_over = next((unit.process_group for unit, _ in units if fsdp.is_sharded(unit)), None)
        if codec := exchange.communication.weights:
            self._round_gathers(model, codec)

    def _ends_round(self) -> bool:
        return True  # it never holds a whole gradient

    def attach_gradients(self) -> None:
        super().attach_gradients()
        for shard in self.shards:
            grad = shard.param.grad  # on one rank, FSDP leaves it in the parameter's shape
            shard.values.grad = None if grad is None else grad.view_as(shard.values)

    def _reduce_rounded(self, unit: Any, name: str, grad: torch.Tensor, own: torch.Tensor | None) -> None:
        """Reduce a unit's gradient in few bits. On a GPU, FSDP calls this on a stream of its own."""
        exchange, group = self.exchange, unit.process_group
        if own is None:
            exchange.start(exchange.all_reduce({name: grad}, group))
        else:
            exchange.start(exchange.reduce_scatter({name: grad}, group, lambda parts: own.copy_(parts[0])))
        exchange.finish()
        if (replicas := fsdp.replicas_of(unit)) is not None:
            exchange.start(exchange.all_reduce({name: grad if own is None else own}, replicas))
            exchange.finish()

    def _round_gathers(self, model: ModelWrapper, codec: Codec) -> None:
        for unit, flat in fsdp.units(model):
            if not fsdp.is_sharded(unit):
                raise InputError("communication.weights is for gathers, and FSDP's NO_SHARD has none.")
            if gather := _rounded_gather(flat, unit.process_group, codec):
                fsdp.replace_gather(unit, gather, lambda: not self._is_showing_exact)
        model.register_forward_hook(lambda *_: None if torch.is_grad_enabled() else fsdp.free_gathered(model))

    def show_exact_weights(self, is_wanted: bool) -> None:
        if is_wanted != self._is_showing_exact and self.exchange.communication.weights:
            fsdp.free_gathered(self._model)
        self._is_showing_exact = is_wanted


def _rounded_gather(flat: Any, group: dist.ProcessGroup, codec: Codec) -> Callable | None:
    """An all-gather that rounds a unit's matrices, but not its norms and biases; None if it has no matrix.

    They all lie in one flat tensor, where a norm's gain would set the scale of a matrix's values beside it.
    """
    spans = list(fsdp.spans(flat))
    ranges = [torch.arange(start, start + shape.numel()) for shape, start in spans if len(shape) <= 1]
    if len(ranges) == len(spans):
        return None
    places, start = torch.cat([torch.arange(0), *ranges]), dist.get_rank(group) * len(flat)
    first, last = (int((places < bound).sum()) for bound in (start, start + len(flat)))
    places = places.to(flat.device)
    own_places = places[first:last] - start

    def gather(whole: torch.Tensor, own: torch.Tensor) -> None:
        (parts,) = gather_rounded(codec, [own.index_fill(0, own_places, 0)], group)
        whole.view_as(parts).copy_(parts)
        if len(places):
            vectors = own.new_zeros(len(places))
            vectors[first:last] = own[own_places]
            dist.all_reduce(vectors, group=group)  # each value has one rank's term, so it is exact
            whole.index_copy_(0, places, vectors)

    return gather


def shard_fully(
    inner: TorchFSDPPlugin, model: nn.Module, shards: dict[nn.Parameter, Shard], source: WeightSource | None
) -> ModelWrapper:
    """Wrap each block by itself, filling one at a time if the model is on the meta device."""

    def fill(module: nn.Module) -> None:
        for param in module.parameters(recurse=False):
            if param.is_meta and source is not None:
                shards[param].fill(source, get_accelerator().get_current_device())

    units = blocks_of(model)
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
    policy = inner.fsdp_kwargs["auto_wrap_policy"] or CustomPolicy(lambda module: module in units)
    options = dict(inner.fsdp_kwargs, auto_wrap_policy=policy, param_init_fn=fill, use_orig_params=True)
    with patched(inner, "fsdp_kwargs", options):  # the caller may use the plugin again, for another model
        return inner.configure(model)[0]
