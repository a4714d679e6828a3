"""Run a grid of configs, here or as SLURM arrays. Running it again does what is unfinished."""

import argparse
import functools
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from llm_quant.cli.arguments import add_number, add_overrides, at_least
from llm_quant.cli.output import new_console, print_notice, say
from llm_quant.cli.sweep_report import print_status, progress
from llm_quant.errors import STOPPED, Diverged, InputError, RunError, counted
from llm_quant.experiments.slurm.client import require_sbatch
from llm_quant.experiments.sweep.manifest import Manifest, Point, read_manifest
from llm_quant.experiments.sweep.status import point_status, queued_tasks, sweep_status
from llm_quant.runs.folder import RunFolder
from logging_hooks.sinks import wandb_sweep

if TYPE_CHECKING:  # these load torch
    from llm_quant.experiments.slurm.site import Site
    from llm_quant.experiments.sweep.plan import Plan

_SITE_FLAGS = {
    "partition": ("NAME", "sbatch's --partition"),
    "account": ("NAME", "sbatch's --account"),
    "qos": ("NAME", "sbatch's --qos"),
    "time": ("H:M:S", "for each start of a job; a longer run saves and requeues itself"),
    "nodes": ("N", "for each run"),
    "gpus": ("N", "on each node; one rank runs on each"),
    "gpu_type": ("NAME", "as the cluster names it, such as a100"),
    "cpus": ("N", "for each rank"),
    "memory": ("SIZE", "on each node, such as 64G"),
    "throttle": ("N", "the most runs at once"),
    "array_limit": ("N", "the most tasks in an array (default: ask the cluster)"),
    "save_seconds": ("N", "how long before the time limit a job is told to save"),
    "python": ("PATH", "the jobs' interpreter (default: this one)"),
    "setup": ("LINE", "a shell line to run first, such as 'module load cuda'; may be repeated"),
    "options": ("OPTION", "for sbatch, as in --options=--constraint=a100; may be repeated"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="configs, or sweep files with `base` and `axes`")
    add("--out", required=True, type=Path, metavar="DIR", help="holds a folder for each run")
    add_overrides(parser)
    add("--seeds", nargs="+", type=at_least(0), default=[], metavar="N", help="repeat each run for each seed")
    add_number(parser, "--ranks N", "for each run (default: the fewest that it takes)")
    add_number(parser, "--jobs N", "local runs at once (default: 1, for fair speeds)")
    add("--dry-run", action="store_true", help="check and write everything, but start nothing")
    slurm = parser.add_argument_group("on a cluster (a flag wins over the site file)")
    slurm.add_argument("--slurm", action="store_true", help="write sbatch arrays and submit them")
    slurm.add_argument("--site", type=Path, metavar="FILE", help="a Python file that sets any of the below")
    for name, (metavar, text) in _SITE_FLAGS.items():
        slurm.add_argument(
            f"--{name.replace('_', '-')}",
            action="append" if name in ("setup", "options") else "store",
            type=int if metavar == "N" else str,
            metavar=metavar,
            help=text,
        )


def run(arguments: argparse.Namespace) -> int:
    if os.environ.get(wandb_sweep.VARIABLE):
        raise InputError("`sweep` cannot take a W&B sweep's values. Let `wandb agent` run `train`.")
    site = _read_site(arguments)

    from llm_quant.experiments.sweep.grid import read_grid
    from llm_quant.experiments.sweep.local import find_gpus
    from llm_quant.experiments.sweep.plan import make_plan
    from llm_quant.experiments.sweep.resume import adopt

    out = arguments.out
    if RunFolder(out).read_metadata() is not None:
        raise InputError(f"{out} holds a single run, and a sweep needs a folder of its own. Change --out.")
    candidates = read_grid(arguments.files, arguments.overrides, arguments.seeds, arguments.ranks)
    plan = make_plan(candidates, out, site)
    gpus = [] if site else find_gpus(plan.points)
    with RunFolder(out).locked():
        manifest = read_manifest(out) or Manifest(out)
        left = adopt(plan, manifest, only_looking=arguments.dry_run and site is None)
        say(f"{len(left):,} of {counted(len(plan.points), 'run')} to do, in the W&B group {manifest.group}.")
        if site and left:
            _submit(plan, manifest, left, site, arguments.dry_run)
            return 0
        return _run_here(plan, manifest, left, gpus, arguments)


def _read_site(arguments: argparse.Namespace) -> "Site | None":
    flags = {name: getattr(arguments, name) for name in _SITE_FLAGS}
    if not arguments.slurm:
        for name in [name for name in ("site", *flags) if getattr(arguments, name) is not None]:
            raise InputError(f"--{name.replace('_', '-')} is for a cluster. Add --slurm, or remove it.")
        return None
    if arguments.jobs:
        raise InputError("--jobs is for runs on this machine. With --slurm, use --throttle.")
    if not arguments.dry_run:
        require_sbatch()

    from llm_quant.experiments.slurm.arrays import check_folder
    from llm_quant.experiments.slurm.site import read_site

    check_folder(arguments.out)
    return read_site(arguments.site, flags)


def _submit(plan: "Plan", manifest: Manifest, left: list[Point], site: "Site", is_dry: bool) -> None:
    from llm_quant.experiments.slurm.arrays import submit, write_scripts

    secrets = plan.snapshots.secrets
    scripts = write_scripts(manifest, left, plan.resources, site)
    for script in scripts if is_dry else submit(manifest, scripts, secrets):
        asked = script.resources
        shape = f"{counted(asked.nodes, 'node')} × {counted(asked.tasks_per_node, 'rank')}"
        done = "Wrote" if is_dry else f"Submitted job {script.array.job_id} from"
        say(f"{done} {script.path}: {counted(len(script.array.points), 'run')}, each on {shape}.")
    if is_dry and secrets:
        print_notice(
            f"The settings hold secrets, which the scripts read from {', '.join(secrets)}. "
            "Submit them with `sweep`, which sets those."
        )
    if is_dry:
        print("Nothing is submitted. Give the scripts to sbatch, or run this again without --dry-run.")
    else:
        say(f"To follow it: llm-quant status {shlex.quote(str(manifest.path))}")


def _run_here(
    plan: "Plan", manifest: Manifest, left: list[Point], gpus: list[str], arguments: argparse.Namespace
) -> int:
    from llm_quant.experiments.sweep.local import most_at_once, run_locally

    console, asked, was_stopped = new_console(), arguments.jobs or 1, False
    names = {point.name for point in left}
    tasks = {name: task for name, task in (queued_tasks(manifest) or {}).items() if name not in names}
    if left and not arguments.dry_run:
        jobs = most_at_once(left, asked, gpus)
        if jobs < min(asked, len(left)):
            print_notice(f"--jobs {asked} runs as {jobs}: each rank needs a GPU of its own.")
        if jobs > 1:
            print_notice("Runs side by side slow each other: compare losses, not speeds.")
        say(f"Each run's output goes to {manifest.log('NAME')}.")
        read = functools.partial(point_status, manifest, tasks=tasks)
        with progress(console, sweep_status(manifest, tasks), read) as watch:
            was_stopped = run_locally(manifest, left, plan.snapshots.secrets, jobs, gpus, watch)
    points = sweep_status(manifest, tasks)
    print_status(console, points)
    if arguments.dry_run:
        return 0
    planned = {point.name for point in plan.points}
    states = {point.state for point in points if point.name in planned}
    if states & {"failed", "stopped", "pending"}:
        print("To go on with what is unfinished, run the same command.")
        return RunError.exit_code if "failed" in states and not was_stopped else STOPPED
    say(f"To judge it: llm-quant compare {shlex.quote(str(manifest.path))}")
    return Diverged.exit_code if "diverged" in states else 0
