"""Applies `rules` to an uncompiled pass, in which it depends on who saves a tensor.

Autograd's hook is not told that. So a tensor waits as it is until its node turns up in the graph behind a
later one, which takes a layer or two. Only nodes that bear rounding then get it packed.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from llm_quant.compat.autograd import checkpoint_call, module_called, operator_of, saved_by, sequence_number
from llm_quant.compat.torch_private import tree_leaves, version_of
from llm_quant.precision.activations import rules

_LAST_DIMENSION = (2**64 - 1, -1)  # as autograd's nodes tell it


def source_of(tensor: torch.Tensor) -> Any:
    """Return the node that made the tensor's values, which may since have been copied or viewed.

    For a weight it is None, as it is for a tensor that takes no gradient, such as a mask.
    """
    node: Any = tensor.grad_fn
    while node is not None and operator_of(node) in rules.SAME_VALUES:
        node = node.next_functions[0][0]
    is_weight = node is not None and (hasattr(node, "variable") or operator_of(node) == rules.SERVED_WEIGHT)
    return None if is_weight else node


def checkpoint_may_round(tensor: torch.Tensor, blocks: Collection[nn.Module | None]) -> bool | None:
    """Whether an input that `checkpoint` is saving may be rounded. None if something else is saving it.

    No node shows how it is used. A block bears a rounded hidden state, and our own functions say what they
    bear. Any other function may divide by an input, or take its logarithm.
    """
    if (call := checkpoint_call()) is None:
        return None
    function, arguments = call
    allowed = (0,) if module_called(function) in blocks else getattr(function, "rounded_inputs", ())
    own = [index for index, each in enumerate(arguments) if each is tensor]
    return bool(own) and all(index in allowed for index in own)


class PendingTensors:
    """The saved tensors of a forward pass for which it is not yet known whether they may be rounded."""

    def __init__(self) -> None:
        # By the number of the saving node: the tensor, its version, and the function that packs it.
        self._waiting: dict[int, list[tuple[torch.Tensor, int, Callable]]] = defaultdict(list)
        self._seen: set[int] = set()
        self._settled: set[int] = set()
        self._exact = WeakIdKeyDictionary()  # storages that stay anyway, so that a packed copy saves nothing

    def add(self, tensor: torch.Tensor, pack: Callable[[], None]) -> None:
        """Add the tensor that a node is now saving. `pack` is called later, if that node bears rounding."""
        newest = sequence_number()  # a node is made just before it saves
        self._waiting[newest].append((tensor, version_of(tensor), pack))
        layers = (node for node in _walk([tensor.grad_fn], self._seen) if rules.is_layer(operator_of(node)))
        self._settle([node for node in layers if sequence_number(node) != newest])

    def finish(self, outputs: Any) -> None:
        """End a forward pass. What no output depends on stays exact."""
        if self._waiting:
            self._settle([getattr(each, "grad_fn", None) for each in tree_leaves(outputs)])
        for each in (self._waiting, self._seen, self._settled, self._exact):
            each.clear()

    def _settle(self, last_nodes: list[Any]) -> None:
        """Decide for these nodes and all before them, whose consumers are now known."""
        amplified: set[int] = set()
        rounded = []
        for node in sorted(_walk(last_nodes, self._settled), key=sequence_number, reverse=True):
            is_amplified = sequence_number(node) in amplified
            amplified.update(sequence_number(each) for each in _amplified(node, is_amplified) if each)
            waiting = self._waiting.pop(sequence_number(node), [])
            if rules.may_round(operator_of(node), is_amplified, _is_smooth(node)):
                rounded += waiting
            else:
                self._exact.update({tensor.untyped_storage(): True for tensor, *_ in waiting})
        for tensor, version, pack in reversed(rounded):  # inputs first, from which outputs may be recomputed
            if tensor.untyped_storage() not in self._exact and version_of(tensor) == version:
                pack()


def _walk(nodes: list[Any], known: set[int]) -> Iterator[Any]:
    """Yield these nodes and all before them that are not yet `known`, and add them to it."""
    while nodes:
        if (node := nodes.pop()) is not None and (number := sequence_number(node)) not in known:
            known.add(number)
            yield node
            nodes += (earlier for earlier, _ in node.next_functions)


def _is_smooth(node: Any) -> bool:
    if node.name() == "PowBackward0":  # the overload with a constant exponent
        return rules.is_smooth_power(saved_by(node, "exponent") - 1)
    return operator_of(node) in rules.SIGNED_RESULTS


def _amplified(node: Any, is_amplified: bool) -> list[Any]:
    """Return the nodes just before `node` whose gradients it amplifies, or passes on amplified."""
    operator, earlier = operator_of(node), [each for each, _ in node.next_functions]
    if rules.is_layer(operator) or operator in rules.BATCHED_MATMULS:
        return []
    if operator in ("sum", "mean") and (dims := saved_by(node, "dim", None)):
        last = (*_LAST_DIMENSION, len(saved_by(node, "self_sym_sizes")) - 1)
        if any(each in last for each in dims):  # a row has its own scales, so a tiny one is as exact as any
            return []
    if is_amplified or (operator in rules.STEEP and not _is_smooth(node)):
        return earlier
    return earlier[1:] if operator == "div" else []
