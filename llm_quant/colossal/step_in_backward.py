"""`STEP_IN_BACKWARD`: update weights as their gradients arrive, so that few gradients ever exist at once.

Clipping and a loss scale need the norm of all gradients before the first update. A step that is *checked*
therefore goes backward twice: once to measure, and once to update.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from llm_quant.colossal.norms import sum_of_squares
from llm_quant.colossal.optimizer import QuantOptimizer
from llm_quant.errors import InputError, RunError
from logging_hooks.reading import Reading
from logging_hooks.timeline import phase

BUCKETS = 40  # so many updates a step, at most. Each takes a few launches, and holds its gradients


class StepInBackward(QuantOptimizer):
    """`backward` updates the weights, and `step` ends the step. `clip_grad_by_norm` comes before both."""

    steps_in_backward = True

    def __init__(self, *arguments: Any, checked: bool) -> None:
        super().__init__(*arguments)
        self._is_checked = checked
        self._params = [shard.param for shard in self.partition.shards]
        self._device = self._params[0].device
        self._bucket_bytes = sum(param.nbytes for param in self._params) / BUCKETS
        self._most_bytes = 0
        self._factors: list[torch.Tensor] = []  # of each of this step's updates
        self._to_forget: list[torch.Tensor] = []  # weights whose update the device may have skipped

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
        if self._measured is not None:
            raise InputError(
                "With step_in_backward, gradients do not accumulate: call step after each backward."
            )
        self._check_masters()
        squares = loss.detach().double().sum() * 0  # NaN if the loss is not finite

        def measure(params: list[Any]) -> None:
            squares.add_(sum_of_squares([param.grad for param in params], self._device))

        def measure_and_update(params: list[Any]) -> None:
            measure(params)
            self._update_some(params, self._grad_factor(squares))

        if self._is_checked or self._max_norm or self.scaler is not None:
            devices = [self._device] if self._device.type == "cuda" else []
            with torch.random.fork_rng(devices), self._handing_to(measure):  # a recipe must draw alike twice
                super().backward(loss, **{**options, "retain_graph": True})
            factor = self._grad_factor(squares.sqrt() / self.loss_scale)
            with self._handing_to(lambda params: self._update_some(params, factor)):
                super().backward(loss, **options)
        else:
            with self._handing_to(measure_and_update):
                super().backward(loss, **options)
        self._measured = squares.sqrt() / self.loss_scale

    @contextlib.contextmanager
    def _handing_to(self, use: Callable[[list[Any]], None]) -> Iterator[None]:
        """Gives `use` the weights whose gradients have arrived, a bucket at a time, and frees those."""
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
            if sum(each.nbytes for each in bucket) >= self._bucket_bytes:
                empty()

        self.partition.zero_grad()
        with contextlib.ExitStack() as stack:
            for param in (each for each in self._params if each.requires_grad):
                stack.callback(param.register_post_accumulate_grad_hook(arrive).remove)
            yield
        if bucket:
            empty()

    def _update_some(self, params: list[Any], factor: torch.Tensor) -> None:
        self._factors.append(factor)
        if self._update_by(factor):
            self._to_forget += params

    def step(self) -> None:
        if self._measured is None:
            raise InputError(
                "With step_in_backward, call the optimizer's or the booster's backward before step."
            )
        first = Reading(self._factors[0] if self._factors else self._measured)
        self._known_writes = self._writes()
        to_forget, self._factors, self._to_forget = self._to_forget, [], []
        self._end_step(self._measured)
        if self.skipped and math.isfinite(first.values()[0]):
            raise RunError(
                "A gradient was not finite, and STEP_IN_BACKWARD had already updated other weights, so the "
                'step is not kept. Go on from the last checkpoint with STEP_IN_BACKWARD = "checked", which '
                "skips such a step."
            )
        if self.skipped and to_forget:
            self.optim.forget_step(to_forget)

    def state_bytes(self) -> int:
        return super().state_bytes() + self._most_bytes
