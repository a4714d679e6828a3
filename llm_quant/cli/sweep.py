"""Run a grid of configs, here or as SLURM arrays. Running it again does what is unfinished."""

import argparse
import functools
import shlex
from pathlib import Path

from llm_quant.cli import sweeper
from llm_quant.cli.arguments import add_number, add_overrides, at_least
from llm_quant.cli.compare import print_table
from llm_quant.cli.output import new_console, print_notice, say
from llm_quant.cli.status import print_status
from llm_quant.cli.sweeper import Sweeper
from llm_quant.errors import Diverged, InputError
from llm_quant.experiments.compare.comparison import CONFIDENCE, TOLERANCE, check_levels
from llm_quant.experiments.compare.intervals import FIRST_LOOK
from llm_quant.experiments.sweep.manifest import MOST_SEEDS, read_manifest

_MAX_SEEDS = 10
_JUDGING = ("baseline", "tolerance", "confidence")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="configs, or sweep files with `base` and `axes`")
    add("--out", required=True, type=Path, metavar="DIR", help="holds a folder for each run")
    add_overrides(parser)
    add("--seeds", nargs="+", type=at_least(0), default=[], metavar="N", help="repeat each run for each seed")
    add("--dry-run", action="store_true", help="check and write everything, but start nothing")
    add("--until-decided", action="store_true", help="add seeds where a verdict is open")
    most = f"with it, the most for a variant (default: {_MAX_SEEDS})"
    add_number(parser, "--max-seeds N", most, least=FIRST_LOOK)
    add("--baseline", metavar="NAME", help="with it, the variant to judge against (default: the plainest)")
    add_number(parser, "--tolerance NATS", f"with it, the loss to give up (default: {TOLERANCE})", least=0.0)
    add_number(parser, "--confidence P", f"with it, the intervals' level (default: {CONFIDENCE})", least=0.0)
    sweeper.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    for name in ("max_seeds", *_JUDGING):
        if getattr(arguments, name) is not None and not arguments.until_decided:
            raise InputError(f"--{name.replace('_', '-')} is for --until-decided. Add that, or remove it.")
    with Sweeper(arguments, arguments.dry_run) as runner:
        return (_until_decided if arguments.until_decided else _once)(runner, arguments)


def _read_grid(arguments: argparse.Namespace, seeds: list[int]) -> list:
    from llm_quant.experiments.sweep.grid import read_grid

    manifest = read_manifest(arguments.out)
    stored = manifest.points if manifest else ()
    return read_grid(arguments.files, arguments.overrides, seeds, arguments.ranks, stored)


def _once(runner: Sweeper, arguments: argparse.Namespace, seeds: list[int] | None = None) -> int:
    candidates = _read_grid(arguments, seeds or arguments.seeds)
    manifest, left = runner.start(candidates, arguments.out)
    if runner.site and left:
        return 0
    points = list(map(sweeper.status_reader(manifest, left), manifest.points))
    print_status(new_console(), points)
    if arguments.dry_run:
        return 0
    names = {each.name for each in candidates}
    planned = [point for point in points if point.name in names]
    states = {point.state for point in planned}
    if states & {"failed", "stopped", "pending"}:
        print(unfinished := runner.unfinished(planned))
        return unfinished.exit_code
    say(f"To judge it: llm-quant compare {shlex.quote(str(manifest.path))}")
    return Diverged.exit_code if "diverged" in states else 0


def _until_decided(runner: Sweeper, arguments: argparse.Namespace) -> int:
    from llm_quant.experiments.decide import more_seeds, until_decided

    given = {name: value for name in _JUDGING if (value := getattr(arguments, name)) is not None}
    check_levels(given.get("tolerance", TOLERANCE), given.get("confidence", CONFIDENCE))
    own = [each.seed for each in _read_grid(arguments, arguments.seeds) if each.seed is not None]
    first = more_seeds(list(dict.fromkeys(own)), FIRST_LOOK)
    budget = _seed_budget(arguments, len(first))
    if arguments.dry_run:
        return _once(runner, arguments, first)
    candidates = _read_grid(arguments, more_seeds(first, budget))
    train = functools.partial(runner.finish, seed_budget=budget)
    comparison = until_decided(candidates, arguments.out, train, len(first), say, **given)
    print_table(comparison)
    flags = [f"--{name}={value}" for name, value in given.items()]
    say(f"For a report: llm-quant compare {shlex.join([str(arguments.out), *flags])} --html report.html")
    return Diverged.exit_code if any(each.variant.diverged for each in comparison.results) else 0


def _seed_budget(arguments: argparse.Namespace, first: int) -> int:
    manifest = read_manifest(arguments.out)
    planned = manifest.seed_budget if manifest else None
    budget = arguments.max_seeds or max(planned or _MAX_SEEDS, first)
    if not first <= budget <= MOST_SEEDS:
        raise InputError(
            f"--max-seeds must be between the {first:,} seeds that the sweep starts with and {MOST_SEEDS}."
        )
    if planned and budget > planned:
        print_notice(
            f"This sweep's intervals were planned for {planned} seeds. To stay valid they are much wider "
            f"beyond those, and it takes about {3 * planned} to do as well again."
        )
    return budget
