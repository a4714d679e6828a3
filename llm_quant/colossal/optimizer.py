"""The optimizer that `QuantPlugin` returns: loss scaling, clipping, and no step on non-finite gradients."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from colossalai.interface import OptimizerWrapper

from llm_quant.colossal.freezing import Freezing
from llm_quant.colossal.gradient_norms import sum_of_squares
from llm_quant.colossal.parallel.partition import Partition
from llm_quant.colossal.parallel.whole_matrices import WholeMatrices
from llm_quant.colossal.recipes import Recipes
from llm_quant.compat.plugins import mark_as_stepped
from llm_quant.compat.torch_private import version_of
from llm_quant.errors import InputError
from llm_quant.precision import LossScaler
from llm_quant.precision.activations.saved_activations import SavedActivations
from llm_quant.precision.linear.history import load_histories
from llm_quant.precision.optim.protocol import Optimizer
from llm_quant.precision.optim.spec import adopt
from llm_quant.precision.optim.stored_weights import in_row_order
from llm_quant.precision.weights.tensor import is_stored, parts_of
from logging_hooks.reading import Reading


def optimizer_for_shards(
    given: torch.optim.Optimizer, partition: Partition, update: str | None, is_cut: bool
) -> Optimizer:
    shards = partition.shards
    held = {shard.param: shard for shard in shards if shard.region.size}
    for group in given.param_groups:
        own = [held[param] for param in group["params"] if param in held]
        group.update(params=[shard.values for shard in own], param_names=[shard.name for shard in own])
    mark_as_stepped(given)
    optimizer, name = adopt(given), type(given).__name__
    if optimizer.takes_matrices:
        _show_matrices(optimizer, partition)
    elif is_cut and not optimizer.is_elementwise:
        raise InputError(
            f"{name} may need whole tensors, so it cannot run on shards. Adam, Muon and SGD can."
        )
    if update is not None and update not in optimizer.updates:
        raise InputError(f"{name} takes {' or '.join(map(repr, optimizer.updates))} updates, not {update!r}.")
    optimizer.update = update or optimizer.update
    trains_stored = any(is_stored(shard.param) and shard.param.requires_grad for shard in shards)
    if trains_stored and (reason := optimizer.why_not_stored(optimizer.update)):
        raise InputError(f"stored_weights {reason}.")
    # Ranks that hold the same region must round it alike, or replicas and tied weights drift apart.
    optimizer.labels = {
        shard.values: f"{shard.name}{shard.region.box}{shard.region.flat}" for shard in shards
    }
    return optimizer


def _show_matrices(optimizer: Optimizer, partition: Partition) -> None:
    matrices = [shard for shard in partition.shards if shard.param in optimizer.matrices]
    if any(math.prod(shard.region.box_shape) < math.prod(shard.region.shape) for shard in matrices):
        raise InputError(f"{optimizer.name} needs whole matrices, which tensor parallelism cuts. Use ZeRO.")
    optimizer.matrices = {shard.param: optimizer.matrices[shard.param] for shard in matrices}
    for shard in (each for each in matrices if each.values is not each.param):
        optimizer.matrices[shard.values] = in_row_order(optimizer.matrices.pop(shard.param), shard.param)
    trained = [shard for shard in matrices if shard.param.requires_grad]
    if trained and partition.sharded_over is not None:
        optimizer.on_whole_matrices = WholeMatrices(trained, partition.sharded_over)


class QuantOptimizer(OptimizerWrapper):
    """Wraps an optimizer with loss scaling and clipping, and skips steps whose gradients are not finite.

    After `step`, `grad_norm` is the global norm before clipping. If it is not finite, `skipped` is set.
    `is_cut` says that no rank holds every gradient, so the norm takes an all-reduce.

    On a GPU, `step` waits for the device once, at its end. Before that it calls and removes what is in
    `after_update`, so that a `Reading` which one of those starts needs no wait of its own.
    """

    steps_in_backward = False

    def __init__(
        self,
        optimizer: Optimizer,
        scaler: LossScaler | None,
        partition: Partition,
        is_cut: bool,
        recipes: Recipes,
        activations: SavedActivations,
    ) -> None:
        super().__init__(optimizer)
        self.scaler, self.partition, self.is_cut, self.recipes = scaler, partition, is_cut, recipes
        self.activations, self.freezing = activations, Freezing(partition.shards)
        self.grad_norm: float | None = None
        self.skipped = False
        self.skipped_steps = 0
        self.after_update: list[Callable[[], None]] = []
        self._max_norm = 0.0
        self._measured: torch.Tensor | None = None
        self._known_writes = self._writes()

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.scale

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self.scaler is None else loss * self.scaler.scale

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        with self.activations.running():
            self.partition.backward(self.scale_loss(loss), **options)

    def backward_by_grad(self, tensor: torch.Tensor, grad: torch.Tensor, **options: Any) -> None:
        with self.activations.running():
            self.partition.backward(tensor, grad, **options)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.partition.zero_grad()

    def clip_grad_by_norm(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Return the gradient norm. The next `step` does the clipping, in fp32."""
        if norm_type != 2:
            raise InputError(f"norm_type = {norm_type}: gradients are clipped by their 2-norm only.")
        self._max_norm, self._measured = max_norm, self._norm()
        return self._measured

    def clip_grad_by_value(self, clip_value: float, *args: Any, **kwargs: Any) -> None:
        if self.scaler is not None:
            raise InputError("Clipping by value would hide fp16 overflows. Use clip_grad_by_norm.")
        self._attach_gradients()
        super().clip_grad_by_value(clip_value, *args, **kwargs)

    def exact_weights(self) -> contextlib.AbstractContextManager:
        """Return a context with exact weights, even if they are gathered rounded. All ranks must enter it."""
        return self.partition.accessible_weights()

    def get_grad_norm(self, norm_type: float = 2.0, **kwargs: Any) -> float | None:
        return self.grad_norm

    def _attach_gradients(self) -> None:
        self.partition.attach_gradients()
        self.freezing.drop_gradients()

    def _norm(self) -> torch.Tensor:
        self._attach_gradients()
        shards = self.partition.shards
        grads = [shard.values.grad for shard in shards if shard.owned or not self.is_cut]
        total = sum_of_squares([grad for grad in grads if grad is not None], shards[0].values.device)
        if self.is_cut:
            dist.all_reduce(total)
        return total.sqrt() if self.scaler is None else total.sqrt() / self.loss_scale

    def step(self) -> None:
        norm = self._norm() if self._measured is None else self._measured
        self.partition.take_edits()
        self._refresh_masters()
        is_decided_on_device = self._update_by(self._grad_factor(norm))
        self._known_writes = self._writes()
        self._end_step(norm)
        if self.skipped and is_decided_on_device:
            self.optim.forget_step()

    def _end_step(self, norm: torch.Tensor) -> None:
        self.recipes.end_step()
        self.partition.exchange.end_step()
        while self.after_update:
            self.after_update.pop(0)()
        (self.grad_norm,) = Reading(norm).values()
        self.skipped = not math.isfinite(self.grad_norm)
        self.skipped_steps += self.skipped
        if self.scaler is not None:
            earlier = self.scaler.scale
            self.scaler.update(overflowed=self.skipped)
            self.recipes.follow_loss_scale(self.scaler.scale / earlier)
        self._max_norm, self._measured = 0.0, None

    def _grad_factor(self, norm: torch.Tensor) -> torch.Tensor:
        """Return the factor that unscales and clips the gradients, or NaN if the norm is not finite."""
        factor = norm * 0 + 1 / self.loss_scale
        return factor / ((norm + 1e-6) / self._max_norm).clamp(min=1) if self._max_norm else factor

    def _update_by(self, factor: torch.Tensor) -> bool:
        """Update unless `factor` is NaN. Return whether that test was left to the device."""
        is_decided_on_device = self.optim.skips_on_device
        if is_decided_on_device or not math.isnan(known := Reading(factor).values()[0]):
            self.optim.step(grad_factor=factor.float() if is_decided_on_device else known)
            self.partition.publish_weights()
        return is_decided_on_device

    def _writes(self) -> int:
        return sum(version_of(shard.param) for shard in self.partition.shards)

    @torch.no_grad()
    def _refresh_masters(self) -> None:
        """Copy weights that were loaded or edited since the last step into their stale master copies."""
        for shard in self.partition.shards if self._writes() != self._known_writes else ():
            if (master := self.optim.export_state(shard.values).get("master")) is not None:
                master.copy_(master.where(master.to(shard.values.dtype) == shard.values, shard.values))

    def state_bytes(self) -> int:
        """Return the bytes that weights, gradients and optimizer state take on this rank, just after a step.

        It includes the fp32 sums that the step's gradients needed.
        """
        held: list[Any] = []
        for shard in self.partition.shards:
            held += [shard.values, shard.values.grad, *self.optim.export_state(shard.values).values()]
        storages = [
            part.untyped_storage() for each in held if torch.is_tensor(each) for part in parts_of(each)
        ]
        distinct = {storage.data_ptr(): storage.nbytes() for storage in storages}
        return sum(distinct.values()) + self.partition.other_bytes()

    def counters(self) -> dict[str, Any]:
        """Return the state that belongs to no parameter, as JSON values."""
        kept = () if self.scaler is None else ("scale", "good_steps", "overflows")
        return {
            "skipped_steps": self.skipped_steps,
            "exchanges": self.partition.exchange.steps,
            "scaler": {key: getattr(self.scaler, key) for key in kept},
            "histories": {name: history.to_json() for name, history in self.recipes.histories.items()},
        }

    def load_counters(self, counters: dict[str, Any]) -> None:
        self.skipped_steps = counters["skipped_steps"]
        self.partition.exchange.steps = counters.get("exchanges", 0)
        if self.scaler is not None:
            vars(self.scaler).update(counters["scaler"])
        load_histories(self.recipes.histories, counters.get("histories", {}))
        self.recipes.follow_loss_scale(self.loss_scale / counters["scaler"].get("scale", 1))  # in a branch

    def state_dict(self) -> dict[str, Any]:
        return {**self.optim.state_dict(), "counters": self.counters()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)
        self.load_counters(state_dict.get("counters", self.counters()))
