"""titans' own GPT starts from the same weights in every dtype and layout."""

import pytest
import torch

from llm_quant.cli.main import main
from llm_quant.colossal.world import launch
from llm_quant.config import load_config
from llm_quant.run_setup.check.run import check_run
from tests.ranks import run_ranks
from tests.train import TINY, train, write_config

# One step that is too small to move a weight.
UNMOVED = {"model.type": "GPT", "MAX_STEPS": 1, "optimizer": dict(type="SGD", lr=1e-30), "SEED": 7}


def drawn_by_titans():
    world = launch(seed=7)
    from titans.model.gpt import GPT

    arguments = {key: value for key, value in load_config(TINY).model.items() if key != "type"}
    weights = {
        name.replace(".module", ""): each.detach() for name, each in GPT(**arguments).named_parameters()
    }
    world.close()
    return weights


@pytest.fixture(scope="module")
def titans():
    return run_ranks(drawn_by_titans, 1)[0]


@pytest.mark.parametrize(
    ("ranks", "dtype", "settings"),
    [
        (1, torch.float32, {}),
        (1, torch.bfloat16, {}),
        (1, torch.float16, {"model.fuse_scale_mask_softmax": True}),
        pytest.param(2, torch.bfloat16, {"parallel.tensor": 2}, marks=pytest.mark.slow),
        pytest.param(2, torch.float32, {"zero.stage": 2}, marks=pytest.mark.full),
        pytest.param(4, torch.float32, {"parallel.tensor": dict(size=4, mode="2d")}, marks=pytest.mark.full),
    ],
)
def test_the_first_weights_are_titans_own_in_fp32_rounded(tmp_path, titans, ranks, dtype, settings):
    run = train(tmp_path, {**UNMOVED, "model.dtype": dtype, **settings}, ranks)
    rounded = {name: value.to(dtype) for name, value in titans.items()}
    torch.testing.assert_close(run.weights, rounded, rtol=0, atol=1e-20)


def test_with_a_pipeline_it_runs_as_ours(tmp_path, capsys):
    text = (
        "from titans.model.gpt import gpt2_small\nmodel = dict(type=gpt2_small)\nparallel = dict(pipeline=2)"
    )
    config = write_config(tmp_path, text)
    assert main(["plan", f"--config={config}", "--world-size=2"]) == 0
    assert "so it runs as quant_gpt2_small" in capsys.readouterr().err
    setup, ours = (check_run(load_config(config, each), 2) for each in ([], ["model.type=quant_gpt2_small"]))
    assert (setup.model.name, setup.spec, setup.layout) == (ours.model.name, ours.spec, ours.layout)
