"""`QuantPlugin` in someone's own loop, on someone's own model."""

import pytest
import torch
import torch.distributed as dist
from colossalai.booster import Booster
from colossalai.booster.plugin import LowLevelZeroPlugin, Plugin, TorchDDPPlugin, TorchFSDPPlugin
from transformers import GPT2Config, GPT2LMHeadModel

from llm_quant import QuantPlugin, launch
from llm_quant.errors import InputError
from llm_quant.precision import describe_precision
from tests.ranks import run_ranks
from tests.train import train

INNER = {
    "default": lambda: None,
    "ddp": TorchDDPPlugin,
    "zero": lambda: LowLevelZeroPlugin(stage=2, precision="fp32"),
    "fsdp": TorchFSDPPlugin,
}


def own_loop(inner, quantization):
    world = launch()
    torch.manual_seed(0)
    sizes = dict(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=4)
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    ids = torch.randint(64, (4, 16)).chunk(world.size)[world.rank].to(world.device)
    keys, optimizer = list(model.state_dict()), torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    plugin = QuantPlugin(INNER[inner](), quantization)
    booster = Booster(plugin=plugin)
    boosted, optimizer, *_ = booster.boost(model, optimizer, lr_scheduler=scheduler)
    losses = []
    for _ in range(5):
        loss = boosted(ids, labels=ids).loss
        booster.backward(loss, optimizer)
        optimizer.clip_grad_by_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item() / world.size)
    assert isinstance(plugin, Plugin) and optimizer.param_groups[0]["lr"] == pytest.approx(1e-2 * 0.9**5)
    assert inner == "fsdp" or list(model.state_dict()) == keys
    recipes = {part.component: part.recipe for part in describe_precision(model, world.device.type)}
    world.close()
    return losses, recipes["decoder"]


def test_a_recipe_changes_the_losses_a_little():
    (plain, none), (quantized, recipe) = own_loop("default", None), own_loop("default", dict(decoder="int8"))
    assert (none, recipe) == (None, "int8")
    assert quantized != plain and quantized == pytest.approx(plain, abs=0.02) and plain[-1] < plain[0] - 0.5


@pytest.mark.slow
@pytest.mark.parametrize("inner", INNER)
def test_two_ranks_match_one_inside_any_plugin(inner):
    expected, _ = own_loop("default", "int8_qat")
    losses, recipe = run_ranks(own_loop, 2, inner, "int8_qat")[0]
    assert recipe == "int8_qat" and losses == pytest.approx(expected, abs=2e-3)


def test_an_inner_plugin_that_would_cast_is_refused():
    world = launch()
    with pytest.raises(InputError, match="would cast every weight"):
        QuantPlugin(LowLevelZeroPlugin(precision="bf16"))
    world.close()


def boosted_layer(kind, dtype, inner=None):
    model = torch.nn.Linear(8, 8, dtype=dtype)
    optimizer = kind(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    booster = Booster(plugin=QuantPlugin(inner, loss_scale=dict(initial_scale=2)))
    boosted, optimizer, *_ = booster.boost(model, optimizer)

    def step():
        booster.backward(boosted(torch.ones(8).to(model.weight)).float().sum(), optimizer)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    return booster, boosted, optimizer, step


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("inner", ["default", "zero"])
def test_weights_loaded_after_a_step_are_not_overwritten_by_master_copies(tmp_path, kind, inner):
    world = launch()
    booster, model, _, step = boosted_layer(kind, torch.float16, INNER[inner]())
    step()
    torch.save(dict(weight=torch.full((8, 8), 5.0), bias=torch.zeros(8)), tmp_path / "weights.pt")
    booster.load_model(model, str(tmp_path / "weights.pt"))
    step()
    assert model.unwrap().weight.float().mean().item() == pytest.approx(4.995, abs=0.003)
    world.close()


def test_booster_saves_plain_keys_and_a_loaded_optimizer_follows_its_scheduler(tmp_path):
    world = launch()
    booster, model, optimizer, step = boosted_layer(torch.optim.AdamW, torch.float16)
    step()
    booster.save_model(model, str(tmp_path / "model.pt"))
    assert list(torch.load(tmp_path / "model.pt", weights_only=True)) == ["weight", "bias"]
    booster.save_optimizer(optimizer, str(tmp_path / "optimizer.pt"))
    booster.load_optimizer(optimizer, str(tmp_path / "optimizer.pt"))
    step()
    assert optimizer.param_groups[0]["lr"] == 1e-2 / 4
    with pytest.raises(InputError, match="shard=False"):
        booster.save_optimizer(optimizer, str(tmp_path / "files"), shard=True)
    world.close()


def test_fsdp_on_one_rank_matches_no_plugin():
    assert own_loop("fsdp", None)[0] == pytest.approx(own_loop("default", None)[0], abs=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {"model.dtype": "bf16", "COMPILE": True},
        {"model.dtype": "fp16"},
        {"model.dtype": "bf16", "quantization": "int8", "optimizer.type": "AdamW8bit"},
        {"model.dtype": "bf16", "quantization": "fp8"},
    ],
    ids=str,
)
def test_a_run_on_a_gpu_trains_and_resumes(tmp_path, settings):
    train(tmp_path, {**settings, "optimizer.lr": 3e-3})
    run = train(tmp_path, {**settings, "optimizer.lr": 3e-3, "MAX_STEPS": 20})
    assert run.config["devices"][0]["type"] == "cuda" and run.column("step") == list(range(1, 21))
    assert run.summary["val_loss"] < 4.5 and run.rows[-1]["memory/reserved_bytes"] > 0
