"""Trains the runs of a sweep, here or on a cluster, for the commands that make sweeps."""

import argparse
import contextlib
import functools
import os
import re
import shlex
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from llm_quant.cli.arguments import add_number
from llm_quant.cli.output import new_console, print_notice, say
from llm_quant.cli.status import print_status, progress
from llm_quant.errors import STOPPED, InputError, RunError, counted
from llm_quant.experiments.sweep.manifest import Manifest, Point, read_manifest
from llm_quant.experiments.sweep.status import Status, point_status, queued_tasks
from llm_quant.launcher.node import Node
from llm_quant.runs.folder import RunFolder
from logging_hooks.sinks import wandb_sweep

if TYPE_CHECKING:  # these load torch
    from llm_quant.experiments.slurm.site import Site
    from llm_quant.experiments.sweep.grid import Candidate
    from llm_quant.experiments.sweep.plan import Plan

_QUEUE_SECONDS = (2, 60)  # between two questions to SLURM, at first and at most
_QUEUE_FAILURES = 10  # in a row, as while its controller restarts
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
    add_number(parser, "--ranks N", "for each run (default: the fewest that it takes)")
    add_number(parser, "--jobs N", "local runs at once (default: 1, for fair speeds)")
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


class Sweeper(contextlib.AbstractContextManager):
    def __init__(self, arguments: argparse.Namespace, is_dry: bool = False) -> None:
        if os.environ.get(wandb_sweep.VARIABLE):
            raise InputError(
                f"`{arguments.command}` cannot take a W&B sweep's values. Let `wandb agent` run `train`."
            )
        if RunFolder(arguments.out).read_metadata() is not None:
            raise InputError(
                f"{arguments.out} holds a single run, and a sweep needs a folder of its own. Change --out."
            )
        self.site, self._is_dry = _read_site(arguments, is_dry), is_dry
        self._jobs, self._console = arguments.jobs or 1, new_console()
        self._idle: list[Node] = []
        self._was_stopped = False

    def __exit__(self, *error: object) -> None:
        for node in self._idle:
            node.close()

    def start(
        self, candidates: Sequence["Candidate"], out: Path, seed_budget: int | None = None
    ) -> tuple[Manifest, list[Point]]:
        """Train or submit the unfinished candidates. Returns the manifest, and those runs."""
        from llm_quant.experiments.sweep.local import find_gpus
        from llm_quant.experiments.sweep.plan import make_plan
        from llm_quant.experiments.sweep.resume import adopt

        plan = make_plan(candidates, out, self.site)
        gpus = [] if self.site else find_gpus(plan.points)
        with RunFolder(out).locked():
            manifest = read_manifest(out) or Manifest(out)
            if not self._is_dry:
                manifest.seed_budget = manifest.seed_budget or seed_budget
            left = adopt(plan, manifest, only_looking=self._is_dry and self.site is None)
            planned = counted(len(plan.points), "run")
            say(f"{len(left):,} of {planned} to do, in the W&B group {manifest.group}.")
            if left and self.site:
                self._submit(plan, manifest, left, self.site)
            elif left and not self._is_dry:
                self._run_here(plan, manifest, left, gpus)
        return manifest, left

    def finish(self, candidates: Sequence["Candidate"], out: Path, seed_budget: int | None = None) -> None:
        """Train the candidates, and return once each has finished or diverged, also on a cluster."""
        manifest, _ = self.start(candidates, out, seed_budget)
        names = [each.name for each in candidates]
        points = self._wait_for(manifest, names)
        if self._was_stopped or not {point.state for point in points} <= {"finished", "diverged"}:
            print_status(self._console, points)
            raise self.unfinished(points)

    def unfinished(self, points: Sequence[Status]) -> RunError:
        error = RunError("To go on with what is unfinished, run the same command.")
        if self._was_stopped or all(point.state != "failed" for point in points):
            error.exit_code = STOPPED
        return error

    def _wait_for(self, manifest: Manifest, names: list[str]) -> list[Status]:
        (pause, longest), waiting, failures = _QUEUE_SECONDS, 0, 0
        while True:
            try:
                tasks, failures = queued_tasks(manifest) or {}, 0
            except RunError as error:
                if (failures := failures + 1) > _QUEUE_FAILURES:
                    raise
                print_notice(f"{error} Asking again in {longest} s.")
                time.sleep(longest)
                continue
            points = [point_status(manifest, name, tasks) for name in names]
            before, waiting = waiting, sum(point.state in ("queued", "running") for point in points)
            if not waiting:
                return points
            if waiting != before:
                say(f"Waiting for {counted(waiting, 'run')}. They go on if you press Ctrl-C.")
            time.sleep(pause)
            pause = min(pause + 1, longest)

    def _submit(self, plan: "Plan", manifest: Manifest, left: list[Point], site: "Site") -> None:
        from llm_quant.experiments.sweep.slurm_arrays import submit, write_scripts

        secrets = plan.snapshots.secrets
        scripts = write_scripts(manifest, left, plan.resources, site)
        for script in scripts if self._is_dry else submit(manifest, scripts, secrets):
            asked = script.resources
            shape = f"{counted(asked.nodes, 'node')} × {counted(asked.tasks_per_node, 'rank')}"
            done = "Wrote" if self._is_dry else f"Submitted job {script.array.job_id} from"
            say(f"{done} {script.path}: {counted(len(script.array.points), 'run')}, each on {shape}.")
        if self._is_dry and secrets:
            print_notice(
                f"The settings hold secrets, which the scripts read from {', '.join(secrets)}. "
                "Submit them with `sweep`, which sets those."
            )
        if self._is_dry:
            print("Nothing is submitted. Give the scripts to sbatch, or run this again without --dry-run.")
        else:
            say(f"To follow it: llm-quant status {shlex.quote(str(manifest.path))}")

    def _run_here(self, plan: "Plan", manifest: Manifest, left: list[Point], gpus: list[str]) -> None:
        from llm_quant.experiments.sweep.local import run_locally

        wanted = min(self._jobs, len(left))
        jobs = min(wanted, len(gpus) // min(point.ranks for point in left)) if gpus else wanted
        if jobs < wanted:
            print_notice(f"--jobs {self._jobs} runs as {jobs}: each rank needs a GPU of its own.")
        if jobs > 1:
            print_notice("Runs side by side slow each other: compare losses, not speeds.")
        say(f"Each run's output goes to {manifest.log('NAME')}.")
        read = status_reader(manifest, left)
        with progress(self._console, list(map(read, manifest.points)), read) as watch:
            at_once = jobs if gpus else self._jobs  # a short round must not give a run more threads
            secrets = plan.snapshots.secrets
            self._was_stopped = run_locally(manifest, left, secrets, at_once, gpus, watch, self._idle)


def status_reader(manifest: Manifest, here: Sequence[Point]) -> Callable[[str], Status]:
    """Return a reader of runs' status. It ignores the cluster's earlier tasks for runs now done `here`."""
    names = {point.name for point in here}
    tasks = {name: task for name, task in (queued_tasks(manifest) or {}).items() if name not in names}
    return functools.partial(point_status, manifest, tasks=tasks)


def _read_site(arguments: argparse.Namespace, is_dry: bool) -> "Site | None":
    flags = {name: getattr(arguments, name) for name in _SITE_FLAGS}
    if not arguments.slurm:
        for name in [name for name in ("site", *flags) if getattr(arguments, name) is not None]:
            raise InputError(f"--{name.replace('_', '-')} is for a cluster. Add --slurm, or remove it.")
        return None
    if arguments.jobs:
        raise InputError("--jobs is for runs on this machine. With --slurm, use --throttle.")
    if not is_dry and not shutil.which("sbatch"):
        raise InputError(
            "There is no sbatch here. Run this on a login node, or add --dry-run to only write the scripts."
        )
    if re.search(r"[\\\n\r]", str(arguments.out.absolute())):
        raise InputError(
            f"SLURM cannot write logs under {str(arguments.out)!r}: "
            "choose an --out with no backslash or line break."
        )

    from llm_quant.experiments.slurm.site import read_site

    return read_site(arguments.site, flags)
