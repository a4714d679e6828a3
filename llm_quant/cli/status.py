"""Show each run of a sweep: its state, step and loss, and why it failed."""

import argparse
import dataclasses
import json
from pathlib import Path

from llm_quant.cli.output import new_console
from llm_quant.cli.sweep_report import count_states, print_status
from llm_quant.experiments.sweep.status import read_status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a sweep, a run, or a folder of runs")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    points = read_status(arguments.folder)
    if arguments.json:
        rows = [{key: v for key, v in dataclasses.asdict(each).items() if v is not None} for each in points]
        new_console().out(json.dumps({"counts": count_states(points), "points": rows}, indent=1))
    else:
        print_status(new_console(), points)
    return 0
