"""Which layers compute several projections in one matmul, and how their outputs divide among those.

A split gives the projections' widths in the order of the outputs. It repeats until they are used up, so
(64, 64, 64) on 768 outputs is a query, a key and a value for each of four heads.
"""

import re
from collections.abc import Callable
from typing import Any

from torch import nn

from llm_quant.precision.anatomy import is_transposed

Split = tuple[int, ...]

_HEAD_SIZES = ("head_size", "head_dim", "attention_head_size")


def split_of(parent: nn.Module, name: str, outputs: int) -> Split | None:
    """Return the split of `parent`'s layer or weight of this name; None if it is fused in an unknown way."""
    key = f"{type(parent).__name__}.{name}"
    rule = next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, key)), _by_shape)
    try:
        return rule(parent, name, outputs)
    except AttributeError:  # a class of another library, with a familiar name
        return None


def _halves(parent: Any, name: str, outputs: int) -> Split:
    return (outputs // 2,) * 2


def _thirds(parent: Any, name: str, outputs: int) -> Split:
    return (outputs // 3,) * 3


def _sides(layer: Any) -> tuple[int, ...]:
    """Return a linear layer's outputs and inputs, or nothing for any other."""
    shape = tuple(getattr(getattr(layer, "weight", None), "shape", ()))
    return () if len(shape) != 2 else shape[::-1] if is_transposed(layer) else shape


def _linears(parent: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: sides for name, layer in parent.named_children() if (sides := _sides(layer))}


def _width_returned(layers: dict[str, tuple[int, ...]], name: str) -> int:
    """Return the inputs of the first later layer that leads back to this one's width, or else 0."""
    width, later = layers[name][1], list(layers.values())[list(layers).index(name) + 1 :]
    return next((inputs for outputs, inputs in later if outputs == width), 0)


def _by_shape(parent: Any, name: str, outputs: int) -> Split:
    """Split a layer if no sibling takes its outputs whole, and the output projection takes 1/2 or 1/3."""
    layers = _linears(parent)
    if name not in layers or any(inputs == outputs for _, inputs in layers.values()):
        return (outputs,)
    part = _width_returned(layers, name)
    return (part,) * (outputs // part) if outputs in (2 * part, 3 * part) else (outputs,)


def _attention(parent: Any, name: str, outputs: int) -> Split | None:
    """Split into queries, as wide as the output projection's input, then keys and values, maybe fewer."""
    if getattr(parent, "is_cross_attention", False):
        return _halves(parent, name, outputs)
    if name not in (layers := _linears(parent)):
        return _thirds(parent, name, outputs)
    queries = _width_returned(layers, name) or layers[name][1]
    keys = (outputs - queries) // 2
    return (queries, keys, keys) if keys > 0 and queries % keys == 0 else None


def _attention_by_head(parent: Any, name: str, outputs: int) -> Split | None:
    """Split head by head, as in Megatron: each key and its value follow the queries that use them."""
    size = next((getattr(parent, each) for each in _HEAD_SIZES if hasattr(parent, each)), None)
    whole = _attention(parent, name, outputs)
    if whole is None or len(whole) == 2:
        return whole
    return size and (whole[0] // whole[1] * size, size, size)


def _mamba(parent: Any, name: str, outputs: int) -> Split:
    """Split into a gate and the input. Since Mamba 2, the state's B and C and the time steps follow."""
    inner = parent.intermediate_size
    if outputs == 2 * inner:
        return inner, inner
    state = (outputs - 2 * inner - parent.num_heads) // 2
    return inner, inner, state, state, parent.num_heads


def _delta_net(parent: Any, name: str, outputs: int) -> Split:
    values = parent.num_v_heads // parent.num_k_heads
    if name == "in_proj_ba":
        return values, values
    return (parent.head_k_dim,) * 2 + (values * parent.head_v_dim,) * 2


def _attributes(*names: str) -> Callable[[Any, str, int], Split]:
    return lambda parent, *_: tuple(getattr(parent, each) for each in names)


# By the parent's class and the layer's name. The first that matches holds.
_RULES: dict[str, Callable[[Any, str, int], Split | None]] = {
    r"CodeGenAttention\.qkv_proj": lambda parent, name, outputs: (outputs // 12,) * 3,
    r"GPTBigCode\w*\.c_attn|MiniMaxLightningAttention\.qkv_proj|.*\.query_key_value": _attention_by_head,
    r".*\.(c_attn|[Ww]_?qkv|(to_)?qkv(_proj)?)": _attention,
    r".*\.in_proj_weight|Lfm2\w*ShortConv\.in_proj": _thirds,
    r"GptOssExperts\.gate_up_proj|ZambaMambaMixer\.in_proj": lambda *_: (1, 1),
    r".*\.(gate_up(_proj)?|proj_up_gate_z|w12|w13|to_kv)|JetMoe\w*\.kv_proj": _halves,
    r"(GraniteMoe\w*|JetMoeMoE)\.input_linear|(MoshiGatingMLP|Aria\w*Experts\w*)\.fc1": _halves,
    r"ModernBert\w*MLP\.Wi|ClvpGatedLinearUnit\.proj": _halves,
    r".*\.kv_a_proj_with_mqa": _attributes("kv_lora_rank", "qk_rope_head_dim"),
    r".*\.kv_b_proj": _attributes("qk_nope_head_dim", "v_head_dim"),
    r"Qwen(3Next|3_5|3_5Moe|4ExpText)Attention\.q_proj": _attributes("head_dim", "head_dim"),  # with a gate
    r".*\.q_gate_proj": _attributes("qk_head_dim", "v_head_dim"),
    r"\w*GatedDeltaNet\.in_proj_qkv": _attributes("key_dim", "key_dim", "value_dim"),
    r"\w*GatedDeltaNet\.in_proj_(qkvz|ba)": _delta_net,
    r".*\.qkv_opreact": _attributes("qk_dim", "qk_dim", "v_dim", "v_dim"),
    r"(\w*Mamba\w*|BambaMixer|FalconH1Mixer)\.in_proj": _mamba,
    r"\w*MambaMixer\.x_proj": _attributes("time_step_rank", "ssm_state_size", "ssm_state_size"),
}
