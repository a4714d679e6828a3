import shutil

import pytest

from benchmarks import serving
from tests.docs.clone import TEXT as CODE
from tests.docs.pages import ROOT
from tests.experiments.quantize.commands import tiny
from tests.train import TEXT


@pytest.mark.full
def test_the_table_has_the_rows_of_several_commands(tmp_path, capsys, monkeypatch, require):
    require(shutil.which("llama-quantize"), "llama.cpp")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("WANDB_MODE", "disabled")
    (tmp_path / "data.txt").write_text(TEXT.read_text()[:9000])
    (tmp_path / "held-out.txt").write_text(TEXT.read_text()[9000:])
    (tmp_path / "other.txt").write_text(CODE)
    given = [f"--{name}={tmp_path / name}.txt" for name in ("data", "held-out", "other")]
    given += [f"--model={tiny('llama', 64)}", f"--out={tmp_path / 'out'}", "--context=64", "--threads=1"]
    for rows in (["Q4_0", "q4_0"], ["size", "Q4_K_M"], []):
        serving.main([*given, "--quantize=--tokens 0", "--rows", *rows])
        printed = capsys.readouterr()
    lines = printed.out.splitlines()[2:]
    assert not printed.err and len(lines) == 4
    theirs, ours = (line.split(" | ") for line in lines[:2])
    ratio = float(ours[3].split()[0]) / float(theirs[3].split()[0])
    assert ratio == pytest.approx(float(ours[4]), abs=0.03) and ratio < 1
    files = ("ours-size/model.gguf", "theirs-q4_k_m.gguf")
    sized, limit = ((tmp_path / "out" / name).stat().st_size for name in files)
    assert 0.95 * limit < sized <= limit
    with pytest.raises(SystemExit, match="other settings"):
        serving.main([*given, "--chunks=3"])
