"""What the estimates need to know of a model, read once from its skeleton on the meta device."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from llm_quant.precision.layers.apply import is_linear
from llm_quant.training.check.run import Setup

# Tensor parallelism cuts every matrix but the positions, and these biases.
_CUT_BIASES = ("query_key_value.bias", "linear_1.bias")


class Weight(NamedTuple):
    size: int
    dtype: torch.dtype
    is_cut: bool

    def part(self, tensor: int) -> int:
        return self.size // tensor if self.is_cut else self.size


@dataclass(frozen=True)
class Stage:
    """A run of consecutive blocks. Without a pipeline, the one stage is the whole model."""

    index: int
    blocks: int
    is_last: bool
    weights: Counter[Weight]  # one rank's parts of them

    @property
    def narrow_size(self) -> int:
        """The elements of its 16-bit weights."""
        return sum(count * each.size for each, count in self.weights.items() if each.dtype.itemsize < 4)


@dataclass(frozen=True)
class Shape:
    embedding: Counter[Weight]
    blocks: Counter[Weight]  # of all blocks together
    output: Counter[Weight]  # what follows the blocks, but for a tied head
    head: Weight
    is_tied: bool
    depth: int
    linear_widths: int  # inputs and outputs of a block's linear layers, summed
    widest: int
    recipes: frozenset[str]  # the components that have one

    @classmethod
    def of(cls, setup: Setup) -> "Shape":
        model, spec = setup.skeleton(), setup.spec
        blocks, head = list(model.blocks), model.head.weight
        in_blocks = {param for block in blocks for param in block.parameters()}
        in_embedding = set(model.embed.parameters())
        parts: dict[str, Counter[Weight]] = {"embedding": Counter(), "blocks": Counter(), "output": Counter()}
        for name, param in model.named_parameters():
            part = "blocks" if param in in_blocks else "embedding" if param in in_embedding else "output"
            is_cut = name.endswith(_CUT_BIASES) or (param.dim() > 1 and "position" not in name)
            parts[part][Weight(param.numel(), param.dtype, is_cut)] += 1
        linears = [each.weight.shape for block in blocks for each in block.modules() if is_linear(each)]
        # A mixture of experts sends a token through only some of them.
        multiplied = spec.flops_per_token(0) // 6 - head.numel()
        active = min(1.0, multiplied / sum(param.numel() for param in in_blocks))
        components = {"embed": [model.embed], "decoder": blocks, "head": [model.head]}
        return cls(
            **parts,
            head=Weight(head.numel(), head.dtype, True),
            is_tied=head in in_embedding,
            depth=spec.depth,
            linear_widths=round(active * sum(map(sum, linears)) / spec.depth),
            widest=max(map(max, linears), default=spec.hidden_size),
            recipes=frozenset(name for name, modules in components.items() if any(map(_has_recipe, modules))),
        )

    def stages(self, pipeline: int, tensor: int) -> list[Stage]:
        """Those that may be the fullest. ColossalAI gives left-over blocks to the middle ones."""
        each, left_over = divmod(self.depth, pipeline)
        first_longer = pipeline // 2 - left_over // 2
        stages = []
        for index in sorted({0, min(1, pipeline - 1), first_longer, pipeline - 1}):
            blocks = each + (first_longer <= index < first_longer + left_over)
            weights = Counter({weight: count * blocks // self.depth for weight, count in self.blocks.items()})
            if index == 0:
                weights += self.embedding
            if index == pipeline - 1:
                weights += self.output
                if self.is_tied and index > 0:
                    weights[self.head] += 1
            parts = Counter(each._replace(size=each.part(tensor)) for each in weights.elements())
            stages.append(Stage(index, blocks, index == pipeline - 1, parts))
        return stages


def bytes_of(weights: Counter[Weight]) -> int:
    return sum(count * weight.size * weight.dtype.itemsize for weight, count in weights.items())


def _has_recipe(module: nn.Module) -> bool:
    return any(getattr(each, "recipe", None) for each in module.modules())
