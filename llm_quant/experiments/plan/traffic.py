"""The bytes that a rank sends in one step, if its collectives run as rings."""

from llm_quant.experiments.plan.activations import MicroBatch
from llm_quant.experiments.plan.shape import Stage, bytes_of
from llm_quant.precision.optim.sums import FEW_RANKS, FEW_TENSOR_RANKS, sum_dtype


def stage_traffic(batch: MicroBatch, stage: Stage) -> dict[str, int]:
    """By kind of parallelism. The 2D, 2.5D and 3D layers' own traffic is not counted, so it is absent."""
    layout, parallel = batch.settings.layout, batch.settings.layout.parallel
    sent = {}
    if layout.data > 1:
        sent["data"] = _data(batch, stage)
    if parallel.mode == "1d":
        ends = (stage.index == 0) + stage.is_last  # the embedding and the head have one each
        all_reduces = stage.blocks * (6 if batch.settings.checkpoint else 4) + ends
        dtype = batch.setup.spec.decoder_dtype
        widening = sum_dtype(dtype, parallel.tensor, FEW_TENSOR_RANKS).itemsize // dtype.itemsize
        each = 2 * _gather(batch.hidden * widening, parallel.tensor)
        sent["tensor"] = batch.settings.passes * all_reduces * each
    if parallel.pipeline > 1:
        neighbours = (stage.index > 0) + (not stage.is_last)
        tied = batch.table if batch.shape.is_tied and neighbours == 1 else 0
        sent["pipeline"] = batch.settings.passes * neighbours * batch.hidden + tied
    return sent


def _data(batch: MicroBatch, stage: Stage) -> int:
    layout, parallel = batch.settings.layout, batch.settings.layout.parallel
    gather = _gather(bytes_of(stage.weights), layout.data)
    widening = 2 * stage.narrow_size if layout.data > FEW_RANKS else 0  # many ranks sum in fp32
    all_reduce = 2 * _gather(bytes_of(stage.weights) + widening, layout.data)
    # gloo has no reduce-scatter of its own.
    scatter = all_reduce if batch.device_type == "cpu" else all_reduce // 2
    if parallel.zero < 2:
        return all_reduce + gather * parallel.zero
    if parallel.zero == 2:
        return batch.settings.passes * scatter + gather
    again = _gather(bytes_of(batch.shape.blocks), layout.data)  # for the backward pass
    return batch.settings.passes * (gather + again + scatter)


def _gather(size: int, ranks: int) -> int:
    return size * (ranks - 1) // ranks
