"""What keeps a change to a stored weight's decoded values from being lost in silence."""

from typing import Any

import torch

from llm_quant.compat.subclasses import (
    Wrapper,
    is_composite,
    making_views_of,
    never_compiled,
    return_and_correct_aliasing,
    written_by,
)
from llm_quant.compat.torch_private import tree_leaves, tree_map_only
from llm_quant.errors import InputError


class Decodable(Wrapper):
    """A tensor that any operator may read by decoding it, and that refuses every write it does not know."""

    def decoded(self) -> torch.Tensor:
        raise NotImplementedError

    def answer(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """Compute an operator whose first argument this is, or return `NotImplemented` to be decoded."""
        return NotImplemented

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(operator):
            return operator.decompose(*args, **kwargs)
        if operator.is_view:
            with making_views_of(args[0]):
                views = args[0].answer(operator, *args[1:], **kwargs)
                if views is NotImplemented:
                    views = _decoded_views(operator, *args, **kwargs)
                is_alike = type(views) is type(args[0])
                return return_and_correct_aliasing(operator, args, kwargs, views) if is_alike else views
        is_first = bool(args) and isinstance(args[0], Decodable)
        if is_first and (result := args[0].answer(operator, *args[1:], **kwargs)) is not NotImplemented:
            return result
        if operator.name() == "c10d::broadcast_" and len(args[0]) == 1:
            return _broadcast(operator, args[0][0], *args[1:], **kwargs)
        if any(isinstance(each, Decodable) for each in tree_leaves(written_by(operator, args, kwargs))):
            raise refusal(str(operator))
        args, kwargs = tree_map_only(Decodable, lambda each: each.decoded(), (args, kwargs))
        return operator(*args, **kwargs)

    def data_ptr(self) -> int:
        raise InputError(
            "A stored weight is codes and scales, so it has no array of values to save or share. Use its "
            "dequantize(), or its .codes and .scales."
        )

    storage: Any = data_ptr  # which safetensors asks for first

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise refusal("Assigning to .data")


def refusal(change: str) -> InputError:
    return InputError(
        f"{change} would change a stored weight in place, and its codes would lose small changes. "
        "Train it with llm_quant.precision.Adam or Muon. Make any other change before store_weights, or "
        "overwrite whole rows with copy_()."
    )


class DecodedView(Decodable):
    """A view of a stored weight that is no range of its rows. It holds the values as they were decoded."""

    held: torch.Tensor
    whole: torch.Tensor | None  # the weight, if this has all its values in their order

    def __new__(cls, held: torch.Tensor, whole: torch.Tensor | None = None) -> "DecodedView":
        return cls.shell(held.shape, held.stride(), held.dtype, held.device)

    def __init__(self, held: torch.Tensor, whole: torch.Tensor | None = None) -> None:
        self.held, self.whole = held, whole

    def decoded(self) -> torch.Tensor:
        return self.held

    def tolist(self) -> Any:
        return self.held.tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DecodedView({self.held})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict, about: None, shape: Any, strides: Any) -> "DecodedView":
        return DecodedView(inner["held"])


def _decoded_views(operator: Any, base: Decodable, *args: Any, **kwargs: Any) -> Any:
    values = base.decoded()
    if values.stride() != base.stride():
        values = values.new_empty_strided(base.shape, base.stride()).copy_(values)
    is_whole = operator == torch.ops.aten.view.default and not isinstance(base, DecodedView)
    views = operator(values, *args, **kwargs)
    return tree_map_only(torch.Tensor, lambda view: DecodedView(view, base if is_whole else None), views)


def _broadcast(operator: Any, tensor: Decodable, *args: Any, **kwargs: Any) -> Any:
    """Broadcast the values, as DDP does at its start. Every rank rounds them again, so that all agree."""
    whole = tensor.whole if isinstance(tensor, DecodedView) else tensor
    if whole is None:
        raise refusal(str(operator))
    values = tensor.decoded().contiguous()
    _, work = operator([values], *args, **kwargs)
    if work is not None:
        torch.distributed.Work.unbox(work).wait()
    whole.copy_(values.view(whole.shape))
    return [tensor], work
