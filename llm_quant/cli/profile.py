"""Show where a step's time goes, and what to try."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from llm_quant import notices
from llm_quant.cli.arguments import add_config, add_number
from llm_quant.cli.output import one_message_a_node
from llm_quant.cli.plan import advise_on_memory
from llm_quant.cli.profile_report import show_profile
from llm_quant.signals import StopSignals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, has_demo=True)
    add = parser.add_argument
    add_number(parser, "--steps N", "to time after the warm-up", 10)
    add_number(parser, "--trace-steps N", "to trace after those; use 0 under Nsight", 2, least=0)
    add("--out", type=Path, metavar="DIR", help="for profile.json and the traces (default: new, in runs/)")
    add("--json", action="store_true", help="print profile.json in place of the tables")


def run(arguments: argparse.Namespace) -> int:
    with StopSignals() as signals, contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        from llm_quant.cli.train_report import ProfileReport, summary_table
        from llm_quant.colossal.placement import find_placement
        from llm_quant.config import DEMO, load_config
        from llm_quant.experiments.profile import Profile
        from llm_quant.run_setup.check.run import check_run

        placement = find_placement()
        report = ProfileReport(is_heard=placement.rank == 0, is_demo=False)
        with notices.sent_to(report.notice), one_message_a_node(placement.local_rank):
            config = load_config(arguments.config or DEMO, arguments.overrides)
            setup = check_run(config, placement.world_size)
            job = Profile(setup, placement, arguments.out, report, arguments.steps, arguments.trace_steps)
        with notices.sent_to(report.notice):
            profile = job.measure(signals, advise=lambda: advise_on_memory(setup))
    if profile is not None and arguments.json:
        print(json.dumps(profile, indent=1))
    elif profile is not None:
        report.console.print(summary_table(job.metadata, profile))
        show_profile(report.console, profile, profile["run"]["devices"][0]["type"])
        report.say(f"The profile is in {job.destination}", "bold")
    return 0
