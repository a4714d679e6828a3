"""Write sweep files, run `sweep` and `status` through the command line, and read the folder back."""

import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.experiments.sweep.manifest import read_manifest
from tests.train import TEXT, TINY

SECRET = "hunter2-0123456789abcdef"
AWKWARD = """a b 'c' "d" $HOME `e` #f %j;"""


def write_sweep(folder, text, base=TINY, name="grid.py"):
    path = Path(folder, name)
    path.write_text(f"base = {str(base)!r}\n{text}\n")
    return path


def sweep_arguments(files, out, *flags, data=TEXT):
    files = files if isinstance(files, list) else [files]
    return ["sweep", *map(str, files), f"--out={out}", *[f"--set=DATA={data}"] * bool(data), *map(str, flags)]


def sweep(files, out, *flags, code=0, data=TEXT):
    assert main(sweep_arguments(files, out, *flags, data=data)) == code
    return read_manifest(Path(out))


def start_sweep(files, out, *flags):
    command = [sys.executable, "-m", "llm_quant", *sweep_arguments(files, out, *flags)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def status(out):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["status", str(out), "--json"]) == 0
    return {point["name"]: point for point in json.loads(printed.getvalue())["points"]}


def states(out):
    return {name: point["state"] for name, point in status(out).items()}


def logs(out):
    return "\n".join(f"{log.name}:\n{log.read_text()}" for log in Path(out, "logs").glob("*"))


def config_of(manifest, name):
    """What the point's job will load."""
    point = manifest.points[name]
    return load_config(manifest.snapshots / point.config, point.overrides)


def files_with(text, folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
