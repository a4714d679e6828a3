"""A size that is a slip is refused by its limit, before anything of that size is built or counted through."""

import pytest

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.errors import InputError
from llm_quant.run_setup.check.run import check_run
from tests.train import TINY

HUGE = 10**9


def transformers(**config):
    return f"model=dict(type='TransformersLM', config={config})"


@pytest.mark.parametrize(
    ("key", "most"),
    [
        ("BATCH_SIZE", 2**24),
        ("gradient_accumulation", 2**24),
        ("NUM_MICRO_BATCHES", 2**24),
        ("schedule.num_microbatches", 2**24),
        ("SEQ_LENGTH", 2**27),
        ("LOADER_WORKERS", 2**10),
        ("parallel.pipeline", 2**20),
        ("parallel.tensor.size", 2**20),
        ("parallel.tensor.depth", 2**20),
        ("model.depth", 2**12),
        ("model.hidden_size", 2**20),
        ("model.num_heads", 2**20),
        ("model.mlp_ratio", 2**24 // 32),
        ("model.vocab_size", 2**26),
        ("model.max_position_embeddings", 2**27),
        ("NUM_EPOCHS", 10**12),
    ],
)
def test_each_size_has_a_limit(key, most):
    with pytest.raises(InputError, match=f"{key} = {most + 1}: it must be at most {most:,}"):
        check_run(load_config(TINY, [f"{key}={most + 1}"]), 1)


@pytest.mark.parametrize(
    ("overrides", "world_size", "message"),
    [
        ([], HUGE, "at most 1,048,576 ranks"),
        (["BATCH_SIZE=65536", "gradient_accumulation=65536"], 1, "at most 16,777,216 sequences"),
        ([f"MAX_STEPS={10**400}"], 1, "it must be a whole number"),
        (["model.mlp_ratio=1e308"], 1, "it must be at most"),
        (["parallel.tensor=17"], 720720, "The nearest that fit 720,720 ranks"),
        (
            [transformers(model_type="gpt2"), "model.depth=1000000"],
            1,
            "n_layer = 1000000: it must be at most",
        ),
        ([transformers(model_type="llama", intermediate_size=HUGE)], 1, "intermediate_size = 1000000000: it"),
        ([transformers(model_type="mixtral", num_local_experts=10**5)], 1, "num_local_experts = 100000: it"),
        (
            [transformers(model_type="gemma3", text_config=dict(num_hidden_layers=HUGE))],
            1,
            "text_config.num_hidden_layers = 1000000000: it must be at most",
        ),
    ],
)
def test_so_do_products_ranks_and_transformers_sizes(overrides, world_size, message):
    with pytest.raises(InputError, match=message):
        check_run(load_config(TINY, overrides), world_size)


@pytest.mark.parametrize("setting", [f"BATCH_SIZE={HUGE}", "model.depth=1000000"])
@pytest.mark.parametrize("command", ["train", "plan", "sweep"])
def test_every_command_refuses_them(tmp_path, capsys, command, setting):
    config = [str(TINY)] if command == "sweep" else [f"--config={TINY}"]
    out = [] if command == "plan" else [f"--out={tmp_path}/out"]
    assert main([command, *config, *out, f"--set={setting}"]) == 2
    assert "it must be at most" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_largest_real_runs_are_within_them():
    sizes = dict(
        depth=1000, hidden_size=25600, num_heads=160, vocab_size=10**6, max_position_embeddings=10**7
    )
    overrides = [f"model.{key}={value}" for key, value in sizes.items()]
    setup = check_run(load_config(TINY, [*overrides, "SEQ_LENGTH=10000000", f"EVAL_BATCHES={HUGE}"]), 200_000)
    assert setup.spec.params > 7 * 10**12 and setup.layout.global_batch == 800_000
