"""Delayed scaling: a layer's scales come from the amaxes of earlier steps.

The backward pass records all three roles, since it has them all. So validation, and a forward pass that is
run a second time to save memory, leave no trace.
"""

import math
from typing import Any

import torch

from llm_quant.precision.recipes.recipe import ROLES


class AmaxHistory:
    """Each tensor has a row for each of `ROLES`. A 0 stands for no amax."""

    def __init__(self, length: int, device: torch.device) -> None:
        self.length = length
        self.past = torch.zeros(len(ROLES), length, dtype=torch.float32, device=device)  # the newest first
        self.in_use = self.past.new_zeros(len(ROLES))
        self.seen = self.past.new_zeros(len(ROLES))  # in the step under way
        self.is_stepped = False  # whether an optimizer advances it. If not, each backward pass does
        # A compiled backward pass may not change what other passes have saved. It gives its amaxes as the
        # gradient of this tensor instead.
        self.inlet = self.past.new_zeros(len(ROLES), requires_grad=True)
        self.inlet.register_post_accumulate_grad_hook(self._empty_inlet)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.inlet.register_post_accumulate_grad_hook(self._empty_inlet)  # a copy of a tensor has no hooks

    def _empty_inlet(self, inlet: Any) -> None:
        self.record(inlet.grad)
        self.end_backward()
        inlet.grad = None

    def amax(self, role: str, device: torch.device) -> torch.Tensor:
        return self.in_use[ROLES.index(role)].to(device)

    def measure(self, *matrices: torch.Tensor) -> torch.Tensor:
        """In the order of `ROLES`."""
        return torch.stack([each.detach().abs().amax().float() for each in matrices]).to(self.inlet.device)

    def record(self, amaxes: torch.Tensor) -> None:
        # What a reduction over ranks makes of a NaN depends on their order.
        self.seen.copy_(torch.maximum(self.seen, amaxes.nan_to_num(math.inf, math.inf)))

    def end_backward(self) -> None:
        if not self.is_stepped:
            self.advance(self.seen.clone())

    def advance(self, seen: torch.Tensor) -> None:
        """Ends a step whose amaxes were `seen`. One that is zero or not finite leaves the scale as it is."""
        usable = seen.isfinite() & (seen > 0)
        past = torch.cat([torch.where(usable, seen, 0).unsqueeze(1), self.past[:, :-1]], 1)
        # New tensors, since a pass that is still to go backward may have saved the old ones.
        self.past, self.in_use = past, torch.where(usable, past.amax(1), self.in_use)
        self.seen.zero_()

    def rescale_gradients(self, factor: float) -> None:
        """Their amaxes include the loss scale, and so follow it when it changes."""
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
    """By layer. As in a switch of recipes, one goes on where the layer still has one of that length."""
    for name, history in histories.items():
        if name in saved and saved[name]["length"] == history.length:
            history.load(saved[name])
