"""The part that times `llm-quant train`, with its default hooks and one more, given settings as JSON."""

import json
import os
import sys
from pathlib import Path

from benchmarks.gpu_report.jobs import telling_out_of_memory
from llm_quant.cli import train
from llm_quant.cli.main import main as llm_quant
from llm_quant.launcher.findings import VARIABLE


def main() -> int:
    settings, seconds = json.loads(sys.argv[1]), float(sys.argv[2])
    folder = Path(os.environ[VARIABLE]).parent
    config, out = folder / "timed.py", folder / "run"
    lines = [f"{name} = {value!r}" for name, value in settings.items()]
    lines += ["from benchmarks.gpu_report.hook import Timed", f"hooks = [Timed({str(out)!r}, {seconds})]"]
    config.write_text("\n".join(lines))
    train.run = telling_out_of_memory()(train.run)  # the command itself turns the error into a message
    return llm_quant(["train", f"--config={config}", f"--out={out}"])


if __name__ == "__main__":
    sys.exit(main())
