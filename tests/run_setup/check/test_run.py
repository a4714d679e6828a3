"""What is refused before any work, and how."""

import pytest

from llm_quant.config import load_config
from llm_quant.errors import InputError
from llm_quant.run_setup.check.run import check_run
from tests.train import TINY, train, write_config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"SEQ_LENGTH": 32}, "SEQ_LENGTH = 32 is more than model.max_position_embeddings = 16"),
        ({"model.vocab_size": 200}, "TOKENIZER bytes has 256 ids, and model.vocab_size is 200"),
        ({"model.num_heads": 5}, "The nearest that does is 4"),
        ({"model.dpeth": 2}, "Did you mean depth?"),
        ({"model.type": "quant_gpt2_smal"}, "Did you mean quant_gpt2_small?"),
        ({"model.type": "gpt2_small", "model.head_dtype": "bf16"}, "or use quant_gpt2_small"),
        ({"model.dtype": "int8"}, "Fewer bits come from a recipe"),
        ({"BATCH_SIZE": 4096}, "one step takes 65,536"),
        ({"DATA": "nowhere.jsonl"}, "nowhere.jsonl"),
        ({"quantization": {"blocks.7": "int8"}}, "matches no linear or embedding layer"),
        ({"NUM_MICRO_BATCHES": 3}, "The nearest that do: 2, 4"),
        ({"optimizer.type": "SGD", "model.dtype": "bf16", "WEIGHT_UPDATE": "nearest"}, "needs Adam"),
        ({"hooks": [dict(type="WandbHok")]}, "Did you mean WandBHook?"),
        ({"hooks": [dict(type="WandBHook", projet="x")]}, "unexpected keyword argument 'projet'"),
        ({"hooks": "[dict(type='WeightNormHook', every=0)]"}, "every must be a whole number"),
        ({"SEED": 2**40}, "must be at most 4,294,967,295"),
        ({"loss": 3}, "loss = 3"),
        ({"INIT_FROM": "./nowhere"}, "INIT_FROM ./nowhere: there is no such folder"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(tmp_path, capsys, settings, message):
    train(tmp_path / "run", settings, code=2)
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "world_size", "message"),
    [
        (
            ["parallel.tensor=2"],
            3,
            "and there are 3. The nearest that fit 3 ranks: tensor 1 (1d) × pipeline 1.",
        ),
        (
            ["parallel.tensor=8"],
            8,
            "num_heads = 4 to be a multiple of 8. The nearest that fit 8 ranks: tensor 4",
        ),
        (
            ["parallel.pipeline=4"],
            4,
            "model.depth = 2. The nearest that fit 4 ranks: tensor 1 (1d) × pipeline 2",
        ),
        (
            ["parallel.tensor=dict(size=2, mode='2d')"],
            4,
            "needs a square. The nearest that fit 4 ranks: tensor 2",
        ),
        (["parallel.tensor=dict(size=8, mode='3d')", "BATCH_SIZE=2"], 8, "the micro-batch = 2"),
        (["parallel.tensor=2", "zero.stage=3"], 4, "Use stage 1"),
        (["parallel.pipeline=2", "zero.stage=2"], 4, "Use stage 1"),
        (["parallel.pipeline=2", "NUM_MICRO_BATCHES=1"], 2, "Use at least 2"),
        (["zero.stage=3", "model.type=gpt2_small"], 2, "Use model.type = quant_gpt2_small"),
        (["parallel.pipeline=2", "BATCH_SIZE=1"], 2, "BATCH_SIZE = 1 cannot fill 2 pipeline stages"),
        (["parallel.tensor=dict(size=2, mode='2.5d', depth=2)"], 2, "a square above 1"),
        (["parallel.tensor=3", "zero.stage=2"], 2, "tensor 2 (1d) × pipeline 1; tensor 1 (1d) × pipeline 1."),
        (["zero.stage=1", "optimizer.type=Adafactor"], 2, "Use Adam, AdamW, Muon or SGD"),
    ],
)
def test_a_layout_that_cannot_run_names_one_that_can(overrides, world_size, message):
    with pytest.raises(InputError) as refusal:
        check_run(load_config(TINY, overrides), world_size)
    assert message in str(refusal.value)


