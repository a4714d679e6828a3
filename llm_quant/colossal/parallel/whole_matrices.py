"""Whole matrices for an optimizer that needs them, where ZeRO gives each rank a flat shard of each.

The ranks share the matrices out. Each collects the parts of its own, works on them, and sends the parts back.
"""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist

from llm_quant.colossal.parallel.shards import Shard
from logging_hooks.timeline import WAITING, phase

_Parts = dict[torch.Tensor, torch.Tensor]  # flat and in bf16, by the shard's values


class WholeMatrices:
    """Runs a function on whole matrices. Every rank of `group` takes part, even with empty shards."""

    def __init__(self, shards: list[Shard], group: dist.ProcessGroup | None) -> None:
        self._group, self._rank, ranks = group, dist.get_rank(group), dist.get_world_size(group)
        sizes: list = [None] * ranks
        dist.all_gather_object(sizes, {shard.name: shard.region.size for shard in shards}, group=group)
        self._by_rank: list[list[Shard]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for shard in sorted(shards, key=lambda each: -math.prod(each.region.shape)):
            idlest = loads.index(min(loads))
            self._by_rank[idlest].append(shard)
            loads[idlest] += math.prod(shard.region.shape)
        self._sizes = [[held[shard.name] for shard in self._by_rank[self._rank]] for held in sizes]
        self._device = shards[0].values.device

    def __call__(self, function: Callable[[_Parts], None], parts: _Parts) -> _Parts:
        """This rank's shards after `function` has changed the matrices in place. A missing one is zeros."""
        shards = [shard for own in self._by_rank for shard in own]
        held = [sum(shard.region.size for shard in own) for own in self._by_rank]
        collected = [sum(sizes) for sizes in self._sizes]
        sent = [
            parts[each.values] if each.values in parts else self._zeros(each.region.size) for each in shards
        ]
        received = self._swap(sent, held, collected).split(collected)

        by_matrix = zip(
            *(each.split(sizes) for each, sizes in zip(received, self._sizes, strict=True)), strict=True
        )
        own = zip(by_matrix, self._by_rank[self._rank], strict=True)
        wholes = {shard.values: torch.cat(pieces) for pieces, shard in own}
        function(wholes)
        cut = [
            each.split(sizes)
            for each, sizes in zip(wholes.values(), zip(*self._sizes, strict=True), strict=True)
        ]

        back = self._swap([piece for pieces in zip(*cut, strict=True) for piece in pieces], collected, held)
        pieces = back.split([shard.region.size for shard in shards])
        return {shard.values: piece for shard, piece in zip(shards, pieces, strict=True)}

    def _zeros(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.bfloat16, device=self._device)

    @phase(WAITING)
    def _swap(self, pieces: list[torch.Tensor], sending: list[int], receiving: list[int]) -> torch.Tensor:
        received = self._zeros(sum(receiving))
        dist.all_to_all_single(
            received, torch.cat([self._zeros(0), *pieces]), receiving, sending, self._group
        )
        return received
