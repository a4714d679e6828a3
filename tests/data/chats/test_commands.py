"""The commands take chats, and say what they made of them."""

import json
import shutil

import pytest

from llm_quant.cli.main import main
from tests.data.chats.conftest import PLAIN, lines, talk
from tests.data.conftest import prose
from tests.experiments.quantize.commands import quantize, report_in, tiny
from tests.train import Folder

CHATS = lines(*({"messages": talk(f"[b]{n}?", prose(n % 5 + 1, n) + ".")} for n in range(100)))


@pytest.mark.parametrize("template", [None, PLAIN])
def test_prepare_ends_with_code_2_and_the_line(template, with_template, write, tmp_path, capsys):
    data = write(lines({"messages": talk("a", "b")}, {"messages": talk("a")}), "c.jsonl")
    assert main(["prepare", data, f"--tokenizer={with_template(template).name}", f"--out={tmp_path}/c"]) == 2
    expected = "line 2: the conversation has no answer" if template else "line 1: the tokenizer"
    assert f"c.jsonl, {expected}" in capsys.readouterr().err and not list(tmp_path.glob("*.bin"))


@pytest.mark.slow
def test_a_run_on_a_blend_shows_a_sample_and_what_counts(plain, write, tmp_path, capsys):
    data = {write(CHATS, "chats"): 1, write(prose(1500), "text"): 1}
    model = dict(type="QuantGPT", hidden_size=16, depth=1, num_heads=2, vocab_size=384)
    config = write(
        f"DATA, TOKENIZER, model = {data!r}, {plain.name!r}, {model!r}\n"
        "BATCH_SIZE, SEQ_LENGTH, MAX_STEPS = 2, 128, 2\n",
        "config.py",
    )
    assert main(["train", f"--config={config}", f"--out={tmp_path}/run"]) == 0
    printed, run = capsys.readouterr().out, Folder(tmp_path / "run")
    chats, text = run.config["data"]["chats"]
    assert text is None and f"The loss counts {chats['counted_share']:.1%} of their tokens" in printed
    assert "user\\n[b]0?<|close|>\\n<|open|>assistant\\n'\n    counted  '" in printed
    assert f"each validation scores {run.config['validation']['scored']:,}" in printed
    assert run.summary["val_loss/chats"] > 0


@pytest.mark.full
def test_quantize_scores_and_distils_on_answers(write, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    settings = json.loads((file := model / "tokenizer_config.json").read_text())
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    file.write_text(json.dumps({**settings, "chat_template": template}))
    data = write(lines(*({"prompt": prose(4, n), "completion": f"{n}"} for n in range(400))))
    quantize(model, out := tmp_path / "out", "--tokens=512", f"--data={data}")
    report, run = report_in(out), Folder(out).config
    assert list(report["stages"]) == ["rounded", "calibrated", "distilled"] and run["data"]["chats"]
    assert 0 < report["held_out_tokens"] < run["data"]["validation_tokens"] / 3
