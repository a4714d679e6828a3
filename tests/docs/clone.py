"""A reader's clone in a temporary folder: the shipped files scaled down, and files of the reader's own."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from tests.docs.pages import ROOT, fences, named_files
from tests.ranks import free_port
from tests.train import INHERITED

TEXT = Path(argparse.__file__).read_text()
SHAPE = dict(hidden_size=32, depth=2, num_heads=4)
_SMALL = f"""
SEQ_LENGTH = 32
MAX_STEPS = 3
EVAL_BATCHES = 1
COMPILE = False
model = dict(model, **{SHAPE})
"""
_APPENDED = {
    "my_config.py": _SMALL,
    "configs/gpt2_small_fp32.py": _SMALL,
    "configs/gpt_tiny.py": _SMALL,
    "configs/gpu/gpt2_small.py": _SMALL,
    "configs/smollm2_chat.py": "SEQ_LENGTH, NUM_EPOCHS = 64, 1\n",
    "configs/sweeps/ladder.py": 'axes.update(SEED=[1], MAX_STEPS={"short": 2, "long": 4})\n',
    "configs/sweeps/gpu_precision.py": 'settings = {}\naxes["SEED"] = [1]\n',
    "configs/sweeps/precision_base.py": _SMALL,
    "configs/sweeps/precision.py": 'axes["SEED"] = [1]\n',
}
_SHORTER = {
    "quantize": ["--tokens=1024"],
    "tune": ["--trials=2", "--pairs=2", "--seconds=0.1", "--keep=compile"],
    "search": ["--budget=24", "--set=MAX_STEPS=50", "--set=model.hidden_size=16"],
}


def _chats(numbers):
    return "".join(json.dumps({"prompt": f"Twice {n}?", "completion": f"{2 * n}"}) + "\n" for n in numbers)


def make_clone(folder, page):
    for name in ("configs", "examples", "slurm"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "LICENSE", folder)
    corpus = "".join(json.dumps({"text": text}) + "\n" for text in TEXT.split("\n\n"))
    files = {
        "my_config.py": fences("docs/configs.md", "python")[0],
        **dict.fromkeys(["corpus.jsonl", "shards/0.jsonl"], corpus),
        **dict.fromkeys(["test.txt", "tinyshakespeare.txt"], TEXT),
        "examples/facts.jsonl": _chats(range(24)),  # short enough for the stand-in model
        "examples/facts_reworded.jsonl": _chats(range(24, 32)),
        **named_files(page),
    }
    (folder / "shards").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    for name, text in _APPENDED.items():
        (folder / name).write_text((folder / name).read_text() + text)


def can_run(command, page):
    """Not what installs, serves or benchmarks, nor what needs a cluster, other hosts or Nsight."""
    program, last = command.words[0], command.words[-1]
    if command.cli_arguments is not None:
        return program not in ("srun", "nsys") and not {"--hostfile", "--host"} & set(command.words)
    is_example = re.fullmatch(r"examples/\w+\.py", last) or last in named_files(page)
    return program in ("python", "colossalai", "torchrun") and bool(is_example)


def scaled_down(command):
    words = [re.sub(r"MAX_STEPS=\d+$", "MAX_STEPS=3", word) for word in command.words]
    if "--nproc_per_node" in words:
        at = words.index("--nproc_per_node")
        words[at : at + 2] = ["--nproc_per_node=2", f"--master_port={free_port()}"]
    if "--size" in words:
        words.append("--size=48kB")
    if "--seeds" in words and "sweep" in words:
        words.append("--seeds=1")
    if "--until-decided" in words:
        words.append("--max-seeds=3")
    if "--slurm" in words:
        words.append("--dry-run")
    return words + _SHORTER.get(next(iter(command.cli_arguments or ()), None), [])


def start(words, folder, variables=None, stdin=""):
    """Run a real program to its end, offline, and return what it printed."""
    environment = {
        **{name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)},
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        **(variables or {}),
        "HF_HOME": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
    }
    result = subprocess.run(
        words, input=stdin, capture_output=True, text=True, cwd=folder, env=environment, timeout=900
    )
    assert result.returncode == 0, f"{shlex.join(words)}\n{result.stdout}{result.stderr}"
    return result.stdout
