"""The layers of titans' GPT: their initial weights, how they are sharded, and their loss."""

import math
from dataclasses import replace
from typing import Any

import torch
from colossalai.legacy import nn as col_nn
from colossalai.legacy.context import ParallelMode
from colossalai.legacy.core import global_context as gpc
from colossalai.nn import init
from torch import nn

from llm_quant.colossal.parallel.shards import Shard
from llm_quant.models.head import Head
from llm_quant.models.regions import Region
from llm_quant.models.targets import next_labels

_1D = ParallelMode.PARALLEL_1D
_ROW, _COL = ParallelMode.PARALLEL_2D_ROW, ParallelMode.PARALLEL_2D_COL
_ROW5, _COL5 = ParallelMode.PARALLEL_2P5D_ROW, ParallelMode.PARALLEL_2P5D_COL
# 3D layers swap their groups from one to the next, and keep them in these attributes.
_IN, _OUT, _WEIGHT = "input_parallel_mode", "output_parallel_mode", "weight_parallel_mode"

# How each layer cuts its weight, taken as (out, in), and its bias: by which group, along which dimension.
# Their own state-dict code would say the same, but fails for 2.5D norms and for 3D.
_CUTS: dict[str, tuple[list[tuple[Any, int]], list[Any]]] = {
    "Linear1D_Col": ([(_1D, 0)], [_1D]),
    "Linear1D_Row": ([(_1D, 1)], []),
    "Embedding1D": ([(_1D, 1)], []),
    "VocabParallelEmbedding1D": ([(_1D, 0)], []),
    "Linear2D": ([(_ROW, 0), (_COL, 1)], [_ROW, _COL]),
    "LayerNorm2D": ([(_ROW, 0), (_COL, 0)], [_ROW, _COL]),
    "Embedding2D": ([(_ROW, 1), (_COL, 1)], []),
    "VocabParallelEmbedding2D": ([(_ROW, 1), (_COL, 0)], []),
    "Linear2p5D": ([(_ROW5, 0), (_COL5, 1)], [_ROW5]),
    "LayerNorm2p5D": ([(_ROW5, 0)], [_ROW5]),
    "Embedding2p5D": ([(_ROW5, 1), (_COL5, 1)], []),
    "VocabParallelEmbedding2p5D": ([(_ROW5, 1), (_COL5, 0)], []),
    "Linear3D": ([(_OUT, 1), (_IN, 0), (_WEIGHT, 1)], [_IN]),
    "LayerNorm3D": ([(_OUT, 0)], [_OUT]),
    "VocabParallelEmbedding3D": ([(_OUT, 1), (_IN, 0), (_WEIGHT, 0)], []),
}
_STORED_TRANSPOSED = ("Linear2D", "Linear2p5D", "Linear3D")


class TitansWeights:
    """The weights that titans' GPT draws in fp32 on one CPU, as a `WeightSource` for any dtype and layout.

    Its layers would draw in their own dtype, and each rank only its part, so every run would start elsewhere.
    `shapes` are those of the whole parameters, in the order that the model creates them.
    """

    def __init__(self, shapes: dict[str, torch.Size], seed: int) -> None:
        self._shapes = shapes
        self._names = list(shapes)
        # The generator's state before each parameter, as far as they have been drawn.
        self._states = [torch.Generator().manual_seed(seed).get_state()]

    def __call__(self, name: str, shape: torch.Size) -> torch.Tensor:
        index = self._names.index(name)
        for earlier in range(len(self._states) - 1, index):
            self._draw(earlier)
        return self._draw(index)

    def _draw(self, index: int) -> torch.Tensor:
        name = self._names[index]
        value = torch.empty(self._shapes[name], dtype=torch.float32, device="cpu")
        fan_in = self._shapes[f"{name.rpartition('.')[0]}.weight"][-1]
        with torch.random.fork_rng([]):
            torch.set_rng_state(self._states[index])
            if "norm" in name:
                value.fill_(name.endswith("weight"))
            elif name.startswith("embed."):
                value.normal_().normal_()  # by torch's layer, and again by ColossalAI's around it
            elif name.endswith("weight"):
                init.kaiming_uniform_(a=math.sqrt(5))(value, fan_in=fan_in)
            else:
                init.xavier_uniform_(a=1, scale=1)(value, fan_in=fan_in)
            if index + 1 == len(self._states):
                self._states.append(torch.get_rng_state())
        return value


def locate_titans_shards(model: nn.Module, shards: dict[nn.Parameter, Shard]) -> None:
    """Record where the parameters of ColossalAI's tensor-parallel layers lie in the whole model's."""
    for module in model.modules():
        kind = type(module).__name__
        if kind not in _CUTS:
            continue
        weight_cuts, bias_groups = _CUTS[kind]
        for name, param in module.named_parameters(recurse=False):
            named = weight_cuts if name == "weight" else [(group, 0) for group in bias_groups]
            cuts = [
                (getattr(module, group) if isinstance(group, str) else group, dim) for group, dim in named
            ]
            transposed = name == "weight" and kind in _STORED_TRANSPOSED
            shape = list(param.shape[::-1] if transposed else param.shape)
            for group, dim in cuts:
                shape[dim] *= gpc.get_world_size(group)
            region = replace(Region.whole(tuple(shape)), transposed=transposed)
            for group, dim in cuts:
                region = region.cut(dim, gpc.get_local_rank(group), gpc.get_world_size(group))
            shards[param].region = region


class TitansLoss(nn.Module):
    """`GPTLMLoss` that skips ignored labels. Create it after the model, which tells it how logits lie."""

    def __init__(self) -> None:
        super().__init__()
        self.per_token = col_nn.CrossEntropyLoss(reduction=False)

    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        targets = next_labels(labels).flatten()
        counted = targets != Head.IGNORE
        losses = self.per_token(logits.flatten(0, 1), targets)
        own = (losses * col_nn.partition_batch(counted)).sum() / counted.sum().clamp(min=1)
        # Beyond 1D a rank has only some of the sequences. Its gradient must be that of its own share,
        # and its value is scaled so that the mean over ranks is the loss.
        return own + own.detach() * (len(counted) / len(losses) - 1)
