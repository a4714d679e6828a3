"""An old form gives the run that its form of today gives, and is recorded as it was written."""

import dataclasses

import pytest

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
