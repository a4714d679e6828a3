"""Whole runs on chats, and `eval` and `generate --chat` on what they trained."""

import json
import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_quant.cli.main import main
from tests.data.chats.conftest import lines, plain, talk, with_template  # noqa: F401
from tests.models.test_packed import ROWS, build, chats, loss_alone
from tests.models.tools import NEOX, all_gradients, tiny_gpt
from tests.train import DROPOUT, TEXT, assert_same_weights, train, with_hook, write_config

ANSWERS = {"the river": "is long", "a hill": "is very steep", "the sea": "no"}
MISTRAL = """
model = dict(type="TransformersLM", config=dict(model_type="mistral", sliding_window=4, intermediate_size=48,
    num_key_value_heads=2), hidden_size=32, depth=2, num_heads=4, vocab_size=256)
"""


def masked_rows(folder, count=400, longest=16):
    """Write rows of unequal length, whose second halves count."""
    draw = random.Random(0)
    rows = [draw.choices(range(1, 256), k=draw.randint(2, longest)) for _ in range(count)]
    path = folder / "rows.jsonl"
    masked = ([-100] * (len(ids) // 2) + ids[len(ids) // 2 :] for ids in rows)
    path.write_text(
        lines(*(dict(input_ids=ids, labels=each) for ids, each in zip(rows, masked, strict=True)))
    )
    return path


def printed(capsys, *command, code=0):
    capsys.readouterr()
    assert main(list(map(str, command))) == code
    return capsys.readouterr()[bool(code)]


@pytest.mark.slow
def test_a_run_learns_answers_that_eval_scores_and_generate_gives(tmp_path, plain, capsys):  # noqa: F811
    taught, data, exported = tmp_path / "taught.jsonl", tmp_path / "chats.jsonl", tmp_path / "hf"
    for file, order in ((taught, 1), (data, -1)):
        file.write_text(lines(*({"messages": talk(*pair[::order])} for pair in ANSWERS.items())) * 4)
    sizes = {"SEQ_LENGTH": 128, "model.max_position_embeddings": 128, "model.vocab_size": plain.vocab_size}
    run = train(
        tmp_path / "run", dict(sizes, DATA=taught, VAL_DATA=data, TOKENIZER=plain.name, MAX_STEPS=120)
    )
    printed(capsys, "export", run.path, exported)
    reference, tokenizer = (
        AutoModelForCausalLM.from_pretrained(exported),
        AutoTokenizer.from_pretrained(exported),
    )

    alone = []
    for question, answer in ANSWERS.items():
        options = ("--chat", "--prompt", question, "--temperature=0")
        assert printed(capsys, "generate", run.path, *options) == f"{answer}\n"
        prompt = plain.encode(
            tokenizer.apply_chat_template(talk(answer), tokenize=False, add_generation_prompt=True)
        )
        own = plain.encode(f"{question}<|close|>")
        alone.append((torch.tensor(prompt + own), torch.tensor([-100] * len(prompt) + own)))
    assert main(["generate", str(run.path), *options, "--window=8", "--max-tokens=1"]) == 0
    assert "sees only the last 8" in capsys.readouterr().err
    score = json.loads(printed(capsys, "eval", run.path, "--data", data, "--reference", exported, "--json"))
    assert score["tokens"] == 4 * sum((labels != -100).sum() for _, labels in alone)
    assert score["loss"] == pytest.approx(loss_alone(reference, alone).item(), rel=1e-5)
    assert score["loss"] == pytest.approx(run.summary["val_loss"], rel=1e-5)
    assert abs(score["kl"]) < 1e-5 and score["top1_agreement"] == 1
    assert "--stride would cut" in printed(capsys, "eval", run.path, "--data", data, "--stride=8", code=2)
    assert "fits in 4 tokens" in printed(capsys, "eval", run.path, "--data", data, "--window=4", code=2)


def test_flops_leave_out_the_head_for_tokens_that_do_not_count(tmp_path, capsys):
    run = train(tmp_path / "run", dict(DATA=masked_rows(tmp_path), MAX_STEPS=2))
    row = run.rows[-1]
    assert 0.4 < row["counted_share"] < 0.7
    assert row["tokens_per_sec"] * row["step_time_s"] == pytest.approx(4 * 16)
    flops = run.config["flops_per_token"] - (1 - row["counted_share"]) * 6 * 256 * 32
    assert row["tflops"] * 1e12 == pytest.approx(flops * row["tokens_per_sec"])
    for options, message in [
        (["--chat", "--prompt=a"], "--chat: the tokenizer"),
        (["--chat"], "needs a message"),
        (["--system=a"], "no effect without --chat"),
        (["--window=17"], "has only 16 positions"),
    ]:
        assert message in printed(capsys, "generate", run.path, *options, code=2)


@pytest.mark.parametrize("has_text", [False, True], ids=["chats", "blend"])
def test_a_stopped_run_resumes_bit_for_bit(tmp_path, has_text):
    rows = str(masked_rows(tmp_path, count=60))  # an epoch is 4 steps, with empty rows
    data = {rows: 2, str(TEXT): 1} if has_text else rows
    settings = {"DATA": data, "gradient_accumulation": 2, **DROPOUT}
    whole = train(tmp_path / "whole", settings)
    config = with_hook(tmp_path, "if step == 6:\n    os.kill(os.getpid(), signal.SIGTERM)")
    train(tmp_path / "run", settings, config=config, code=75)
    resumed = train(tmp_path / "run", settings, config=config)
    assert resumed.column("resumed_from") and resumed.results == whole.results
    assert resumed.summary["val_loss"] == whole.summary["val_loss"]
    assert_same_weights(resumed, whole)


def test_titans_layers_refuse_chats(tmp_path, capsys):
    train(tmp_path / "run", {"DATA": masked_rows(tmp_path), "model.type": "GPT"}, code=2)
    assert "do not take chats" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.each_torch
@pytest.mark.parametrize("make", [lambda: tiny_gpt(**NEOX), lambda: build("mistral")], ids=["ours", "theirs"])
def test_other_conversations_compile_nothing_new(make):
    torch.compiler.reset()
    eager, compiled, counter, graphs = make(), make(), CompileCounterWithBackend("aot_eager"), []
    for block in compiled.blocks:
        block.compile(backend=counter, dynamic=False)
    for rows in (ROWS, [(12,)] * 3, [(1,) * 12, (6, 6), (11, 1)]):
        (inputs, labels), _ = chats(rows)
        for model in (eager, compiled):
            model(**inputs, labels=labels).backward()
        graphs.append(counter.frame_count)
    assert graphs == [1, 1, 1]
    torch.testing.assert_close(all_gradients(compiled), all_gradients(eager))


@pytest.mark.parametrize(
    "compiled", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.full)]
)
@pytest.mark.parametrize("model", ["", MISTRAL], ids=["ours", "theirs"])
def test_fast_paths_pass_the_self_check_on_chats(tmp_path, model, compiled):
    settings = dict(DATA=masked_rows(tmp_path), MAX_STEPS=4, BATCH_SIZE=16, gradient_accumulation=2)
    config = write_config(tmp_path, model)
    exact = train(tmp_path / "exact", settings, config=config)
    fast = {"COMPILE": compiled, "SAVED_ACTIVATIONS": "int8", "model.dtype": "bf16"}
    run = train(tmp_path / "run", settings | fast, config=config)
    assert "dropped_fast_paths" not in run.summary and run.column("self_check/gradient_error")[0] < 0.03
    assert run.column("loss") == pytest.approx(exact.column("loss"), abs=0.02)
