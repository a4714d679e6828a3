"""An engine whose every step is one optimizer step, however many micro-batches it takes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from colossalai.accelerator import get_accelerator
from colossalai.booster import Booster
from colossalai.interface import ModelWrapper
from colossalai.legacy import engine
from colossalai.legacy.engine.schedule import BaseSchedule
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from llm_quant.colossal.optimizer import QuantOptimizer
from llm_quant.colossal.parallel.fully_sharded import FullPartition
from llm_quant.colossal.world import mean_over_ranks
from llm_quant.compat.legacy import call_criterion, call_model
from llm_quant.compat.torch_private import tree_map_only
from llm_quant.errors import InputError
from llm_quant.models.chat_batch import ChatBatch
from llm_quant.models.head import Head
from llm_quant.models.protocol import Model
from llm_quant.models.targets import NextTokens, next_labels
from llm_quant.models.teacher import Teacher
from llm_quant.precision.formats.dtypes import is_native
from llm_quant.precision.layers.emulated_16_bit import EmulatedMatmuls
from logging_hooks.timeline import labelled, phase


class AccumulationSchedule(BaseSchedule):
    """Runs the batches of one step. Gradients cross ranks after the last one only.

    With `takes_chats`, inputs that have `position_ids` are a `ChatBatch`, and weigh by their counted tokens.
    """

    def __init__(self, accumulation: int, takes_chats: bool = False) -> None:
        super().__init__()
        self.accumulation, self._takes_chats = accumulation, takes_chats
        self.counted_share: float | None = None  # of the last step's tokens on all ranks, if they were packed
        self.batches: list[Any] = []  # the last step's, so that a divergence can be replayed

    def load_batch(self, data_iter: Iterator, to_gpu: bool = True) -> Any:
        """Take the next batch to the device. Unlike the stock method, it does not wait for the copy."""
        batch = super().load_batch(data_iter, to_gpu=False)
        if self._takes_chats and isinstance(batch[0], dict) and "position_ids" in batch[0]:
            return ChatBatch.of(batch[0], batch[1], _send_to_device if to_gpu else torch.Tensor.detach)
        return tree_map_only(torch.Tensor, _send_to_device, batch) if to_gpu else batch

    def forward_backward_step(
        self, engine: "Engine", data_iter: Iterator, forward_only: bool = False, **_: Any
    ) -> tuple[None, Any, torch.Tensor]:
        if forward_only:
            inputs, labels = self.load_batch(data_iter)
            with torch.no_grad():
                return None, labels, engine.run_batch(inputs, labels, 1.0)

        with phase("batch"):
            self.batches = [self.load_batch(data_iter) for _ in range(self.accumulation)]
        shares = self._shares()
        self.batch_size: int = self.batch_size * self.accumulation  # the stock ThroughputHook reads it
        # The backward pass, the head and all waiting mark their own phases.
        with phase("forward", "schedule"), engine.sharing_weights():
            losses = []
            for index, (inputs, labels) in enumerate(self.batches, 1):
                with contextlib.nullcontext() if index == self.accumulation else engine.no_sync():
                    losses.append(engine.run_batch(inputs, labels, shares[index - 1]))
            return None, labels, torch.stack(losses).sum()

    def _shares(self) -> list[float]:
        """Return a factor for each batch's mean loss. The ranks' mean of their sums is the step's loss."""
        if not isinstance(self.batches[0][0], ChatBatch):
            return [1 / self.accumulation] * self.accumulation
        counts = [inputs.count for inputs, _ in self.batches]
        with phase("trainer"):
            mean = mean_over_ranks(sum(counts))  # the ranks that share a batch count alike
        self.counted_share = mean / sum(labels.numel() for _, labels in self.batches)
        # A batch with nothing to count has no loss anyway, and the head would divide by a factor of 0.
        return [max(count, 1) / (mean or 1) for count in counts]


def _send_to_device(tensor: torch.Tensor) -> torch.Tensor:
    device = get_accelerator().get_current_device()
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True).detach()


def _unwrapped(model: ModelWrapper) -> nn.Module:
    module = model.unwrap()
    return module.module if isinstance(module, FullyShardedDataParallel) else module


