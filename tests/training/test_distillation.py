"""Runs with a `TEACHER`, and `eval --reference`, against `kl_div` on transformers' own logits."""

import copy
import json
import shutil

import pytest
import torch
import torch.nn.functional as F

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.data import load_tokenizer
from llm_quant.errors import STOPPED
from llm_quant.run_setup.build.data import build_loaders, open_data
from llm_quant.run_setup.check.run import check_run
from tests.train import DROPOUT, TEXT, TINY, assert_same_weights, train, with_hook, write_config

HELD_OUT = ("Seven herons wade through the reeds at dusk. " * 3)[:128]  # 8 whole windows


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    settings = {"model.hidden_size": 48, "SEED": 1, "MAX_STEPS": 20}
    return train(tmp_path_factory.mktemp("teacher") / "run", settings).path


@pytest.fixture
def held_out(tmp_path):
    (path := tmp_path / "held_out.txt").write_text(HELD_OUT)
    return path


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def scored(capsys, model, data, *flags):
    return json.loads(printed(capsys, "eval", model, f"--data={data}", "--json", *flags))


def saved(folder, model_type, seed):
    """A random model of transformers' own making, which is also saved."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=16)
    own = (
        dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0) if model_type == "gpt2" else {"intermediate_size": 32}
    )
    ids = dict(vocab_size=256, bos_token_id=0, eos_token_id=0)
    config = AutoConfig.for_model(model_type, initializer_range=0.2, **ids, **sizes, **own)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    return model


def plain_kl(model, reference, ids):
    own, theirs = (each(ids).logits[:, :-1].flatten(0, 1).log_softmax(1) for each in (model, reference))
    return F.kl_div(own, theirs.detach(), reduction="batchmean", log_target=True), own, theirs


def case(name, ranks, settings=None, mark=pytest.mark.slow, families=("gpt2", "llama")):
    return pytest.param(ranks, settings or {}, families, marks=mark, id=name)


LLAMA_FROM_GPT2 = ("llama", "gpt2")


@pytest.mark.parametrize(
    ("ranks", "settings", "families"),
    [
        case("alone", 1),
        case("transformers", 1, families=LLAMA_FROM_GPT2),
        case("ddp", 2),
        case("zero2", 2, {"zero": dict(stage=2)}, families=LLAMA_FROM_GPT2),
        case("zero1", 2, {"zero": dict(stage=1)}, pytest.mark.full),
        case("zero3", 2, {"zero": dict(stage=3)}, pytest.mark.full),
        case("zero3-transformers", 2, {"zero": dict(stage=3)}, pytest.mark.full, LLAMA_FROM_GPT2),
        case("compiled", 1, {"COMPILE": True}, pytest.mark.full),
    ],
)
def test_steps_are_those_of_plain_pytorch(tmp_path, held_out, ranks, settings, families):
    from transformers import AutoModelForCausalLM

    student, teacher = (saved(tmp_path / name, name, seed) for seed, name in enumerate(families))
    settings = {
        **({} if families[0] == "gpt2" else {"model": dict(type="TransformersLM")}),
        "INIT_FROM": tmp_path / families[0],
        "TEACHER": tmp_path / families[1],
        "VAL_DATA": held_out,
        "optimizer": dict(type="SGD", lr=0.1),
        "LR_DECAY": "constant",
        "MAX_STEPS": 2,
        "BATCH_SIZE": 2 // ranks,
        "gradient_accumulation": 2,
        "EVAL_BATCHES": 2,
        **settings,
    }
    run = train(tmp_path / "run", settings, ranks)

    setup = check_run(load_config(TINY, [f"DATA={TEXT}", f"VAL_DATA={held_out}"]), 1)
    batches, optimizer = (
        build_loaders(setup, open_data(setup), 0)[0],
        torch.optim.SGD(student.parameters(), 0.1),
    )
    for row, (ids, _) in zip(run.rows, batches, strict=False):
        optimizer.zero_grad()
        (loss := plain_kl(student, teacher, ids)[0]).backward()
        norm = torch.cat([param.grad.flatten() for param in student.parameters()]).norm()
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        optimizer.step()
    assert main(["export", str(run.path), str(tmp_path / "out")]) == 0
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(dict(trained.named_parameters()), dict(student.named_parameters()))

    ids = torch.tensor(list(HELD_OUT.encode())).view(8, 16)
    kl, own, theirs = plain_kl(student, teacher, ids)
    expected = [F.nll_loss(own, ids[:, 1:].flatten()), kl, (own.argmax(1) == theirs.argmax(1)).float().mean()]
    measured = [run.summary[key] for key in ("val_loss", "val_kl", "val_top1_agreement")]
    assert measured == pytest.approx([each.item() for each in expected], rel=1e-4)
    assert "dropped_fast_paths" not in run.summary
    assert ("self_check/gradient_error" in run.rows[0]) == ("COMPILE" in settings)


def test_a_student_nears_its_teacher_and_eval_agrees(tmp_path, capsys, teacher, held_out):
    run = train(tmp_path / "run", {"TEACHER": teacher, "VAL_DATA": held_out, "EVAL_STEPS": 1})
    output = capsys.readouterr().out
    assert "KL divergence from it" in output and "validation top-1 agreement" in output
    assert run.summary["val_kl"] < run.rows[0]["val_kl"] / 2

    score, alone = (scored(capsys, run.path, held_out, *flags) for flags in ([f"--reference={teacher}"], []))
    for key in ("loss", "kl", "top1_agreement"):
        assert run.summary[f"val_{key}"] == pytest.approx(score[key], abs=1e-4)
    assert score.keys() - alone.keys() == {"kl", "top1_agreement"}
    assert score["loss"] == pytest.approx(alone["loss"])
    same = printed(capsys, "eval", teacher, f"--data={held_out}", f"--reference={teacher}", "--stride=5")
    assert "KL divergence 0.00000   top-1 agreement 100.00%" in same


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"model.dtype": "bf16"}),
        pytest.param(2, {"zero": dict(stage=1), "model.dtype": "fp16"}, marks=pytest.mark.full),
    ],
)
def test_a_run_resumes_exactly_from_a_teacher_that_has_moved(tmp_path, teacher, ranks, settings):
    settings = {"TEACHER": teacher, "MAX_STEPS": 4, "gradient_accumulation": 2, **DROPOUT, **settings}
    first = tmp_path / "first"
    config = with_hook(tmp_path, f"if step == 1 and os.path.exists({str(first)!r}): trainer.ask_to_stop()")
    whole = train(tmp_path / "whole", settings, ranks, config)
    shutil.copytree(teacher, first)
    stopped = train(tmp_path / "parts", {**settings, "TEACHER": first}, ranks, config, code=STOPPED)
    assert stopped.summary["steps"] == 2
    resumed = train(
        tmp_path / "parts", {**settings, "TEACHER": first.rename(tmp_path / "moved")}, ranks, config
    )
    assert resumed.results == whole.results and resumed.summary["val_kl"] == whole.summary["val_kl"]
    assert_same_weights(resumed, whole)


def test_the_teacher_is_in_the_identity_and_the_flops_and_in_no_checkpoint(tmp_path, capsys, teacher):
    plain = train(tmp_path / "plain", {"MAX_STEPS": 1})
    run = train(tmp_path / "run", {"MAX_STEPS": 1, "TEACHER": teacher})
    assert run.weights.keys() == plain.weights.keys()
    assert run.summary["state_bytes"] == plain.summary["state_bytes"]
    its_own = json.loads((teacher / "config.json").read_text())
    assert run.config["flops_per_token"] == plain.config["flops_per_token"] + its_own["flops_per_token"] // 3
    assert "TEACHER" not in plain.config["identity"]

    plans = [
        json.loads(printed(capsys, "plan", f"--config={TINY}", "--json", f"--set=TEACHER={each}"))
        for each in (teacher, None)
    ]
    assert plans[0]["flops_per_token"] == run.config["flops_per_token"]
    added = plans[0]["peak_memory_bytes"] - plans[1]["peak_memory_bytes"]
    assert added == plans[0]["memory_bytes"]["teacher"] > 4 * its_own["params"]

    for folder, settings, message in [
        (run, {"TEACHER": plain.path}, "TEACHER has other weights"),
        (run, {"TEACHER": teacher, "TEACHER_DTYPE": "bf16"}, "TEACHER_DTYPE was fp32, and is now bf16"),
        (run, {}, "TEACHER was set"),
        (plain, {"TEACHER": teacher}, "TEACHER was not set"),
    ]:
        train(folder.path, {"MAX_STEPS": 2, **settings}, code=2)
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "idle", "change"),
    [
        ("gpt2", {"resid_pdrop": 0.3}, {"n_head": 2}),
        pytest.param("llama", {"eos_token_id": 1}, {"rms_norm_eps": 0.1}, marks=pytest.mark.slow),
    ],
)
def test_a_teacher_is_known_by_the_settings_that_it_predicts_with(tmp_path, capsys, family, idle, change):
    saved(teacher := tmp_path / family, family, 0)
    config = json.loads((teacher / "config.json").read_text())
    for edit, code in [({}, 0), (idle, 0), (change, 2)]:
        (teacher / "config.json").write_text(json.dumps(config | edit))
        train(tmp_path / "run", {"TEACHER": teacher, "MAX_STEPS": 1}, code=code)
    assert "TEACHER has other weights or settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"SEQ_LENGTH": 32, "model.max_position_embeddings": 32}, "only 16 positions, not 32"),
        ({"parallel": dict(pipeline=2)}, "TEACHER does not combine with tensor or pipeline"),
        ({"parallel": dict(tensor=2)}, "TEACHER does not combine with tensor or pipeline"),
        ({"model.type": "GPT"}, "not titans' own"),
        ({"TEACHER_DTYPE": "int8"}, "TEACHER_DTYPE = 'int8'"),
        ({"TEACHER": "./nowhere"}, "TEACHER ./nowhere"),
    ],
)
def test_what_cannot_work_is_refused_before_training(
    tmp_path, capsys, monkeypatch, teacher, settings, message
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    train(tmp_path / "run", {"TEACHER": teacher, **settings}, code=2)
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_bf16_teacher_is_not_moved_by_what_all_rows_of_its_head_share(tmp_path):
    """As in GPT-2, whose last norm gives some features in the hundreds."""
    model = saved(tmp_path / "gpt2", "gpt2", 0)
    with torch.no_grad():
        model.transformer.ln_f.bias[0] = 256
        model.lm_head.weight[:, 0] = -0.4 + model.lm_head.weight[:, 0] / 100
    model.save_pretrained(tmp_path / "gpt2")
    same = dict.fromkeys(("INIT_FROM", "TEACHER"), tmp_path / "gpt2")
    run = train(tmp_path / "run", {**same, "TEACHER_DTYPE": "bf16", "MAX_STEPS": 1})
    ids, rounded = torch.randint(256, (4, 16)), copy.deepcopy(model).bfloat16().float()
    assert 0 < run.rows[0]["loss"] < plain_kl(model, rounded, ids)[0] / 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format_name", "recipe", "file"),
    [("gguf", "q4_0", "model.gguf"), ("compressed-tensors", "nvfp4a16", "model")],
)
def test_an_export_can_be_scored_be_the_reference_and_teach(
    tmp_path, capsys, held_out, format_name, recipe, file
):
    saved(original := tmp_path / "llama", "llama", 0)
    settings = {
        "model": dict(type="TransformersLM"),
        "INIT_FROM": original,
        "VAL_DATA": held_out,
        "MAX_STEPS": 2,
    }
    run = train(tmp_path / "run", {**settings, "TEACHER": original, "quantization.decoder": recipe})
    printed(capsys, "export", run.path, tmp_path / file, f"--format={format_name}")
    score = scored(capsys, tmp_path / file, held_out, f"--reference={original}")
    assert score["kl"] == pytest.approx(run.summary["val_kl"], rel=1e-4) and score["kl"] > 0.01
    same = scored(capsys, run.path, held_out, f"--reference={tmp_path / file}")
    assert (same["kl"], same["top1_agreement"]) == pytest.approx((0, 1), abs=1e-6)
    by_run, by_export = (
        train(tmp_path / f"by_{each.name}", {**settings, "TEACHER": each})
        for each in (run.path, tmp_path / file)
    )
    assert by_export.results == by_run.results


@pytest.mark.parametrize(
    "settings",
    [{"SAVED_ACTIVATIONS": "int8"}, pytest.param({"COMPILE": True}, marks=pytest.mark.full)],
    ids=str,
)
def test_the_self_check_can_judge_a_student_that_starts_as_its_teacher(tmp_path, teacher, settings):
    run = train(
        tmp_path / "run",
        {"INIT_FROM": teacher, "TEACHER": teacher, "MAX_STEPS": 1, "model.hidden_size": 48, **settings},
    )
    assert abs(run.rows[0]["loss"]) < 1e-6 and "dropped_fast_paths" not in run.summary
    assert 0 < run.rows[0]["self_check/gradient_error"] < 0.02


def test_a_loss_of_ones_own_is_refused(tmp_path, capsys, teacher):
    config = write_config(tmp_path, "def loss(logits, labels): return logits.sum()")
    train(tmp_path / "run", {"TEACHER": teacher}, config=config, code=2)
    assert "TEACHER and `loss`" in capsys.readouterr().err


def test_a_tokenizer_of_the_same_size_with_other_ids_is_refused(tmp_path, capsys, teacher, held_out):
    other = shutil.copytree(teacher, tmp_path / "other")
    stored = json.loads((file := other / "tokenizer/tokenizer.json").read_text())
    vocab = stored["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(stored))
    train(tmp_path / "run", {"TEACHER": other}, code=2)
    assert "another tokenizer: 2 of the 256 ids" in capsys.readouterr().err
    assert main(["eval", str(teacher), f"--data={held_out}", f"--reference={other}"]) == 2
    assert f"--reference {other}: it has another tokenizer" in capsys.readouterr().err
