"""A step on chats equals transformers on each conversation alone, however the batch is divided."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from colossalai.booster import Booster
from colossalai.booster.plugin import TorchDDPPlugin, TorchFSDPPlugin

from llm_quant import QuantPlugin, launch
from llm_quant.colossal.engine import Engine
from llm_quant.colossal.trainer import Trainer
from llm_quant.models import QuantGPT
from llm_quant.models.gpt import convert
from llm_quant.models.teacher import Teacher
from tests.colossal.parallel.test_sums import HYBRID, ZERO
from tests.models.test_packed import build, chats, loss_alone
from tests.models.tools import in_transformers, randomized, tiny_gpt
from tests.models.transformers.test_model import theirs
from tests.ranks import run_ranks

EMPTY = (1,) * 12
# In pairs, the second counts nothing. So do the last micro-batch of one rank, and parts of a pipeline's.
ROWS = [(7, 3, 2), (12,), EMPTY, EMPTY, (2, 9, 1), EMPTY, (1,) * 10 + (2,), (5, 7)]


def own_loss(logits, labels):
    """Without counted tokens, its value and its gradients are NaN."""
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return losses.sum() / (labels[:, 1:] != -100).sum()


def gpt():
    return randomized(tiny_gpt())


def expected_of(model, conversations):
    reference = in_transformers(model) if isinstance(model, QuantGPT) else theirs(model)
    loss = loss_alone(reference, conversations)
    loss.backward()
    gradients = {name: param.grad for name, param in reference.named_parameters()}
    if isinstance(model, QuantGPT):
        names, read = dict(model.named_parameters()), gradients.__getitem__
        gradients = {
            name: convert.weight_from_transformers(name, read=read, spec=model.spec) for name in names
        }
    return loss.item(), gradients


def own_batches(batch, rank, ranks, accumulation):
    inputs, labels = batch
    parts = torch.arange(len(labels)).view(accumulation, ranks, -1)[:, rank]
    return [({name: value[rows] for name, value in inputs.items()}, labels[rows]) for rows in parts]


def engine_of(model, inner, accumulation, criterion=None, teacher=None, **options):
    booster = Booster(plugin=QuantPlugin(inner, **options))
    boosted, optimizer = booster.boost(model, torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-2))[:2]
    return Engine(boosted, optimizer, criterion, booster=booster, accumulation=accumulation, teacher=teacher)


def check_step(inner=None, accumulation=2, make=gpt, criterion=None, is_cut=False):
    (batch, conversations), model = chats(ROWS), make()
    loss, gradients = expected_of(model, conversations)
    rank, ranks = (0, 1) if is_cut else (dist.get_rank(), dist.get_world_size())
    batches = own_batches(batch, rank, ranks, accumulation)
    engine = engine_of(model, inner, accumulation, criterion)
    trainer = Trainer(engine)
    assert trainer.validate(batches) == pytest.approx(loss, rel=1e-5)
    total = engine.execute_schedule(iter(batches))[2].clone()
    engine.step()
    counts = torch.tensor(float(engine.has_loss))
    dist.all_reduce(total), dist.all_reduce(counts)
    assert (total / counts).item() == pytest.approx(loss, rel=1e-5)
    assert engine.schedule.counted_share == (batch[1] != -100).double().mean()
    for shard in (each for each in engine.optimizer.partition.shards if each.region.size):
        expected = shard.region.take(gradients[shard.name]).flatten()
        torch.testing.assert_close(shard.values.grad.flatten(), expected, atol=2e-6, rtol=1e-4)


@pytest.fixture
def world():
    world = launch()
    yield
    world.close()


@pytest.mark.parametrize("accumulation", [1, 4, 8])
@pytest.mark.parametrize("criterion", [None, own_loss])
def test_on_one_rank(world, accumulation, criterion):
    check_step(accumulation=accumulation, criterion=criterion)


@pytest.mark.parametrize("options", [dict(step_in_backward=True), dict(teacher=True)])
def test_a_step_in_backward_and_a_teachers_do_not_depend_on_the_division(world, options):
    weights = []
    for accumulation in (1, 4):
        model, batch = gpt(), chats(ROWS)[0]
        chosen = (
            dict(teacher=Teacher(tiny_gpt()))
            if "teacher" in options
            else options
            if accumulation == 1
            else {}
        )
        engine = engine_of(model, None, accumulation, **chosen)
        engine.execute_schedule(iter(own_batches(batch, 0, 1, accumulation)))
        engine.step()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)
    assert not weights[0]["norm.weight"].equal(gpt().norm.weight)


def check_layouts():
    world = launch()
    for inner in (TorchDDPPlugin, lambda: ZERO(stage=1), lambda: ZERO(stage=2), TorchFSDPPlugin):
        check_step(inner(), 2)
        check_step(inner(), 4, criterion=own_loss)
        check_step(inner(), 1, make=lambda: build("mistral"))
    check_step(HYBRID(2, 1), 4, is_cut=True)
    for criterion in (None, own_loss):
        check_step(HYBRID(1, 2, num_microbatches=2), 4, criterion=criterion, is_cut=True)
    world.close()


@pytest.mark.slow
def test_on_two_ranks():
    run_ranks(check_layouts, 2)
