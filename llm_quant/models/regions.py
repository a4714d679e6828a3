"""A part of a parameter, as any parallel layout cuts it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Region:
    """A range of values within a flattened box of a tensor. The box may be stored transposed."""

    shape: tuple[int, ...]
    box: tuple[tuple[int, int], ...]
    flat: tuple[int, int]
    transposed: bool = False

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Region":
        return cls(tuple(shape), tuple((0, size) for size in shape), (0, math.prod(shape)))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Region":
        box = tuple((start, stop) for start, stop in saved["box"])
        return cls(tuple(saved["shape"]), box, (saved["flat"][0], saved["flat"][1]), saved["transposed"])

    @property
    def box_shape(self) -> tuple[int, ...]:
        sizes = tuple(stop - start for start, stop in self.box)
        return (*sizes[:-2], *sizes[:-3:-1]) if self.transposed else sizes

    @property
    def size(self) -> int:
        return self.flat[1] - self.flat[0]

    def cut(self, dim: int, index: int, parts: int) -> "Region":
        """One of `parts` equal slices of the box."""
        start, stop = self.box[dim]
        length = (stop - start) // parts
        box = (*self.box[:dim], (start + index * length, start + (index + 1) * length), *self.box[dim + 1 :])
        return replace(self, box=box, flat=(0, self.size // parts))

    def _view(self, whole: torch.Tensor) -> torch.Tensor:
        view = whole[tuple(slice(*bounds) for bounds in self.box)]
        return view.mT if self.transposed else view

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """The region's values, flat."""
        return self._view(whole).reshape(-1)[slice(*self.flat)]

    def put(self, whole: torch.Tensor, values: torch.Tensor) -> None:
        view = self._view(whole)
        box = view.contiguous()  # the view itself, if it can be
        box.view(-1)[slice(*self.flat)] = values.reshape(-1)
        if box is not view:
            view.copy_(box)
