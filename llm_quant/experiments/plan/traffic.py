"""The bytes that a rank sends in one step, counted as `SentBytesHook` counts a run's."""

import functools
from collections import Counter

from llm_quant.experiments.plan.activations import FP32, MicroBatch
from llm_quant.experiments.plan.shape import Stage, Weight, bytes_of, held_by, matrices_among, stored_among
from llm_quant.precision.formats.codec import Codec
from llm_quant.precision.optim.sums import FEW_RANKS, FEW_TENSOR_RANKS, sum_dtype
from logging_hooks.measure.traffic import sent_by


def stage_traffic(batch: MicroBatch, stage: Stage) -> dict[str, int]:
    """Return the bytes that a rank of this pipeline stage sends in a step, by kind of parallelism."""
    layout, parallel = batch.layout, batch.parallel
    sent: dict[str, float] = {}
    if layout.data > 1:
        reductions = batch.settings.passes if parallel.zero > 1 else 1
        if parallel.zero and batch.config.stored_weights:
            sent["data"] = _by_rows(batch, stage, reductions)
        else:
            sent["data"] = reductions * _gradients(batch, stage) + _weights(batch, stage)
        if parallel.zero and batch.config.optimizer.sample.takes_matrices:  # Muon: in bf16, both ways
            own = 2 * stage.block_matrices_size / layout.data
            sent["data"] += 2 * _sent(batch, layout.data, "all_to_all", own)
    if parallel.tensor > 1:
        in_one_pass = _tensor_1d if parallel.mode == "1d" else _tensor_grid
        sent["tensor"] = batch.settings.passes * in_one_pass(batch, stage)
    if parallel.pipeline > 1:
        neighbours = (stage.index > 0) + (not stage.is_last)
        tied = batch.table if batch.shape.is_tied and batch.shape.head.trains and neighbours == 1 else 0
        hidden = batch.hidden
        if codec := layout.communication.activations:
            hidden = codec.rows_in(batch.tokens * batch.spec.hidden_size) * codec.row_bytes
        sent["pipeline"] = batch.settings.passes * neighbours * hidden + tied
    return {kind: round(count) for kind, count in sent.items()}


def _sent(batch: MicroBatch, ranks: int, collective: str, size: float) -> float:
    return sent_by(collective, size, ranks, "gloo" if batch.device_type == "cpu" else "nccl")


