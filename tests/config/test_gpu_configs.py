"""The configs and the sweep that are sized for a GPU."""

from pathlib import Path

import pytest

from llm_quant.config import load_config
from llm_quant.run_setup.check.run import check_run
from tests.experiments.sweeps import sweep
from tests.train import TEXT

CONFIGS = Path(__file__).parents[2] / "configs"
PADDING = 50304 - 50257


@pytest.mark.parametrize(
    ("size", "openais_params", "heads"), [("small", 124_439_808, 12), ("medium", 354_823_168, 16)]
)
def test_the_models_are_openais_with_a_padded_vocabulary(size, openais_params, heads):
    setup = check_run(load_config(CONFIGS / f"gpu/gpt2_{size}.py", ["TOKENIZER=bytes"]), 1)
    spec, tokens = setup.spec, setup.layout.global_batch * setup.config.seq_length
    assert (spec.params - PADDING * spec.hidden_size, spec.num_heads) == (openais_params, heads)
    assert tokens == 131_072 and round(setup.config.values["MAX_STEPS"] * tokens / spec.params) == 20


def test_the_sweep_plans(tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text(TEXT.read_text() * 20)
    options = ["--dry-run", "--set=TOKENIZER=bytes"]
    manifest = sweep(CONFIGS / "sweeps/gpu_precision.py", tmp_path / "out", *options, data=corpus)
    variants = ("bf16", "int8", "fp8", "fp8_rowwise")
    assert list(manifest.points) == [f"{variant}-seed{seed}" for seed in (1, 2, 3) for variant in variants]
