"""Contexts that put a model on the plain path for one pass, and leave it as it was."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from colossalai.legacy.context import random
from torch import nn
from torch.utils.checkpoint import checkpoint

from llm_quant.compat.autograd import keep_gradient_hooks
from llm_quant.compat.patching import patched
from llm_quant.compat.torch_private import tree_map_only
from llm_quant.precision.anatomy import blocks_of
from llm_quant.precision.layers.apply import every_layer, weighted_modules

_KEYS = (0x6A09, 0x3B67, 0x510F)  # odd, for multiply-shift hashing
NUDGES = len(_KEYS)


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device, seed: int) -> Iterator[None]:
    """Seed the pass with `seed`, and afterwards restore random streams, buffers and amaxes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.callback(_rewind, random.get_states(copy=True))
        for module in {*model.modules(), *every_layer(model).values()}:
            _restore_later(stack, module)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


def _restore_later(stack: contextlib.ExitStack, module: nn.Module) -> None:
    """Have `stack` restore the buffers, overwritten or replaced, and the numbers that may describe them."""
    if buffers := dict(module.named_buffers(recurse=False)):
        numbers = {name: value for name, value in vars(module).items() if isinstance(value, int | float)}
        for name, value in (buffers | numbers).items():
            stack.callback(setattr, module, name, value)
    history = getattr(getattr(module, "quant_state", None), "history", None)
    for tensor in (*buffers.values(), *([history.seen] if history else [])):
        if tensor.dtype != torch.bool and not tensor.is_meta:  # masks are large, and stay as they are
            stack.callback(_put_back, tensor.detach(), tensor.detach().to("cpu", copy=True))


def _put_back(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    if not tensor.cpu().equal(copy):  # an expanded one could not be written to
        tensor.copy_(copy)


def _rewind(streams: dict[Any, torch.Tensor]) -> None:
    """Restore the random streams that ColossalAI's tensor-parallel layers draw from."""
    for mode, state in streams.items():
        random.set_seed_states(mode, state)


@contextlib.contextmanager
def recomputing_blocks(model: nn.Module) -> Iterator[None]:
    """Checkpoint each block, so that the plain path fits wherever a leaner one does."""
    with contextlib.ExitStack() as stack:
        for block in blocks_of(model):
            stack.enter_context(patched(block, "forward", functools.partial(_checkpoint, block.forward)))
        yield


def _checkpoint(forward: Callable, *arguments: Any, **options: Any) -> Any:
    if not _is_stateless((arguments, options)):  # such as a cache of keys, which a second call would extend
        return forward(*arguments, **options)
    streams = random.get_states(copy=True)

    def run(*arguments: Any) -> Any:
        _rewind(streams)
        # Copies, since a block may write to its input.
        return forward(*tree_map_only(torch.Tensor, torch.clone, arguments), **options)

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
    """Flip the last bit of half of each layer's outputs and their gradients, as other rounding would.

    How far that moves the result is the measure of rounding on this model and batch. It can be large: a value
    that crosses to the next 4-bit code moves by a third, and takes others with it.
    """
    has_recipes = any(getattr(module, "recipe", None) for module in every_layer(model).values())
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
    """Flip a bit in half the values. A hash of each decides, so that a recomputed block gets the same."""
    flipped = x.clone()
    bits = flipped.view(torch.int32 if x.dtype == torch.float32 else torch.int16)
    bits.bitwise_xor_((bits * key).lt_(0).mul_(1 << bit))
    return flipped


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return each module that has a dropout rate above 0, with the name of that attribute."""
    return [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, float) and value and ("dropout" in name or isinstance(module, nn.Dropout))
    ]
