"""Adam's moments in 8 bits, updated by bitsandbytes' block-wise kernel."""

import functools
import importlib.util
from typing import Any

import torch
import torch.nn.functional as F

from llm_quant.errors import InputError

BLOCK = 256
MIN_SIZE = 4096  # as in bitsandbytes: biases and gains are few, and sensitive
SIGNED = {"exp_avg": True, "exp_avg_sq": False}


def require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError(
            "8-bit Adam needs bitsandbytes, which is not installed. "
            'Run `pip install bitsandbytes`, or start a run with optimizer.type = "AdamW".'
        )


def zero_moments(param: torch.Tensor) -> dict[str, torch.Tensor]:
    require_bitsandbytes()
    blocks = -(-param.numel() // BLOCK)
    return {
        "exp_avg": param.new_zeros(param.shape, dtype=torch.uint8),
        "exp_avg_sq": param.new_zeros(param.shape, dtype=torch.uint8),
        "exp_avg_absmax": param.new_zeros(blocks, dtype=torch.float32),
        "exp_avg_sq_absmax": param.new_zeros(blocks, dtype=torch.float32),
    }


@functools.cache
def _code_book(signed: bool, device: torch.device) -> torch.Tensor:
    require_bitsandbytes()
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=signed).to(device)


def expand(state: dict[str, Any]) -> dict[str, Any]:
    """The state with its moments in fp32, if they were in 8 bits."""
    if "exp_avg_absmax" not in state:
        return state
    state = dict(state)
    for name, signed in SIGNED.items():
        codes = state[name].view(-1)
        scales = state.pop(f"{name}_absmax").repeat_interleave(BLOCK)[: len(codes)]
        state[name] = _code_book(signed, codes.device)[codes.int()] * scales
    return state


def compress(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The inverse of `expand`. bitsandbytes' own, on a CPU, turns zero and values near it into 2**-16."""
    state = dict(state)
    for name, signed in SIGNED.items():
        values = state[name].to(device, torch.float32).flatten()
        book = _code_book(signed, device)
        blocks = F.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
        amax = blocks.abs().amax(1, keepdim=True)
        codes = torch.bucketize(blocks / amax.where(amax > 0, 1), (book[1:] + book[:-1]) / 2, out_int32=True)
        state[name], state[f"{name}_absmax"] = codes.flatten()[: len(values)].byte(), amax.flatten()
    return state


def update(
    group: dict[str, Any],
    state: dict[str, Any],
    part: slice,
    weight: torch.Tensor,
    grad: torch.Tensor,
    decoupled: bool,
) -> None:
    """One step on a block-aligned part of a parameter, given in fp32 so that the caller can round it."""
    from bitsandbytes.functional import optimizer_update_8bit_blockwise

    blocks = slice(part.start // BLOCK, part.stop // BLOCK)
    optimizer_update_8bit_blockwise(
        "adam",
        g=grad if decoupled else grad.add(weight, alpha=group["weight_decay"]),
        p=weight,
        state1=state["exp_avg"].view(-1)[part],
        state2=state["exp_avg_sq"].view(-1)[part],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        beta3=0.0,
        alpha=0.0,
        eps=group["eps"],
        step=state["step"],
        lr=float(group["lr"]),
        qmap1=_code_book(True, weight.device),
        qmap2=_code_book(False, weight.device),
        absmax1=state["exp_avg_absmax"][blocks],
        absmax2=state["exp_avg_sq_absmax"][blocks],
        weight_decay=group["weight_decay"] if decoupled else 0.0,
    )
