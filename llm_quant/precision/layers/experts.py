"""Experts that share one tensor, as the linear layers that they would be apart.

Each expert's gate, up and down matrix is a `Projection`, with a recipe, scales and an amax history of its
own. The parameters stay as they are, and so does the module's own forward pass: it is handed a stand-in for
each stack, which it indexes as usual, and a matmul by that calls the projections.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.compat.patching import patched
from llm_quant.compat.torch_private import tree_leaves
from llm_quant.compat.transformers_5 import eager_forward
from llm_quant.errors import InputError
from llm_quant.precision.layers.learnt_scales import learns_scales
from llm_quant.precision.mixtures import routers_in, stacks_of
from llm_quant.precision.optim.matrices import Matrices, matrices_of
from llm_quant.precision.weights.tensor import dense, is_stored

_MATMULS = ("linear", "matmul", "__matmul__", "mm", "bmm")
_CASTS = ("to", "type", "type_as", "float", "contiguous")


class Projection(nn.Module):
    """One matrix of a stack, as a linear layer. Its weight is a view, and the model does not list it."""

    bias = recipe = quant_state = None  # the module that holds the stack adds any bias

    def __init__(self, stack: "Stack", expert: int, part: int, label: str) -> None:
        super().__init__()
        self.stack, self.expert, self.part = stack, expert, part
        self.label = label  # its path below that module

    @property
    def weight(self) -> torch.Tensor:
        return self.stack.matrices(self.expert)[self.part]

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.stack.whole.dtype

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.linear(input.to(self.compute_dtype), self.weight)


class Stack:
    """A parameter with a matrix for each expert, which may be a gate and an up matrix in one."""

    # The parameter and what gives an expert's matrices, while a stand-in has its place.
    _in_pass: Any = None

    def __init__(
        self, holder: Any, caller: nn.Module, name: str, layout: Matrices, is_router: bool = False
    ) -> None:
        """`holder` has the parameter of this `name`, and the forward pass of `caller` indexes it."""
        self.holder, self.caller, self.name = holder, caller, name
        self.layout, self.is_router = layout, is_router
        self.shape = self.whole.shape  # ZeRO 3 flattens it between passes
        own = "" if name == "weight" else f".{name}"
        parts = [".gate_proj", ".up_proj"] if len(layout.split) == 2 else [own]
        self.experts = [
            [Projection(self, at, part, "" if is_router else f"{at}{end}") for part, end in enumerate(parts)]
            for at in range(layout.shape[0])
        ]

    @property
    def whole(self) -> torch.Tensor:
        return getattr(self.holder, self.name) if self._in_pass is None else self._in_pass[0]

    @property
    def projections(self) -> list[Projection]:
        return [each for expert in self.experts for each in expert]

    def others(self) -> list[torch.Tensor]:
        """Return the holder's parameters that are no stacks, such as biases."""
        stacks = {each.name for each in self.holder.stacks_for_recipes}
        return [each for name, each in self.holder.named_parameters(recurse=False) if name not in stacks]

    def matrices(self, expert: int, whole: torch.Tensor | None = None) -> Sequence[torch.Tensor]:
        """Return an expert's matrices as (out, in). They are views of the parameter, or of such a `whole`."""
        if whole is None and self._in_pass is not None:
            return self._in_pass[1](expert)
        return self._parts(self._by_expert(self.whole if whole is None else whole)[expert])

    def joined(self, matrix_of: Callable[[Projection], torch.Tensor]) -> torch.Tensor:
        """Return the parameter's value, given each projection's matrix. Stored ones keep their codes."""
        matrices: dict[Projection, Any] = {each: matrix_of(each) for each in self.projections}

        def rows(of: Callable[[Any], torch.Tensor]) -> torch.Tensor:
            return torch.stack([self._join([of(matrices[each]).T for each in own]).T for own in self.experts])

        grids = {each.quantizer if is_stored(each) else None for each in matrices.values()}
        if len(grids) > 1 or None in grids or self._is_stored_by_inputs:
            whole = rows(dense).mT.contiguous() if self.layout.is_transposed else rows(dense)
            return whole.flatten(0, 3 - len(self.shape))
        codes, scales = (rows(operator.attrgetter(part)).flatten(0, 1) for part in ("codes", "scales"))
        first = matrices[self.experts[0][0]]
        return first.with_parts(codes, scales, shape=self.shape, is_transposed=self.layout.is_transposed)

    @property
    def _is_stored_by_inputs(self) -> bool:
        """Whether a stored weight's rows would be the inputs, as in DBRX's `w2`. No layer has such codes."""
        return len(self.shape) < 3 and self.layout.is_transposed

    def _by_expert(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if whole.dim() == 3 else whole.reshape(self.layout.shape)

    def _parts(self, expert: torch.Tensor) -> Sequence[torch.Tensor]:
        expert = dense(expert) if self._is_stored_by_inputs else expert
        matrix, (first, *others) = expert.T if self.layout.is_transposed else expert, self.layout.split
        if not others:
            return [matrix]
        if 2 * first < len(matrix):  # gate and up take turns
            return _alternate_rows(matrix)
        return (matrix[:first], matrix[first:]) if is_stored(matrix) else matrix.chunk(2)

    def _join(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """Put the parts' outputs, which are their last dimension, in the order of the fused matrix."""
        if len(parts) == 1:
            return parts[0]
        is_interleaved = self.layout.split[0] < parts[0].shape[-1]
        return torch.stack(parts, -1).flatten(-2) if is_interleaved else torch.cat(parts, -1)

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        whole, own = self.whole, vars(self.holder)
        # Once for all experts: indexing for each would make a gradient as large as the stack for each.
        experts, hidden = self._by_expert(whole).unbind(), own.get(self.name)
        self._in_pass = whole, functools.cache(lambda expert: self._parts(experts[expert]))
        own[self.name] = _StandIn(self, torch.empty(self.shape, dtype=whole.dtype, device="meta"))
        try:
            yield
        finally:
            del own[self.name], self._in_pass
            if hidden is not None:
                own[self.name] = hidden

    def multiply(self, x: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
        """Return `x @ view.mT`, where `view` shows the place of one expert's matrix, or of all."""
        count, rows, columns = self.layout.shape
        expected = torch.empty(count, rows, columns, device="meta")
        expected = expected.mT if self.layout.is_transposed else expected
        is_all = view.dim() == 3
        is_alike = view.stride()[-2:] == expected.stride()[-2:] or 1 in (rows, columns)
        if view.shape != expected.shape[not is_all :] or not is_alike:
            raise self.unreached(f"multiplies by a part of shape {list(view.shape)}")
        if is_all:
            inputs = x.expand(count, -1, -1).unbind()
            return torch.stack([self._through(expert, each) for expert, each in enumerate(inputs)])
        return self._through(int(view.storage_offset()) // (rows * columns), x)

    def _through(self, expert: int, x: torch.Tensor) -> torch.Tensor:
        y = self._join([each(x) for each in self.experts[expert]])
        return y.to(torch.promote_types(x.dtype, y.dtype)) if self.is_router else y

    def unreached(self, how: str) -> InputError:
        return InputError(
            f"No recipe can reach {type(self.holder).__name__}.{self.name}, since its forward pass {how}. "
            'Exempt it, as in {"decoder": ..., "*.experts": None}.'
        )


def _alternate_rows(matrix: torch.Tensor) -> Sequence[torch.Tensor]:
    return _AlternateCodes.apply(matrix) if is_stored(matrix) else matrix.unflatten(0, (-1, 2)).unbind(1)


class _AlternateCodes(torch.autograd.Function):
    """Copies a stored matrix's even rows and its odd ones. Views of them would be saved decoded."""

    @staticmethod
    def forward(ctx: Any, matrix: Any) -> tuple[torch.Tensor, ...]:
        halves = ([part[at::2].contiguous() for part in (matrix.codes, matrix.scales)] for at in (0, 1))
        return tuple(matrix.with_parts(*each, shape=(len(matrix) // 2, matrix.columns)) for each in halves)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> torch.Tensor:
        return torch.stack(grads, 1).flatten(0, 1)


class _StandIn:
    """A view of a stack that has no values. It only tells which expert a matmul is for."""

    def __init__(self, stack: Stack, view: torch.Tensor) -> None:
        self._stack, self._view = stack, view

    def _wrap(self, result: Any) -> Any:
        if type(result) in (tuple, list):
            return [self._wrap(each) for each in result]
        if not torch.is_tensor(result):
            return result
        if result.untyped_storage() is not self._view.untyped_storage():
            raise self._stack.unreached("copies the matrices that it multiplies by")
        return _StandIn(self._stack, result)

    def __getitem__(self, index: Any) -> Any:
        return self._wrap(self._view[int(index) if torch.is_tensor(index) and not index.dim() else index])

    def __len__(self) -> int:
        return len(self._view)

    def __getattr__(self, name: str) -> Any:
        if name in _CASTS:  # a projection computes in its weight's dtype
            return lambda *args, **kwargs: self
        found = self._stack.whole.device if name == "device" else getattr(self._view, name)
        if not callable(found):
            return self._wrap(found)
        return lambda *args, **kwargs: self._wrap(found(*args, **kwargs))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: list[Any] = [*args, *(kwargs or {}).values(), None, None]
        x, weight, bias = given[:3]
        if func.__name__ not in _MATMULS or not isinstance(weight, cls):
            own = next(each for each in tree_leaves(given) if isinstance(each, cls))
            raise own._stack.unreached(f"gives it to {func.__name__}")
        is_linear = func.__name__ == "linear"
        y = weight._stack.multiply(x, weight._view if is_linear else weight._view.mT)
        return y + bias if is_linear and bias is not None else y


def stacks_in(model: nn.Module) -> dict[str, list[Stack]]:
    """Return the stacks that recipes reach, by the path of the module that holds them.

    They are kept on that module, so they are still found once ZeRO 3 has flattened its parameters.
    """
    modules, routers = dict(model.named_modules()), routers_in(model)
    for path, module in modules.items():
        is_known = "stacks_for_recipes" in vars(module)
        if not is_known and (own := _new_stacks(modules, path, module in routers)):
            vars(module)["stacks_for_recipes"] = own
    return {path: own for path, each in modules.items() if (own := vars(each).get("stacks_for_recipes"))}


def _new_stacks(modules: dict[str, nn.Module], path: str, is_router: bool) -> list[Stack]:
    module = modules[path]
    is_theirs = any(each.__module__.startswith("transformers.") for each in type(module).__mro__)
    if not (is_theirs or hasattr(module, "is_transposed")):  # or a square matrix could lie either way
        return []
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if is_router and weight is not None and weight.dim() == 2:  # it multiplies by that itself
        layout = Matrices((1, len(weight), weight.shape[1]), (len(weight),))
        return [Stack(module, module, "weight", layout, is_router=True)]
    caller = modules[path.rpartition(".")[0]] if hasattr(module, "moe_num_experts") else module  # as in DBRX
    return [Stack(module, caller, name, matrices_of(modules, path, name)) for name in stacks_of(module)]


def projections_of(stacks: list[Stack]) -> list[Projection]:
    """Return the projections of one module's stacks, expert by expert."""
    return sorted((each for stack in stacks for each in stack.projections), key=lambda each: each.expert)


def route_through(changed: Projection) -> None:
    """Have the model call the projections of this one's module, while any has a recipe or is stored."""
    holder, caller = changed.stack.holder, changed.stack.caller
    others = (each for stack in holder.stacks_for_recipes for each in stack.projections)
    if changed.recipe or is_stored(changed.stack.whole) or any(each.recipe for each in others):
        vars(caller)["forward"] = functools.partial(_forward, caller, holder)  # survives deepcopy and pickle
    else:
        vars(caller).pop("forward", None)
    if learns_scales(changed):  # those are parameters, so it joins the model's modules
        *outer, last = changed.label.split(".")
        for name in outer:
            if not hasattr(holder, name):
                holder.add_module(name, nn.Module())
            holder = getattr(holder, name)
        holder.add_module(last, changed)


@contextlib.contextmanager
def calling(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Have the model call the projections among `layers` even without a recipe, so that hooks see them."""
    callers = {each.stack.caller: each.stack.holder for each in layers if isinstance(each, Projection)}
    with contextlib.ExitStack() as stack:
        for caller, holder in callers.items():
            stack.enter_context(patched(caller, "forward", functools.partial(_forward, caller, holder)))
        yield


def _forward(caller: nn.Module, holder: Any, *args: Any, **kwargs: Any) -> Any:
    return _with_stand_ins(caller, holder, args, kwargs)


@torch.compiler.disable  # each expert gets another number of tokens in every pass
def _with_stand_ins(caller: nn.Module, holder: Any, args: Any, kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for each in holder.stacks_for_recipes:
            stack.enter_context(each.standing_in())
        output = eager_forward(caller)(caller, *args, **kwargs)
    # ZeRO waits for the gradient of every parameter, and an expert may have had no token.
    gains = [each.log_gain[:1] for each in holder.modules() if learns_scales(each)]
    return output + (0 * torch.cat(gains).sum()).to(output.dtype) if gains else output
