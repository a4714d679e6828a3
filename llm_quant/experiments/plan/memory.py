"""A rank's memory by kind, at the moment of a step at which it is highest."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from llm_quant.colossal.step_in_backward import BUCKETS
from llm_quant.config import RunConfig
from llm_quant.errors import InputError
from llm_quant.experiments.plan.activations import FP32, MicroBatch
from llm_quant.experiments.plan.shape import Stage, Weight, bytes_of
from llm_quant.precision.optim.sums import FEW_PASSES, FEW_RANKS
from llm_quant.run_setup.check.savers import goes_backward_twice

MIB = 2**20
# Measured on a CPU, where the peak is the resident set: see docs/planning.md.
_PROCESS = 620 * MIB  # Python, PyTorch, ColossalAI and W&B's client
_COMPILER = 100 * MIB
_HEAP_HOLES = 0.3  # between activations, as a share of them
_BUCKET_HOLES = 3  # that ZeRO's buffers leave, in buckets
_LARGEST_IN_HEAP = 32 * MIB  # under ZeRO: see `keep_freed_memory`
_CUBLAS = 64 * MIB  # its workspaces come from PyTorch's allocator
_ZERO_BUCKET = 12 * 2**20  # elements
_DDP_BUCKET = 25 * MIB
_MESSAGES = 4  # two buckets are under way, each with what it sends and what it receives


@dataclass(frozen=True)
class Memory:
    """Bytes. Gradients grow as activations are freed, so `reused` of the two is never held at once."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    working: int
    runtime: int
    reused: int

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def peak(self) -> int:
        return self.state + self.activations + self.working + self.runtime - self.reused


class _Moment(NamedTuple):
    """What a rank holds at some point of a step, beyond its weights and its optimizer's state."""

    gradients: int
    activations: int
    working: int


