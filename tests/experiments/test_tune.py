import json
import math
import random
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.errors import InputError
from llm_quant.experiments.plan.settings import Settings, variations
from llm_quant.experiments.plan.target import find_target
from llm_quant.experiments.tune.search import Search
from llm_quant.experiments.tune.trial import Outcome, Trials
from llm_quant.experiments.tune.worker import mean_step_seconds
from llm_quant.experiments.written import config_text
from llm_quant.run_setup.check.run import check_run
from tests.train import TEXT, TINY, train, with_hook, write_config

SLOW_START = ["BATCH_SIZE=1", "gradient_accumulation=8", "model.checkpoint=True"]


@pytest.fixture(scope="module")
def search():
    """Runs a search on 2 ranks, in which a step of some settings takes `seconds(settings)`."""
    setup = check_run(load_config(TINY, SLOW_START), 2)
    every = [replace(each, compile=flag) for each in variations(setup, 2) for flag in (False, True)]

    def search(seconds, trials=16):
        def measure(stage, settings):
            return Outcome(time, 1) if (time := seconds(settings)) else Outcome(failure="ran out of memory")

        searching = Search(Settings.of(setup), every, measure, trials, pairs=5)
        verdict = searching.run()
        assert len(searching.outcomes) <= trials
        return verdict, searching.own

    return search


def planted(settings):
    """Fastest with micro-batches of 4 under ZeRO 2, compiled. Larger ones need checkpointing."""
    if settings.micro_batch > 4 and not settings.checkpoint:
        return None
    layout = 0.6 if settings.division == (1, 1, 2) else 1
    return (
        (1 + 2 / settings.micro_batch) * (1.5 if settings.checkpoint else 1) * layout / (1 + settings.compile)
    )


def test_the_search_finds_a_planted_optimum_among_failures_and_noise(search):
    noise = random.Random(0)
    verdict, own = search(lambda each: (time := planted(each)) and time * noise.lognormvariate(0, 0.03))
    winner = verdict.winner
    assert (winner.division, winner.micro_batch, winner.checkpoint, winner.compile) == (
        (1, 1, 2),
        4,
        False,
        True,
    )
    assert verdict.speedup.low < planted(own) / planted(winner) < verdict.speedup.high


def test_noise_alone_is_seldom_crowned(search):
    noise = random.Random(0)
    verdicts = [search(lambda _: noise.lognormvariate(0, 0.2)) for _ in range(100)]
    assert sum(verdict.winner != own for verdict, own in verdicts) <= 6


def test_a_machine_that_keeps_getting_faster_crowns_nothing(search):
    clock = iter(range(1000))
    verdict, own = search(lambda _: math.exp(-0.02 * next(clock)))
    assert verdict.winner == own != verdict.challenger


def test_settings_that_fail_later_do_not_win(search):
    compiled = iter([0.1, 0.1])
    verdict, _ = search(lambda each: next(compiled, None) if each.compile else planted(each))
    assert not verdict.winner.compile
    assert search(lambda _: None)[0].winner is None


def test_a_config_that_does_not_run_loses_to_one_that_does(search):
    verdict, own = search(lambda each: planted(each) if each.division == (1, 1, 3) else None)
    assert verdict.winner.division == (1, 1, 3) != own.division and verdict.speedup is None


@pytest.mark.parametrize("base", ["base.py", "configs/deep/base.py", "my.configs/2-base.py"])
@pytest.mark.parametrize("out", ["tuned.py", "results/tuned.py"])
def test_the_written_config_holds_the_overrides_and_what_follows_from_them(tmp_path, base, out):
    base, out = tmp_path / base, tmp_path / out
    for each in (base, out):
        each.parent.mkdir(parents=True, exist_ok=True)
    derived = "model = dict(model, max_position_embeddings=SEQ_LENGTH)\nMAX_STEPS = 400 // BATCH_SIZE"
    base.write_text(f"{TINY.read_text()}\n{derived}\n")
    given = ["SEQ_LEN=32", 'DATA=it\'s """ here', "quantization.blocks.*.mlp=int8"]
    out.write_text(config_text(base, given, ["BATCH_SIZE=2", "zero.stage=1", "model.checkpoint=True"], out))
    config, original = load_config(out), load_config(base, given)
    assert (config.batch_size, config.parallel.zero, config.max_steps, config.seq_length) == (2, 1, 100, 32)
    assert config.model == {**original.model, "checkpoint": True}
    assert (config.data, config.quantization) == (original.data, original.quantization)


def test_what_the_file_draws_anew_each_time_is_neither_frozen_nor_refused(tmp_path):
    text = "import time, uuid\nRUN = uuid.uuid4()\nLOG_PATH = f'runs/{RUN}'\nSEED = time.time_ns() % 2**32"
    written = config_text(write_config(tmp_path, text), ["SEED=7"], ["BATCH_SIZE=2"], tmp_path / "tuned.py")
    assert written == "from .own import *\n\nBATCH_SIZE = 2\nSEED = 7\n"


