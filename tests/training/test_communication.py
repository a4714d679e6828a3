"""`communication` in whole runs, and their traffic against the network device's own count."""

import json
import signal
import statistics

import pytest

from llm_quant.cli.main import main
from llm_quant.experiments.compare import compare
from tests.checkpoints.test_resume import stopped
from tests.colossal.parallel.test_layouts import LAYOUTS
from tests.network import can_make_networks, run_on_network, train_and_count
from tests.train import DROPOUT, TINY, Folder, arguments, assert_same_weights, start, train, with_hook

IN_CI = ("data parallel", "ZeRO 2", "ZeRO 3", "pipeline × ZeRO 1")
# Large enough that a message's headers are a small part of it.
WIDE = {
    "model.hidden_size": 256,
    "model.vocab_size": 512,
    "SEQ_LENGTH": 128,
    "model.max_position_embeddings": 128,
    "MAX_STEPS": 5,
    "EVAL_BATCHES": 1,
}
# Every rank notes its copies of each weight, so that the test can compare them.
NOTE_COPIES = """
import hashlib, json, pathlib
shards = trainer.engine.optimizer.partition.shards
digest = lambda values: hashlib.sha256(values.detach().float().numpy().tobytes()).hexdigest()
own = {{f"{{each.name}} {{each.region}}": digest(each.values) for each in shards}}
pathlib.Path({folder!r}, f"copies{{rank}}.json").write_text(json.dumps(own))
"""


def all_that_it_sends(name, number_format):
    ranks, settings = LAYOUTS[name]
    parallel, zero = settings["parallel"], settings["zero"]["stage"]
    kinds = {
        "gradients": ranks > parallel["pipeline"] * parallel["tensor"]["size"],
        "weights": zero,
        "activations": parallel["pipeline"] > 1,
    }
    return {kind: number_format for kind, is_sent in kinds.items() if is_sent}


def cases(names, in_ci=IN_CI):
    return [
        pytest.param(name, marks=pytest.mark.slow if name in in_ci else pytest.mark.full) for name in names
    ]


SENDING = [name for name in LAYOUTS if all_that_it_sends(name, "int8")]


@pytest.mark.parametrize("name", cases(SENDING))
def test_a_run_learns_keeps_its_copies_equal_and_resumes_bit_for_bit(tmp_path, name):
    ranks, layout = LAYOUTS[name]
    plain = {**layout, **DROPOUT, "model.dtype": "bf16", "EVAL_STEPS": 5}
    settings = {**plain, "communication": all_that_it_sends(name, "int8")}
    config = with_hook(tmp_path, NOTE_COPIES.format(folder=str(tmp_path)), "after_train")
    whole, exact = train(tmp_path / "whole", settings, ranks, config), train(tmp_path / "exact", plain, ranks)
    assert whole.column("loss") != exact.column("loss")
    assert whole.column("loss") == pytest.approx(exact.column("loss"), abs=0.02)
    assert whole.summary["sent_bytes"] < exact.summary["sent_bytes"]

    first_seen = {}
    for rank in range(ranks):
        for part, digest in json.loads((tmp_path / f"copies{rank}.json").read_text()).items():
            assert first_seen.setdefault(part, digest) == digest, part

    stopped(tmp_path, settings, ranks, 5)
    resumed = train(tmp_path / "run", settings, ranks)
    assert resumed.results == whole.results and resumed.column("val_loss") == whole.column("val_loss")
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize("name", cases(["ZeRO 1", "ZeRO 3", "pipeline"], in_ci=("ZeRO 1", "pipeline")))
def test_validation_scores_the_model_that_the_checkpoint_holds(tmp_path, name):
    ranks, layout = LAYOUTS[name]
    run = train(tmp_path / "run", {**layout, "communication": all_that_it_sends(name, "int4")}, ranks)
    unmoved = {"INIT_FROM": run.path, "MAX_STEPS": 1, "optimizer.lr": 1e-30, "BATCH_SIZE": 16}
    assert train(tmp_path / "alone", unmoved).summary["val_loss"] == pytest.approx(
        run.summary["val_loss"], abs=1e-5
    )


