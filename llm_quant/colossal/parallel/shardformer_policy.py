"""The Shardformer policy for `QuantGPT`: Megatron's 1D tensor parallelism, and stages for a pipeline."""

from typing import Any

import torch
import torch.distributed as dist
from colossalai.accelerator import get_accelerator
from colossalai.shardformer.policies.base_policy import ModulePolicyDescription, Policy
from torch import nn

from llm_quant.colossal.parallel.shards import Shard
from llm_quant.compat.sharding import gather_forward_split_backward, reduce_backward, reduce_forward
from llm_quant.models.gpt.model import Attention, QuantGPT
from llm_quant.models.head import Head
from llm_quant.models.protocol import WeightSource
from llm_quant.models.targets import Targets
from llm_quant.precision.layers.attention import causal_attention
from llm_quant.precision.layers.modules import Embedding, Linear, RMSNorm, embedding, rms_norm
from llm_quant.precision.linear.function import linear
from llm_quant.precision.optim.sums import FEW_TENSOR_RANKS, sum_dtype


def _summed(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return reduce_forward(x.to(sum_dtype(x.dtype, group.size(), FEW_TENSOR_RANKS)), group).to(x.dtype)


def _with_summed_gradient(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return reduce_backward(x.to(sum_dtype(x.dtype, group.size(), FEW_TENSOR_RANKS)), group).to(x.dtype)


# Shardformer's own layers would multiply with F.linear, and so drop recipes and emulation.
class ColumnLinear(Linear):
    group: dist.ProcessGroup

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(_with_summed_gradient(x, self.group))


class RowLinear(Linear):
    group: dist.ProcessGroup

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = _summed(linear(x, self.weight, None, self.recipe, self.quant_state), self.group)
        return y if self.bias is None else y + self.bias


class VocabEmbedding(Embedding):
    group: dist.ProcessGroup

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = len(self.weight)
        first = dist.get_rank(self.group) * rows
        held = (ids >= first) & (ids < first + rows)
        padding = self.padding_idx
        padding = padding - first if padding is not None and 0 <= padding - first < rows else None
        found = embedding((ids - first) * held, self.weight, padding, self.recipe, self.quant_state)
        return _summed(found * held.unsqueeze(-1), self.group)


class VocabHead(Head):
    group: dist.ProcessGroup

    def forward(
        self, x: torch.Tensor, targets: torch.Tensor | Targets | None = None, loss_scale: float | None = None
    ) -> torch.Tensor:
        y = super().forward(_with_summed_gradient(x, self.group), targets, loss_scale)
        return gather_forward_split_backward(y, -1, self.group) if targets is None else y


class HeadNorm(RMSNorm):
    """The norm of queries or keys. All heads share its gain, so its gradient is summed over the ranks."""

    group: dist.ProcessGroup

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, _with_summed_gradient(self.weight, self.group), self.eps)


class SplitAttention(Attention):
    group: dist.ProcessGroup

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, mask: Any
    ) -> torch.Tensor:
        return (self._attend_apart if dropout else causal_attention)(q, k, v, dropout, mask)

    @torch.compiler.disable  # or each new seed would compile it again
    def _attend_apart(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, dropout: float, mask: Any
    ) -> torch.Tensor:
        # The ranks share one random stream, for the activations they all hold. Their heads differ.
        seed = int(torch.randint(2**62, (), device="cpu")) + dist.get_rank(self.group)
        with torch.random.fork_rng([q.device] if q.is_cuda else []):
            torch.manual_seed(seed)
            return causal_attention(q, k, v, dropout, mask)


# By the end of a module's name: its parallel class, and the dimension each parameter is cut along.
_SPLITS: dict[str, tuple[type[nn.Module], dict[str, int]]] = {
    "word_embeddings": (VocabEmbedding, {"weight": 0}),
    "attn": (SplitAttention, {}),
    "query_key_value": (ColumnLinear, {"weight": 0, "bias": 0}),
    "dense": (RowLinear, {"weight": 1}),
    "linear_1": (ColumnLinear, {"weight": 0, "bias": 0}),
    "gate": (ColumnLinear, {"weight": 0, "bias": 0}),
    "q_norm": (HeadNorm, {}),
    "k_norm": (HeadNorm, {}),
    "linear_2": (RowLinear, {"weight": 1}),
    "head": (VocabHead, {"weight": 0}),
}


def _stage_forward(
    self: QuantGPT,
    input_ids: torch.Tensor,
    labels: torch.Tensor | None = None,
    loss_scale: float | None = None,
    position_ids: torch.Tensor | None = None,
    hidden: torch.Tensor | None = None,
) -> torch.Tensor | dict[str, torch.Tensor]:
    x = self.embed(input_ids, position_ids) if hidden is None else hidden
    x = self.run_blocks(x, [block for block in self.blocks if block.norm1.weight is not None], position_ids)
    if self.head.weight is None:
        # The next stage sends a gradient back, even if this one is frozen.
        return {"hidden": x if x.requires_grad or not torch.is_grad_enabled() else x.requires_grad_()}
    return self.head.predict(self.head_input(x), labels, loss_scale)


class QuantGPTPolicy(Policy):
    """Shards the parameters in place, and fills only what this rank keeps."""

    def __init__(self, shards: dict[nn.Parameter, Shard], source: WeightSource | None) -> None:
        super().__init__()
        self.shards, self.source = shards, source

    def config_sanity_check(self) -> None:
        pass

    def preprocess(self) -> nn.Module:
        return self.model

    def module_policy(self) -> dict[Any, ModulePolicyDescription]:
        if self.pipeline_stage_manager is None:
            return {}
        return {type(self.model): ModulePolicyDescription(method_replacement={"forward": _stage_forward})}

    def get_held_layers(self) -> list[nn.Module]:
        stages, model = self.pipeline_stage_manager, self.model
        held = list(model.blocks[slice(*stages.get_stage_index(stages.distribute_layers(len(model.blocks))))])
        if stages.is_first_stage():
            held.append(model.embed)
        return [*held, model.norm, model.head] if stages.is_last_stage() else held

    def get_shared_params(self) -> list[dict[int, torch.Tensor]]:
        stages = self.pipeline_stage_manager
        if stages is None or not self.model.spec.tie_embeddings:
            return []
        if not self.model.head.weight.requires_grad:
            return []
        return [dict.fromkeys((0, stages.num_stages - 1), self.model.head.weight)]

    def postprocess(self) -> nn.Module:
        group = self.shard_config.tensor_parallel_process_group
        cuts: dict[nn.Parameter, int] = {}
        for name, module in self.model.named_modules() if dist.get_world_size(group) > 1 else ():
            if split := _SPLITS.get(name.rpartition(".")[2]):
                module.__class__ = split[0]  # in place, to keep its hooks and the references to it
                module.group = group
                own = module.named_parameters(recurse=False)
                cuts.update({param: split[1][key] for key, param in own if key in split[1]})
        for param in self.model.parameters():
            shard, whole = self.shards[param], param.detach()
            if param in cuts:
                shard.region = shard.region.cut(cuts[param], dist.get_rank(group), dist.get_world_size(group))
            if not param.is_meta:
                param.data = shard.region.take(whole).clone().view(shard.region.box_shape)
            elif self.source is not None:
                del whole
                shard.fill(self.source, get_accelerator().get_current_device())
        return self.model
