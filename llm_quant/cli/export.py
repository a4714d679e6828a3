"""Write a run's weights as a folder that transformers loads."""

import argparse
from pathlib import Path

from llm_quant.cli.output import say, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, one of its checkpoints, or a packed export")
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    text = "store integer-trained weights in 8, 4 or 2 bits, for llm-quant and not for transformers"
    parser.add_argument("--packed", action="store_true", help=text)


def run(arguments: argparse.Namespace) -> int:
    from llm_quant.checkpoints.export import export
    from llm_quant.checkpoints.pretrained import open_pretrained
    from llm_quant.checkpoints.rounding import describe_rounding

    source = open_pretrained(arguments.run, "RUN")
    weights = export(source, arguments.folder, arguments.packed)
    what = describe_rounding(source) or "weights"
    when = "" if source.step is None else f", from step {source.step:,}"
    say(f"Wrote {arguments.folder}, with {size(weights.stat().st_size)} of {what}{when}.")
    return 0
