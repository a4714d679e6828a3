"""Quantize a tiny model through the real command line, and read the folder back."""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

from llm_quant.checkpoints.export import export
from llm_quant.cli.main import main
from tests.serving.gguf import samples
from tests.train import TEXT

_folder = tempfile.TemporaryDirectory(prefix="llm-quant-models-")


def tiny(family="gpt2", width=32, dtype=None):
    """Return the folder of a model whose weights are large enough for their rounding to matter."""
    if not (path := Path(_folder.name, f"{family}-{width}-{dtype}")).exists():
        export(samples.model(family, width=width), path, dtype=dtype)
    return path


def arguments(model, out, *flags, recipe="q4_0", data=TEXT):
    return ["quantize", str(model), f"--data={data}", f"--quantization={recipe}", f"--out={out}", *flags]


def quantize(model, out, *flags, code=0, wandb="disabled", **options):
    with mock.patch.dict(os.environ, WANDB_MODE=wandb):
        assert main(arguments(model, out, *flags, **options)) == code
    return report_in(out) if code == 0 else None


def report_in(out):
    return json.loads(Path(out, "report.json").read_text())


def digest(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
