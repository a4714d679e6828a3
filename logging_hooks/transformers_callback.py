"""The hooks in transformers' `Trainer`."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import TrainerCallback

from logging_hooks import ranks
from logging_hooks.loop import Loop
from logging_hooks.measure.memory import PeakMemoryHook
from logging_hooks.measure.speed import WORK, SpeedHook, Work
from logging_hooks.record import Record, training_clock

_OUR_NAMES = {"eval_loss": "val_loss"}


class TransformersCallback(TrainerCallback):
    """Drives hooks from a `Trainer`, with a `SpeedHook` and a `PeakMemoryHook` unless they are among them.

    Throughput counts the samples and tokens that reach the model, less padding, over the time that is
    not spent on evaluating and saving. A step is written as the next begins, since the `Trainer` logs,
    evaluates and saves after the end of a step.
    """

    def __init__(self, hooks: Iterable[Any]) -> None:
        self.hooks = list(hooks)
        for kind in (SpeedHook, PeakMemoryHook):
            if not any(isinstance(hook, kind) for hook in self.hooks):
                self.hooks.append(kind())
        self._loop: Loop | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if ranks.on_gpu() and args.device.type != "cuda":
            raise ValueError(
                'The hooks would measure the GPU. To train on a CPU, set CUDA_VISIBLE_DEVICES="".'
            )
        self._end(RuntimeError("An earlier call of train() did not finish."))
        loop = Loop(
            self.hooks,
            model=parts["model"],
            optimizer=parts["optimizer"],
            max_steps=state.max_steps,
            steps_done=state.global_step,
        )
        self._work = loop.states[WORK] = Work(devices=ranks.world_size() * max(1, args.n_gpu))
        self._loop = loop.__enter__()
        self._counter, self._clock = _InputCounter(parts["model"]), training_clock(loop)
        self._idle_since = self._clock.now()
        self._unwritten: Record | None = None

    def on_step_begin(self, *_: Any, **parts: Any) -> None:
        self._write()

    def on_step_end(self, *_: Any, **parts: Any) -> None:
        self._idle_since, self._unwritten = self._clock.now(), {}

    def on_log(self, *_: Any, logs: dict[str, Any], **parts: Any) -> None:
        if "train_runtime" in logs:  # the Trainer's own summary, which follows its loading of the best model
            self._leave_out_idle_time()
        elif self._loop is not None and self._unwritten is not None:
            self._unwritten |= {_OUR_NAMES.get(name, name): value for name, value in logs.items()}
            self._unwritten.pop("learning_rate", None)  # the hooks record it at every step, as `lr`

    def _leave_out_idle_time(self, *_: Any, **parts: Any) -> None:
        if self._loop is not None:  # a Trainer also evaluates outside `train`
            self._clock.leave_out(self._clock.now() - self._idle_since)

    on_evaluate = on_predict = on_save = _leave_out_idle_time

    def on_train_end(self, *_: Any, **parts: Any) -> None:
        self._write()
        self._end(None)

    def _write(self) -> None:
        metrics, self._unwritten = self._unwritten, None
        if self._loop is not None and metrics is not None:
            samples, tokens = ranks.gather_numbers(self._counter.take())
            self._work.samples, self._work.tokens = sum(samples), sum(tokens)
            self._loop.step(**metrics)

    def _end(self, error: BaseException | None) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            self._counter.handle.remove()
            loop.__exit__(None if error is None else type(error), error, None)


class _InputCounter:
    """Counts the sequences and tokens of a model's training passes."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._passes: list[tuple[int, Any]] = []

        @torch.compiler.disable
        def count(module: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            given = (kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args[:1])
            inputs = next(filter(torch.is_tensor, given), None)
            if inputs is not None and module.training and torch.is_grad_enabled():
                mask, shape = kwargs.get("attention_mask"), inputs.shape[:2]
                tokens: Any = shape.numel()
                if isinstance(mask, torch.Tensor) and mask.shape == shape:
                    tokens = mask.count_nonzero()
                self._passes.append((shape[0], tokens))

        self.handle = model.register_forward_pre_hook(count, with_kwargs=True)

    def take(self) -> tuple[int, int]:
        """Return the sequences and the tokens since the last call."""
        passes, self._passes = self._passes, []
        return sum(samples for samples, _ in passes), sum(int(tokens) for _, tokens in passes)
