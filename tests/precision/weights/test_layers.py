import copy
import re

import pytest
import safetensors.torch
import torch
import transformers
from torch import distributed, nn
from transformers.pytorch_utils import Conv1D

from llm_quant.errors import InputError
from llm_quant.models import QuantGPT, head
from llm_quant.precision import RECIPES, Recipe, StoredWeight, apply_quantization, recipe, store_weights
from llm_quant.precision.activations.packing import BUILT_IN
from llm_quant.precision.activations.saved_activations import SavedActivations
from llm_quant.precision.linear.backends import torch_8bit
from llm_quant.precision.weights.grid import Grid
from llm_quant.precision.weights.read_only import DecodedView
from llm_quant.precision.weights.tensor import dense, is_stored, parts_of
from tests.mixtures import FUSED, mixture
from tests.ranks import run_ranks

IDS = torch.arange(48).view(2, 24) * 7 % 50


def our_gpt():
    return QuantGPT(vocab_size=50, hidden_size=64, depth=1, num_heads=2, max_position_embeddings=24).eval()


def gpt2():
    sizes = {"vocab_size": 50, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 24}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()


def with_twin(model, setting):
    """Store the model's weights. Return it, and a plain model with the same values."""
    twin = copy.deepcopy(model)
    store_weights(model, setting)
    twin.load_state_dict(model.state_dict())
    return model, twin


def loss_and_gradients(model, run=None):
    model.zero_grad()
    result = (run or model)(IDS, labels=IDS)
    loss = getattr(result, "loss", result)
    loss.backward()
    return loss.detach(), {name: param.grad for name, param in model.named_parameters()}


def error(found, wanted):
    found, wanted = (
        torch.cat([each.flatten().float() for each in one[1].values()]) for one in (found, wanted)
    )
    return (found - wanted).norm() / wanted.norm()


@pytest.mark.parametrize("build", [our_gpt, lambda: our_gpt().bfloat16(), gpt2])
@pytest.mark.parametrize("setting", ["int8", "int4"])
def test_a_model_computes_as_with_the_decoded_weights(build, setting):
    model, twin = with_twin(build(), setting)
    assert all(isinstance(each, StoredWeight) == (each.dim() == 2) for each in model.parameters())
    assert len(list(model.parameters())) == len(list(twin.parameters()))
    torch.testing.assert_close(loss_and_gradients(model), loss_and_gradients(twin))
    with torch.inference_mode():
        logits, wanted = (getattr(out := each(IDS), "logits", out) for each in (model, twin))
    torch.testing.assert_close(logits, wanted)


@pytest.mark.parametrize("build", [our_gpt, gpt2])
@pytest.mark.parametrize("name", ["q4_0", "iq4_nl", "w8a8", "nvfp4a16"])
def test_a_serving_recipe_multiplies_the_stored_values_with_no_second_rounding(build, name):
    model = build()
    store_weights(model, name)
    for param in model.parameters():  # as updates leave it: rounding again would find other scales
        if isinstance(param, StoredWeight):
            rounded = param.rounded()
            param.write_rows(
                slice(None), rounded._replace(values=param.quantizer.format.round(rounded.values / 3))
            )
    twin = build()
    twin.load_state_dict(model.state_dict())
    apply_quantization(model, dict.fromkeys(("embed", "decoder", "head"), name))
    if (activations := RECIPES[name].activations) is not None:
        apply_quantization(
            twin, dict.fromkeys(("decoder", "head"), Recipe("inputs", activations=activations))
        )
    torch.testing.assert_close(loss_and_gradients(model), loss_and_gradients(twin))


@pytest.mark.parametrize("name", ["int8", "fp8", "fp8_delayed", "q4_0", "quartet"])
def test_a_recipe_on_another_grid_rounds_the_decoded_weight(name):
    results = []
    for each in with_twin(our_gpt(), "int4"):
        apply_quantization(each, {"decoder": name, "head": name})
        torch.manual_seed(0)
        results.append(loss_and_gradients(each))
    torch.testing.assert_close(*results)


def test_the_int8_recipe_multiplies_the_codes_in_both_directions(monkeypatch):
    layer, x, grad = nn.Linear(64, 32, bias=False), torch.randn(8, 64, requires_grad=True), torch.randn(8, 32)
    store_weights(layer, "int8")
    apply_quantization(layer, "int8")
    codes, scales = layer.weight.codes.div_(2, rounding_mode="trunc").double(), layer.weight.scales.double()

    def rounded(matrix):
        step = matrix.abs().amax(1, keepdim=True) / 127
        return (matrix / step).round() * step

    monkeypatch.setattr(torch_8bit, "_has_kernel", lambda *_: True)
    monkeypatch.setattr(Grid, "rounded", None)  # nothing is decoded
    (y := layer(x)).backward(grad)
    torch.testing.assert_close(y, (rounded(x.double()) @ (codes * scales).T).float())
    torch.testing.assert_close(x.grad, (rounded(grad.double() * scales.T) @ codes).float())


@pytest.mark.parametrize("name", ["int8", "fp8_rowwise", "mxfp8"])
def test_a_recipe_on_its_own_grid_is_as_close_to_the_plain_model_as_without_storing(name, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 500)
    model, twin = with_twin(our_gpt(), RECIPES[name].weights)
    exact = loss_and_gradients(twin)
    for each in (model, twin):
        apply_quantization(each, dict.fromkeys(("embed", "decoder", "head"), name))
    assert 0 < error(loss_and_gradients(model), exact) < 1.2 * error(loss_and_gradients(twin), exact)


