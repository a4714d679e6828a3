"""A step's gradient from 16-bit weights, however many passes and ranks it is summed over."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from colossalai.booster import Booster
from colossalai.booster.plugin import (
    HybridParallelPlugin,
    LowLevelZeroPlugin,
    TorchDDPPlugin,
    TorchFSDPPlugin,
)
from torch import nn
from torch.distributed.fsdp import ShardingStrategy

from llm_quant import QuantPlugin, launch
from llm_quant.colossal.engine import Engine
from llm_quant.colossal.parallel.shardformer_policy import ColumnLinear, RowLinear
from llm_quant.models import QuantGPT
from tests.precision.tools import in_16_bits, relative_error
from tests.ranks import run_ranks
from tests.train import train

ZERO = functools.partial(LowLevelZeroPlugin, precision="fp32")
HYBRID = functools.partial(HybridParallelPlugin, precision="fp32")
DATA_PARALLEL = {
    "DDP": TorchDDPPlugin,
    "DDP on views": lambda: TorchDDPPlugin(gradient_as_bucket_view=True, find_unused_parameters=True),
    "ZeRO 1": lambda: ZERO(stage=1, overlap_communication=False),
    "ZeRO 1 with overlap": lambda: ZERO(stage=1),
    "ZeRO 2": lambda: ZERO(stage=2),
    "ZeRO 3": TorchFSDPPlugin,
    "FSDP of gradients": lambda: TorchFSDPPlugin(sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "FSDP unsharded": lambda: TorchFSDPPlugin(sharding_strategy=ShardingStrategy.NO_SHARD),
}
WIDTH = 96


class Weights(nn.Module):
    """The gradient of `used` is the input itself, so the true sum is known."""

    def __init__(self, dtype):
        super().__init__()
        self.used = nn.Parameter(torch.zeros(WIDTH, dtype=dtype))
        self.frozen = nn.Parameter(torch.zeros(WIDTH, dtype=dtype), requires_grad=False)

    def forward(self, term):
        return ((self.used + self.frozen).float() * term).sum()


def boost(model, inner=None, kind=torch.optim.AdamW, **options):
    booster = Booster(plugin=QuantPlugin(inner, loss_scale=dict(initial_scale=1), **options))
    return booster, *booster.boost(model, kind(model.parameters(), 1e-3))[:2]


def errors(optimizer, expected):
    """Of the gradients that this rank's last step used, by name."""
    return {
        shard.name: relative_error(
            shard.values.grad.flatten(), shard.region.take(expected[shard.name]).flatten()
        )
        for shard in optimizer.partition.shards
        if shard.param.requires_grad and shard.region.size
    }


def positive_terms(*shape):
    return torch.rand(*shape, WIDTH, generator=torch.Generator().manual_seed(0)) + 0.5


def error_of_a_step(terms, sync_every, inner=None, dtype=torch.bfloat16, **options):
    """`terms` has a row of passes for each rank."""
    booster, model, optimizer = boost(Weights(dtype), inner, **options)
    for index, term in enumerate(terms[dist.get_rank()], 1):
        with booster.no_sync(model, optimizer) if index % sync_every else contextlib.nullcontext():
            booster.backward(model(term), optimizer)
    optimizer.step()
    return max(errors(optimizer, {"used": terms.double().sum(1).mean(0)}).values(), default=0)


@pytest.fixture
def world():
    world = launch()
    yield world
    world.close()


@in_16_bits
@pytest.mark.parametrize(
    ("sync_every", "options"),
    [(1, {}), (2, {"kind": torch.optim.SGD}), (8, {}), (1024, {"weight_update": "master"}), (2000, {})],
)
def test_a_loop_sums_1024_passes(world, dtype, sync_every, options):
    bound = torch.finfo(dtype).eps / 2
    assert error_of_a_step(positive_terms(1, 1024), sync_every, dtype=dtype, **options) < bound


@pytest.mark.parametrize("count", range(1, 11))
def test_a_short_sum_is_right_too(world, count):
    assert error_of_a_step(positive_terms(1, count), count) < 0.005


