"""Which of the tensors that an uncompiled pass saves may be rounded. That depends on who saves them.

Autograd's hook is not told that. So a tensor waits as it is until its node turns up in the graph behind a
later one, which takes a layer or two. Only nodes that are known to bear rounding then get it packed.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

# Their gradients are sums of many rounded values, whatever follows them.
_LAYERS = re.compile(r"(Mm|Addmm|Linear|Convolution|NativeLayerNorm|FusedRmsNorm)Backward0")
# So are those of these functions, ours and ColossalAI's, by their module and name.
_LAYER_FUNCTIONS = re.compile(
    r"(llm_quant|colossalai)\.[\w.]*\.(\w*Linear|_?Matmul|_Classifier|\w*Layer[Nn]orm)\w*"
)
# These bear rounding unless what follows them is steep.
_BATCHED = re.compile(r"(Bmm|Baddbmm)Backward0")
_SMOOTH = re.compile(r"(Mul|Gelu|Silu|Mish|Softplus|Relu)Backward0")
# They may multiply the gradient of a small value, and with it the error of a rounded one, without bound.
_STEEP = re.compile(r"(Log(2|10)?|Sqrt|Rsqrt|Reciprocal|Pow|(Safe)?Softmax)Backward\d")
_SUMS = re.compile(r"(Sum|Mean)Backward1")
_LAST_DIMENSION = (2**64 - 1, -1)  # as autograd's nodes tell it


class _Waiting(NamedTuple):
    tensor: torch.Tensor
    version: int
    pack: Callable[[], None]


class SavingNodes:
    def __init__(self) -> None:
        self._waiting: dict[int, list[_Waiting]] = defaultdict(list)  # by the number of the saving node
        self._seen: set[int] = set()
        self._settled: set[int] = set()
        self._exact = WeakIdKeyDictionary()  # storages that stay anyway, so that a packed copy saves nothing

    def ask(self, tensor: torch.Tensor, pack: Callable[[], None]) -> None:
        """From a hook for saved tensors. `pack` is called later, if the node that saves it bears rounding."""
        newest = torch._C._autograd._get_sequence_nr() - 1  # a node is made just before it saves
        self._waiting[newest].append(_Waiting(tensor, tensor._version, pack))
        found = _walk([tensor.grad_fn], self._seen)
        self._settle([node for node in found if _is_layer(node) and node._sequence_nr() != newest])

    def finish(self, outputs: Any) -> None:
        """End a forward pass. What no output depends on stays exact."""
        if self._waiting:
            self._settle([getattr(each, "grad_fn", None) for each in tree_leaves(outputs)])
        for each in (self._waiting, self._seen, self._settled, self._exact):
            each.clear()

    def _settle(self, last_nodes: list[Any]) -> None:
        """Decide for these nodes and all before them, whose consumers are now known."""
        before_steep: set[int] = set()
        rounded: list[_Waiting] = []
        for node in sorted(_walk(last_nodes, self._settled), key=lambda each: -each._sequence_nr()):
            is_amplified = node._sequence_nr() in before_steep
            before_steep.update(each._sequence_nr() for each in _amplified(node, is_amplified) if each)
            waiting = self._waiting.pop(node._sequence_nr(), [])
            if _is_layer(node) or (_is_smooth(node) and not is_amplified):
                rounded += waiting
            else:
                self._exact.update({each.tensor.untyped_storage(): True for each in waiting})
        for tensor, version, pack in reversed(rounded):  # inputs first, from which outputs may be recomputed
            if tensor.untyped_storage() not in self._exact and tensor._version == version:
                pack()


def _walk(nodes: list[Any], known: set[int]) -> Iterator[Any]:
    """These nodes and all before them, as far as they are not yet `known`, which they then are."""
    while nodes:
        if (node := nodes.pop()) is not None and (number := node._sequence_nr()) not in known:
            known.add(number)
            yield node
            nodes += (earlier for earlier, _ in node.next_functions)


def _is_layer(node: Any) -> bool:
    if (function := getattr(node, "_forward_cls", None)) is not None:
        return bool(_LAYER_FUNCTIONS.fullmatch(f"{function.__module__}.{function.__name__}"))
    return bool(_LAYERS.fullmatch(node.name()))


def _is_smooth(node: Any) -> bool:
    name = node.name()
    if name == "PowBackward0":
        return node._saved_exponent >= 2
    return bool(_SMOOTH.fullmatch(name) or _BATCHED.fullmatch(name))


def _amplified(node: Any, is_amplified: bool) -> list[Any]:
    """The nodes just before it whose gradients it amplifies, or hands on amplified."""
    name, earlier = node.name(), [each for each, _ in node.next_functions]
    if _is_layer(node) or _BATCHED.fullmatch(name):
        return []
    if _SUMS.fullmatch(name):  # a row has scales of its own, so a tiny one is as exact as any
        last = (*_LAST_DIMENSION, len(node._saved_self_sym_sizes) - 1)
        if any(each in last for each in node._saved_dim or ()):
            return []
    if is_amplified or (_STEEP.fullmatch(name) and not _is_smooth(node)):
        return earlier
    return earlier[1:] if name.startswith("DivBackward") else []