def test_a_factory_of_ones_own_may_wrap_ours(tmp_path):
    wrapper = "from llm_quant.models import quant_gpt3\nmodel = dict(type=lambda: quant_gpt3(vocab_size=256))"
    assert check_run(load_config(write_config(tmp_path, wrapper)), 1).spec.hidden_size == 12288
    with pytest.raises(InputError, match="gives a Identity"):
        check_run(
            load_config(write_config(tmp_path, "import torch\nmodel = dict(type=torch.nn.Identity)")), 1
        )


def test_titans_sharded_layers_refuse_a_loss_that_would_see_a_slice(tmp_path):
    config = write_config(tmp_path, "def loss(logits, labels): return logits.mean()")
    with pytest.raises(InputError, match="a loss of your own under tensor parallelism"):
        check_run(load_config(config, ["model.type=GPT", "parallel.tensor=2"]), 2)


@pytest.mark.parametrize(("kind", "ranks", "stage"), [("GPT", 1, 0), ("GPT", 2, 2), ("QuantGPT", 2, 3)])
def test_the_old_form_of_zero_takes_the_most_that_the_model_can(kind, ranks, stage):
    config = load_config(TINY, [f"model.type={kind}", "zero=dict(model_config=dict())"])
    assert check_run(config, ranks).layout.parallel.zero == stage


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "from titans.loss.lm_loss import GPTLMLoss\nloss = dict(type=GPTLMLoss, smoothing=0.1)",
            "takes none",
        ),
        ("hooks = [dict(type='TensorBoardHook', directory=name) for name in 'ab']", "another `directory`"),
    ],
)
def test_an_argument_that_would_be_dropped_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        check_run(load_config(write_config(tmp_path, text)), 1)


MISTRAL = (
    "model=dict(type='TransformersLM', depth=1, config=dict(model_type='mistral', torch_dtype='bfloat16'))"
)


@pytest.mark.parametrize(
    ("overrides", "world_size", "notice"),
    [
        (["parallel.tensor.mode=2d"], 1, 'parallel.tensor.mode = "2d" is not used'),
        (["schedule.scatter_gather_tensors=True"], 1, "Not used: schedule.scatter_gather_tensors"),
        (["schedule.type=NonPipelineSchedule", "parallel.pipeline=2"], 2, "schedule.type is not used"),
        (["model.type=GPT", "model.fuse_scale_mask_softmax=True"], 1, "fuse_scale_mask_softmax is not used"),
        pytest.param([MISTRAL], 1, "torch_dtype = bfloat16 is not used", marks=pytest.mark.slow),
        pytest.param([MISTRAL, "model.sliding_window=None"], 1, "so it stays 4096", marks=pytest.mark.slow),
    ],
)
def test_a_setting_without_effect_gets_a_notice(overrides, world_size, notice):
    assert notice in " ".join(check_run(load_config(TINY, overrides), world_size).notices)


LISTED = """
from colossalai.legacy.trainer.hooks import BaseHook
from logging_hooks import WandBHook

class Look(BaseHook):
    def before_train(self, trainer):
        print([(each.run_id, each.priority) for each in trainer.hooks if isinstance(each, WandBHook)])

hooks = [WandBHook(run_id="mine"), Look(priority=0)]
hooks[0].priority = 150
"""


def test_an_instance_of_our_hooks_keeps_its_id_and_priority(tmp_path, capsys):
    train(tmp_path / "run", {"MAX_STEPS": 1}, config=write_config(tmp_path, LISTED))
    assert "[('mine', 150)]" in capsys.readouterr().out