def _gradients(batch: MicroBatch, stage: Stage) -> float:
    layout, zero = batch.layout, batch.parallel.zero
    send = functools.partial(_sent, batch, layout.data)
    weights = stage.weights if zero == 3 else stage.trained  # ZeRO 3 takes a block as one tensor
    if (codec := layout.communication.gradients) is None:
        widening = 2 * stage.size_in_16_bits if layout.data > FEW_RANKS else 0  # many ranks sum in fp32
        return send("all_reduce" if zero < 2 else "reduce_scatter", bytes_of(weights) + widening)
    if zero:
        return send("all_to_all", layout.data * _own_message(codec, weights, batch))
    rows = sum(count * codec.rows_in(weight.size) for weight, count in weights.items())
    own = -(-rows // layout.data) * codec.row_bytes
    return send("all_to_all", layout.data * own) + send("all_gather", own)


def _weights(batch: MicroBatch, stage: Stage) -> float:
    layout, zero = batch.layout, batch.parallel.zero
    send, codec = functools.partial(_sent, batch, layout.data), layout.communication.weights

    def gather(weights: Counter[Weight]) -> float:
        if codec is None:
            return send("all_gather", bytes_of(weights) / layout.data)
        vectors = weights - matrices_among(weights)
        if zero == 3:
            exact, rounded = send("all_reduce", bytes_of(vectors)), weights
        else:
            exact, rounded = send("all_gather", bytes_of(vectors) / layout.data), weights - vectors
        return exact + send("all_gather", _own_message(codec, rounded, batch))

    if zero == 3:  # the blocks again, for the backward pass
        return batch.settings.passes * (gather(stage.weights) + gather(batch.shape.blocks))
    return gather(stage.trained) if zero else 0


def _by_rows(batch: MicroBatch, stage: Stage, reductions: int) -> float:
    """Bytes that ZeRO sends with stored weights, whose codes it gathers."""
    ranks, codec = batch.layout.data, batch.layout.communication.gradients
    gradients, gathered = bytes_of(stage.trained), held_by(stage.trained)
    if codec is not None:
        rows = sum(count * codec.rows_in(-(-each.size // ranks)) for each, count in stage.trained.items())
        gradients = ranks * rows * codec.row_bytes
    if batch.parallel.zero == 3:  # going backward, the last block is there already
        freed = stored_among(batch.shape.blocks)
        gathered = held_by(stage.trained - freed)
        gathered += int(batch.settings.passes * held_by(freed) * (2 - 1 / batch.shape.depth))
    send = functools.partial(_sent, batch, ranks)
    return reductions * send("all_to_all", gradients) + send("all_gather", gathered / ranks)


def _own_message(codec: Codec, weights: Counter[Weight], batch: MicroBatch) -> int:
    """Bytes of a rank's quantized shards. ZeRO 3 shards a block as one tensor; 1 and 2 shard each weight."""
    ranks = batch.layout.data
    if batch.parallel.zero == 3:
        size = sum(count * weight.size for weight, count in weights.items())
        return (codec.rows_in(size // ranks) + batch.shape.depth // 2) * codec.row_bytes
    rows = sum(count * codec.rows_in(-(-weight.size // ranks)) for weight, count in weights.items())
    return rows * codec.row_bytes


def _tensor_1d(batch: MicroBatch, stage: Stage) -> float:
    """Bytes that 1D tensor parallelism sends for one micro-batch."""
    ranks, dtype = batch.parallel.tensor, batch.spec.decoder_dtype
    ends = (stage.index == 0) + stage.is_last  # the embedding and the head have one each
    per_block = 4 + 2 * batch.settings.checkpoint + batch.spec.footprint.shares_mlp_input
    all_reduces = stage.blocks * per_block + ends
    widening = sum_dtype(dtype, ranks, FEW_TENSOR_RANKS).itemsize // dtype.itemsize
    normalizers = _sent(batch, ranks, "all_gather", FP32 * batch.tokens) if stage.is_last else 0
    return all_reduces * _sent(batch, ranks, "all_reduce", batch.hidden * widening) + normalizers


def _tensor_grid(batch: MicroBatch, stage: Stage) -> float:
    """Bytes that 2D, 2.5D or 3D send for one micro-batch: shards of matmuls' operands, along the grid."""
    parallel, spec, tokens = batch.parallel, batch.spec, batch.tokens
    hidden, mlp, vocabulary = spec.hidden_size, spec.mlp_size, spec.vocab_size
    side = parallel.grid_side
    linears = [(hidden, 3 * hidden), (hidden, hidden), (hidden, mlp), (mlp, hidden)]
    weights = stage.blocks * sum(inputs * outputs for inputs, outputs in linears)
    inputs, outputs = (stage.blocks * tokens * sum(widths) for widths in zip(*linears, strict=True))
    table, logits, embedded = vocabulary * hidden, tokens * vocabulary, tokens * hidden
    again = batch.settings.checkpoint  # the blocks' forward pass
    if parallel.mode == "3d":
        once = weights + inputs + outputs + 2 * table + logits + 3 * embedded
        counts = {
            "all_gather": (once + again * (weights + inputs)) / side**3,
            "reduce_scatter": (once + again * outputs) / side**2,
        }
    else:
        once = weights + inputs + table + logits
        counts = {
            "broadcast": (2 * once + again * (weights + inputs)) / side,
            "reduce": once / side,
            "reduce_scatter": embedded / side,
            "all_gather": embedded / side**2,
        }
    itemsize = spec.decoder_dtype.itemsize
    return sum(_sent(batch, side, collective, count * itemsize) for collective, count in counts.items())
