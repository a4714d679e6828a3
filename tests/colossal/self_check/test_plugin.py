"""`QuantPlugin.check`, in someone's own loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from colossalai.booster import Booster
from torch import nn

from llm_quant import QuantPlugin, launch, notices
from llm_quant.compat.compiler import compiler_settings
from llm_quant.precision import Quantizer
from tests.precision.tools import assert_equal, gradients


class Block(nn.Module):
    draws_more = False  # when compiled, so that its masks are other ones, as on a GPU

    def __init__(self, gain):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Linear(64, 32)
        self.gain, self.dropout = gain, nn.Dropout(0.2)

    def forward(self, x):
        wide = self.norm(self.up(x))
        if torch.compiler.is_compiling():  # the same values, and `gain` times the gradient
            wide = wide.detach() + self.gain * (wide - wide.detach())
            if self.draws_more:
                wide = wide + 0 * torch.rand(1)
        return x + self.down(self.dropout(F.gelu(wide)))


class Net(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(1.0), Block(gain), Block(1.0)]), nn.Linear(32, 16)
        self.blocks.append(nn.ReLU(inplace=True))
        self.register_buffer("drift", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.drift = self.drift + 0.1
        for block in self.blocks:
            x = block(x + self.drift)
        return F.cross_entropy(self.head(x).float(), torch.arange(len(x)) % 16)


class Loop:
    def __init__(self, model, compiled=False, **options):
        self.model, self.plugin = copy.deepcopy(model), QuantPlugin(**options)
        self.booster = Booster(plugin=self.plugin)
        boosted, self.optimizer, *_ = self.booster.boost(
            self.model, torch.optim.AdamW(self.model.parameters())
        )
        self.boosted = torch.compile(boosted, backend="eager") if compiled else boosted
        self.x = torch.randn(48, 32, generator=torch.Generator().manual_seed(1)).to(model.head.weight.dtype)

    def run_pass(self):
        self.booster.backward(loss := self.boosted(self.x), self.optimizer)
        return loss

    def check(self):
        with notices.held_back() as self.said:
            return self.plugin.check(self.boosted, self.optimizer, self.run_pass)

    def train(self, checks):
        torch.manual_seed(2)
        for _ in range(3):
            if checks:
                assert "SAVED_ACTIVATIONS" in self.check().passed
            self.run_pass()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self.model.state_dict(), self.optimizer.counters()


@pytest.fixture(autouse=True)
def _launched():
    world = launch()
    with compiler_settings(world.device):  # which ends by allowing compiling again
        yield
    torch.compiler.reset()
    world.close()


def test_compiled_code_that_agrees_passes_in_one_line():
    loop = Loop(Net(), compiled=True)
    result = loop.check()
    assert (result.passed, result.dropped) == (("COMPILE",), {}) and result.gradient_error < 1e-5
    (line,) = loop.said
    assert line.startswith("Self-check passed for compiling")
    assert all(grad is None for grad in gradients(loop.model).values())


@pytest.mark.parametrize(
    ("gain", "recipe"), [(1.05, None), pytest.param(0.0, "nvfp4", marks=pytest.mark.slow)]
)
def test_a_planted_miscompilation_is_named_and_the_loop_goes_on_by_the_plain_path(gain, recipe):
    model = Net(gain)
    loop, plain = (Loop(model, compiled, quantization=dict(decoder=recipe)) for compiled in (True, False))
    result = loop.check()
    assert not result.passed and "the gradient of blocks.1.norm." in result.dropped["COMPILE"]
    assert loop.said == [f"Self-check failed. {result.dropped['COMPILE']}. That is now switched off."]
    for each in (loop, plain):
        torch.manual_seed(0)
        each.run_pass()
    assert_equal(gradients(loop.model), gradients(plain.model))
    assert not loop.check().passed and not loop.said


@pytest.mark.parametrize("gain", [1.0, 1.05])
def test_other_dropout_masks_neither_are_a_fault_nor_hide_one(gain, monkeypatch):
    monkeypatch.setattr(Block, "draws_more", True)
    loop = Loop(Net(gain), compiled=True)
    result = loop.check()
    assert bool(result.dropped) == (gain != 1) and result.gradient_error < 1e-5
    assert loop.model.blocks[0].dropout.p == 0.2


def test_an_overflow_only_without_dropout_drops_no_sound_path(monkeypatch):
    monkeypatch.setattr(Block, "draws_more", True)
    loop = Loop(Net(), compiled=True)
    dropout = loop.model.blocks[0].dropout
    loop.run_pass = lambda: Loop.run_pass(loop) * (1 if dropout.p else torch.inf)
    result = loop.check()
    assert (result.passed, result.dropped) == (("COMPILE",), {}) and dropout.p == 0.2


def test_a_model_that_is_not_compiled_is_not_said_to_be_and_is_compared_with_nothing():
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    loop, passes = Loop(Net()), []
    loop.model.register_forward_hook(lambda *_: passes.append(1))
    assert loop.check() == ((), {}, 0) and not loop.said and len(passes) == 1


def test_packing_that_spoils_gradients_is_given_up(monkeypatch):
    loop = Loop(Net(), saved_activations="int8")
    assert "SAVED_ACTIVATIONS" in loop.check().passed
    quantize = Quantizer.quantize
    monkeypatch.setattr(Quantizer, "quantize", lambda self, matrix: quantize(self, matrix.clamp(-0.5, 0.5)))
    assert list(loop.check().dropped) == ["SAVED_ACTIVATIONS"] and not loop.optimizer.activations.are_packed


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, dict(quantization=dict(decoder="fp8_delayed"))),
        (torch.float32, dict(quantization=dict(decoder="nvfp4"))),
        (torch.bfloat16, dict(step_in_backward=True)),
        (torch.float16, dict(loss_scale=dict(initial_scale=2.0**24))),
    ],
    ids=["amaxes", "stochastic", "step in backward", "overflow"],
)
def test_checking_changes_no_result(dtype, options):
    model = Net().to(dtype)
    checked, unchecked = (
        Loop(model, saved_activations="int8", **options).train(each) for each in (True, False)
    )
    assert_equal(checked[0], unchecked[0])
    assert checked[1] == unchecked[1]


def test_a_weight_keeps_its_gradient_hooks():
    loop, calls = Loop(Net(), saved_activations="int8", quantization=dict(decoder="int8")), []
    loop.model.blocks[0].up.weight.register_hook(calls.append)
    loop.check()
    calls.clear()
    loop.run_pass()
    assert len(calls) == 1


def test_nothing_is_judged_where_the_plain_path_is_not_finite():
    loop = Loop(Net(), saved_activations="int8")
    loop.x[0, 0] = torch.inf
    assert loop.check() == ((), {}, None) and loop.optimizer.activations.are_packed
