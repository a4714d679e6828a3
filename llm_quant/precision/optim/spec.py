"""The optimizer that a config asks for, and how any optimizer comes to follow our protocol."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from llm_quant.precision.optim.adam import Adam
from llm_quant.precision.optim.master_weights import MasterWeights
from llm_quant.precision.optim.protocol import Optimizer

_SAMPLES = {
    "blocks.0.mlp.linear_1.weight": (256, 256),
    "embed.word_embeddings.weight": (256, 256),
    "norm.weight": (256,),
}


def adopt(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Return an equivalent optimizer that follows our protocol. The given one's scheduler still works."""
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
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)  # by pattern, the arguments that differ

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments and groups, for a run's metadata. The groups are pairs, since their order counts."""
        groups = [list(pair) for pair in self.groups.items()]
        return {**self.arguments, "groups": groups} if groups else self.arguments

    @property
    def takes_names(self) -> bool:
        """Whether the factory's first argument asks for pairs of a name and a parameter."""
        return next(iter(inspect.signature(self.factory).parameters), None) == "named_parameters"

    @property
    def lr(self) -> float:
        return self.arguments["lr"]

    @property
    def family(self) -> str:
        """The optimizer's name in a run's identity."""
        return getattr(self.factory, "__name__", self.name)

    @property
    def revision(self) -> int:
        """The version of the optimizer's arithmetic, which tells apart runs whose settings agree."""
        return self.sample.revision

    @functools.cached_property
    def sample(self) -> Optimizer:
        """An optimizer of this kind on a small matrix, which answers questions before the run's exists."""
        shapes = _SAMPLES if self.takes_names else dict([*_SAMPLES.items()][:1])
        names = {torch.ones(shape, requires_grad=True): name for name, shape in shapes.items()}
        return adopt(self._create([{"params": list(names)}], names))

    def _create(self, groups: list[dict[str, Any]], names: dict[Any, str]) -> torch.optim.Optimizer:
        given = groups if len(groups) > 1 or len(groups[0]) > 1 else groups[0]["params"]
        if self.takes_names:
            given = [(name, param) for param, name in names.items()]
        return self.factory(given, **self.arguments)

    def build(
        self, groups: list[dict[str, Any]], names: dict[Any, str], seed: int, compiled: bool
    ) -> torch.optim.Optimizer:
        optimizer = self._create(groups, names)
        if isinstance(optimizer, Optimizer):
            optimizer.seed, optimizer.compiled = self.arguments.get("seed", seed), compiled
        return optimizer
