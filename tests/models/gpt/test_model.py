import itertools
import math

import pytest
import torch

from llm_quant.errors import InputError
from llm_quant.models import QuantGPT
from llm_quant.models.protocol import COMPONENT_DTYPES
from llm_quant.precision import RECIPES, Adam, apply_quantization
from llm_quant.precision.formats.dtypes import DTYPES
from tests.models.tools import TINY, all_gradients, tiny_gpt, tokens
from tests.precision.tools import (
    assert_equal,
    in_16_bits,
    native_and_emulated,
    on_each_device,
    relative_error,
    set_native,
)

DROPOUT = dict(dropout=0.2, embedding_dropout=0.2, attention_dropout=0.2)


def test_weights_start_as_gpt2s():
    model = tiny_gpt(hidden_size=64, max_position_embeddings=64, padding_idx=3)
    for name, param in model.named_parameters():
        if param.dim() == 1:
            assert (param == ("norm" in name and "weight" in name)).all(), name
            continue
        std = 0.02 / math.sqrt(2 * 2) if "dense" in name or "linear_2" in name else 0.02
        assert param.std().item() == pytest.approx(std, rel=0.05), name
        assert param.mean().abs() < std / 15, name
    assert not model.embed.word_embeddings.weight[3].any()
    assert not model.blocks[0].attn.dense.weight.equal(model.blocks[1].attn.dense.weight)
    assert model.head.weight is model.embed.word_embeddings.weight
    ids = torch.randint(50, (8, 32))
    assert model(ids, ids).item() == pytest.approx(math.log(50), abs=0.1)


def seeded(seed, **arguments):
    torch.manual_seed(seed)
    return QuantGPT(**TINY, **arguments).state_dict()


@in_16_bits
def test_initial_weights_follow_the_seed_and_not_the_dtype(dtype):
    assert_equal(seeded(1, dtype=dtype), {name: value.to(dtype) for name, value in seeded(1).items()})
    assert not seeded(1)["head.weight"].equal(seeded(2)["head.weight"])


@pytest.mark.gpu
def test_initial_weights_do_not_depend_on_the_device():
    with torch.device("cuda"):
        on_gpu = seeded(1)
    assert all(value.is_cuda for value in on_gpu.values())
    assert_equal(on_gpu, seeded(1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "name"), [("fp32", None), ("bf16", None), ("fp16", None), ("bf16", "int8"), ("bf16", "fp8")]
)
def test_the_host_never_waits_for_the_gpu_in_a_step(dtype, name):
    model, ids = tiny_gpt("cuda", dtype=dtype, **DROPOUT), tokens("cuda")
    apply_quantization(model, dict(decoder=name, head=name))
    optimizer = Adam(model.parameters())
    try:
        for mode in ("default", "error"):  # the first step tries kernels out, and uploads its noise
            torch.cuda.set_sync_debug_mode(mode)
            model(ids, ids, loss_scale=1.0).backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all_gradients(model).isfinite().all()


def test_a_position_sees_no_later_one():
    model, ids = tiny_gpt(), tokens()
    changed = torch.cat([ids[:, :6], (ids[:, 6:] + 1) % 50], dim=1)
    assert_equal(model(changed)[:, :6], model(ids)[:, :6])
    assert relative_error(model(changed)[:, 6:], model(ids)[:, 6:]) > 0.1


def test_a_sequence_beyond_the_position_table_is_refused():
    with pytest.raises(InputError, match=r"13 tokens.*max_position_embeddings = 12"):
        tiny_gpt()(torch.zeros(1, 13, dtype=torch.long))


@pytest.mark.parametrize("key", DROPOUT)
def test_each_dropout_acts_in_training_only(key):
    model, plain = tiny_gpt(**{key: 0.5}), tiny_gpt()(tokens())
    assert relative_error(model(tokens()), plain) > 1e-3
    assert_equal(model.eval()(tokens()), plain)


@pytest.fixture(scope="module")
def in_fp32():
    model = tiny_gpt()
    loss = model(tokens(), tokens())
    loss.backward()
    return loss.item(), all_gradients(model)


MIXES = [
    # The unmarked ones, a ninth of all, hold every pairing of two components' dtypes.
    pytest.param(
        [list(DTYPES)[index] for index in (a, b, c, d)],
        marks=() if (c, d) == ((a + b) % 3, (a + 2 * b) % 3) else pytest.mark.full,
    )
    for a, b, c, d in itertools.product(range(3), repeat=4)
]


@on_each_device
@native_and_emulated
@pytest.mark.parametrize("mix", MIXES, ids="-".join)
def test_any_mix_of_dtypes_is_close_to_fp32(mix, native, device, in_fp32, monkeypatch):
    set_native(monkeypatch, *DTYPES.values() if native else ())
    model, ids = tiny_gpt(device, **dict(zip(COMPONENT_DTYPES, mix, strict=True))), tokens(device)
    embed, decoder, norm, head = (DTYPES[name] for name in mix)
    for name, param in model.named_parameters():
        assert param.dtype == (norm if "norm" in name else embed if "embed" in name else decoder), name
    assert model(ids).dtype == head
    loss = model(ids, ids)
    (loss * 256).backward()
    tolerance = 0.02 if "bf16" in mix else 0.003
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(in_fp32[0], abs=tolerance / 10)
    assert relative_error(all_gradients(model) / 256, in_fp32[1]) < tolerance


def saved_for_backward(model, ids):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()), lambda each: each):
        model(ids, ids)
    return sum(sizes)


@on_each_device
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("quantization", [None, "nvfp4"])
def test_checkpointing_gives_the_same_gradients_with_dropout(quantization, offload, device):
    def gradients(**arguments):
        model = tiny_gpt(device, **DROPOUT, **arguments)
        apply_quantization(model, quantization)
        model(tokens(device), tokens(device)).backward()
        return all_gradients(model)

    assert relative_error(gradients(checkpoint=True, activation_offload=offload), gradients()) < 1e-5


def test_checkpointing_keeps_less():
    kept, plain = (saved_for_backward(tiny_gpt(checkpoint=on), tokens()) for on in (True, False))
    assert kept < plain / 4


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        ("bf16", "int8"),
        ("fp16", None),
        *(pytest.param(dtype, name, marks=pytest.mark.full) for dtype in DTYPES for name in RECIPES),
    ],
)
def test_a_batch_can_be_learnt(dtype, name, device):
    model, ids = tiny_gpt(device, dtype=dtype, depth=1), tokens(device)
    apply_quantization(model, dict(embed=name, decoder=name, head=name))
    optimizer = Adam(model.parameters(), lr=0.02)
    for _ in range(25):
        optimizer.zero_grad()
        (model(ids, ids, loss_scale=256) * 256).backward()
        optimizer.step(grad_factor=1 / 256)
    assert model(ids, ids) < math.log(50) / 2
