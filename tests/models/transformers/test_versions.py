"""What transformers 4 and 5 write differently. Each test holds under both."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from llm_quant.compat.transformers_5 import is_transformers_5
from llm_quant.errors import InputError
from llm_quant.models import TransformersLM
from tests.models.transformers.test_model import FAMILIES, IDS, LLAMA, SMALL, build, theirs

HALVING = [1, 1 / 2, 1 / 4, 1 / 8]  # the frequencies of 8 dimensions at a base of 16


def frequencies(model):
    found = [value.tolist() for name, value in model.named_buffers() if name.endswith("inv_freq")]
    return [pytest.approx(each) for each in found]


def saved(folder, family, **settings):
    AutoConfig.for_model(**{**FAMILIES[family], **settings}).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "key", "beside"),
    [
        ("llama", "rope_theta", {}),
        ("gpt_neox", "rotary_emb_base", dict(rotary_pct=1.0)),
        ("phi", "rope_theta", dict(partial_rotary_factor=1.0)),
        ("gemma3", "rope_theta", {}),
        ("gemma3", "rope_local_base_freq", {}),
    ],
)
def test_a_rotary_base_may_be_written_by_hand_or_override_a_saved_one(tmp_path, family, key, beside):
    settings = {key: 16.0, **beside}
    by_hand = TransformersLM({**FAMILIES[family], **settings}, **SMALL)
    overridden = TransformersLM(saved(tmp_path, family, **{key: 500.0}), **settings, **SMALL)
    assert HALVING in frequencies(by_hand) and HALVING not in frequencies(build(family))
    assert all(map(torch.equal, by_hand.buffers(), overridden.buffers()))


def test_scaling_can_be_added_and_taken_away_and_the_base_stays(tmp_path):
    scaling = dict(rope_type="linear", factor=4.0)
    added = TransformersLM(saved(tmp_path, "llama", rope_theta=16.0), rope_scaling=scaling, **SMALL)
    assert [each / 4 for each in HALVING] in frequencies(added)
    assert HALVING in frequencies(TransformersLM(added.spec.saved_config(), rope_scaling=None))


def test_a_dict_of_the_config_is_left_as_it_was():
    config = {**FAMILIES["llama"], "rope_scaling": dict(rope_type="linear", factor=4.0)}
    before = copy.deepcopy(config)
    TransformersLM(config, **SMALL)
    assert config == before


@pytest.mark.parametrize(
    ("family", "key"), [("opt", "rope_theta"), ("llama", "rotary_pct"), ("llama", "partial_rotary_factor")]
)
def test_a_rotary_setting_that_the_family_would_not_read_is_refused(family, key):
    with pytest.raises(InputError, match=f"model.{key} is not a setting"):
        build(family, **{key: 0.5})


def test_a_dtype_inside_the_config_is_refused():
    with pytest.raises(InputError, match=r"config\.dtype is not a setting"):
        TransformersLM({**FAMILIES["llama"], "dtype": "bfloat16"}, **SMALL)


def test_a_saved_gemma_3_takes_another_depth_and_pattern_of_windows(tmp_path):
    sizes = {**SMALL, "depth": 3}
    model = TransformersLM(saved(tmp_path, "gemma3"), sliding_window_pattern=3, **sizes)
    assert [bool(block.self_attn.sliding_window) for block in model.blocks] == [True, True, False]


def test_experts_may_be_counted_by_the_familys_own_name():
    config = dict(model_type="qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8)
    assert TransformersLM({**config, **LLAMA}, **SMALL).blocks[0].mlp.gate.weight.shape == (3, 32)


@pytest.mark.parametrize(
    ("family", "settings"), [("mixtral", dict(num_local_experts=12)), ("gpt_neox", {}), ("gemma3", {})]
)
def test_files_are_read_and_written_as_transformers_does(tmp_path, family, settings):
    reference = theirs(build(family, **settings))
    reference.save_pretrained(tmp_path)
    model = TransformersLM(pretrained=tmp_path).eval()
    torch.testing.assert_close(model(IDS), reference(IDS).logits)
    _, written = model.to_transformers({name: param.data for name, param in model.named_parameters()})
    save_file(written, tmp_path / "ours.safetensors")
    ours, expected = (load_file(tmp_path / f"{name}.safetensors") for name in ("ours", "model"))
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


@pytest.mark.skipif(is_transformers_5(), reason="transformers 5 reads them")
def test_transformers_4_refuses_rotary_settings_by_type_of_layer(tmp_path):
    config = {**FAMILIES["gemma3"], "rope_parameters": dict(full_attention=dict(rope_theta=16.0))}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="one dict for all layers"):
        TransformersLM(tmp_path, **SMALL)
