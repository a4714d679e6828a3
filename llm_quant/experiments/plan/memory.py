"""A rank's memory by kind, at the moment of a step at which it is highest."""

from dataclasses import dataclass
from typing import NamedTuple

from llm_quant.config import RunConfig
from llm_quant.errors import InputError
from llm_quant.experiments.plan.activations import FP32, MicroBatch
from llm_quant.experiments.plan.shape import Stage, Weight, bytes_of
from llm_quant.precision.optim.sums import FEW_PASSES, sum_dtype

MIB = 2**20
# Measured on a CPU, where the peak is the resident set: see docs/planning.md.
_PROCESS = 620 * MIB  # Python, PyTorch, ColossalAI and W&B's client
_COMPILER = 100 * MIB
_HEAP_HOLES = 0.3  # between activations, as a share of them
_BUCKET_HOLES = 3  # that ZeRO's buffers leave, in buckets
_LARGEST_IN_HEAP = 32 * MIB  # under ZeRO: see `keep_freed_memory`
_CUBLAS = 64 * MIB  # its workspaces come from PyTorch's allocator
_ZERO_BUCKET = 12 * 2**20  # elements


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
    config, layout = batch.setup.config, batch.settings.layout
    tensor, zero = layout.parallel.tensor, layout.parallel.zero
    whole, shares = bytes_of(stage.weights, tensor), layout.data if zero else 1
    weights, gradients = whole // (shares if zero == 3 else 1), whole // (shares if zero > 1 else 1)
    optimizer = sum(
        count * _optimizer_bytes(config, weight, -(-weight.part(tensor) // shares))
        for weight, count in stage.weights.items()
    )
    sums = _fp32_sums(batch, stage) // (shares if zero > 1 else 1)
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


def _fp32_sums(batch: MicroBatch, stage: Stage) -> int:
    """16-bit gradients have them beside them, in a step of many passes."""
    if batch.settings.passes <= FEW_PASSES:
        return 0
    tensor = batch.settings.layout.parallel.tensor
    narrow = {weight: count for weight, count in stage.weights.items() if weight.dtype.itemsize < FP32}
    return FP32 * sum(count * weight.part(tensor) for weight, count in narrow.items())


def _moments(batch: MicroBatch, stage: Stage, gradients: int, sums: int) -> list[_Moment]:
    """Those at which the peak may lie."""
    settings, layout, parallel = batch.settings, batch.settings.layout, batch.settings.layout.parallel
    kept = batch.kept(stage.blocks)
    others = kept * (min(parallel.pipeline - stage.index, settings.passes) - 1)  # under way in a pipeline
    # DDP's buckets last for good, but gradients move into them only in the pass that reduces them.
    buckets = gradients * (layout.data > 1 and not parallel.zero and parallel.pipeline == 1)
    before = buckets + gradients * (settings.passes > 1) + sums
    after = before or gradients

    gathered, head = _gathered(batch), batch.table * stage.is_last  # the loss computes that gradient at once
    is_summed = batch.shape.is_tied and parallel.pipeline == 1  # the head's gradient awaits the embedding's
    is_extra = bool(before) or parallel.zero > 1  # a fresh gradient is then not yet the one that is kept
    waiting = head * (is_summed and is_extra)
    copies = (1 if parallel.zero else 2) if is_summed else is_extra
    lookup = max(batch.table * copies, batch.embedding_working()) * (stage.index == 0)
    block = batch.block_working()
    return [
        _Moment(before, others + kept, gathered + head + batch.head_working() * stage.is_last),  # the loss
        _Moment(before, others + kept, gathered + head + block),  # backward, through the last block
        _Moment(after, others + batch.kept(1), gathered + waiting + block),  # through the first
        _Moment(after, others, gathered + waiting + lookup),  # through the embedding
        _Moment(after - sums, 0, _update_working(batch, stage)),
    ]


def _runtime(batch: MicroBatch, stage: Stage, activations: int, freed: int) -> int:
    if batch.device_type == "cuda":
        return _CUBLAS
    settings = batch.settings
    block = batch.block_working()
    holes = int(_HEAP_HOLES * (activations + block))
    if settings.layout.parallel.zero:  # its large buffers lie outside the heap, so they reuse nothing in it
        holes += freed + _BUCKET_HOLES * min(_bucket(batch, stage), _LARGEST_IN_HEAP)
    holes += batch.table * (settings.layout.parallel.pipeline > 1 and (stage.index == 0 or stage.is_last))
    return _PROCESS + _COMPILER * settings.compile + holes


def _optimizer_bytes(config: RunConfig, weight: Weight, size: int) -> int:
    try:
        return config.optimizer.sample.state_bytes(size, weight.dtype, config.weight_update)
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


def _bucket(batch: MicroBatch, stage: Stage) -> int:
    """The most that ZeRO passes to one collective."""
    parallel, shape = batch.settings.layout.parallel, batch.shape
    if parallel.zero == 3:
        return max(bytes_of(shape.embedding + shape.output), bytes_of(shape.blocks) // shape.depth)
    largest = max(stage.weights, key=lambda weight: weight.part(parallel.tensor))
    filled = max(largest.part(parallel.tensor), _ZERO_BUCKET) * largest.dtype.itemsize
    return min(filled, bytes_of(stage.weights, parallel.tensor)) if parallel.zero else 0


def _update_working(batch: MicroBatch, stage: Stage) -> int:
    """Buffers for reducing gradients and gathering weights, or the optimizer's fp32 temporaries."""
    layout, temporaries = batch.settings.layout, 0
    if batch.setup.config.optimizer.sample.widens_all_gradients:
        sizes = {weight: weight.part(layout.parallel.tensor) for weight in stage.weights}
        widened = sum(
            count * sizes[each] for each, count in stage.weights.items() if each.dtype.itemsize < FP32
        )
        temporaries = (
            FP32 * (widened + 2 * max(sizes.values())) // (layout.data if layout.parallel.zero else 1)
        )
    return max(3 * _bucket(batch, stage) + _widened(batch, stage), temporaries)


def _widened(batch: MicroBatch, stage: Stage) -> int:
    """The fp32 copies in which many ranks sum 16-bit gradients. All of DDP's may be under way at once."""
    layout, parallel = batch.settings.layout, batch.settings.layout.parallel
    sizes = {
        weight: FP32 * weight.part(parallel.tensor)
        for weight in stage.weights
        if sum_dtype(weight.dtype, layout.data) != weight.dtype
    }
    if not sizes:
        return 0
    if parallel.zero:
        return 2 * _bucket(batch, stage)
    if parallel.pipeline > 1:
        return max(sizes.values())
    return sum(stage.weights[weight] * size for weight, size in sizes.items())
