"""The optimizer that a config asks for, and how any optimizer comes to follow our protocol."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from llm_quant.precision.optim.adam import Adam
from llm_quant.precision.optim.master_weights import MasterWeights
from llm_quant.precision.optim.protocol import Optimizer


def adopt(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Ours in place of the given one. A scheduler that holds the given one still works."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    kind, groups = type(optimizer), optimizer.param_groups
    is_plain = not optimizer.state and not any(each.get("amsgrad") or each.get("maximize") for each in groups)
    if kind in (torch.optim.Adam, torch.optim.AdamW) and is_plain:
        return Adam(
            groups, decoupled=kind is torch.optim.AdamW or bool(groups[0].get("decoupled_weight_decay"))
        )
    return MasterWeights(optimizer)


@dataclass(frozen=True)
class OptimizerSpec:
    name: str  # as the config has it
    arguments: dict[str, Any]
    factory: Callable[..., torch.optim.Optimizer]

    @property
    def lr(self) -> float:
        return self.arguments["lr"]

    @property
    def family(self) -> str:
        """Its name in a run's identity."""
        return getattr(self.factory, "__name__", self.name)

    @functools.cached_property
    def sample(self) -> Optimizer:
        """One on a small matrix, to ask what the run's will do."""
        return adopt(self.factory([torch.ones(256, 256, requires_grad=True)], **self.arguments))

    def update_rule(self, dtype: torch.dtype, chosen: str | None) -> str | None:
        return self.sample.update_rule(dtype, chosen)

    def build(self, groups: list[dict[str, Any]], seed: int, compiled: bool) -> torch.optim.Optimizer:
        optimizer = self.factory(groups if len(groups) > 1 else groups[0]["params"], **self.arguments)
        if isinstance(optimizer, Optimizer):
            optimizer.seed, optimizer.compiled = self.arguments.get("seed", seed), compiled
        return optimizer