def saved_by_a_pass(run):
    """Return the loss, and the bytes that are kept for its backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        loss = run()
    storages = [part.untyped_storage() for each in saved for part in parts_of(each)]
    return loss, sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def wide_layers(setting="int4"):
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), Conv1D(256, 256), nn.GELU(), nn.Linear(256, 256))
    store_weights(model, setting)
    return model, sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize("quantization", [None, "int8", "q4_0"])
@pytest.mark.parametrize("autocast", [False, True])
def test_no_decoded_weight_is_kept_for_the_backward_pass(quantization, autocast):
    model, weight_bytes = wide_layers()
    apply_quantization(model, quantization)
    x = torch.randn(2, 256, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        loss, kept = saved_by_a_pass(lambda: model(x).sum())
    loss.backward()
    codes = {each.weight.codes.data_ptr() for each in model[::2]}
    assert kept < weight_bytes + 2**14 and len(codes) == 3
    assert model[2].weight.grad.dtype == torch.float32 and model[2].weight.grad.any()


@pytest.mark.slow
@pytest.mark.each_torch
@pytest.mark.parametrize(
    ("setting", "quantization", "backend"),
    [
        ("int4", None, "aot_eager_decomp_partition"),
        ("int8", "int8", "aot_eager_decomp_partition"),
        pytest.param("int8", "int8", "inductor", marks=pytest.mark.full),
    ],
)
def test_compiled_layers_agree_and_keep_no_decoded_weight(setting, quantization, backend):
    torch.compiler.reset()
    model, weight_bytes = wide_layers(setting)
    apply_quantization(model, quantization)
    x, gradients = torch.randn(2, 256, requires_grad=True), []
    for run in (model, torch.compile(model, fullgraph=True, backend=backend)):
        run(x)
        loss, kept = saved_by_a_pass(lambda run=run: run(x).square().sum())
        gradients.append(
            torch.cat([each.flatten() for each in torch.autograd.grad(loss, [x, *model.parameters()])])
        )
        assert kept < weight_bytes + 2**15
    assert (gradients[0] - gradients[1]).norm() < 1e-2 * gradients[0].norm()


def test_copies_casts_and_state_dicts_stay_stored():
    store_weights(model := gpt2(), "int8")
    for other in (copy.deepcopy(model), copy.deepcopy(model).to("meta").to_empty(device="cpu").bfloat16()):
        other.load_state_dict(model.state_dict())
        weight = other.transformer.h[0].mlp.c_fc.weight
        assert isinstance(weight, nn.Parameter) and weight.codes.equal(
            model.transformer.h[0].mlp.c_fc.weight.codes
        )
        assert other.lm_head.weight is other.transformer.wte.weight
        assert other.lm_head.weight.codes.data_ptr() != model.lm_head.weight.codes.data_ptr()
    with pytest.raises(InputError, match="no array of values"):
        safetensors.torch.save({"weight": model.lm_head.weight})


def test_save_pretrained_writes_the_decoded_model(tmp_path):
    model, twin = with_twin(gpt2(), "int4")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_what_cannot_be_stored_is_refused_before_anything_changes():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.data[0, 0] = 100
    with pytest.raises(InputError, match=r"1\.weight cannot be stored.*global_scale"):
        store_weights(model, "nvfp4a16")
    assert not isinstance(model[0].weight, StoredWeight)
    learning = copy.deepcopy(model)
    apply_quantization(learning, recipe("q4_0", learn_scales=True))
    with pytest.raises(InputError, match="learn_scales"):
        store_weights(learning, "q4_0")
    store_weights(model, "q4_0")
    with pytest.raises(InputError, match="learn_scales"):
        apply_quantization(model, recipe("q4_0", learn_scales=True))
    with pytest.raises(InputError, match="already"):
        store_weights(model, "int8")
    with pytest.raises(InputError, match="no linear or embedding layer"):
        store_weights(nn.LayerNorm(4), "int8")


@pytest.mark.parametrize("family", sorted({"mixtral", *FUSED}))
@pytest.mark.parametrize("quantization", [None, "int8_qat"])
def test_experts_are_stored_and_routers_are_not(family, quantization):
    model, twin = with_twin(mixture(family, use_cache=False).eval(), "int8")
    for each in (model, twin):
        apply_quantization(each, quantization)
    wide = [name for name, each in model.named_parameters() if each.dim() > 1 and not is_stored(each)]
    assert wide and all(re.search(r"router|gate\.weight|bias", name) for name in wide)
    assert error(loss_and_gradients(model), loss_and_gradients(twin)) < 1e-4
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        model(IDS)
    assert not any(isinstance(each, DecodedView) for each in saved)


def _under_ddp():
    distributed.init_process_group("gloo")
    torch.manual_seed(distributed.get_rank())
    found = []
    for model in (wide_layers()[0], nn.Linear(256, 8, bias=False)):  # DDP sends a lone tensor in place
        store_weights(model, "int4")
        wrapped = nn.parallel.DistributedDataParallel(model)
        wrapped(torch.randn(2, 256)).sum().backward()
        found += [(dense(each).detach(), each.grad) for each in model.parameters()]
    return found


@pytest.mark.slow
def test_ddp_gives_every_rank_the_same_weights_and_gradients():
    torch.testing.assert_close(*run_ranks(_under_ddp, 2), rtol=0, atol=0)


@pytest.mark.parametrize(
    "backend", [None, pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.full])]
)
def test_activations_are_packed_as_in_a_plain_model(backend):
    counts, results = [], []
    for model in with_twin(our_gpt().bfloat16(), "int4"):
        torch.compiler.reset()
        activations = SavedActivations(model, BUILT_IN["int8"])
        if backend:
            model.blocks[0].compile(dynamic=False)
        activations.watch(model)
        with activations.running(), activations.measuring() as kept:
            results.append(loss_and_gradients(model))
        counts += kept
    assert counts[0] == pytest.approx(counts[1], rel=0.02)
    assert error(*results) < 0.02
