"""Applies `rules` to a compiled pass, whose backward graph shows every use of each saved tensor.

A use is by a value, which the backward pass computes again from saved ones, or by a gradient.
"""

from typing import Any

import torch
from torch import fx

from llm_quant.precision.activations import rules

_BOUNDED = {"tanh", "sigmoid", "erf"}  # of which the derivatives of activation functions are made


def needed_exactly(joint: fx.Graph, backward: fx.Graph) -> set[str]:
    """Return the names of the saved tensors that must not be rounded."""
    forward = {node.name: node for node in joint.nodes}
    gradients, amplified = _gradients(backward)
    exact: set[fx.Node] = set()

    def bears(user: fx.Node, value: fx.Node) -> bool:
        name = _name(user.target)
        if name.endswith("_like"):
            return True
        if is_attention(user):
            return _attention_bears(user, value)
        if _whole(user) == "threshold_backward" and name != "where":  # it compares with 0
            is_smooth = value.name in forward and keeps_signs(forward[value.name])
        else:
            is_smooth = _is_smooth(user, value)
        is_ours = getattr(user.target, "namespace", None) == "llm_quant"  # all are parts of a linear layer
        operator = "linear" if is_ours else name.removesuffix("_backward")
        is_amplified = not amplified.isdisjoint(user.all_input_nodes)
        return user not in exact and rules.may_round(operator, is_amplified, is_smooth)

    for node in reversed(backward.nodes):
        if node not in gradients and not all(bears(user, node) for user in node.users):
            exact.add(node)
    saved = [node for node in backward.find_nodes(op="placeholder") if node.name in forward]
    exact.update(node for node in saved if _whole(_source(forward[node.name])) in rules.EXACT_RESULTS)
    return {node.name for node in saved if node in exact}


def _gradients(backward: fx.Graph) -> tuple[set[fx.Node], set[fx.Node]]:
    """Return the nodes that depend on a gradient, and those in which it is amplified.

    The derivative of a steep operator shows here as a division, or as softmax's own backward operator.
    """
    gradients = {node for node in backward.find_nodes(op="placeholder") if node.name.startswith("tangents")}
    amplified: set[fx.Node] = set()
    for node in backward.nodes:
        if not gradients.intersection(node.all_input_nodes):
            continue
        gradients.add(node)
        name, shape = _name(node.target), _shape(node)
        if not shape or shape[-1] == 1:  # a row has its own scales, so a tiny one is as exact as any
            continue
        is_divided = (
            name == "div" and node.args[1] not in gradients and _shape(node.args[1])[-1:] == shape[-1:]
        )
        is_passed_on = name in (*rules.LINEAR, "div") and amplified.intersection(node.all_input_nodes)
        if is_divided or is_passed_on or _whole(node) == "softmax_backward_data":
            amplified.add(node)
    return gradients, amplified


def _is_smooth(user: fx.Node, value: fx.Node) -> bool:
    name, operands = _name(user.target), user.args
    if _whole(user).removesuffix("_backward") in rules.ACTIVATIONS | rules.NORMS:
        return True
    if name == "pow":
        return rules.is_smooth_power(operands[1])
    if name == "div":
        return value is not operands[1]
    if name == "convert_element_type":
        return user.meta["val"].is_floating_point()
    return name in rules.LINEAR or name in _BOUNDED


def _attention_bears(kernel: fx.Node, value: fx.Node) -> bool:
    """Whether `value` may be rounded: only V may, and only if the forward kernel runs again to match it."""
    if not _name(kernel.target).endswith("backward"):
        return kernel.args.count(value) == 1 and value is kernel.args[rules.ATTENTION_VALUE]
    is_run_again = any(is_attention(_source(each)) for each in kernel.all_input_nodes)
    return is_run_again and value not in kernel.args[1 : 1 + rules.ATTENTION_VALUE]  # after the gradient


def projections(attention: fx.Node, activations: set[str]) -> set[fx.Node]:
    """Return the nodes that make a kernel's Q, K and V, from their linear layers on. A recipe hides them."""
    found, waiting = set(), attention.all_input_nodes[:3]
    while waiting:
        if (node := waiting.pop()) in found or node.name not in activations:
            continue
        found.add(node)
        name = _name(node.target)
        if name in ("mm", "addmm") and _source(node.all_input_nodes[-1]).op == "placeholder":
            continue
        if name in ("mm", "addmm") and (decoding := _decoding(node.all_input_nodes[-1], activations)):
            found |= decoding
            continue
        if name not in (*rules.LINEAR, "pow", "rsqrt", "var_mean"):  # rotations, and the norms of Q and K
            return set()
        waiting += node.all_input_nodes
    return found


def _decoding(weight: fx.Node, activations: set[str]) -> set[fx.Node]:
    """Return the nodes that decode a stored weight, or none if this is another kind of operand."""
    found, waiting = set(), [weight]
    while waiting:
        if (node := waiting.pop()).name in activations:
            return set()
        if node not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return {node for node in found if node.op != "placeholder"} if any(map(is_codes, found)) else set()


def is_codes(node: fx.Node) -> bool:
    """Whether an input of a graph may be a stored weight's codes, which take a byte each."""
    value: Any = node.meta.get("val")
    is_matrix = node.op == "placeholder" and len(_shape(node)) == 2
    return is_matrix and value.element_size() == 1 and value.dtype != torch.bool


def is_attention(node: fx.Node) -> bool:
    return "scaled_dot_product" in _name(node.target)


def keeps_signs(node: fx.Node, through_views: bool = True) -> bool:
    return _name((_source(node) if through_views else node).target) in rules.SIGNED_RESULTS


def _source(node: fx.Node) -> fx.Node:
    """Return the node that made this one's values, which may since have been copied or viewed."""
    while node.op == "call_function" and _name(node.target) in rules.SAME_VALUES:
        node = node.all_input_nodes[0]
    return node


def _name(operator: Any) -> str:
    return getattr(operator, "__name__", "").partition(".")[0].lstrip("_")


def _whole(node: fx.Node) -> str:
    """Name the operator that the compiler decomposed into this node and others."""
    return _name(node.meta.get("original_aten"))


def _shape(node: Any) -> tuple[int, ...]:
    return tuple(getattr(getattr(node, "meta", {}).get("val"), "shape", ()))
