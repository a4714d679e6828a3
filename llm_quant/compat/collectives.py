"""An all-to-all and an all-gather that use a link in both directions at once.

gloo sends a message only once the receiver has said that it is ready, and its own two say so after they have
begun to send. One rank's word then waits behind its own data, and the two take turns on the link.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

Group = dist.ProcessGroup | None


def start_all_to_all(received: torch.Tensor, sent: torch.Tensor, group: Group) -> list[Any]:
    """Start an all-to-all of equal parts, and return the handles to wait for."""
    if sent.is_cpu:
        return _start_in_pairs(received, sent.chunk(dist.get_world_size(group)), group)
    return [dist.all_to_all_single(received, sent, group=group, async_op=True)]


def start_all_gather(received: torch.Tensor, own: torch.Tensor, group: Group) -> list[Any]:
    if own.is_cpu:
        return _start_in_pairs(received, [own] * dist.get_world_size(group), group)
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return [gather(received.view(-1), own.view(-1), group=group, async_op=True)]


def _start_in_pairs(received: torch.Tensor, sent: Sequence[torch.Tensor], group: Group) -> list[Any]:
    chosen: Any = group or dist.group.WORLD
    rank, parts = chosen.rank(), received.chunk(len(sent))
    others = [(rank + step) % len(sent) for step in range(1, len(sent))]
    works = [chosen.recv([parts[other]], other, 0) for other in others]
    works += [chosen.send([sent[other]], other, 0) for other in others]
    parts[rank].copy_(sent[rank])
    return works
