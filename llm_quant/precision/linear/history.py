"""Delayed scaling: a layer's scales come from the amaxes of earlier steps.

The backward pass records all three roles, since it has them all. So validation, and a forward pass that is
run a second time to save memory, leave no trace.
"""

import math
from typing import Any

import torch

from llm_quant.precision.recipes.recipe import ROLES


class AmaxHistory:
    """A layer's amaxes of its last `length` steps, with a row for each of `ROLES`. A 0 stands for none."""

    def __init__(self, length: int, device: torch.device) -> None:
        self.length = length
        self.past = torch.zeros(len(ROLES), length, dtype=torch.float32, device=device)  # the newest first
        self.in_use = self.past.new_zeros(len(ROLES))
        self.seen = self.past.new_zeros(len(ROLES))  # in the step under way
        self.is_stepped = False  # whether an optimizer advances it. If not, each backward pass does
        # A compiled backward pass may not change what other passes have saved. It gives its amaxes as the
        # gradient of this tensor instead.
        self.amax_leaf = self.past.new_zeros(len(ROLES), requires_grad=True)
        self.amax_leaf.register_post_accumulate_grad_hook(self._record_leaf)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.amax_leaf.register_post_accumulate_grad_hook(self._record_leaf)  # a tensor's copy has no hooks

    def _record_leaf(self, leaf: Any) -> None:
        self.record(leaf.grad)
        leaf.grad = None

    def amax(self, role: str, device: torch.device) -> torch.Tensor:
        return self.in_use[ROLES.index(role)].to(device)

    def measure(self, *matrices: torch.Tensor) -> torch.Tensor:
        """Return the amaxes of `matrices`, which come in the order of `ROLES`."""
        return torch.stack([each.detach().abs().amax().float() for each in matrices]).to(self.seen.device)

    def record(self, *measured: torch.Tensor) -> None:
        """End a backward pass, with what `measure` gave for each of its chunks."""
        for amaxes in measured:
            # What a reduction over ranks makes of a NaN depends on their order.
            self.seen.copy_(torch.maximum(self.seen, amaxes.nan_to_num(math.inf, math.inf)))
        if not self.is_stepped:
            self.advance(self.seen.clone())

    def advance(self, seen: torch.Tensor) -> None:
        """End a step whose amaxes were `seen`. One that is zero or not finite leaves the scale as it is."""
        usable = seen.isfinite() & (seen > 0)
        past = torch.cat([torch.where(usable, seen, 0).unsqueeze(1), self.past[:, :-1]], 1)
        # New tensors, since a pass that is still to go backward may have saved the old ones.
        self.past, self.in_use = past, torch.where(usable, past.amax(1), self.in_use)
        self.seen.zero_()

    def rescale_gradients(self, factor: float) -> None:
        """Multiply the gradients' amaxes by `factor`, since they include a loss scale that has changed."""
        for amaxes in (self.past, self.in_use):
            amaxes[ROLES.index("gradients")] *= factor

    def to_json(self) -> dict[str, Any]:
        past = self.past.cpu()
        filled = max(past.any(0).nonzero().flatten().tolist(), default=-1) + 1
        return {"length": self.length, "in_use": self.in_use.tolist(), "past": past[:, :filled].tolist()}

    def load(self, saved: dict[str, Any]) -> None:
        self.in_use.copy_(torch.tensor(saved["in_use"]))
        self.past.zero_()[:, : len(saved["past"][0])] = torch.tensor(saved["past"])


def load_histories(histories: dict[str, AmaxHistory], saved: dict[str, Any]) -> None:
    """Load each layer's saved history, if the layer's recipe still has a history of that length."""
    for name, history in histories.items():
        if name in saved and saved[name]["length"] == history.length:
            history.load(saved[name])