def test_a_loop_may_read_change_and_clear_the_gradient_between_passes(world):
    booster, model, optimizer = boost(Weights(torch.bfloat16))
    used, terms = model.unwrap().used, positive_terms(300)

    def run():
        for term in terms:
            booster.backward(model(term), optimizer)

    run()
    assert relative_error(used.grad, terms.sum(0)) < 0.005
    used.grad.mul_(3)
    run()
    assert relative_error(used.grad, 4 * terms.sum(0)) < 0.005
    model.zero_grad()
    booster.backward(model(terms[0]), optimizer)
    assert relative_error(used.grad, terms[0]) < 0.005


def test_an_overflow_in_a_long_sum_skips_that_step_alone(world):
    booster, model, optimizer = boost(Weights(torch.float16))
    skipped = []
    for first in (torch.inf, 1.0):
        for term in (first, *[1.0] * 11):
            booster.backward(model(torch.full((WIDTH,), term)), optimizer)
        optimizer.step()
        model.zero_grad(set_to_none=False)
        skipped.append(optimizer.skipped)
    assert skipped == [True, False] and optimizer.grad_norm == pytest.approx(12 * WIDTH**0.5)


@pytest.mark.parametrize(("passes", "bytes_per_parameter"), [(1, 8), (4, 8), (5, 12)])
def test_only_a_long_sum_takes_memory(tmp_path, passes, bytes_per_parameter):
    summary = train(
        tmp_path, {"model.dtype": "bf16", "gradient_accumulation": passes, "MAX_STEPS": 1}
    ).summary
    assert summary["state_bytes"] == bytes_per_parameter * summary["params"]


def long_sums_in_each_plugin(passes):
    world = launch()
    terms = positive_terms(world.size, passes)
    found = {
        (name, sync_every): error_of_a_step(terms, sync_every, inner())
        for name, inner in DATA_PARALLEL.items()
        for sync_every in (1, 8, passes)
    }
    world.close()
    return found


@pytest.mark.parametrize(
    "passes", [pytest.param(64, marks=pytest.mark.slow), pytest.param(1024, marks=pytest.mark.full)]
)
def test_each_plugin_sums_many_passes_with_and_without_no_sync(passes):
    for found in run_ranks(long_sums_in_each_plugin, 2, passes):
        assert not {case: error for case, error in found.items() if error > 0.005}


def hybrid_sharding():
    pair = dist.new_subgroups(2)[0]
    across = dist.new_subgroups_by_enumeration(
        [list(range(start, dist.get_world_size(), 2)) for start in (0, 1)]
    )[0]
    return TorchFSDPPlugin((pair, across), ShardingStrategy.HYBRID_SHARD)


def means_over_ranks():
    """One rank's term is large, and each other's is too small to change it in bf16."""
    world = launch()
    terms = torch.full((world.size, 1, WIDTH), 2.0**-8)
    for rank in range(world.size):
        terms[rank, :, rank :: world.size] = 1
    inners = {**DATA_PARALLEL, "FSDP hybrid": hybrid_sharding}
    found = {name: error_of_a_step(terms, 1, inner()) for name, inner in inners.items()}
    world.close()
    return found


@pytest.mark.slow
def test_the_mean_over_ranks_loses_no_small_term():
    for found in run_ranks(means_over_ranks, 8):
        assert not {name: error for name, error in found.items() if error > 0.004}


def small_gpt(**arguments):
    torch.manual_seed(0)
    size = dict(hidden_size=32, depth=2, num_heads=2, vocab_size=16, max_position_embeddings=8)
    return QuantGPT(**size, dropout=0, embedding_dropout=0, attention_dropout=0, dtype="bf16", **arguments)


def gpt_error(inner, accumulation, batch_size, in_engine=True, **arguments):
    """Against the same micro-batches' gradients, summed in fp64. All are alike, so a 16-bit sum stalls."""
    row = torch.randint(16, (1, 8), generator=torch.Generator().manual_seed(0))
    reference = small_gpt(**arguments)
    reference(row, row).backward()
    expected = {name: param.grad for name, param in reference.named_parameters()}
    booster, model, optimizer = boost(small_gpt(**arguments), inner)
    ids = row.expand(batch_size, -1)
    if in_engine:
        engine = Engine(model, optimizer, booster=booster, accumulation=accumulation)
        engine.execute_schedule(iter([(ids, ids)] * accumulation))
    else:
        for _ in range(accumulation):
            batches = iter([dict(input_ids=ids, labels=ids)])
            booster.execute_pipeline(batches, model, lambda loss, _: loss / accumulation, optimizer)
    optimizer.step()
    return max(errors(optimizer, expected).values())