def stage_memory(batch: MicroBatch, stage: Stage) -> Memory:
    config, layout, zero = batch.setup.config, batch.settings.layout, batch.settings.layout.parallel.zero
    # ZeRO shares out the optimizer's state from stage 1, the gradients from 2, and the weights at 3.
    shares, gradient_shares, weight_shares = (layout.data if zero >= n else 1 for n in (1, 2, 3))
    weights, gradients = bytes_of(stage.weights) // weight_shares, bytes_of(stage.trained) // gradient_shares
    if layout.communication.weights and zero < 3:  # the exact copy of its own part
        weights += (
            bytes_of(Counter({each: n for each, n in stage.trained.items() if each.is_matrix})) // shares
        )
    optimizer = sum(
        count * _optimizer_bytes(config, weight, -(-weight.size // shares))
        for weight, count in stage.trained.items()
    )
    # In a step of many passes, 16-bit gradients have fp32 sums beside them.
    sums = FP32 * stage.narrow_size // gradient_shares if batch.settings.passes > FEW_PASSES else 0
    if config.step_in_backward:
        gradients = _arriving(batch, stage)
    moments = _moments(batch, stage, gradients, sums)
    gradients += sums
    peak, activations = max(moments, key=sum), max(each.activations for each in moments)
    return Memory(
        weights,
        gradients,
        optimizer,
        activations,
        working=peak.working + max(0, peak.gradients - gradients),
        runtime=_runtime(batch, stage, activations, freed=activations - peak.activations),
        reused=max(0, gradients - peak.gradients) + activations - peak.activations,
    )


def _arriving(batch: MicroBatch, stage: Stage) -> int:
    """The gradients that wait for their update, a bucket and what fills it, the tables' aside."""
    shape = batch.shape
    largest = max(each.size * each.dtype.itemsize for each in shape.blocks)
    at_once = bytes_of(shape.blocks) // shape.depth if batch.settings.is_compiled else largest
    return bytes_of(stage.weights) // BUCKETS + at_once


def _moments(batch: MicroBatch, stage: Stage, gradients: int, sums: int) -> list[_Moment]:
    """Those at which the peak may lie."""
    settings, layout, parallel = batch.settings, batch.settings.layout, batch.settings.layout.parallel
    kept = batch.kept(stage.blocks)
    others = kept * (min(parallel.pipeline - stage.index, settings.passes) - 1)  # under way in a pipeline
    # DDP's buckets last for good, but gradients move into them only in the pass that reduces them.
    buckets = gradients if layout.data > 1 and not parallel.zero and parallel.pipeline == 1 else 0
    before = buckets + (gradients if settings.passes > 1 else 0) + sums
    after = before or gradients

    # The loss computes the head's gradient at once.
    head, loss = (batch.table, batch.head_working()) if stage.is_last else (0, 0)
    head *= batch.shape.head.trains
    is_summed = batch.shape.is_tied and parallel.pipeline == 1  # the head's gradient awaits the embedding's
    config = batch.setup.config
    # A fresh gradient is then not yet the one that is kept.
    is_extra = bool(before or config.step_in_backward) or parallel.zero > 1
    if config.step_in_backward and goes_backward_twice(config, batch.setup.spec):
        others, kept, head = others + kept, 0, head + (head if batch.device_type == "cuda" else 0)
    waiting = head if is_summed and is_extra else 0
    copies = (1 if parallel.zero else 2) if is_summed else int(is_extra)
    copies *= all(weight.trains for weight in batch.shape.embedding)
    lookup = max(batch.table * copies, batch.embedding_working()) if stage.index == 0 else 0
    gathered, block = _gathered(batch) + _shared_weights(batch), batch.block_working()
    return [
        _Moment(before, others + kept, gathered + head + loss),  # the loss
        _Moment(before, others + kept, gathered + head + block),  # backward, through the last block
        _Moment(after, others + batch.kept(1), gathered + waiting + block),  # through the first
        _Moment(after, others, gathered + waiting + lookup),  # through the embedding
        _Moment(after - sums, 0, _update_working(batch, stage)),
    ]


def _runtime(batch: MicroBatch, stage: Stage, activations: int, freed: int) -> int:
    if batch.device_type == "cuda":
        return _CUBLAS
    settings = batch.settings
    holes = int(_HEAP_HOLES * (activations + batch.block_working()))
    if settings.layout.parallel.zero:  # its large buffers lie outside the heap, so they reuse nothing in it
        holes += freed + _BUCKET_HOLES * min(_bucket(batch, stage), _LARGEST_IN_HEAP)
    if settings.layout.parallel.pipeline > 1 and (stage.index == 0 or stage.is_last):
        holes += batch.table
    return _PROCESS + (_COMPILER if settings.compile else 0) + holes


def _optimizer_bytes(config: RunConfig, weight: Weight, size: int) -> int:
    try:
        return config.optimizer.sample.state_bytes(
            size, weight.dtype, config.weight_update, weight.is_block_matrix
        )
    except Exception as error:
        raise InputError(
            f"optimizer.type = {config.optimizer.name} cannot take a step on this CPU, so its state cannot "
            f"be sized ({type(error).__name__}: {error}). Plan with --set optimizer.type=AdamW."
        ) from None


def _gathered(batch: MicroBatch) -> int:
    """ZeRO 3 holds the weights outside the blocks all the time, and two blocks with one's gradients."""
    if batch.settings.layout.parallel.zero < 3:
        return 0
    shape = batch.shape
    return bytes_of(shape.embedding + shape.output) + 3 * bytes_of(shape.blocks) // shape.depth


def _shared_weights(batch: MicroBatch) -> int:
    parallel = batch.settings.layout.parallel
    if parallel.zero == 3 or (batch.settings.passes == 1 and parallel.pipeline == 1):
        return 0
    return batch.shape.shared_weights // parallel.ranks_per_replica


def _bucket(batch: MicroBatch, stage: Stage) -> int:
    """The most that ZeRO passes to one collective."""
    parallel, shape = batch.settings.layout.parallel, batch.shape
    if parallel.zero == 3:
        return max(bytes_of(shape.embedding + shape.output), bytes_of(shape.blocks) // shape.depth)
    largest = max(stage.weights, key=lambda weight: weight.size)
    filled = max(largest.size, _ZERO_BUCKET) * largest.dtype.itemsize
    return min(filled, bytes_of(stage.weights)) if parallel.zero else 0


def _update_working(batch: MicroBatch, stage: Stage) -> int:
    """Buffers for reducing gradients and gathering weights, or the optimizer's fp32 temporaries."""
    layout, temporaries = batch.settings.layout, 0
    if batch.setup.config.optimizer.sample.widens_all_gradients:
        elements = stage.narrow_size + 2 * max(weight.size for weight in stage.weights)
        temporaries = FP32 * elements // (layout.data if layout.parallel.zero else 1)
    if batch.setup.config.optimizer.sample.takes_matrices:  # their bf16 directions, which ZeRO also sends
        matrices = [each.size for each in stage.trained.elements() if each.is_block_matrix]
        temporaries = 4 * sum(matrices) // layout.data if layout.parallel.zero else 2 * sum(matrices)
    extra = _messages if layout.communication.gradients else _widened
    return max(3 * _bucket(batch, stage) + extra(batch, stage), temporaries)


def _messages(batch: MicroBatch, stage: Stage) -> int:
    """Where gradients travel rounded: the largest bucket's codes, and under DDP its copy in rows."""
    layout, largest = batch.settings.layout, max(stage.weights, key=lambda weight: weight.size)
    codec, itemsize = layout.communication.gradients, largest.dtype.itemsize
    assert codec is not None
    ddp_bucket = min(max(largest.size * itemsize, _DDP_BUCKET), bytes_of(stage.weights))
    copy = 0 if layout.parallel.zero else ddp_bucket
    return copy + _MESSAGES * codec.rows_in((copy or _bucket(batch, stage)) // itemsize) * codec.row_bytes


def _widened(batch: MicroBatch, stage: Stage) -> int:
    """The fp32 copies in which many ranks sum 16-bit gradients. All of DDP's may be under way at once."""
    layout, parallel = batch.settings.layout, batch.settings.layout.parallel
    if layout.data <= FEW_RANKS or not stage.narrow_size:
        return 0
    if parallel.zero:
        return 2 * _bucket(batch, stage)
    if parallel.pipeline > 1:
        return FP32 * max(weight.size for weight in stage.weights if weight.dtype.itemsize < FP32)
    return FP32 * stage.narrow_size
