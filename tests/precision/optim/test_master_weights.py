import copy
import functools

import pytest
import torch
from torch import nn, optim

from llm_quant.precision import MasterWeights
from tests.precision.tools import assert_equal, in_16_bits, on_each_device


class Counting(optim.Optimizer):
    """Keeps state in its groups, as Prodigy does."""

    def __init__(self, params):
        super().__init__(params, dict(lr=0.01, k=0))

    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            group["d"] = 1.5 * group.get("d", 1.0)
            for param in group["params"]:
                param.data -= group["lr"] * group["d"] / group["k"] * param.grad


SGD = functools.partial(optim.SGD, lr=1e-3, momentum=0.9, weight_decay=0.1)
KINDS = {"SGD": SGD, "Adagrad": optim.Adagrad, "NAdam": optim.NAdam, "Counting": Counting}


def parameters(dtype=torch.float32, device="cpu"):
    values = torch.arange(1.0, 7.0, device=device)
    return [nn.Parameter(values.view(2, 3).to(dtype, copy=True)), nn.Parameter(-values)]


def train(params, optimizer, steps=range(4), scale=1, scheduler=None, **options):
    for step in steps:
        for param in params:
            param.grad = torch.full_like(param, scale * (step - 0.5))
        optimizer.step(**options)
        if scheduler is not None:
            scheduler.step()
    return params


@on_each_device
@in_16_bits
@pytest.mark.parametrize("kind", KINDS)
def test_any_optimizer_runs_as_it_would_in_fp32(kind, dtype, device):
    params, exact = parameters(dtype, device), parameters(device=device)
    optimizer = MasterWeights(KINDS[kind](params))
    train(params, optimizer, scale=256, grad_factor=1 / 256)
    train(exact, KINDS[kind](exact))
    assert_equal(optimizer.masters[params[0]], exact[0])
    assert_equal(params, [exact[0].to(dtype), exact[1]])


@on_each_device
@pytest.mark.parametrize("fused", [False, True])
def test_step_counts_from_a_file_go_where_the_optimizer_keeps_them(fused, device):
    params, resumed = (parameters(torch.bfloat16, device)[:1] for _ in range(2))
    optimizer, successor = (MasterWeights(optim.Adam(each, fused=fused)) for each in (params, resumed))
    train(params, optimizer, range(2))
    state = optimizer.export_state(params[0])
    successor.import_state(resumed[0], {name: value.cpu() for name, value in state.items()})
    assert successor.export_state(resumed[0])["step"].device == state["step"].device
    assert_equal(train(resumed, successor, range(2, 4)), train(params, optimizer, range(2, 4)))


def test_state_in_the_groups_shows_through():
    params = parameters(torch.bfloat16)
    optimizer = MasterWeights(Counting(params))
    train(params, optimizer, range(2))
    (group,) = optimizer.param_groups
    assert (group["k"], group["d"]) == (2, 2.25)
    assert group["params"][0] is params[0]


@pytest.mark.parametrize("bound_to", ["wrapper", "inner"])
def test_a_scheduler_works_on_either_optimizer(bound_to):
    params, exact = parameters(torch.bfloat16), parameters()
    optimizer, reference = MasterWeights(SGD(params)), SGD(exact)
    scheduled = optimizer if bound_to == "wrapper" else optimizer.inner
    train(params, optimizer, scheduler=optim.lr_scheduler.ExponentialLR(scheduled, 0.5))
    train(exact, reference, scheduler=optim.lr_scheduler.ExponentialLR(reference, 0.5))
    assert_equal(optimizer.masters[params[0]], exact[0])
    assert optimizer.state_dict()["param_groups"] == reference.state_dict()["param_groups"]


def test_a_closures_gradients_are_the_ones_used():
    param = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = MasterWeights(optim.SGD([param], lr=0.25))

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    assert optimizer.step(closure) == 2
    assert param.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("kind", "way"),
    [*((kind, "state_dict") for kind in KINDS), *((kind, "export_state") for kind in list(KINDS)[:3])],
)
def test_a_resumed_run_is_the_uninterrupted_one(kind, way):
    params = parameters(torch.bfloat16)
    optimizer = MasterWeights(KINDS[kind](params))
    resumed = copy.deepcopy(train(params, optimizer, range(2)))
    successor = MasterWeights(KINDS[kind](resumed))
    if way == "state_dict":
        successor.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    else:
        for old, new in zip(params, resumed, strict=True):
            successor.import_state(new, optimizer.export_state(old))
    assert_equal(train(resumed, successor, range(2, 4)), train(params, optimizer, range(2, 4)))
    assert_equal(successor.masters[resumed[0]], optimizer.masters[params[0]])
