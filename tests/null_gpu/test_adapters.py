"""Merging adapters on a GPU."""

import json

import pytest

from llm_quant.cli.main import main
from tests.null_gpu.test_costs import LLAMA_7B, flags
from tests.null_gpu.training import ORDINARY, count_steps


@pytest.mark.full
@pytest.mark.parametrize("compiled", [False, True])
def test_merging_makes_the_host_wait_no_more_and_fits_the_plan(compiled, null_gpus, capsys):
    settings = {"model.depth": 2, "STORED_WEIGHTS": "q4_0", "quantization": dict(type="q4_0", server=None)}
    argv = flags(LLAMA_7B.with_name("llama_7b_lora.py"), {**settings, "DATA": None, "COMPILE": compiled})
    (steps,) = null_gpus("H100").call(count_steps, argv)
    assert steps[ORDINARY].waits_before_update == 0
    assert main(["plan", *argv, "--gpu=H100", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["peak_memory_bytes"]
    assert planned == pytest.approx(max(step.peak_bytes for step in steps), rel=0.1)
