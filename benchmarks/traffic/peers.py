"""Other ways to send DDP's gradients, as hooks of a run that has no `communication`."""

from typing import Any

import torch
import torch.distributed as dist
from colossalai.legacy.trainer.hooks import BaseHook
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from llm_quant.precision import Quantizer
from llm_quant.precision.formats.codec import Codec
from llm_quant.precision.formats.format import FORMATS

POWER_RANK = 4


class PeerHook(BaseHook):
    def __init__(self, name: str) -> None:
        super().__init__(priority=0)
        self._name = name

    def before_train(self, trainer: Any) -> None:
        hooks: dict[str, Any] = {
            "bf16": (None, default_hooks.bf16_compress_hook),
            "powersgd": (
                powerSGD_hook.PowerSGDState(None, POWER_RANK, start_powerSGD_iter=2),
                powerSGD_hook.powerSGD_hook,
            ),
            "feedback": ({}, _with_error_feedback),
        }
        state, hook = hooks[self._name]
        # Not the hook itself: DDP would refuse it by its name on any backend but NCCL.
        trainer.engine.model.module.register_comm_hook(state, lambda state, bucket: hook(state, bucket))


def _with_error_feedback(residuals: dict, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Simulate our int4 exchange with round-to-nearest, carrying both roundings' errors to the next step.

    It sends fp32, so only its loss means anything.
    """
    codec = Codec(Quantizer(FORMATS["int4"], 32))
    params, grads = bucket.parameters(), bucket.gradients()
    sizes = [grad.numel() for grad in grads]

    def rounded(which: str, rows: torch.Tensor) -> torch.Tensor:
        rows += codec.to_rows(residuals.get((which, param), torch.zeros_like(param)) for param in params)
        sent = codec.decode(codec.encode(rows), torch.float32)
        errors = codec.from_rows(rows - sent, sizes)
        residuals.update({(which, param): error for param, error in zip(params, errors, strict=True)})
        return sent

    dist.all_reduce(total := rounded("own", codec.to_rows(grads)))
    for grad, mean in zip(
        grads, codec.from_rows(rounded("mean", total / dist.get_world_size()), sizes), strict=True
    ):
        grad.copy_(mean.view_as(grad))
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done
