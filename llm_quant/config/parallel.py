"""The `parallel`, `zero` and `NUM_MICRO_BATCHES` settings."""

import logging
from dataclasses import dataclass
from typing import Any

from llm_quant import values
from llm_quant.config.limits import MOST_RANKS, MOST_SEQUENCES
from llm_quant.errors import InputError

logger = logging.getLogger(__name__)

_ranks = values.whole(1, MOST_RANKS)


@dataclass(frozen=True)
class Parallel:
    """The parallelism that a config asks for. The ranks that remain are data parallel."""

    tensor: int = 1
    mode: str | None = None
    depth: int = 1  # of 2.5D
    pipeline: int = 1
    micro_batches: int = 1
    zero: int = 0

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.pipeline

    @property
    def grid_dimensions(self) -> int:
        return {"2d": 2, "2.5d": 2, "3d": 3}.get(self.mode or "1d", 1)

    @property
    def grid_side(self) -> int:
        """The number of tensor-parallel ranks along each dimension, if they fill a grid."""
        return round((self.tensor / self.depth) ** (1 / self.grid_dimensions))


def read_parallel(given: dict[str, Any]) -> Parallel:
    parallel = values.options("parallel", given["parallel"], ("pipeline", "tensor"))
    pipeline = _sized("parallel.pipeline", parallel.get("pipeline"), ())["size"]
    tensor = _sized("parallel.tensor", parallel.get("tensor"), ("mode", "depth"))
    mode = values.one_of("1d", "2d", "2.5d", "3d")("parallel.tensor.mode", tensor.get("mode") or "1d")
    depth = _ranks("parallel.tensor.depth", tensor.get("depth", 1))
    if depth > 1 and mode != "2.5d":
        raise InputError('parallel.tensor.depth is for mode "2.5d" only. Remove it.')
    if mode != "1d" and tensor["size"] == 1:
        logger.warning(f'parallel.tensor.mode = "{mode}" is not used: parallel.tensor.size is 1.')
    micro_batches = given.get("NUM_MICRO_BATCHES", pipeline)
    return Parallel(
        tensor=tensor["size"],
        mode=mode if tensor["size"] > 1 else None,
        depth=depth,
        pipeline=pipeline,
        micro_batches=values.whole(1, MOST_SEQUENCES)("NUM_MICRO_BATCHES", micro_batches),
        zero=values.whole(0, 3)("zero.stage", given["zero"]["stage"]),
    )


def _sized(key: str, setting: Any, others: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(setting, dict):
        return {"size": _ranks(key, 1 if setting is None else setting)}
    given = values.options(key, setting, ("size", *others))
    return {**given, "size": _ranks(f"{key}.size", given.get("size", 1))}
