"""Means of gradients over ranks. A ring adds one rank's at a time, so a 16-bit one drifts as ranks grow."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from llm_quant.precision.optim.sums import sum_dtype


def average(grad: torch.Tensor, group: dist.ProcessGroup) -> None:
    """In place."""
    share = _share(grad, group)
    dist.all_reduce(share, group=group)
    grad.copy_(share)


def average_in_fp32(ddp: DistributedDataParallel) -> None:
    ddp.register_comm_hook(ddp.process_group, _average_bucket)


def _average_bucket(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    grads = bucket.buffer()
    summed = dist.all_reduce(_share(grads, group), group=group, async_op=True).get_future()
    return summed.then(lambda done: grads.copy_(done.value()[0]))


def _share(grad: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Divided first, or an fp16 sum could overflow where the mean does not."""
    ranks = dist.get_world_size(group)
    return grad.to(sum_dtype(grad.dtype, ranks)).div_(ranks)
