"""The process-wide settings that `torch.compile` needs for our blocks. It reads them at their first call."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config

_stops: list[contextlib.AbstractContextManager] = []  # each an open `running_eagerly`


@contextlib.contextmanager
def compiler_settings(device: torch.device) -> Iterator[None]:
    dynamo: Any = torch._dynamo.config
    autograd: Any = torch._functorch.config
    with contextlib.ExitStack() as stack:
        stack.callback(_resume_compiling)
        # A block is smaller than DDP's graph splitting assumes.
        stack.enter_context(dynamo.patch(optimize_ddp=False))
        # Blocks with other recipes, and each stage of a schedule, need a compilation of their own.
        stack.enter_context(dynamo.patch(cache_size_limit=128))
        if device.type == "cpu":
            # What norms, activations and dropout hand to a matmul is computed again, and not kept.
            stack.enter_context(autograd.patch(ban_recompute_materialized_backward=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # TF32 is the config's choice
        yield


def keeping_saved_tensors() -> contextlib.AbstractContextManager:
    """For a graph that goes backward twice. One that was compiled or cached without this overwrites them."""
    autograd: Any = torch._functorch.config
    return autograd.patch(donated_buffer=False)


def running_eagerly() -> contextlib.AbstractContextManager:
    """Inside it, all that `torch.compile` has wrapped runs as it was written."""
    if hasattr(torch.compiler, "set_stance"):  # since torch 2.6
        return torch.compiler.set_stance("force_eager")
    return mock.patch.object(torch._dynamo.eval_frame, "_maybe_set_eval_frame", lambda callback: None)


def stop_compiling() -> None:
    """Runs eagerly from now on: until `compiler_settings` ends, or else for as long as the process lasts."""
    _stops.append(running_eagerly())
    _stops[-1].__enter__()


def _resume_compiling() -> None:
    while _stops:
        _stops.pop().__exit__(None, None, None)


@contextlib.contextmanager
def noting_compiled_calls() -> Iterator[list[bool]]:
    """The list gets a True for each call of something that `torch.compile` has wrapped, unless stopped."""
    frames: Any = torch._dynamo.eval_frame
    if not (hand_over := getattr(frames, "_maybe_set_eval_frame", None)):  # a later torch may rename it
        yield [not _stops]
        return
    calls: list[bool] = []

    def noting(callback: Any) -> Any:
        calls.append(bool(callback) and not _stops)
        return hand_over(callback)

    # Dynamo would take it for part of the model, and try to compile it.
    frames.skip_code(noting.__code__)
    with mock.patch.object(frames, "_maybe_set_eval_frame", noting):
        yield calls
