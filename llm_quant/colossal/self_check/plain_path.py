"""Contexts that put a model on the plain path for one pass, and leave it as it was."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from colossalai.legacy.context import random
from torch import nn
from torch.utils.checkpoint import checkpoint

from llm_quant.compat.autograd import keep_gradient_hooks
from llm_quant.compat.modules import stored_buffers
from llm_quant.precision.layers.apply import weighted_modules

_KEYS = (0x6A09, 0x3B67, 0x510F)  # odd, for multiply-shift hashing
NUDGES = len(_KEYS)


@contextlib.contextmanager
def setting(owners: Iterable[Any], name: str, value: Any) -> Iterator[None]:
    """Gives each of `owners` this attribute inside the block."""
    with contextlib.ExitStack() as stack:
        for owner in owners:
            own = vars(owner)
            stack.callback(own.update, {name: own[name]}) if name in own else stack.callback(own.pop, name)
            own[name] = value
        yield


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device, seed: int) -> Iterator[None]:
    """The pass draws from `seed`. Afterwards, random streams, buffers and amaxes are as they were."""
    states = (getattr(module, "quant_state", None) for module in model.modules())
    amaxes = [state.history.seen for state in states if state and state.history]
    kept = [(tensor, tensor.to("cpu", copy=True)) for tensor in (*amaxes, *stored_buffers(model))]
    streams = random.get_states(copy=True)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            _rewind(streams)
            for tensor, copy in kept:
                tensor.detach().copy_(copy)


def _rewind(streams: dict[Any, torch.Tensor]) -> None:
    """ColossalAI's tensor-parallel layers draw from streams of their own."""
    for mode, state in streams.items():
        random.set_seed_states(mode, state)


@contextlib.contextmanager
def recomputing_blocks(model: nn.Module) -> Iterator[None]:
    """Each block keeps only its input, so that the plain path fits wherever a leaner one does."""
    with contextlib.ExitStack() as stack:
        for block in _blocks(model):
            stack.enter_context(setting([block], "forward", functools.partial(_checkpoint, block.forward)))
        yield


def _blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in _blocks(child)]


def _checkpoint(forward: Callable, *arguments: Any, **options: Any) -> Any:
    if not _is_stateless((arguments, options)):  # such as a cache of keys, which a second call would extend
        return forward(*arguments, **options)
    streams = random.get_states(copy=True)

    def run(*arguments: Any) -> Any:
        _rewind(streams)
        return forward(*arguments, **options)

    outputs = checkpoint(run, *arguments, use_reentrant=False)
    if isinstance(block := getattr(forward, "__self__", None), nn.Module):
        keep_gradient_hooks(block.parameters(), outputs)
    return outputs


def _is_stateless(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(map(_is_stateless, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor | int | float | str | None)


@contextlib.contextmanager
def nudging(model: nn.Module, which: int) -> Iterator[None]:
    """Changes the last bit of half of each layer's outputs and their gradients, as other rounding would.

    How far that moves the result is the measure of rounding on this model and batch. It can be large: a value
    that crosses to the next 4-bit code moves by a third, and takes others with it.
    """
    has_recipes = any(getattr(module, "recipe", None) for module in model.modules())
    # In fp32, one bit would cross so few codes that chance decided the measure.
    fp32_bit = 16 if has_recipes else 4

    def nudge(module: nn.Module, inputs: Any, output: Any) -> Any:
        if not torch.is_tensor(output) or output.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            return output
        return _Nudge.apply(output, _KEYS[which], fp32_bit if output.dtype == torch.float32 else 0)

    with contextlib.ExitStack() as stack:
        for component, _, module in weighted_modules(model):
            if component != "head":
                stack.enter_context(module.register_forward_hook(nudge))
        yield


class _Nudge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, key: int, bit: int) -> torch.Tensor:
        ctx.key, ctx.bit = key, bit
        return _flip(x, key, bit)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _flip(grad, ctx.key, ctx.bit), None, None


def _flip(x: torch.Tensor, key: int, bit: int) -> torch.Tensor:
    """A hash of each value decides, so that a block which is computed again gets the same."""
    flipped = x.clone()
    bits = flipped.view(torch.int32 if x.dtype == torch.float32 else torch.int16)
    bits.bitwise_xor_((bits * key).lt_(0).mul_(1 << bit))
    return flipped
