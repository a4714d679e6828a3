"""`STEP_IN_BACKWARD`: update weights as their gradients arrive, so that few gradients ever exist at once.

Clipping and a loss scale need the norm of all gradients before the first update. A step that is *checked*
therefore goes backward twice: once to measure, and once to update. Any other cannot take back the updates
that came before a gradient that is not finite. Those are sound, so they stay, and the rest is skipped.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from llm_quant.colossal.gradient_norms import sum_of_squares
from llm_quant.colossal.optimizer import QuantOptimizer
from llm_quant.errors import InputError, RunError
from logging_hooks.reading import Reading
from logging_hooks.timeline import phase

logger = logging.getLogger(__name__)

BUCKETS = 40  # the most updates a step. Each takes a few launches, and holds its gradients


class _Update(NamedTuple):
    params: list[Any]
    factor: torch.Tensor  # NaN to skip it
    is_decided_on_device: bool


class StepInBackward(QuantOptimizer):
    """An optimizer whose `backward` updates the weights. Call `clip_grad_by_norm` before, `step` after."""

    steps_in_backward = True
    is_rehearsing = False  # while the self-check goes backward, which must update nothing

    def __init__(self, *arguments: Any, checked: bool) -> None:
        super().__init__(*arguments)
        self._is_checked = checked
        self._params = [shard.param for shard in self.partition.shards]
        self._device = self._params[0].device
        self._bucket_bytes = sum(param.numel() * param.element_size() for param in self._params) / BUCKETS
        self.optim.is_in_backward = True
        self._most_bytes = 0
        self._updates: list[_Update] = []  # of this step
        self._has_warned = False
        self.updated_share = 0.0  # of the weights, in a step that was skipped

    @property
    def is_mid_update(self) -> bool:
        return bool(self._updates)

    def clip_grad_by_norm(self, max_norm: float, norm_type: float = 2.0) -> Any:
        if self._measured is not None:
            raise InputError("With step_in_backward, call clip_grad_by_norm before backward, which updates.")
        if norm_type != 2:
            raise InputError(f"norm_type = {norm_type}: gradients are clipped by their 2-norm only.")
        self._max_norm = max_norm

    def clip_grad_by_value(self, *args: Any, **kwargs: Any) -> None:
        raise InputError("With step_in_backward, gradients can be clipped only by clip_grad_by_norm.")

    def backward_by_grad(self, *args: Any, **kwargs: Any) -> None:
        raise InputError("With step_in_backward, go backward from a loss.")

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        if self.is_rehearsing:
            return super().backward(loss, **options)
        if self._measured is not None:
            raise InputError(
                "With step_in_backward, gradients do not accumulate: call step after each backward."
            )
        self._refresh_masters()
        squares = loss.detach().double().sum() * 0  # NaN if the loss is not finite

        def measure(params: list[Any]) -> None:
            squares.add_(sum_of_squares([param.grad for param in params], self._device))

        def measure_and_update(params: list[Any]) -> None:
            measure(params)
            self._update_some(params, self._grad_factor(squares))

        if self._is_checked or self._max_norm or self.scaler is not None:
            devices = [self._device] if self._device.type == "cuda" else []
            with torch.random.fork_rng(devices), self._in_buckets(measure):  # a recipe must draw alike twice
                super().backward(loss, **{**options, "retain_graph": True})
            factor = self._grad_factor(squares.sqrt() / self.loss_scale)
            with self._in_buckets(lambda params: self._update_some(params, factor)):
                super().backward(loss, **options)
        else:
            with self._in_buckets(measure_and_update):
                super().backward(loss, **options)
        self._measured = squares.sqrt() / self.loss_scale

    @contextlib.contextmanager
    def _in_buckets(self, use: Callable[[list[Any]], None]) -> Iterator[None]:
        """Call `use` on each bucket of weights whose gradients have arrived, then free those gradients."""
        bucket: list[Any] = []
        seen: set[torch.Tensor] = set()

        def empty() -> None:
            self._most_bytes = max(self._most_bytes, sum(param.grad.nbytes for param in bucket))
            with phase("optimizer"):
                use(bucket)
            while bucket:
                bucket.pop().grad = None

        def arrive(param: torch.Tensor) -> None:
            if param in seen:
                raise RunError(
                    "A weight got a second gradient in one backward pass, so step_in_backward cannot update "
                    "it. Checkpoint with use_reentrant=False."
                )
            seen.add(param)
            if param in self.freezing.lifted_now:
                param.grad = None
                return
            bucket.append(param)
            if sum(each.grad.nbytes for each in bucket) >= self._bucket_bytes:
                empty()

        self.partition.zero_grad()
        with contextlib.ExitStack() as stack:
            for param in (each for each in self._params if each.requires_grad):
                stack.callback(param.register_post_accumulate_grad_hook(arrive).remove)
            yield
        if bucket:
            empty()

    def _update_some(self, params: list[Any], factor: torch.Tensor) -> None:
        self._updates.append(_Update([*params], factor, False))  # first, in case it fails halfway
        self._updates[-1] = _Update([*params], factor, self._update_by(factor))

    def step(self) -> None:
        if self._measured is None:
            raise InputError(
                "With step_in_backward, call the optimizer's or the booster's backward before step."
            )
        self._known_writes = self._writes()
        updates, self._updates = self._updates, []
        self._end_step(self._measured)
        self.updated_share = self._settle_skipped(updates) if self.skipped and updates else 0.0
        if self.updated_share and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Warning: a gradient was not finite after STEP_IN_BACKWARD had updated "
                f"{self.updated_share:.1%} of the weights from finite ones. They keep that update, and the "
                'others skip the step. STEP_IN_BACKWARD = "checked" skips such a step whole.'
            )

    def _settle_skipped(self, updates: list[_Update]) -> float:
        """Tell the optimizer which updates the device skipped. Return the share of weights that moved."""
        factors, moved = Reading(torch.stack([update.factor for update in updates])).values(), 0
        for update, factor in zip(updates, factors, strict=True):
            if math.isfinite(factor):
                moved += sum(param.numel() for param in update.params)
            elif update.is_decided_on_device:
                self.optim.forget_step(update.params)
        return moved / sum(param.numel() for param in self._params)

    def state_bytes(self) -> int:
        return super().state_bytes() + self._most_bytes
