"""The `parallel`, `zero`, `schedule` and `NUM_MICRO_BATCHES` settings, old forms included."""

import logging
from dataclasses import dataclass
from typing import Any

from llm_quant.config import values
from llm_quant.config.limits import MOST_RANKS, MOST_SEQUENCES
from llm_quant.errors import InputError

logger = logging.getLogger(__name__)

_OLD_ZERO = ("model_config", "optimizer_config")
# Hints on how tensors travel between stages. ColossalAI's current schedule works these out itself.
_SCHEDULE_HINTS = ("tensor_shape", "scatter_gather_tensors")
_ranks = values.at_most(MOST_RANKS, values.whole(1))


@dataclass(frozen=True)
class Parallel:
    """What the config asks for. The ranks that remain are data parallel."""

    tensor: int = 1
    mode: str | None = None
    depth: int = 1  # of 2.5D
    pipeline: int = 1
    micro_batches: int = 1
    zero: int = 0

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.pipeline


def read_parallel(given: dict[str, Any]) -> Parallel:
    parallel = values.options("parallel", given.get("parallel", {}), ("data", "pipeline", "tensor"))
    if "data" in parallel:
        logger.warning(
            "parallel.data is not used: as in ColossalAI, the ranks that remain are data parallel."
        )
    pipeline = _sized("parallel.pipeline", parallel.get("pipeline"), ())["size"]
    tensor = _sized("parallel.tensor", parallel.get("tensor"), ("mode", "depth"))
    mode = values.one_of("1d", "2d", "2.5d", "3d")("parallel.tensor.mode", tensor.get("mode") or "1d")
    depth = _ranks("parallel.tensor.depth", tensor.get("depth", 1))
    if depth > 1 and mode != "2.5d":
        raise InputError('parallel.tensor.depth is for mode "2.5d" only. Remove it.')
    if mode != "1d" and tensor["size"] == 1:
        logger.warning(f'parallel.tensor.mode = "{mode}" is not used: parallel.tensor.size is 1.')
    return Parallel(
        tensor=tensor["size"],
        mode=mode if tensor["size"] > 1 else None,
        depth=depth,
        pipeline=pipeline,
        micro_batches=_micro_batches(given, pipeline) or pipeline,
        zero=_zero_stage(given.get("zero", {}), tensor["size"] * pipeline > 1),
    )


def _sized(key: str, setting: Any, others: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(setting, dict):
        return {"size": _ranks(key, 1 if setting is None else setting)}
    given = values.options(key, setting, ("size", *others))
    return {**given, "size": _ranks(f"{key}.size", given.get("size", 1))}


def _micro_batches(given: dict[str, Any], stages: int) -> int | None:
    known = ("type", "num_microbatches", "num_model_chunks", *_SCHEDULE_HINTS)
    schedule = values.options("schedule", given.get("schedule", {}), known)
    kind = getattr(schedule.get("type"), "__name__", schedule.get("type"))
    if kind not in (None, "NonPipelineSchedule", "PipelineSchedule", "InterleavedPipelineSchedule"):
        raise values.refuse("schedule.type", kind, "PipelineSchedule")
    if kind == "InterleavedPipelineSchedule" or schedule.get("num_model_chunks", 1) != 1:
        logger.warning("The interleaved schedule runs as 1F1B, which gives the same losses.")
    if kind == "NonPipelineSchedule" and stages > 1:
        logger.warning("schedule.type is not used: parallel.pipeline needs the 1F1B schedule.")
    if hints := [key for key in _SCHEDULE_HINTS if key in schedule]:
        logger.warning(f"Not used, of schedule: {', '.join(hints)}. The stages work out what they send.")
    counts = {
        values.at_most(MOST_SEQUENCES, values.whole(1))(key, count)
        for key, count in (
            ("NUM_MICRO_BATCHES", given.get("NUM_MICRO_BATCHES")),
            ("schedule.num_microbatches", schedule.get("num_microbatches")),
        )
        if count is not None
    }
    if len(counts) > 1:
        raise InputError("NUM_MICRO_BATCHES and schedule.num_microbatches differ. Keep one.")
    return counts.pop() if counts else None


def _zero_stage(setting: Any, model_parallel: bool) -> int:
    zero = values.options("zero", setting, ("stage", *_OLD_ZERO))
    old = [
        f"{part}.{key}" for part in _OLD_ZERO for key in values.options(f"zero.{part}", zero.get(part) or {})
    ]
    if "stage" in zero or not zero:
        stage = zero.get("stage", 0)
        if stage not in (0, 1, 2, 3):
            raise values.refuse("zero.stage", stage, "0, 1, 2 or 3")
    else:
        stage = 1 if model_parallel else 3
        on_titans = ", or as stage 2 on titans' own models" * (stage == 3)
        logger.warning(f"zero has ColossalAI 0.1's form, and runs as dict(stage={stage}){on_titans}.")
    if old:
        logger.warning(f"Not used, of zero: {', '.join(old)}. Nothing is offloaded, and no dtype is changed.")
    return int(stage)
