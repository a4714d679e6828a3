"""PyTorch's CPU kernels that sum gradients in 16 bits, made to sum them in fp32.

A bf16 sum stops growing at 256 times its terms. Over 8,192 tokens, that leaves the gradient of a layer
norm's gain 75% off, and that of a frequent token's embedding 26%.

Our own layers avoid these kernels. Other models reach them through subclasses and functional calls, in
recomputed and compiled code too, so the one place to catch them all is PyTorch's dispatcher.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from llm_quant.compat.patching import still_has

# The last stop before a device's kernel. Replacing that kernel itself would leave no way to call it.
_KEY = "BackendSelect"


def _is_narrow(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_cpu and value.dtype in (torch.bfloat16, torch.float16)


def _widened(values: Iterable[Any]) -> list[Any]:
    return [value.float() if _is_narrow(value) else value for value in values]


def _layer_norm(kernel: Callable, grad: torch.Tensor, *rest: Any) -> tuple[torch.Tensor | None, ...]:
    x, _, _, _, weight, bias, _ = rest
    results = kernel(grad.float(), *_widened(rest))
    return tuple(
        None if result is None else result.to(like.dtype)
        for result, like in zip(results, (x, weight, bias), strict=True)
    )


def _embedding(
    kernel: Callable, grad: torch.Tensor, ids: torch.Tensor, rows: int, padding: int, by_frequency: bool
) -> torch.Tensor:
    """An embedding's gradient. Only the rows that occur get an fp32 sum, which spares a copy of the table."""
    distinct, places = ids.unique(return_inverse=True)
    sums = kernel(grad.float(), places, len(distinct), -1, by_frequency)
    sums.masked_fill_((distinct == padding).unsqueeze(1), 0)
    return grad.new_zeros(rows, grad.shape[-1]).index_copy_(0, distinct.long(), sums.to(grad.dtype))


def _embedding_bag(kernel: Callable, grad: torch.Tensor, *rest: Any) -> torch.Tensor:
    return kernel(grad.float(), *_widened(rest)).to(grad.dtype)


def _in_place(kernel: Callable, target: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor:
    return target.copy_(kernel(target.float(), *_widened(rest), **options))


def _put(
    kernel: Callable, target: torch.Tensor, where: Any, values: Any, accumulate: bool = False, *rest: Any
) -> torch.Tensor:
    arguments: tuple[Any, ...] = (target, where, values, accumulate, *rest)
    return _in_place(kernel, *arguments) if accumulate else kernel(*arguments)


_IN_FP32: dict[str, Callable] = {
    "native_layer_norm_backward": _layer_norm,
    "embedding_dense_backward": _embedding,
    "_embedding_bag_dense_backward": _embedding_bag,
    "_index_put_impl_": _put,  # the gradient of table[ids]
    "put_": _put,  # of take
    "index_add_": _in_place,  # of index_select
}


def _dispatch(operator: Any, in_fp32: Callable, keys: Any, first: Any, *rest: Any, **options: Any) -> Any:
    kernel = functools.partial(operator.redispatch, keys.remove(getattr(torch.DispatchKey, _KEY)))
    if _is_narrow(first):
        return in_fp32(kernel, first, *rest, **options)
    return kernel(first, *rest, **options)


@functools.cache  # which also keeps the library, and so its kernels, alive
def sum_in_fp32_on_cpu() -> torch.library.Library:
    """Replace those kernels for the whole process. Other dtypes and devices keep their results."""
    library = torch.library.Library("aten", "IMPL")
    for name, in_fp32 in _IN_FP32.items():
        if still_has(torch.ops.aten, name, "a CPU may sum 16-bit gradients in 16 bits"):
            operator = getattr(torch.ops.aten, name).default
            library.impl(operator, functools.partial(_dispatch, operator, in_fp32), _KEY, with_keyset=True)
    return library
