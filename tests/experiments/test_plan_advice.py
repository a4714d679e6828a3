import pytest

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.experiments.plan.estimate import Planner
from llm_quant.run_setup.check.run import check_run
from tests.experiments.test_plan import CONFIGS, overrides, plan  # noqa: F401 - a fixture
from tests.train import TINY, train

# ruff: noqa: F811

LLAMA_7B, ADAPTERS_7B = CONFIGS / "llama_7b.py", CONFIGS / "llama_7b_lora.py"
PLAIN = {"STORED_WEIGHTS": None, "STEP_IN_BACKWARD": False, "optimizer.type": "AdamW"}


def assert_offers_fit(plan, config, settings, *flags):
    offers = plan(config, settings, *flags)["alternatives"]
    for each in offers:
        own = [f"--world-size={each['world_size']}", *(f"--set={text}" for text in each["set"])]
        again = plan(config, settings, *flags, *own)
        assert again["fits"] and again["peak_memory_bytes"] == each["peak_memory_bytes"]
    return offers


def test_memory_saving_settings_come_before_another_gpu_and_the_least_harmful_first(plan):
    xl = {"model.type": "quant_gpt2_xl", "SEQ_LENGTH": 1024}
    offers = assert_offers_fit(plan, CONFIGS / "gpt2_small_bf16.py", xl, "--gpu=H100", "--memory=11GiB")
    assert [each["world_size"] for each in offers] == [1] * (len(offers) - 1) + [2]
    assert "STEP_IN_BACKWARD=True" in offers[0]["set"] and not offers[0]["changes_losses"]
    assert "optimizer.type=AdamW8bit" in offers[1]["set"] and offers[1]["changes_losses"]


@pytest.mark.slow
def test_the_owner_of_an_rtx_4090_is_offered_it_before_more(plan):
    offers = assert_offers_fit(plan, LLAMA_7B, {**PLAIN, "BATCH_SIZE": 16}, "--gpu=RTX4090")
    *alone, last = offers
    assert {each["world_size"] for each in alone} == {1} and last["world_size"] > 1
    assert any("STORED_WEIGHTS=int8" in each["set"] for each in alone)
    smaller = [each for each in alone if each["global_batch"] < 16]
    assert smaller and all("STEP_IN_BACKWARD=True" in each["set"] for each in smaller)
    assert all(f"batch of {each['global_batch']}, not 16" in each["changes"][-1] for each in smaller)
    assert not all(each["within_error"] for each in alone)
    assert not any(each["trains_adapters"] for each in offers)  # nobody pretrains with them


@pytest.mark.slow
def test_adapters_come_last_on_one_gpu(plan, capsys):
    offers = assert_offers_fit(plan, LLAMA_7B, PLAIN, "--gpu=T4", "--memory=7GiB")
    assert offers[0]["changes"] == ["only adapters train", "weights rounded to 4 bits"]
    assert all(each["world_size"] > 1 for each in offers[1:])
    assert main(["plan", f"--config={LLAMA_7B}", "--gpu=RTX4090", "--memory=7GiB"]) == 0
    assert "What changes the result: only adapters train" in capsys.readouterr().out


def test_a_fine_tune_is_offered_adapters_after_what_trains_all_weights(plan, tmp_path):
    wide = {"model.hidden_size": 256}
    tuning = {**wide, "INIT_FROM": train(tmp_path, {**wide, "MAX_STEPS": 1}).path}
    limit = plan(TINY, tuning, "--gpu=H100")["peak_memory_bytes"] - 2**23
    offers = assert_offers_fit(plan, TINY, tuning, "--gpu=H100", f"--memory={limit >> 10}KiB")
    kinds = [each["trains_adapters"] for each in offers if each["world_size"] == 1]
    assert kinds[-1] and kinds.count(True) == 1 < len(kinds)


def test_accumulating_is_offered_before_rounding_where_the_step_in_backward_does_not_fit(plan):
    settings = {"STEP_IN_BACKWARD": True, "BATCH_SIZE": 4096}
    (offer,) = assert_offers_fit(plan, TINY, settings, "--gpu=H100", "--memory=100MiB")
    assert "STEP_IN_BACKWARD=False" in offer["set"] and offer["global_batch"] == 4096 and not offer["changes"]


def test_more_ranks_are_offered_without_the_step_in_backward(plan):
    *_, offer = assert_offers_fit(plan, CONFIGS / "gpt2_xl_lean.py", {}, "--gpu=H100", "--memory=4GiB")
    assert offer["world_size"] > 1 and "STEP_IN_BACKWARD=False" in offer["set"]


@pytest.mark.parametrize(
    ("share", "said"), [(1.05, "so it may not fit after all"), (0.95, "so it may fit after all"), (1.2, None)]
)
def test_a_close_call_is_called_one(plan, capsys, share, said):
    limit = f"--memory={int(share * plan(TINY, {}, '--gpu=H100')['peak_memory_bytes']) >> 10}KiB"
    assert plan(TINY, {}, "--gpu=H100", limit)["within_error"] == bool(said)
    assert main(["plan", f"--config={TINY}", "--gpu=H100", limit]) == 0
    printed = capsys.readouterr().out
    assert said in printed if said else "error" not in printed


@pytest.mark.parametrize("settings", [{"STORED_WEIGHTS": "int8"}, {"lora": dict(rank=2)}])
def test_no_layout_is_tried_that_train_would_refuse(settings):
    setup = check_run(load_config(TINY, overrides({**settings, "model.depth": 4})), 4)
    layouts = {each.division: each for each in Planner(setup).variations(4)}
    assert {zero for _, _, zero in layouts} == {0, 1, 2, 3}
    for each in layouts.values():
        check_run(load_config(TINY, [*overrides({**settings, "model.depth": 4}), *each.overrides(setup)]), 4)


@pytest.mark.parametrize(("config", "gibibytes"), [(LLAMA_7B, 16), (ADAPTERS_7B, 5)])
def test_a_7b_config_is_planned_within_its_memory_and_trains_scaled_down(plan, tmp_path, config, gibibytes):
    sized = plan(config, {}, "--gpu=RTX4090")
    assert sized["params"] == 6_738_415_616 and sized["peak_memory_bytes"] < gibibytes * 2**30
    small = {"model.hidden_size": 64, "model.depth": 1, "model.num_heads": 2, "model.vocab_size": 256}
    run = train(tmp_path, {**small, "SEQ_LENGTH": 32, "MAX_STEPS": 2}, config=config)
    assert run.summary["status"] == "finished" and len(set(run.column("decoder_layer_norm_mean"))) == 2
