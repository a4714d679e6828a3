"""The hooks that measure through our optimizer. Those that need only a trainer are in `logging_hooks`."""

import contextlib
import logging
import statistics
from collections.abc import Collection
from typing import Any

import torch
from colossalai.accelerator import get_accelerator
from colossalai.legacy.trainer.hooks import BaseHook

from llm_quant.colossal.gradient_norms import sum_of_squares
from llm_quant.colossal.world import gather, sum_over_ranks
from llm_quant.compat.allocator import keep_freed_memory
from llm_quant.precision.inspection import diagnostics
from llm_quant.precision.layers.learnt_scales import is_scale
from logging_hooks import WeightNormHook, run_summary, step_record
from logging_hooks.reading import Reading
from logging_hooks.record import MEASURE, STEP_END, Record

logger = logging.getLogger(__name__)

_MUCH_LOST = 0.25  # frozen norm gains show as about half, since the biases beside them still move
_POOR_SNR_DB = 3.0


class DiagnosticsHook(BaseHook):
    """Records what quantization and rounding did in one step of `every`, the steps `also`, and the last.

    It warns, once for each metric, if a component loses much of its updates or of its signal.
    """

    def __init__(self, every: int = 200, also: Collection[int] = ()) -> None:
        super().__init__(priority=STEP_END - 2)
        self.every, self.also = every, also
        self._stack = contextlib.ExitStack()
        self._sums: diagnostics.Sums | None = None
        self._told: set[str] = set()

    def before_train_iter(self, trainer: Any) -> None:
        step, optimizer = trainer.cur_step + 1, trainer.engine.optimizer
        if step % self.every == 0 or step in self.also or step == trainer.max_steps:
            components = {shard.values: shard.component for shard in optimizer.partition.shards}
            measuring = diagnostics.measuring(trainer.engine.module, optimizer.optim, components)
            self._sums = self._stack.enter_context(measuring)

    def before_test(self, trainer: Any) -> None:
        self._stack.close()  # validation is no part of the step

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        self._stack.close()
        if self._sums is None:
            return
        metrics = diagnostics.summarize(*gather({key: sums.cpu() for key, sums in self._sums.items()}))
        self._sums = None
        step_record(trainer).update(metrics)
        # Stochastic rounding loses nothing on average, but its figure is noisy when updates are tiny.
        is_biased = getattr(trainer.engine.optimizer.optim, "update", None) == "nearest"
        for name, value in metrics.items():
            _, component, what = name.split("/", 2)
            if name in self._told or "/" in what:  # a layer's figure
                continue
            if what == "updates_lost" and is_biased and value > _MUCH_LOST:
                advice = 'Set WEIGHT_UPDATE to "stochastic", or leave it unset.'
                logger.warning(f"Rounding loses {value:.0%} of the {component} component's updates. {advice}")
            elif what.endswith("_snr_db") and value < _POOR_SNR_DB:
                operand = f"{component} component's {what.removesuffix('_snr_db')}"
                logger.warning(
                    f"Quantization leaves the {operand} at {value:.1f} dB. Try smaller blocks or more bits."
                )
            else:
                continue
            self._told.add(name)


class FirstUpdateHook(BaseHook):
    """Records `state_bytes` after the first update, and tells the allocator to keep what later steps free.

    That update makes the optimizer's state, so memory has then settled. `state_bytes` is the size of the
    weights, gradients and optimizer state on the fullest rank.
    """

    def __init__(self, is_sharded: bool, keeps_freed: bool = True) -> None:
        super().__init__(priority=MEASURE)
        self._is_sharded, self._keeps_freed, self._is_done = is_sharded, keeps_freed, False

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        optimizer = trainer.engine.optimizer
        if not self._is_done and not optimizer.skipped:
            run_summary(trainer)["state_bytes"] = max(gather(optimizer.state_bytes()))
            if self._keeps_freed:
                keep_freed_memory(get_accelerator().get_current_device(), self._is_sharded)
            self._is_done = True


class ActivationBytesHook(BaseHook):
    """Records `activation_bytes` of the fullest rank, in a segment's first step and in the steps `also`.

    Counting slows a step down, and steps of one precision all keep the same. The summary has the largest.
    """

    def __init__(self, also: Collection[int] = ()) -> None:
        super().__init__(priority=MEASURE)
        self._due, self._stack = set(also), contextlib.ExitStack()
        self._counts: list[int] | None = None
        self._most = 0

    def recall(self, record: Record) -> None:
        self._most = max(self._most, record.get("activation_bytes", 0))

    def before_train(self, trainer: Any) -> None:
        self._due.add(trainer.cur_step + 1)
        if self._most:
            run_summary(trainer)["activation_bytes"] = self._most

    def before_train_iter(self, trainer: Any) -> None:
        if trainer.cur_step + 1 in self._due:
            self._counts = self._stack.enter_context(trainer.engine.optimizer.activations.measuring())

    def after_train_iter(self, trainer: Any, *outputs: Any) -> None:
        self._stack.close()
        if self._counts is not None:
            step_record(trainer)["activation_bytes"] = most = max(gather(max(self._counts, default=0)))
            run_summary(trainer)["activation_bytes"] = self._most = max(self._most, most)
            self._counts = None


class ShardedWeightNormHook(WeightNormHook):
    """Records `WeightNormHook`'s metrics for a sharded model. `whole` may be on the meta device."""

    def __init__(self, whole: Any, every: int = 1) -> None:
        super().__init__(every)
        names = {param: name for name, param in whole.named_parameters()}
        modules = (whole.embed, whole.head, *whole.blocks)
        scales = set(filter(is_scale, names.values()))
        self.parts = [frozenset(names[param] for param in each.parameters()) - scales for each in modules]

    def before_train(self, trainer: Any) -> None:
        shards = trainer.engine.optimizer.partition.shards
        self._device = shards[0].values.device
        owned = [shard for shard in shards if shard.owned]
        self._values = [[shard.values for shard in owned if shard.name in part] for part in self.parts]

    def ask(self) -> Reading:
        return sum_over_ranks(torch.stack([sum_of_squares(values, self._device) for values in self._values]))

    def describe(self, answer: list[float]) -> Record:
        embed, head, *blocks = (total**0.5 for total in answer)
        mean = statistics.fmean(blocks)
        return {"embed_layer_norm": embed, "head_layer_norm": head, "decoder_layer_norm_mean": mean}
