"""Keep the conversations of a row apart in any model of transformers, and try whether that works.

The model makes its masks as ever, with their sliding windows, and each is narrowed on its way into a block.
"""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from llm_quant.models.transformers.anatomy import construct, examine, run
from llm_quant.precision.layers.attention import packed_mask

_MASK = "attention_mask"
_TRIAL_LENGTHS = (3, 5)
_TRIAL_COLUMNS = 32
_TOLERANCE = 1e-4  # of the logits' norm


class Packing(NamedTuple):
    """How a family takes masks and positions."""

    blocks: str
    mask_index: int  # among a block's positional arguments
    takes_positions: bool  # ALiBi needs none


class _MaskedBlock(nn.Module):
    """Stands in for a block during one pass.

    A hook would be compiled with the block, and would be gone when a checkpoint computes that again.
    """

    def __init__(self, block: nn.Module, mask_index: int, narrow: Callable) -> None:
        super().__init__()
        self.block, self.mask_index, self.narrow = block, mask_index, narrow

    def __getattr__(self, name: str) -> Any:
        block = super().__getattr__("block")
        return block if name == "block" else getattr(block, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > (at := self.mask_index):
            return self.block(*args[:at], self.narrow(args[at]), *args[at + 1 :], **kwargs)
        return self.block(*args, **{**kwargs, _MASK: self.narrow(kwargs.get(_MASK))})


def run_packed(
    model: Any, packing: Any, input_ids: torch.Tensor, position_ids: torch.Tensor, dtype: torch.dtype
) -> Any:
    """Run transformers' model so that no token attends beyond the last position 0. Masks are in `dtype`."""
    apart = packed_mask(position_ids, dtype)

    @functools.cache  # the layers share one or two masks
    def narrow(mask: torch.Tensor | None) -> torch.Tensor:
        if mask is None:
            return apart
        mask = mask[..., : apart.shape[-1]]  # some have a spare column
        return apart.masked_fill(~mask if mask.dtype == torch.bool else mask < 0, torch.finfo(dtype).min)

    blocks = model.get_submodule(packing.blocks)
    own = list(blocks)
    positions = {"position_ids": position_ids} if packing.takes_positions else {}
    try:
        for index, block in enumerate(own):
            blocks[index] = _MaskedBlock(block, packing.mask_index, narrow)
        return run(model, input_ids, **positions)
    finally:
        for index, block in enumerate(own):
            blocks[index] = block


@functools.cache
def find_packing(written: str, attention: str | None) -> Packing | None:
    """Return how to pack the model whose settings are `written` as JSON, or None if it cannot be packed.

    A trial decides, since a recurrence, a convolution or positions of a model's own would escape any mask.
    """
    anatomy, model = examine(written, attention), construct(json.loads(written), attention)[0]
    if getattr(anatomy.config, "attention_chunk_size", None):  # chunks of the row, and longer than any trial
        return None
    try:
        arguments = list(inspect.signature(model.get_submodule(anatomy.blocks)[0].forward).parameters)
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        packing = Packing(anatomy.blocks, arguments.index(_MASK), takes_positions)
        return packing if _keeps_apart(model.eval(), packing, anatomy.vocab_size) else None
    except Exception:  # it takes no mask, or none of this form
        return None


@torch.no_grad()
def _keeps_apart(model: Any, packing: Packing, vocab_size: int) -> bool:
    """Whether two texts get the same logits packed and alone, with random weights that take little memory."""
    with torch.device("cpu"), torch.random.fork_rng([]), _FewColumns():
        torch.default_generator.manual_seed(0)
        for param in model.parameters():
            values = torch.randn(sum(param.shape) + 1).mul_(0.3).as_strided(param.shape, [1] * param.dim())
            torch.utils.swap_tensors(param, nn.Parameter(values))
        texts = [torch.randint(vocab_size, (1, length)) for length in _TRIAL_LENGTHS]
        positions = torch.cat([torch.arange(length) for length in _TRIAL_LENGTHS])[None]
        alone = torch.cat([run(model, text).logits for text in texts], 1)
        packed = run_packed(model, packing, torch.cat(texts, 1), positions, torch.float32).logits
        return bool((packed - alone).norm() <= _TOLERANCE * alone.norm())


class _FewColumns(TorchFunctionMode):
    """Multiplies by a few columns of each weight, so that a large model takes no longer than a small one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        few = slice(_TRIAL_COLUMNS)
        if func is F.linear:
            args = (args[0][..., few], args[1][:, few], *args[2:])
        elif func is torch.addmm and not kwargs:  # GPT-2's Conv1D
            args = (args[0], args[1][:, few], args[2][few])
        return func(*args, **(kwargs or {}))