@pytest.mark.parametrize("number_format", [None, "int4"])
@pytest.mark.parametrize("name", cases(LAYOUTS, in_ci=("data parallel", "ZeRO 3", "pipeline")))
def test_the_run_and_the_plan_count_what_the_network_device_does(
    tmp_path, capsys, require, name, number_format
):
    require(can_make_networks(), "root, for network namespaces")
    (ranks, layout), sent = LAYOUTS[name], all_that_it_sends(name, number_format)
    if number_format and not sent:
        pytest.skip("it sends nothing that can be rounded")
    argv = arguments(tmp_path / "run", {**layout, **WIDE, "communication": sent})
    by_rank = run_on_network(train_and_count, ranks, argv)
    counted = max(statistics.median(counts[1:-1]) for counts in by_rank)
    assert main(["plan", argv[1], *argv[3:], f"--world-size={ranks}", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["bytes_sent_per_step"]
    measured = Folder(tmp_path / "run").summary["sent_bytes"]
    print(f"measured {measured / counted:.3f} and planned {planned / counted:.3f} of {counted:,.0f} bytes")
    assert measured == pytest.approx(counted, rel=0.05) and planned == pytest.approx(counted, rel=0.05)


@pytest.mark.slow
def test_a_killed_rank_ends_the_other(tmp_path):
    kill = "if (step, rank) == (4, 1):\n    os.kill(os.getpid(), signal.SIGKILL)"
    config = with_hook(tmp_path, kill, "before_train_iter")
    job = start(tmp_path / "run", {"communication.gradients": "int4"}, 2, config)
    assert job.wait() == [1, -signal.SIGKILL] and "Rank 0 lost" in job.output
    assert Folder(tmp_path / "run").summary["status"] == "failed"


@pytest.mark.slow
def test_a_run_goes_on_in_a_layout_that_sends_otherwise_and_compare_knows(tmp_path, capsys):
    ranks, layout = LAYOUTS["ZeRO 1"]
    sending = {**layout, "communication": dict(gradients="int8", weights="int8")}
    stopped(tmp_path, sending, ranks, 5)
    run = train(tmp_path / "run", {"BATCH_SIZE": 16, "clip_grad_norm": 0.5, "optimizer.lr": 3e-3})
    assert "communication changes from here on" in capsys.readouterr().out
    assert run.config["earlier_stages"][0]["communication"] == sending["communication"]

    plain, int8 = train(tmp_path / "plain", layout, ranks), train(tmp_path / "int8", sending, ranks)
    comparison = compare(run.path, plain.path, int8.path, baseline="plain")
    assert comparison["run"].verdict == "not comparable: changed in mid-run"
    assert comparison["int8"].cost("sent_bytes") < 0.3 * comparison["plain"].cost("sent_bytes")
    assert main(["compare", str(plain.path), str(int8.path), f"--html={tmp_path}/report.html"]) == 0
    assert "sent/step" in capsys.readouterr().out
    assert "loss against traffic" in (tmp_path / "report.html").read_text()


def plan(capsys, ranks, *flags):
    code = main(["plan", f"--config={TINY}", f"--world-size={ranks}", *flags])
    captured = capsys.readouterr()
    return code, captured.out + captured.err


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        (2, ["communication.weights=int8"], "Set zero = dict(stage=1)"),
        (2, ["communication.activations=fp8"], "Set parallel.pipeline"),
        (2, ["communication.gradients=int8", "parallel.tensor=2"], "Start 4 ranks or more"),
    ],
)
def test_what_a_layout_never_sends_is_refused(capsys, ranks, settings, message):
    code, output = plan(capsys, ranks, *(f"--set={each}" for each in settings))
    assert code == 2 and message in output


def test_one_process_says_that_it_sends_nothing(tmp_path, capsys):
    run = train(tmp_path, {"communication.gradients": "int4", "MAX_STEPS": 1})
    assert "communication is not used" in capsys.readouterr().out
    assert run.config["layout"]["communication"] == {} and "sent_bytes" not in run.summary


@pytest.mark.parametrize(
    ("rate", "bytes_per_second"), [("8Gbit", 1e9), ("100 Mbps", 12.5e6), ("12GB/s", 12e9)]
)
def test_plan_gives_the_time_for_a_bandwidth(capsys, rate, bytes_per_second):
    large = ["--set=model.hidden_size=4096", "--set=communication.gradients=int8", "--gpu=H100", "--json"]
    found = json.loads(plan(capsys, 1024, *large, f"--bandwidth={rate}")[1])
    assert found["bytes_sent_per_step"] == pytest.approx(2 * found["params"] * 266 / 256, rel=0.005)
    assert found["sending_time_s"] == pytest.approx(found["bytes_sent_per_step"] / bytes_per_second)
