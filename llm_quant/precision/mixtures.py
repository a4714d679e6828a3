"""Find a model's mixtures of experts: their routers, their experts, and a token's share of those."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

_ROUTERS = ("router", "gate", "shared_expert_gate")  # beside the experts
# By class, since this package does not import transformers. Its experts interface says so itself.
_TRANSPOSED = ("Llama4TextExperts", "GptOssExperts", "AriaGroupedExpertsGemm")
_CHOSEN_IN_CONFIG = ("num_experts_per_tok", "moe_topk", "moe_top_k", "moe_k", "top_k_experts")


class Mixture(NamedTuple):
    block: nn.Module
    routers: list[nn.Module]
    experts: list[nn.Module]  # what holds the routed ones: a list of modules, or stacks


def stacks_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return those of a module's own parameters that hold a matrix for each expert."""
    if not any("Expert" in kind.__name__ for kind in type(module).__mro__):
        return {}
    dims = 2 if hasattr(module, "moe_num_experts") else 3  # DBRX's lie end to end
    own = module.named_parameters(recurse=False)
    return {name: param for name, param in own if param.dim() == dims and "bias" not in name}


def stack_shape(module: nn.Module, stack: torch.Tensor) -> tuple[int, int, int]:
    """Return a stack's shape with the experts as its first dimension."""
    count = len(stack) if stack.dim() == 3 else module.moe_num_experts
    return count, stack.numel() // count // stack.shape[-1], stack.shape[-1]


def is_transposed_stack(module: nn.Module, name: str) -> bool:
    """Whether a stack holds each matrix as (in, out)."""
    if hasattr(module, "moe_num_experts"):
        return name == "w2"
    return getattr(
        module, "is_transposed", any(each.__name__ in _TRANSPOSED for each in type(module).__mro__)
    )


def mixtures_in(model: nn.Module) -> Iterator[Mixture]:
    """Yield each module that routes tokens to experts."""
    inside: set[nn.Module] = set()
    for block in model.modules():
        children = {} if block in inside else dict(block.named_children())
        experts = [
            child
            for name, child in children.items()
            if name == "experts" or (stacks_of(child) and "shared" not in name)
        ]
        is_outer = any(
            hasattr(each, "router") for each in experts
        )  # JetMoE's attention holds a whole mixture
        if experts and not is_outer:
            inside.update(module for each in experts for module in each.modules())
            yield Mixture(block, [children[name] for name in _ROUTERS if name in children], experts)


def routers_in(model: nn.Module) -> set[nn.Module]:
    """Return the routers and their layers. A small error in those sends a token to another expert."""
    return {module for each in mixtures_in(model) for router in each.routers for module in router.modules()}


def token_shares(model: nn.Module) -> dict[nn.Module, float]:
    """Return, for every module, the share of its weights that a token meets: 1, except in routed experts."""
    shares = dict.fromkeys(model.modules(), 1.0)
    for mixture in mixtures_in(model):
        modules = [module for each in mixture.experts for module in each.modules()]
        counts = [stack_shape(each, stack)[0] for each in modules for stack in stacks_of(each).values()]
        count = max(counts, default=len(list(mixture.experts[0].children())))
        if count and (chosen := _experts_per_token(mixture, model)):
            shares.update(dict.fromkeys(modules, min(chosen / count, 1.0)))
    return shares


def _experts_per_token(mixture: Mixture, model: nn.Module) -> int | None:
    near = [mixture.block, *mixture.routers]
    configs = [getattr(each, "config", None) for each in (*near, *mixture.experts, model)]
    found = [getattr(each, name, None) for each in near for name in ("top_k", *_CHOSEN_IN_CONFIG)]
    # A config's own top_k is that of sampling.
    found += [getattr(each, name, None) for each in configs for name in _CHOSEN_IN_CONFIG]
    return next((each for each in found if isinstance(each, int)), None)
