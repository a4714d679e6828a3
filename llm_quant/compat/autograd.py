"""What autograd's graph tells of a tensor that it is about to save: where it came from."""

import functools
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

_SAME_VALUES = re.compile(
    r"(ToCopy|Clone|T|Transpose|Permute|(Unsafe)?View|ReshapeAlias|AsStrided|Alias|Expand|Slice|Select"
    r"|Split(WithSizes)?|Unbind|Squeeze|Unsqueeze)Backward\d"
)
_PACKED = "llm_quant.packed"

Restore = Callable[[], torch.Tensor]


def _origin(tensor: torch.Tensor) -> Any:
    """The node that made its values, which may since have been copied or viewed."""
    node: Any = tensor.grad_fn
    while node is not None and _SAME_VALUES.fullmatch(node.name()):
        node = node.next_functions[0][0]
    return node


def is_activation(tensor: torch.Tensor) -> bool:
    """Weights are not, nor what takes no gradient, such as masks."""
    node = _origin(tensor)
    return node is not None and not hasattr(node, "variable")


def is_rectified(tensor: torch.Tensor) -> bool:
    return _origin(tensor).name() == "ReluBackward0"


def is_view_of_weight(tensor: torch.Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return isinstance(base, torch.nn.Parameter)


def place_in_storage(tensor: torch.Tensor) -> Hashable:
    """Equal for two tensors, in memory order, that hold the same values of one storage."""
    extent = tensor.numel() if tensor.is_contiguous() else (tensor.shape, tensor.stride())
    return tensor.storage_offset(), extent, tensor.dtype, tensor._version


class Checked(NamedTuple):
    """A tensor that is kept as it is. Under hooks, autograd no longer notices when one is overwritten."""

    tensor: torch.Tensor
    version: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Checked":
        return cls(tensor.detach(), tensor._version)

    def restore(self) -> torch.Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(
                f"A tensor of shape {list(self.tensor.shape)} that the backward pass needs has been "
                "modified by an inplace operation."
            )
        return self.tensor


def keep_gradient_hooks(params: Iterable[torch.Tensor], outputs: Any) -> None:
    """After a forward pass under hooks for saved tensors, which is how checkpointing works too.

    A custom function then gets a stand-in for a weight that it saved. When torch 2.5 frees that, it silently
    removes the weight's own gradient hooks. So each node that takes such a weight puts them back.
    """
    if not (hooked := {param for param in params if param._backward_hooks}):
        return

    def put_back(param: torch.Tensor, *_: Any) -> None:
        param._backward_hooks = param._backward_hooks

    waiting: list[Any] = [getattr(each, "grad_fn", None) for each in tree_leaves(outputs)]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            for earlier, _ in node.next_functions:
                waiting.append(earlier)
                if getattr(earlier, "variable", None) in hooked:
                    node.register_hook(functools.partial(put_back, earlier.variable))


def note_packed(tensor: torch.Tensor, reference: Callable[[], Restore | None]) -> None:
    """`reference` is weak, or the graph would keep what its backward pass is done with."""
    node: Any = tensor.grad_fn
    node.metadata[_PACKED, tensor.output_nr] = reference


def recomputation(tensor: torch.Tensor) -> Restore | None:
    """If it is the output of a norm or an activation function whose input is packed, how to make it again."""
    base = tensor if tensor._base is None else tensor._base
    node: Any = base.grad_fn
    while node is not None and node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    if node is None or node.name() not in _CHEAP or not base.is_contiguous() or base.storage_offset():
        return None
    if base._version:  # it was overwritten, out of autograd's sight
        return None
    source, index = node.next_functions[0]
    reference = None if source is None else source.metadata.get((_PACKED, index))
    restore_input = reference and reference()
    if restore_input is None or (function := _CHEAP[node.name()](node)) is None:
        return None
    dtype, device, view = base.dtype, base.device, (tensor.shape, tensor.stride(), tensor.storage_offset())
    return lambda: function(restore_input()).to(device, dtype).contiguous().as_strided(*view)


def _gelu(node: Any) -> Callable:
    approximate = node._saved_approximate
    return lambda x: F.gelu(x, approximate=approximate)


def _layer_norm(node: Any) -> Callable | None:
    affine = [node._saved_weight, node._saved_bias]
    if any(each is not None and not each.untyped_storage().nbytes() for each in affine):
        return None  # FSDP has given them back, and will not gather them in time
    weight, bias = (None if each is None else each.detach().clone() for each in affine)
    mean, factor = node._saved_result1.detach(), node._saved_result2.detach()

    def normalize(x: torch.Tensor) -> torch.Tensor:
        x = (x - mean.float()).mul_(factor)
        x = x if weight is None else x.mul_(weight)
        return x if bias is None else x.add_(bias)

    return normalize


_CHEAP: dict[str, Callable[[Any], Callable | None]] = {
    "GeluBackward0": _gelu,
    "SiluBackward0": lambda _: F.silu,
    "NativeLayerNormBackward0": _layer_norm,
}