def test_what_cannot_be_written_is_refused(tmp_path):
    config = write_config(tmp_path, "class Own: pass\nloss = Own()\nloss.length = SEQ_LENGTH\nHF_TOKEN = ''")
    for override, message in (("SEQ_LENGTH=8", "changes loss"), ("HF_TOKEN=abcdefghijkl", "secret")):
        with pytest.raises(InputError, match=message):
            config_text(config, [override], [], tmp_path / "tuned.py")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--out=own.py", "builds on"),
        ("--out=mine.py", "did not write"),
        ("--out=folder", "name a .py file"),
        pytest.param(f"--out={'x' * 300}.py", "cannot be written", id="too long"),
        ("--memory=10MiB", "No settings fit"),
        ("--set=DATA=/no/corpus", "/no/corpus"),
    ],
)
def test_bad_input_is_refused_before_any_trial(tmp_path, monkeypatch, capsys, flag, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("mine")
    assert main(["tune", f"--config={write_config(tmp_path, '')}", flag]) == 2
    assert message in capsys.readouterr().err
    assert sorted(each.name for each in tmp_path.iterdir()) == ["mine.py", "own.py"]


FAILING_LOSS = """
import os, signal, torch

def loss(logits, labels):
    if len(labels) == 8:
        torch.empty(2**60, dtype=torch.uint8)
    if len(labels) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
"""


@pytest.fixture(params=["short", pytest.param("too-long-for-a-socket" * 4, marks=pytest.mark.full)])
def scratch(request):
    with tempfile.TemporaryDirectory(prefix=request.param) as folder:
        yield Path(folder)


@pytest.mark.slow
def test_real_trials_survive_failures_leave_nothing_and_keep_the_losses(
    scratch, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    config = with_hook(tmp_path, "open('litter', 'w')")
    config.write_text(config.read_text() + FAILING_LOSS)
    sets = [f"--set={each}" for each in (*SLOW_START, f"DATA={TEXT}")]
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(scratch))
        flags = ["--keep=compile", "--keep=checkpoint", "--seconds=0", "--pairs=2", "--json"]
        assert main(["tune", f"--config={config}", *sets, *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    failures = {trial["failure"] for trial in result["trials"] if "failure" in trial}
    assert failures == {"ran out of memory", "killed, perhaps for lack of memory"}
    assert sorted(each.name for each in tmp_path.iterdir()) == ["own.py", "own_tuned.py"]
    assert not list(scratch.glob("llm-quant*"))

    tuned = train(tmp_path / "tuned", {"MAX_STEPS": 3}, config=result["config"])
    plain = train(tmp_path / "plain", {"MAX_STEPS": 3, "BATCH_SIZE": 8})
    assert tuned.column("loss") == pytest.approx(plain.column("loss"), abs=1e-4)


@pytest.mark.slow
def test_the_module_that_trials_start_from_imports_in_silence():
    command = [sys.executable, "-c", f"import {mean_step_seconds.__module__}"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout + done.stderr == ""


def test_a_trial_pays_for_its_stalls():
    updates = [50, 50, 50, 1, 1, 7]
    assert mean_step_seconds(updates, seconds=0) == 3
    assert mean_step_seconds(updates[:-1], seconds=0) is mean_step_seconds(updates, seconds=10) is None


def test_the_report_says_why_the_config_as_it_is_lost_and_what_was_not_used(tmp_path, monkeypatch, capsys):
    outcomes = iter([Outcome(failure="no step within TIMEOUT")])
    fallen_back = Outcome(1.0, 2**20, notice="COMPILE is not used: no compiler.")
    monkeypatch.setattr(Trials, "run", lambda *_: next(outcomes, fallen_back))
    assert main(["tune", f"--config={write_config(tmp_path, '')}", f"--set=DATA={TEXT}", "--trials=3"]) == 0
    printed = capsys.readouterr()
    assert "The config as it is failed (no step within TIMEOUT)" in printed.out
    assert printed.err.count("no compiler") == 1


@pytest.mark.slow
def test_a_trial_that_falls_back_from_compiling_says_so(tmp_path):
    config = write_config(tmp_path, f"DATA = {str(TEXT)!r}\nCOMPILE = True\nmodel['type'] = 'GPT'")
    with Trials(1, find_target(None, None, 1), seconds=0, timeout=600) as trials:
        outcome = trials.run(config)
    assert outcome.step_seconds and "titans' layers do not compile" in outcome.notice


@pytest.mark.slow
def test_a_trial_on_two_ranks_is_timed_and_one_over_the_limit_or_stuck_is_ended(tmp_path):
    config = write_config(tmp_path, f"DATA = {str(TEXT)!r}\nparallel = dict(pipeline=2)")
    target = find_target(None, None, 2)
    with Trials(2, target, seconds=0, timeout=600) as trials:
        outcome = trials.run(config)
        assert outcome.step_seconds > 0 and outcome.peak_memory_bytes > 0
        trials.target = replace(target, limit=2**20)
        assert trials.run(config).failure == "over the memory limit"
        trials.target, trials.timeout = target, 0.5
        assert "TIMEOUT" in trials.run(write_config(tmp_path, "import time\ntime.sleep(6000)")).failure
