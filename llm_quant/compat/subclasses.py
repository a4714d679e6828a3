"""What a tensor subclass that wraps other tensors needs of PyTorch's private interface."""

import contextlib
import functools
from typing import Any

import torch
from torch import _disable_dynamo as never_compiled
from torch.utils._python_dispatch import return_and_correct_aliasing

__all__ = ["Wrapper", "never_compiled", "return_and_correct_aliasing"]


class Wrapper(torch.Tensor):
    """A tensor with no memory of its own, whose operators all go to its `__torch_dispatch__`."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        """Return the names of the tensors inside, and what else the compiler needs to build another."""
        raise NotImplementedError

    @classmethod
    def shell(cls, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
        make: Any = getattr(torch.Tensor, "_make_wrapper_subclass")  # noqa: B009
        return make(cls, shape, strides=strides, dtype=dtype, device=device)


def making_views_of(base: torch.Tensor) -> contextlib.AbstractContextManager:
    """Return the context to build a view in. It shares a version counter, which inference tensors lack."""
    is_mixed = torch.is_inference_mode_enabled() and not base.is_inference()
    return torch.inference_mode(False) if is_mixed else contextlib.nullcontext()


def written_by(operator: Any, args: tuple, kwargs: dict) -> list[Any]:
    """Return the arguments that an operator writes to. A collective's schema does not tell, so all count."""
    schema = operator._schema.arguments
    given = {**dict(zip((each.name for each in schema), args, strict=False)), **kwargs}
    if operator.namespace == "c10d":
        return list(given.values())
    return [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]


@functools.cache
def is_composite(operator: Any) -> bool:
    """Whether an operator is made of others. Only inference mode hands such a one to a subclass."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")
