from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_quant.cli.main import main
from llm_quant.data.blend import source_of
from tests.checkpoints.test_resume import stopped
from tests.train import TINY, assert_same_weights, train, with_hook

NOTE_SAMPLES = """
with open(f"{FOLDER}/samples{rank}", "a") as file:
    for ids, _ in trainer.engine.schedule.batches:
        file.writelines(f"{step} {bytes(row.tolist()).decode()}\\n" for row in ids)
"""


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 1000), min_size=2, max_size=6))
def test_every_prefix_has_its_shares_and_no_sample_is_skipped(weights):
    shares, counts = [Fraction(each, sum(weights)) for each in weights], Counter()
    for row in range(300):
        source, earlier = source_of(row, shares)
        assert earlier == counts[source]
        counts[source] += 1
        assert all(abs(counts[at] - (row + 1) * share) <= len(shares) / 2 for at, share in enumerate(shares))


@pytest.fixture
def blend(tmp_path):
    """Each corpus has letters of its own."""
    for name, letters, count in (("web", "abcdefghij", 3000), ("code", "0123456789", 600)):
        text = "".join(f"{number * 7919 % 10007:04}" for number in range(count))
        (tmp_path / f"{name}.txt").write_text(text.translate(str.maketrans("0123456789", letters)))
    return {str(tmp_path / "web.txt"): 0.7, str(tmp_path / "code.txt"): 0.3}


def samples(folder, settings, ranks, stops=()):
    folder.mkdir()
    config = with_hook(folder, NOTE_SAMPLES.replace("{FOLDER}", str(folder)))
    for steps in (*stops, 60):
        train(folder / "run", {**settings, "MAX_STEPS": steps, "LR_DECAY": "constant"}, ranks, config)
    return sorted(line for file in folder.glob("samples*") for line in file.read_text().splitlines())


@pytest.mark.slow
def test_the_samples_depend_on_neither_the_layout_nor_a_resume(tmp_path, blend):
    alone = samples(tmp_path / "alone", {"DATA": blend, "BATCH_SIZE": 16}, 1)
    megatrons = [each for source, weight in blend.items() for each in (str(10 * weight), source)]
    cut = {"DATA": megatrons, "BATCH_SIZE": 4, "gradient_accumulation": 2}
    assert samples(tmp_path / "cut", cut, 2, stops=[23]) == alone
    assert sum(line[-8].isdigit() for line in alone) / len(alone) == pytest.approx(0.3, abs=0.002)


def test_each_source_is_validated(tmp_path, blend):
    run = train(tmp_path / "run", {"DATA": blend, "EVAL_STEPS": 5})
    for record in (run.rows[4], run.summary):
        web, code = record["val_loss/web.txt"], record["val_loss/code.txt"]
        assert web != code and record["val_loss"] == pytest.approx(0.7 * web + 0.3 * code)
    alone = {"DATA": tmp_path / "code.txt", "INIT_FROM": run.path, "MAX_STEPS": 1, "optimizer.lr": 1e-30}
    assert train(tmp_path / "alone", alone).summary["val_loss"] == pytest.approx(
        run.summary["val_loss/code.txt"]
    )
    train(tmp_path / "run", {"DATA": dict.fromkeys(blend, 1), "MAX_STEPS": 11}, code=2)


@pytest.mark.slow
def test_a_blend_resumes_bit_for_bit(tmp_path, blend):
    stopped(tmp_path, {"DATA": blend}, 1, 5)
    assert_same_weights(*(train(tmp_path / name, {"DATA": blend}) for name in ("run", "whole")))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("{'a': 1, 'b': 0}", "weight for b"),
        ("['a', 'b']", "a weight before each corpus"),
        ("[1, 'a', 2]", "a weight before each corpus"),
        ("[1, 'a', 2, 'a']", "names a corpus twice"),
        ("{}", "blends 0 corpora"),
        ("{'LICENSE': 1, 'missing': 1}", "missing matches no file"),
    ],
)
def test_plan_refuses_a_bad_blend(capsys, data, message):
    assert main(["plan", f"--config={TINY}", f"--set=DATA={data}"]) == 2
    assert message in capsys.readouterr().err


def test_a_run_says_how_often_it_sees_each_source(tmp_path, write, capsys):
    data = {write("abcdefg " * 2000, "big.txt"): 0.75, write("0123456" * 10, "small.txt"): 0.25}
    train(tmp_path / "run", {"DATA": data, "SPLIT": (1, 0, 0)})  # 40 samples, of 1,000 windows and of 4
    assert "big.txt is seen 0.03 times, small.txt is seen 2.5 times" in capsys.readouterr().out
