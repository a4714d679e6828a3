"""The weights of experts that share a tensor, by the names that they would have as separate layers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from llm_quant.precision.layers.experts import Projection, Stack, stacks_in

Change = Callable[[str, torch.Tensor], torch.Tensor]  # of a weight, given its name and value


class ExpertWeights:
    """Translates between stacks, such as `experts.gate_up_proj`, and matrices: `experts.3.up_proj.weight`."""

    def __init__(self, model: nn.Module) -> None:
        self.stacks: dict[str, Stack] = {}
        self.projections: dict[str, Projection] = {}
        for path, stacks in stacks_in(model).items():
            for stack in (each for each in stacks if not each.is_router):  # whose matrix is its parameter
                self.stacks[f"{path}.{stack.name}"] = stack
                self.projections.update({f"{path}.{each.label}.weight": each for each in stack.projections})
        self._names = {each: name for name, each in (*self.stacks.items(), *self.projections.items())}

    def parameter_of(self, name: str) -> str:
        """Return the name of the parameter that holds a matrix. Any other name stands for itself."""
        return self._names[self.projections[name].stack] if name in self.projections else name

    def matrices_of(self, name: str) -> list[str]:
        """Return the names of a stack's matrices; none for any other parameter."""
        return [self._names[each] for each in self.stacks[name].projections] if name in self.stacks else []

    def reader(self, read: Callable[[str], Any]) -> Callable[[str], Any]:
        """Extend a reader of parameters to the matrices. It keeps the stacks that it last read."""
        read_stack = functools.lru_cache(3)(read)

        def read_any(name: str) -> Any:
            if (each := self.projections.get(name)) is None:
                return read(name)
            if (whole := read_stack(self.parameter_of(name))) is None:
                return None
            return each.stack.matrices(each.expert, whole)[each.part].contiguous()

        return read_any

    def joined(self, name: str, read_matrix: Callable[[str], torch.Tensor]) -> torch.Tensor:
        return self.stacks[name].joined(lambda each: read_matrix(self._names[each]))

    def stacks_with(self, names: Iterable[str]) -> set[str]:
        """Return the names of the stacks that hold any of these matrices."""
        return {self.parameter_of(name) for name in names if name in self.projections}

    def by_matrix(self, change: Change, names: Iterable[str]) -> Change:
        """Extend a change of the weights that have these `names` to the stacks that hold them."""
        stacks = self.stacks_with(names)

        def change_any(name: str, value: torch.Tensor) -> torch.Tensor:
            if name not in stacks:
                return change(name, value)
            read = self.reader(lambda _: value)
            return self.joined(name, lambda each: change(each, read(each)))

        return change_any
