"""One test for each adaptation. Those for sharding also run whole in the tests of the layouts."""

import importlib
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from llm_quant import launch
from tests.logging_hooks import tools
from tests.ranks import run_ranks


@pytest.fixture
def world():
    world = launch()
    yield world
    world.close()


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("colossalai.amp", "colossalai.legacy.amp", "AMP_TYPE"),
        ("colossalai.core", "colossalai.legacy.core", "global_context"),
        ("colossalai.context", "colossalai.legacy.context", "ParallelMode"),
        ("colossalai.engine.schedule", "colossalai.legacy.engine.schedule", "PipelineSchedule"),
        ("colossalai.zero.shard_utils", "colossalai.legacy.zero.shard_utils", "TensorShardStrategy"),
        ("titans.model.quant_gpt", "llm_quant.models", "quant_gpt2_small"),
    ],
)
def test_old_import_paths_give_the_same_objects(old, new, name):
    assert getattr(importlib.import_module(old), name) is getattr(importlib.import_module(new), name)


def test_titans_factories_that_were_never_exported():
    from titans.model import gpt

    assert gpt.gpt2_8B_pipeline.__name__ == "quant_gpt2_8B"
    assert gpt.gpt2_40B.__module__.startswith("titans.") and not hasattr(gpt, "gpt2_41B")


def test_the_stock_timer_runs_on_this_device():
    from colossalai.utils import Timer

    timer = Timer()
    timer.start()
    time.sleep(0.02)
    assert 0.01 < timer.stop() < 60


def test_titans_checkpointing_replays_its_dropout(world):
    from titans.model.gpt import GPT

    from llm_quant.colossal.world import reseed

    gradients = []
    for checkpoint in (False, True):
        reseed(0)
        model = GPT(vocab_size=16, hidden_size=8, num_heads=2, depth=1, checkpoint=checkpoint).to(
            world.device
        )
        model(torch.arange(8, device=world.device)[None]).square().sum().backward()
        gradients.append(torch.cat([param.grad.flatten() for param in model.parameters()]))
    torch.testing.assert_close(*gradients)


@pytest.mark.filterwarnings("error:None of the inputs")
def test_titans_does_not_checkpoint_in_validation(world):
    from titans.model.gpt import GPT

    model = GPT(vocab_size=16, hidden_size=8, num_heads=2, depth=1, checkpoint=True).to(world.device)
    with torch.no_grad():
        assert model.eval()(torch.arange(8, device=world.device)[None]).isfinite().all()
    assert model.train().blocks[0]._use_checkpoint


def stock_launch_and_fit():
    tools.launch()  # at 127.0.0.1, which the stock launch takes for an IPv6 address
    model = tools.TinyGPT()
    before = model.embed.weight.clone()
    tools.fit(trainer=tools.make_trainer(model))
    return not model.embed.weight.equal(before)


def test_the_stock_engine_trains_with_clipping_unset():
    assert run_ranks(stock_launch_and_fit, 1) == [True]


def stock_initialize_and_fit():
    from colossalai.legacy import initialize
    from colossalai.legacy.trainer import Trainer, hooks
    from colossalai.logging import get_dist_logger

    world, model = launch(), torch.nn.Linear(2, 2)
    engine, *_ = initialize(model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.MSELoss())
    before = model.weight.tolist()
    batches = [(torch.full((1, 2), world.rank + 1.0), torch.zeros(1, 2))]
    Trainer(engine).fit(batches, epochs=1, hooks=[hooks.LogMemoryByEpochHook(get_dist_logger())])
    return before, model.weight.tolist()


def test_the_stock_initialize_and_memory_hook_run_on_two_ranks():
    first, second = run_ranks(stock_initialize_and_fit, 2)
    assert first == second and first[0] != first[1]


def test_groups_outlive_the_call_that_destroys_them():
    world = launch()
    group = weakref.ref(dist.new_group([0]))
    world.close()
    assert group() is not None and not dist.is_initialized()


def test_new_groups_take_the_jobs_timeout():
    world = launch(timeout=7)
    timeout = dist.new_group([0], backend="gloo")._get_backend(torch.device("cpu")).options._timeout
    world.close()
    assert timeout.total_seconds() == 7


@pytest.mark.filterwarnings("error::FutureWarning")
def test_zero_calls_no_deprecated_collective(world):
    from llm_quant.compat.sharding import MixedDtypeZero

    weight = torch.nn.Parameter(torch.ones(4))
    zero = MixedDtypeZero([weight], stage=2, group=None)
    zero.backward(weight.square().sum())
    zero.gather_weights([weight])
    assert zero.own_gradients()[weight].tolist() == [2.0] * 4
