import os
import signal
import subprocess
import sys

import pytest

from llm_quant.data import prepare
from llm_quant.data.scratch import PREFIX, scratch_folder

KILLED = """
import os, pathlib, signal, sys
from llm_quant.data import load_tokenizer, prepare
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
prepare(sys.argv[1], load_tokenizer("bytes"), pathlib.Path(sys.argv[2]))
"""


def test_the_next_prepare_removes_what_a_killed_one_left(write, as_bytes, tmp_path):
    data, out = write("text"), tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", KILLED, data, out / "a"]).returncode == -signal.SIGKILL
    assert any(out.iterdir())
    prepare(data, as_bytes, out / "b")
    assert sorted(path.name for path in out.iterdir()) == ["b.bin", "b.idx"]


def test_work_in_progress_is_left_alone(tmp_path):
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path) as second:
        assert {*tmp_path.iterdir()} == {first, second}
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("is_old", [False, True])
def test_another_machines_folder_goes_once_nothing_in_it_changes(tmp_path, is_old):
    (folder := tmp_path / f"{PREFIX}other").mkdir()
    (lock := folder / ".lock-elsewhere").touch()
    for path in (folder, lock) if is_old else (folder,):
        os.utime(path, (0, 0))
    with scratch_folder(tmp_path):
        assert folder.exists() != is_old
