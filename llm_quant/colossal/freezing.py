"""Parameters that are frozen after the model was distributed, by a config's function or by a hook.

DDP, ZeRO, FSDP and a pipeline each wait for every gradient that they were set up with. So the backward pass
still computes a frozen parameter's gradient, and it is dropped before the norm and the update.
"""

import contextlib
from collections.abc import Iterator

import torch

from llm_quant.colossal.parallel.shards import Shard
from llm_quant.colossal.world import gather, is_alone
from llm_quant.errors import InputError


class Freezing:
    """Tracks which parameters are frozen. One that is frozen when this is created never gets a gradient."""

    def __init__(self, shards: list[Shard]) -> None:
        self._reduced = [shard for shard in shards if shard.param.requires_grad]
        self._left_out = [shard for shard in shards if not shard.param.requires_grad]
        self._agreed = self._trains()
        self.lifted_now: set[torch.Tensor] = set()

    def _trains(self) -> dict[str, bool]:
        return {shard.name: shard.param.requires_grad for shard in self._reduced}

    @property
    def has_changed(self) -> bool:
        return self._trains() != self._agreed

    def share_changes(self) -> None:
        """Apply each rank's changes on all ranks, since a pipeline holds the tied weight on two stages."""
        own = {name: trains for name, trains in self._trains().items() if trains != self._agreed[name]}
        changes = {name: trains for each in gather(own) for name, trains in each.items()}
        for shard in self._reduced:
            if shard.name in changes:
                shard.param.requires_grad_(changes[shard.name])
        self._agreed = self._trains()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Unfreeze the frozen parameters for a step's forward and backward passes."""
        thawed = [shard.name for shard in self._left_out if shard.param.requires_grad]
        if thawed and not is_alone():
            raise InputError(
                f"{thawed[0]} was frozen when the model was boosted, so the ranks would not share its "
                "gradient. To unfreeze it during the run, freeze it after boosting."
            )
        self.lifted_now = {shard.param for shard in self._reduced if not shard.param.requires_grad}
        for param in self.lifted_now:
            param.requires_grad_(True)
        try:
            yield
        finally:
            while self.lifted_now:
                self.lifted_now.pop().requires_grad_(False)

    def drop_gradients(self) -> None:
        """Drop frozen parameters' gradients, so that the optimizer also skips their decay and momentum."""
        for shard in self._reduced:
            if not shard.param.requires_grad:
                shard.values.grad = None
