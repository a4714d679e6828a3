"""An old form gives the run that its form of today gives, and is recorded as it was written."""

import dataclasses
import json
import sys

import pytest

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.errors import InputError

BASE = "BATCH_SIZE = 4\nSEQ_LENGTH = 64\nmodel = dict(type='QuantGPT')\n"
OLD_ZERO = "zero = dict(optimizer_config=dict(cpu_offload=True))"
STAGES = "parallel = dict(pipeline=dict(size=2))"


@pytest.fixture
def load(tmp_path):
    def load(more):
        (tmp_path / "config.py").write_text(BASE + more)
        return load_config(tmp_path / "config.py")

    return load


@pytest.mark.parametrize(
    ("old", "new", "notice"),
    [
        (OLD_ZERO, "zero = dict(stage=3)", "optimizer_config.cpu_offload"),
        (f"{OLD_ZERO}; {STAGES}", f"zero = dict(stage=1); {STAGES}", "runs as dict(stage=1)."),
        (
            f"{OLD_ZERO}; parallel = dict(tensor=2)",
            "zero = dict(stage=1); parallel = dict(tensor=2)",
            "stage=1",
        ),
        (
            f"schedule = dict(type='InterleavedPipelineSchedule', num_microbatches=4); {STAGES}",
            f"NUM_MICRO_BATCHES = 4; {STAGES}",
            "runs as 1F1B",
        ),
        ("model = dict(model, num_chunks=2)", "", "model.num_chunks is not used"),
        ("parallel = dict(data=2)", "", "parallel.data is not used"),
        (
            "fp16 = dict(init_scale=8, clip_grad_norm=0.5, verbose=True)",
            "fp16 = dict(initial_scale=8); clip_grad_norm = 0.5",
            "fp16.verbose",
        ),
    ],
)
def test_an_old_form_runs_as_todays_and_says_so(load, old, new, notice):
    translated, today, written = load(old), load(new), {}
    exec(BASE + old, {}, written)
    assert dataclasses.replace(translated, values=today.values, notices=()) == today
    assert notice in " ".join(translated.notices) and translated.values == written


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("schedule = dict(num_microbatches=2); NUM_MICRO_BATCHES = 4", "schedule.num_microbatches differ"),
        ("fp16 = dict(clip_grad_norm=1); clip_grad_norm = 0", "fp16.clip_grad_norm differ"),
        ("fp16 = dict(init_scale=-1)", "line 4: fp16.init_scale = -1"),
        ("zero = dict(model_confg={})", "Did you mean model_config"),
    ],
)
def test_a_mistake_is_named_in_the_files_own_words(load, more, message):
    with pytest.raises(InputError, match=message):
        load(more)


def test_deepspeeds_fp16_dict(load):
    given = "fp16=True, loss_scale=0, loss_scale_window=1000, initial_scale_power=12, min_loss_scale=1"
    config = load(f"fp16 = dict({given}, enabled=True)")
    assert config.amp_mode == "naive" and not config.notices
    assert config.loss_scale == dict(growth_interval=1000, initial_scale=4096, min_scale=1)
    off = load(f"fp16 = dict({given}, enabled=False)")
    assert (off.amp_mode, off.loss_scale) == (None, {}) and "switched off" in off.notices[0]
    with pytest.raises(InputError, match="sets min_scale a second time"):
        load(f"fp16 = dict({given}, min_scale=2)")


OLD = "BATCH_SIZE = 8\nSEQ_LEN = 32\nTOKENIZER = 'bytes'\n"


def plan_of(folder, capsys, text, ranks=1):
    (config := folder / "old.py").write_text(OLD + text)
    code = main(["plan", f"--config={config}", f"--world-size={ranks}", "--json"])
    captured = capsys.readouterr()
    return captured.err if code else {**json.loads(captured.out), "notices": captured.err}


