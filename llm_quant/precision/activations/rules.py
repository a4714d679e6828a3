"""Which saved tensors may be rounded, by ATen's names for operators, less their leading underscores.

A tensor may be rounded only if every operator that goes backward from it is known to bear that. All others
stay exact. `eager_graph` applies these rules to autograd's nodes, and `compiled_graph` to a backward graph.
"""

import re

import torch

# They only copy or view their input, so their result is treated as that is.
SAME_VALUES = {
    *("alias", "detach", "clone", "convert_element_type", "to_copy", "view", "unsafe_view", "reshape"),
    *("reshape_alias", "as_strided", "permute", "t", "transpose", "expand", "squeeze", "unsqueeze"),
    *("slice", "select", "getitem", "split", "split_with_sizes", "unbind"),
}
# Linear in each operand. They bear rounding, and pass an amplified gradient on.
LINEAR = SAME_VALUES | {
    *("add", "sub", "neg", "mul", "fma", "where", "cat", "sum", "mean", "constant_pad_nd", "copy"),
    *("slice_scatter", "select_scatter"),
}

# A layer's gradients are sums of many rounded values, so it bears rounding whatever follows it.
NORMS = {"native_layer_norm", "fused_rms_norm"}
_LAYERS = NORMS | {"linear", "mm", "addmm", "convolution"}
_LAYER_FUNCTIONS = re.compile(  # our autograd functions and ColossalAI's, by module and class
    r"(llm_quant|colossalai)\.[\w.]*\.(\w*Linear|_?Matmul|_Classifier|\w*Layer[Nn]orm)\w*"
)

SERVED_WEIGHT = "llm_quant.precision.layers.learnt_scales._Served"  # its result is no activation

# These bear rounding unless their gradient is amplified.
BATCHED_MATMULS = {"bmm", "baddbmm"}
ACTIVATIONS = {"gelu", "silu", "mish", "softplus"}
_SMOOTH = BATCHED_MATMULS | ACTIVATIONS | {"mul"}

# These amplify a gradient, and with it the error of a rounded value, without bound. So does a divisor.
STEEP = {"log", "log2", "log10", "sqrt", "rsqrt", "reciprocal", "pow", "softmax", "safe_softmax"}
# The derivative is a product of the result, and where it is small, rounding the result leaves none of it.
EXACT_RESULTS = {"tanh", "sigmoid", "exp", "rsqrt", "reciprocal", "softmax"}
# Their results keep exact signs beside the codes. Small ones round to 0, and would lose their gradient.
SIGNED_RESULTS = {"relu"}
# Of attention's arguments only V may be rounded, since the softmax would amplify an error in Q or K.
ATTENTION_VALUE = 2

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NARROWEST = 8  # what is narrower is a statistic, such as a norm's mean, and must stay exact


def is_layer(operator: str) -> bool:
    return operator in _LAYERS or bool(_LAYER_FUNCTIONS.fullmatch(operator))


def may_round(operator: str, is_amplified: bool, is_smooth: bool) -> bool:
    """Whether `operator` may use rounded values. `is_smooth` admits an unlisted one, for its operands."""
    return is_layer(operator) or (not is_amplified and (is_smooth or operator in _SMOOTH))


def is_smooth_power(exponent: object) -> bool:
    """Whether a derivative that raises a value to this power bears rounding."""
    return isinstance(exponent, int | float) and exponent >= 1


def is_worth_packing(tensor: torch.Tensor) -> bool:
    if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or tensor.dim() < 2:
        return False
    is_expanded = any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.shape[-1] >= _NARROWEST and tensor.numel() > 0 and not is_expanded