GPT_CASES = {
    "ZeRO 3": lambda: gpt_error(TorchFSDPPlugin(), 32, 1, checkpoint=True),
    "tensor": lambda: gpt_error(HYBRID(2, 1), 32, 1),
    "pipeline": lambda: gpt_error(HYBRID(1, 2, microbatch_size=1), 2, 16),
    "pipeline with ZeRO 1": lambda: gpt_error(HYBRID(1, 2, num_microbatches=2, zero_stage=1), 16, 2),
    "pipeline without no_sync": lambda: gpt_error(HYBRID(1, 2, num_microbatches=2), 16, 2, in_engine=False),
}


def gpt_errors(names):
    world = launch()
    found = {name: GPT_CASES[name]() for name in names}
    world.close()
    return found


@pytest.mark.slow
def test_the_engine_sums_512_micro_batches(world):
    assert gpt_error(None, 512, 1) < 0.005


@pytest.mark.slow
def test_a_cut_gpt_sums_many_micro_batches():
    for found in run_ranks(gpt_errors, 2, list(GPT_CASES)):
        assert not {name: error for name, error in found.items() if error > 0.01}


@pytest.mark.full
def test_a_pipeline_sums_many_micro_batches_over_three_replicas():
    for found in run_ranks(gpt_errors, 6, [name for name in GPT_CASES if "pipeline" in name]):
        assert not {name: error for name, error in found.items() if error > 0.01}


def sums_of_activations():
    world = launch()
    term = torch.full((WIDTH,), 2.0**-8, dtype=torch.bfloat16)
    term[world.rank :: world.size] = 1
    column, row = ColumnLinear(1, 1, False), RowLinear(1, 1, False)
    for layer in (column, row):
        nn.init.ones_(layer.bfloat16().weight)
        layer.group = dist.group.WORLD
    x = torch.ones(WIDTH, 1, dtype=torch.bfloat16, requires_grad=True)
    column(x).backward(term.unsqueeze(1))
    sums = [each.unique().tolist() for each in (x.grad, row(term.unsqueeze(1)))]
    world.close()
    return sums


@pytest.mark.full
def test_many_tensor_ranks_lose_no_small_term():
    assert run_ranks(sums_of_activations, 9)[0] == [[1 + 8 * 2.0**-8]] * 2


@pytest.mark.full
@pytest.mark.parametrize("settings", [{"model.type": "GPT"}, {"COMPILE": True}], ids=str)
def test_a_runs_gradient_norm_does_not_depend_on_its_micro_batches(tmp_path, settings):
    common = {**settings, "model.dtype": "bf16", "model.depth": 1, "MAX_STEPS": 1}
    whole = train(tmp_path / "whole", {**common, "BATCH_SIZE": 512, "COMPILE": False})
    split = train(tmp_path / "split", {**common, "BATCH_SIZE": 1, "gradient_accumulation": 512})
    assert split.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=0.005)


@pytest.mark.parametrize(
    ("ranks", "zero"),
    [pytest.param(1, 0, marks=pytest.mark.slow), pytest.param(3, 2, marks=pytest.mark.full)],
)
def test_a_run_with_fp32_sums_resumes_bit_for_bit(tmp_path, ranks, zero):
    settings = {"model.dtype": "bf16", "gradient_accumulation": 6, "LR_DECAY": "constant", "zero.stage": zero}
    settings["WARMUP_STEPS"] = 0
    straight = train(tmp_path / "straight", {**settings, "MAX_STEPS": 4}, ranks)
    train(tmp_path / "resumed", {**settings, "MAX_STEPS": 2}, ranks)
    resumed = train(tmp_path / "resumed", {**settings, "MAX_STEPS": 4}, ranks)
    assert all(weight.equal(resumed.weights[name]) for name, weight in straight.weights.items())