@pytest.mark.parametrize(
    "lines",
    [
        "from model_zoo.gpt.gpt import GPTLMLoss, gpt2_small\nloss = dict(type=GPTLMLoss)",
        "from model_zoo.gpt import gpt\ngpt2_small = gpt.gpt2_small",
        "from model_zoo.gpt import gpt2_small_pipeline as gpt2_small",
        "from titans.model.gpt import gpt2_small\n"
        "from titans.loss.vocab_cross_entropy import vocab_parallel_cross_entropy\n"
        "loss_fn = dict(type=vocab_parallel_cross_entropy)\nparallel = dict(pipeline=2)",
    ],
)
def test_the_older_homes_of_titans_gpt(tmp_path, capsys, lines):
    assert plan_of(tmp_path, capsys, f"{lines}\nmodel = dict(type=gpt2_small)", 2)["params"] == 124_475_904


def test_titans_older_name_for_the_width(tmp_path, capsys):
    text = "from titans.model.gpt import GPT\nmodel = dict(type=GPT, {}=96, depth=1)"
    assert plan_of(tmp_path, capsys, text.format("dim")) == plan_of(
        tmp_path, capsys, text.format("hidden_size")
    )
    assert "two names of one setting" in plan_of(tmp_path, capsys, text.format("hidden_size=48, dim"))


def test_zero_by_its_level(tmp_path, capsys):
    zero = "zero = dict(level=2, cpu_offload=True, clip_grad=1.0)\nmodel = dict(type='gpt2_small')"
    plan = plan_of(tmp_path, capsys, zero, 2)
    assert "ZeRO 2" in plan["settings"] and "Not used: zero.cpu_offload" in plan["notices"]
    assert load_config(tmp_path / "old.py").clip_grad_norm == 1


def test_a_config_imports_from_the_working_folder(tmp_path, capsys, monkeypatch):
    for folder in ("configs", "our_old_sizes"):
        (tmp_path / folder).mkdir()
    (tmp_path / "our_old_sizes/__init__.py").write_text("SMALL = dict(type='QuantGPT', depth=1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each not in ("", ".")])
    assert plan_of(tmp_path / "configs", capsys, "from our_old_sizes import SMALL as model")["params"] > 0


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("from model import GPT2_small_pipeline_hybrid", "quant_gpt2_*"),
        ("from model.pipeline_gpt1d import GPT2_small_pipeline_1D", "quant_gpt2_*"),
        ("from colossalai.kernel import LayerNorm", "remove the import"),
    ],
)
def test_an_import_that_cannot_run_is_refused_with_its_replacement(tmp_path, capsys, line, advice):
    message = plan_of(tmp_path, capsys, line)
    assert "old.py, line 4" in message and advice in message


def test_a_total_batch_is_divided_among_the_ranks(tmp_path, capsys):
    text = "model = dict(type='gpt2_small')\nTOTAL_BATCH_SIZE = {}\ngradient_accumulation = {}"
    for total, accumulation in ((8, 1), (16, 2)):
        plan = plan_of(tmp_path, capsys, text.format(total, accumulation), 4)
        assert plan["global_batch"] == total and "each of 4 takes 2" in plan["notices"]
    assert plan_of(tmp_path, capsys, text.format(32, 1), 4)["global_batch"] == 32
    assert "64 data-parallel ranks cannot share it" in plan_of(tmp_path, capsys, text.format(8, 1), 64)


def test_plans_suggestions_keep_a_divided_batch(tmp_path, capsys):
    (config := tmp_path / "old.py").write_text(
        f"{OLD}BATCH_SIZE = TOTAL_BATCH_SIZE = 64\ngradient_accumulation = 2\nSEQ_LEN = 1024\n"
        "model = dict(type='quant_gpt2_small')"
    )
    plan = ["plan", f"--config={config}", "--world-size=2", "--gpu=A10", "--json"]
    assert main(plan) == 0
    alternatives = json.loads(capsys.readouterr().out)["alternatives"]
    assert alternatives
    for each in alternatives:
        assert main([*plan, *(f"--set={flag}" for flag in each["set"])]) == 0
        assert json.loads(capsys.readouterr().out)["global_batch"] == 128
