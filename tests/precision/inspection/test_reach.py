"""A recipe that misses some of the weights that it names is reported with its share."""

import pytest
import torch
from torch import nn

from llm_quant.cli.main import main
from llm_quant.precision.inspection.reach import warn_of_unreached_weights
from tests.train import TEXT, train, write_config

MAMBA = """
model = dict(type="TransformersLM", config=dict(model_type="mamba"), hidden_size=32, depth=1, vocab_size=256)
"""


@pytest.mark.parametrize(
    ("quantization", "shares"),
    [
        ("int8", ["11.1%"]),
        ({"mlp": "int8"}, ["0.0%"]),
        ({"attn": "int8"}, []),
        ({"decoder": "int8", "mlp": None}, []),
    ],
)
def test_only_the_weights_that_a_key_names_count(caplog, quantization, shares):
    mlp = nn.ModuleDict(dict(router=nn.Linear(4, 4), experts=nn.ParameterList([torch.ones(8, 4, 4)])))
    warn_of_unreached_weights(nn.ModuleDict(dict(attn=nn.Linear(4, 4), mlp=mlp)), quantization)
    assert [each.split()[3] for each in caplog.messages] == shares
    assert all(each.endswith("mlp.experts.") for each in caplog.messages)


@pytest.mark.slow
def test_every_command_gives_the_share(tmp_path, capsys):
    run = train(
        tmp_path / "run", {"MAX_STEPS": 1, "quantization": "nvfp4"}, config=write_config(tmp_path, MAMBA)
    )
    # Its linear layers have 8,448 weights, its convolution 64 × 4 and its A 64 × 16.
    notice = "nvfp4 reaches only 86.8% of the weights"
    assert capsys.readouterr().out.count(notice) == 1
    for command in ("eval", "sensitivity"):
        assert (
            main([command, str(run.path), f"--data={TEXT}", "--max-windows=1", "--quantization=nvfp4"]) == 0
        )
        assert notice in capsys.readouterr().err
