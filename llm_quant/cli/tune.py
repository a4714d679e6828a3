"""Find the fastest settings that fit, by short trials, and write them as a config."""

import argparse
import contextlib
import functools
import json
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_quant.cli.arguments import add_config, add_memory, add_number, add_world_size
from llm_quant.cli.output import print_notice, say, size
from llm_quant.errors import RunError

if TYPE_CHECKING:
    from llm_quant.experiments.plan.settings import Settings
    from llm_quant.experiments.tune.job import Tuning
    from llm_quant.experiments.tune.search import Search, Verdict
    from llm_quant.experiments.tune.trial import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_config(parser)
    add("--out", type=Path, metavar="FILE", help="the config to write (default: NAME_tuned.py beside it)")
    add_world_size(parser, "ranks on this machine (default: its GPUs, or the fewest that the layout takes)")
    add_memory(parser)
    add(
        "--keep",
        action="append",
        default=[],
        choices=("batch", "checkpoint", "compile", "layout"),
        help="leave this as the config has it; may be repeated",
    )
    add_number(parser, "--trials N", "the most settings to try", 16, least=2)
    add_number(parser, "--pairs N", "pairs of trials that confirm the winner", 5, least=2)
    add_number(parser, "--seconds S", "how long each trial is timed", 2, least=0.0)
    add("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    from llm_quant.experiments.tune.job import Tuning

    path = arguments.config
    out = arguments.out or path.parent / f"{path.stem}_tuned.py"
    job = Tuning(path, arguments.overrides, out, arguments.world_size, arguments.memory, arguments.keep)
    layout, length = job.own.layout, job.setup.config.seq_length
    for notice in job.setup.notices:
        print_notice(notice)
    print_notice(
        f"At a global batch of {layout.global_batch:,} × {length:,} tokens, {len(job.candidates):,} of "
        f"{len(job.possible):,} settings may fit {size(job.target.limit)} a rank on {job.target.name}."
    )

    tell_once = functools.cache(print_notice)

    def tell(purpose: str, settings: "Settings", outcome: "Outcome") -> None:
        if outcome.notice:
            tell_once(outcome.notice)
        result = outcome.failure
        if outcome.step_seconds and outcome.peak_memory_bytes:
            rate = layout.global_batch * length / outcome.step_seconds
            result = f"{rate:>9,.0f} tokens/s {size(outcome.peak_memory_bytes):>12}"
        print_notice(f"{purpose:9}{result:31}  {settings}{' (as it is)' if settings == job.own else ''}")

    with contextlib.ExitStack() as held:
        for number in (signal.SIGTERM, signal.SIGHUP):  # they too must end the trial and remove its folder
            if signal.getsignal(number) == signal.SIG_DFL:
                held.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        search, verdict = job.search(arguments.trials, arguments.pairs, arguments.seconds, tell)
    if verdict.winner is None:
        failures = dict.fromkeys(each.failure for tried in search.outcomes.values() for each in tried)
        raise RunError(f"No trial ran to its end, so nothing is written: {'; '.join(filter(None, failures))}")
    job.write(verdict.winner)
    if arguments.json:
        print(json.dumps(_as_json(job, search, verdict), indent=2))
    else:
        say(f"\n{_conclusion(job, search, verdict)}\nWrote {out}: {verdict.winner}.")
    return 0


def _conclusion(job: "Tuning", search: "Search", verdict: "Verdict") -> str:
    if verdict.speedup is None:
        if verdict.winner == job.own:
            return "Nothing ran faster than the config as it is."
        tried = search.outcomes.get(job.own)
        fate = f"failed ({tried[-1].failure})" if tried else "was not tried: `plan` puts it over the limit"
        return f"The config as it is {fate}. The winner is the fastest that ran."
    speedup = verdict.speedup
    measured = (
        f"ran at {speedup.mean:.2f} × the speed of the config as it is "
        f"(95% interval {speedup.low:.2f} to {speedup.high:.2f})"
    )
    if verdict.winner != job.own:
        return f"The winner {measured}."
    return (
        f"The best other settings ({verdict.challenger}) {measured}. That is no sure gain, so the config's "
        "own are kept. More --pairs or --seconds narrow the interval."
    )


def _as_json(job: "Tuning", search: "Search", verdict: "Verdict") -> dict[str, Any]:
    def described(settings: Any) -> dict[str, Any]:
        return {"settings": str(settings), "set": settings.overrides(job.setup)}

    result = {"config": str(job.out), **described(verdict.winner)}
    if verdict.speedup is not None and verdict.winner != job.own:
        result["speedup"] = vars(verdict.speedup)
    result["trials"] = [
        described(settings) | {key: value for key, value in vars(outcome).items() if value is not None}
        for settings, outcomes in search.outcomes.items()
        for outcome in outcomes
    ]
    return result