class Engine(engine.Engine):
    """Drives a model and an optimizer that `booster` has boosted with a `QuantPlugin`.

    Without a `criterion` the model must be a `QuantGPT` or a `TransformersLM`, which compute their loss.
    After `eval()`, `validation_criterion` takes its place. That is the same one, unless it is assigned.

    With a `teacher`, the loss is the KL divergence from it. After `eval()`, a batch gives three measures:
    the cross-entropy, that divergence and the top-1 agreement.
    """

    def __init__(
        self,
        model: ModelWrapper,
        optimizer: QuantOptimizer,
        criterion: Callable | None = None,
        *,
        booster: Booster,
        clip_grad_norm: float = 0.0,
        accumulation: int = 1,
        teacher: Teacher | None = None,
    ) -> None:
        schedule = AccumulationSchedule(accumulation, isinstance(_unwrapped(model), Model))
        super().__init__(model, optimizer, criterion, clip_grad_norm=clip_grad_norm, schedule=schedule)
        self.validation_criterion, self.teacher = criterion, teacher
        self._booster, self._stages = booster, booster.plugin.stages
        self.after_passes: list[Callable[[], None]] = []  # called once a step's backward passes are queued
        if criterion is None and not isinstance(self.module, Model):
            raise InputError(f"{type(self.module).__name__} does not compute its loss: pass a criterion.")
        if teacher is not None and (criterion is not None or self._stages is not None):
            raise InputError("A teacher combines with neither a criterion nor a pipeline.")
        native = all(is_native(param.dtype, param.device.type) for param in model.parameters())
        emulates = isinstance(self.module, Model) and self.module.emulates_dtypes
        self._emulation: Any = contextlib.nullcontext if emulates or native else EmulatedMatmuls

    @property
    def module(self) -> nn.Module:
        """The model inside all wrappers."""
        return _unwrapped(self.model)

    @property
    def has_loss(self) -> bool:
        """Whether this rank computes the loss. On a pipeline's earlier stages, every loss is given as 0."""
        return self._stages is None or bool(self._stages.is_last_stage())

    @property
    def criterion(self) -> Callable | None:
        return self._criterion if self.training else self.validation_criterion

    @property
    def timed_modules(self) -> dict[str, nn.Module]:
        """The modules that `PhaseHook` times apart: the head, whose forward pass also takes gradients."""
        heads = [module for module in self.module.modules() if isinstance(module, Head)]
        return {"head": heads[0]} if heads and self.criterion is None else {}

    def execute_schedule(self, data_iter: Iterator, **options: Any) -> Any:
        if self._clip_grad_norm and self.optimizer.steps_in_backward and not options.get("forward_only"):
            self.optimizer.clip_grad_by_norm(self._clip_grad_norm)
        with self.optimizer.freezing.lifted():
            result = super().execute_schedule(data_iter, **options)
        for callback in () if options.get("forward_only") else self.after_passes:
            callback()
        return result

    def sharing_weights(self) -> Any:
        """Let a step's micro-batches share quantized weights, except under ZeRO 3, which keeps none."""
        has_several = self.schedule.accumulation > 1 or self._stages is not None
        if not has_several or isinstance(self.optimizer.partition, FullPartition):
            return contextlib.nullcontext()
        return self.optimizer.recipes.weights_quantized_once()

    def no_sync(self) -> Any:
        return self._booster.no_sync(self.model, self.optimizer)

    def run_batch(self, inputs: Any, labels: Any, share: float) -> torch.Tensor:
        """`share` times the batch's loss, after a backward pass of that if gradients are enabled."""
        if self._stages is not None:
            return self._run_pipeline(inputs, labels, share)
        named, count = (
            (inputs, inputs.count) if isinstance(inputs, ChatBatch) else ({"input_ids": inputs}, None)
        )
        if self.teacher is not None:
            predict = self.teacher.targets if self.training else self.teacher.comparison
            with labelled("teacher"):
                labels = predict(**named, labels=labels, count=count)
        elif count is not None and self.criterion is None:
            labels = NextTokens(next_labels(labels), count)
        with self._emulation():
            if self.criterion is None:
                loss = self._model_loss(**named, labels=labels, loss_scale=self.optimizer.loss_scale * share)
            else:
                loss = self._criterion_loss(call_model(self, inputs), labels, count)
            loss = loss * share
            if torch.is_grad_enabled():
                self.backward(loss)
        return loss.detach()

    def _model_loss(self, input_ids: torch.Tensor, **others: Any) -> torch.Tensor:
        return self.model(input_ids, **others)  # by position, which is all that a plain forward hook sees

    def _criterion_loss(self, output: Any, labels: Any, count: int | None) -> torch.Tensor:
        output = getattr(output, "logits", output)
        if count == 0:  # a user's mean would be NaN, and the other ranks still wait for gradients
            return output[..., :0].float().sum()
        if torch.is_tensor(output):
            output = output.float()  # a loss taken in bf16 has two digits
        return call_criterion(self, output, labels)

    def _run_pipeline(self, inputs: Any, labels: torch.Tensor, share: float) -> torch.Tensor:
        scheduler = self._booster.plugin.inner.scheduler  # which was given their number, or else their size
        parts = labels.chunk(scheduler.num_microbatches or len(labels) // scheduler.microbatch_size)
        counts = torch.stack([(part[:, 1:] != Head.IGNORE).sum() for part in parts])
        # The schedule takes the plain mean of the micro-batches, which may predict unequal numbers of tokens.
        weights = counts * len(parts) / counts.sum().clamp(min=1)
        known = inputs.counts_by_part(len(parts)) if isinstance(inputs, ChatBatch) else [None] * len(parts)
        pending = zip(parts, weights, known, strict=True)

        def criterion(output: torch.Tensor, _: Any) -> torch.Tensor:
            part, weight, count = next(pending)
            loss = output if self.criterion is None else self._criterion_loss(output, part, count)
            return torch.where(weight > 0, loss * weight * share, 0.0)

        batch: dict[str, Any] = dict(inputs) if isinstance(inputs, ChatBatch) else {"input_ids": inputs}
        if self.criterion is None:
            batch.update(labels=labels, loss_scale=self.optimizer.loss_scale * share / len(parts))
        loss = self._booster.execute_pipeline(iter([batch]), self.model, criterion, self.optimizer)["loss"]
        return weights.new_zeros(()) if loss is None else loss

    @phase("optimizer")
    def zero_grad(self) -> None:
        super().zero_grad()

    @phase("optimizer")
    def step(self) -> None:
        if self._clip_grad_norm and not self.optimizer.steps_in_backward:
            self.optimizer.clip_grad_by_norm(self._clip_grad_norm)
        self.optimizer.step()
