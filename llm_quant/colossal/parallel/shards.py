"""Which part of which parameter a rank updates. Norms and checkpoints need nothing else of a layout."""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import nn

from llm_quant.colossal.world import gather
from llm_quant.errors import InputError
from llm_quant.models.protocol import Model, WeightSource
from llm_quant.models.regions import Region
from llm_quant.precision.layers.apply import weighted_modules
from llm_quant.precision.layers.store import replace_contents
from llm_quant.precision.weights.tensor import StoredWeight, dense


@dataclass(eq=False)
class Shard:
    name: str  # the same in every layout
    component: str
    region: Region
    param: nn.Parameter
    values: torch.Tensor  # what the optimizer updates: `param`, or a flat view of part of it, or its rows
    owned: bool = True  # of the ranks that hold the same region, one counts and saves it

    def fill(self, source: WeightSource, device: torch.device) -> None:
        """Give the parameter memory and its value. It stays the same object, so ties and optimizers hold."""
        value = source(self.name, torch.Size(self.region.shape))
        if isinstance(self.param, StoredWeight):
            return self._fill_codes(self.param, value, device)
        value = self.region.take(dense(value))
        value = value.to(device, self.param.dtype, copy=True).view(self.region.box_shape)
        if self.param.is_meta:
            torch.utils.swap_tensors(self.param, nn.Parameter(value, self.param.requires_grad))
        else:
            self.param.data.copy_(value)

    def _fill_codes(self, weight: StoredWeight, value: torch.Tensor, device: torch.device) -> None:
        if not isinstance(value, StoredWeight) and (problem := weight.quantizer.why_clipped(value)):
            raise InputError(f"{self.name} cannot be stored in {weight.quantizer}: {problem}")
        if weight.is_meta:
            replace_contents(self.param, torch.empty_like(weight, device=device))
        self.param.data.copy_(value)

    def narrow(self, values: torch.Tensor, start: int) -> None:
        self.values, self.region = values, replace(self.region, flat=(start, start + len(values)))


def whole_shards(model: nn.Module) -> dict[nn.Parameter, Shard]:
    shards: dict[nn.Parameter, Shard] = {}
    # titans wraps each layer in a `.module`. Without those, its names are ours.
    wrappers = () if isinstance(model, Model) else ("module", "layer")
    for component, prefix, module in weighted_modules(model):
        path = [part for part in prefix.split(".") if part and part not in wrappers]
        for name, param in module.named_parameters(recurse=False):
            is_transposed = isinstance(param, StoredWeight) and param.is_transposed  # its state goes by rows
            region = replace(Region.whole(param.shape), transposed=is_transposed)
            shards.setdefault(param, Shard(".".join([*path, name]), component, region, param, param))
    return shards


def assign_owners(shards: list[Shard]) -> None:
    """Make the lowest rank that holds a region its owner. All ranks must call this."""
    held = gather({(shard.name, shard.region) for shard in shards})
    taken = set().union(*held[: dist.get_rank() if dist.is_initialized() else 0])
    for shard in shards:
        shard.owned = (shard.name, shard.region) not in taken
