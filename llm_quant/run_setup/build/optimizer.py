"""A run's optimizer, with its groups of parameters."""

from typing import Any

import torch
from torch import nn

from llm_quant.colossal.parallel.shards import whole_shards
from llm_quant.models import parameter_groups
from llm_quant.run_setup.check.run import Setup

Group = dict[str, Any]


def build_optimizer(setup: Setup, model: nn.Module, compiled: bool) -> torch.optim.Optimizer:
    chosen, names = setup.config.optimizer, {param: each.name for param, each in whole_shards(model).items()}
    groups = [{"params": list(model.parameters())}]
    if setup.spec.mup_base_width and (settings := chosen.sample.mup_settings):
        groups = parameter_groups(model, **settings)
    if not setup.config.decay_vectors:
        groups = _divided(
            groups, {param for param in names if param.dim() <= 1}, {"weight_decay": 0.0}, chosen.lr
        )
    for pattern, own in chosen.groups.items():
        meant = {param for param, name in names.items() if setup.groups.get(name) == pattern}
        groups = _divided(groups, meant, own, chosen.lr)
    if chosen.groups:  # the first group's rate is the one that is logged
        groups.sort(key=lambda group: group.get("lr", chosen.lr) != chosen.lr)
    return chosen.build(groups, names, setup.config.seed, compiled)


def _divided(groups: list[Group], meant: set[nn.Parameter], changes: Group, rate: float) -> list[Group]:
    """Split the `meant` parameters off each group, into one with `changes`. μP's factor on a rate stays."""
    parts = []
    for group in groups:
        changed = {**group, **changes, "params": [param for param in group["params"] if param in meant]}
        if "lr" in changes:
            changed["lr"] *= group.get("lr", rate) / rate
        parts += [{**group, "params": [param for param in group["params"] if param not in meant]}, changed]
    return [part for part in parts if part["params"]]
