"""Read the packed moments that checkpoints of formats 1 and 2 hold. Nothing writes them any more."""

import functools
from typing import Any

import torch

from llm_quant.precision.formats.format import regroup_bits

_BITSANDBYTES_BLOCK = 256


def expand(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state with its moments in fp32, if it holds such codes."""
    if "exp_avg_absmax" in state:
        return _expand_format_1(dict(state))
    return _expand_format_2(dict(state)) if "mean_codes" in state else state


def _expand_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Decode bitsandbytes' codes, which index its `code_book`."""
    for name, is_signed in (("exp_avg", True), ("exp_avg_sq", False)):
        codes = state[name].view(-1)
        scales = state.pop(f"{name}_absmax").repeat_interleave(_BITSANDBYTES_BLOCK)[: len(codes)]
        state[name] = code_book(is_signed).to(codes.device)[codes.int()] * scales
    # They may round a square to 0 and keep its mean, which would be a step without bound.
    state["exp_avg_sq"] = state["exp_avg_sq"].where(state["exp_avg_sq"] > 0, state["exp_avg"].square())
    return state


@functools.cache
def code_book(is_signed: bool) -> torch.Tensor:
    """Return 0, 1, and the middles of equal parts of seven decades, each with twice as many as the last."""
    values = [torch.tensor([0.0, 1.0], dtype=torch.float64, device="cpu")]
    for decade in range(7):
        parts = 2**decade * (1 if is_signed else 2)
        shares = (torch.arange(parts, dtype=torch.float64, device="cpu") + 0.5) / parts
        middles = (0.1 + 0.9 * shares) * 10.0 ** (decade - 6)
        values += [middles, -middles] if is_signed else [middles]
    return torch.cat(values).sort().values.float()


def _expand_format_2(state: dict[str, Any]) -> dict[str, Any]:
    """Decode squares on an even logarithmic grid below their block's largest, and means over their roots."""
    codes, size = torch.stack([state.pop("mean_codes"), state.pop("square_codes")]), state.pop("size")
    largest, octaves_per_level = (127, 1 / 12) if codes.dtype == torch.int8 else (7, 1.0)
    if codes.dtype == torch.uint8:
        codes = regroup_bits(codes.view(-1), 8, 4).view(*codes.shape[:2], -1).float() - largest
    root = ((codes[1].float() - largest) * (octaves_per_level / 2)).exp2()
    mean, square = codes[0] * state.pop("mean_scales") * root, root * root * state.pop("square_scales")
    return {**state, "exp_avg": mean.view(-1)[:size], "exp_avg_sq": square.view(-1)[:size]}
