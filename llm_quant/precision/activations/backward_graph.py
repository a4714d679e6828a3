"""Which of the tensors that a compiled pass saves may be rounded. Its backward graph shows every use of each.

A use is by a value, which the backward pass computes again from saved ones, or by a gradient. Only uses that
are known to bear rounding allow it, as in `saving_nodes`.
"""

from typing import Any

import torch
from torch import fx

_SAME_VALUES = {
    *("alias", "detach", "clone", "convert_element_type", "_to_copy", "view", "_unsafe_view", "reshape"),
    *("permute", "t", "transpose", "expand", "squeeze", "unsqueeze", "slice", "select", "getitem"),
    *("split", "split_with_sizes", "unbind"),
}
_LINEAR = _SAME_VALUES | {
    *("add", "sub", "neg", "mul", "fma", "where", "cat", "sum", "mean", "constant_pad_nd", "copy"),
    *("slice_scatter", "select_scatter"),
}
_SMOOTH = _LINEAR | {"tanh", "sigmoid", "erf"}
# Their results are sums of many rounded values, whatever the gradient is.
_LAYERS = {"mm", "addmm", "convolution", "convolution_backward"}
_BATCHED = {"bmm", "baddbmm"}
# By the operator that a node is a part of.
_SMOOTH_WHOLES = {"gelu", "silu", "mish", "softplus", "native_layer_norm", "_fused_rms_norm"}
# The derivative is a product of the result, and where it is small, rounding the result leaves none of it.
_KEEP_RESULTS = {"tanh", "sigmoid", "exp", "rsqrt", "reciprocal", "_softmax"}


def needed_exactly(joint: fx.Graph, backward: fx.Graph) -> set[str]:
    """The names of the saved tensors that must not be rounded."""
    forward = {node.name: node for node in joint.nodes}
    gradients, amplified = _gradients(backward)
    exact: set[fx.Node] = set()

    def bears(user: fx.Node, value: fx.Node) -> bool:
        name = _name(user.target)
        if name.endswith("_like"):
            return True
        if name in _LAYERS or getattr(user.target, "namespace", None) == "llm_quant":
            return user not in exact
        if is_attention(user):
            return _attention_bears(user, value)
        if user in exact or amplified.intersection(user.all_input_nodes):
            return False
        if _whole(user) == "threshold_backward" and name != "where":  # it compares with 0
            return value.name in forward and is_rectified(forward[value.name])
        return _is_smooth(user, value)

    for node in reversed(backward.nodes):
        if node not in gradients and not all(bears(user, node) for user in node.users):
            exact.add(node)
    saved = [node for node in backward.find_nodes(op="placeholder") if node.name in forward]
    return {
        node.name for node in saved if node in exact or _whole(_source(forward[node.name])) in _KEEP_RESULTS
    }


def _gradients(backward: fx.Graph) -> tuple[set[fx.Node], set[fx.Node]]:
    """The nodes that depend on a gradient, and those where a softmax or a small divisor has amplified it."""
    gradients = {node for node in backward.find_nodes(op="placeholder") if node.name.startswith("tangents")}
    amplified: set[fx.Node] = set()
    for node in backward.nodes:
        if not gradients.intersection(node.all_input_nodes):
            continue
        gradients.add(node)
        name, shape = _name(node.target), _shape(node)
        if not shape or shape[-1] == 1:  # a row has scales of its own, so a tiny one is as exact as any
            continue
        is_divided = (
            name == "div" and node.args[1] not in gradients and _shape(node.args[1])[-1:] == shape[-1:]
        )
        is_handed_on = name in (*_LINEAR, "div") and amplified.intersection(node.all_input_nodes)
        if is_divided or is_handed_on or _whole(node) == "_softmax_backward_data":
            amplified.add(node)
    return gradients, amplified


def _is_smooth(user: fx.Node, value: fx.Node) -> bool:
    name, operands = _name(user.target), user.args
    if _whole(user).removesuffix("_backward") in _SMOOTH_WHOLES:
        return True
    if name == "pow":
        return isinstance(operands[1], int | float) and operands[1] >= 1
    if name == "div":
        return value is not operands[1]
    if name == "convert_element_type":
        return user.meta["val"].is_floating_point()
    return name in _SMOOTH or name in _BATCHED


def _attention_bears(kernel: fx.Node, value: fx.Node) -> bool:
    """Only V may be rounded, and only if the forward kernel runs again, so that its results match."""
    if not _name(kernel.target).endswith("backward"):
        return kernel.args.count(value) == 1 and value is kernel.args[2]
    is_run_again = any(is_attention(_source(each)) for each in kernel.all_input_nodes)
    return is_run_again and value not in kernel.args[1:3]


def projections(attention: fx.Node, activations: set[str]) -> set[fx.Node]:
    """The nodes that make a kernel's Q, K and V, from their linear layers on. Empty under a recipe."""
    found, waiting = set(), attention.all_input_nodes[:3]
    while waiting:
        if (node := waiting.pop()) in found or node.name not in activations:
            continue
        found.add(node)
        name = _name(node.target)
        if name in ("mm", "addmm") and _source(node.all_input_nodes[-1]).op == "placeholder":
            continue
        if name not in (*_LINEAR, "pow", "rsqrt", "var_mean"):  # rotations, and the norms of Q and K
            return set()
        waiting += node.all_input_nodes
    return found


def is_attention(node: fx.Node) -> bool:
    return "scaled_dot_product" in _name(node.target)


def is_rectified(node: fx.Node) -> bool:
    return _source(node).target is torch.ops.aten.relu.default


def _source(node: fx.Node) -> fx.Node:
    """The node that made its values, which may since have been copied or viewed."""
    while node.op == "call_function" and _name(node.target) in _SAME_VALUES:
        node = node.all_input_nodes[0]
    return node


def _name(operator: Any) -> str:
    return getattr(operator, "__name__", "").partition(".")[0]


def _whole(node: fx.Node) -> str:
    return _name(node.meta.get("original_aten"))


def _shape(node: Any) -> tuple[int, ...]:
    return tuple(getattr(getattr(node, "meta", {}).get("val"), "shape", ()))
