"""Ask SLURM, through its own commands. None of this needs `sacct`."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llm_quant.errors import RunError

_DEFAULT_ARRAY_LIMIT = 1001  # SLURM's own MaxArraySize: indices 0 to 1000
_TIMEOUT_SECONDS = 90
# What says how to reach the cluster. Inside a job, SLURM's other variables describe that job.
_ABOUT_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_SOCKET")
_ENDED = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "NODE_FAIL",
    "PREEMPTED",
    "OUT_OF_MEMORY",
    "BOOT_FAIL",
    "DEADLINE",
)


@dataclass(frozen=True)
class Task:
    job_name: str
    job_id: int
    index: int
    state: str
    reason: str | None

    @property
    def is_live(self) -> bool:
        return self.state not in _ENDED


def read_queue(job_names: Sequence[str]) -> list[Task] | None:
    """The tasks of these arrays, with those that ended in the last minutes. None without SLURM."""
    if not shutil.which("squeue"):
        return None
    options = ["--noheader", "--all", "--array", "--states=all", "--format=%j|%F|%K|%T|%r"]
    rows = [
        line.split("|", 4) for line in _run("squeue", *options, f"--name={','.join(job_names)}").splitlines()
    ]
    return [
        Task(name, int(job), index, state, None if reason == "None" else reason)
        for name, job, indices, state, reason in (row for row in rows if len(row) == 5)
        for index in _indices(indices)
        if name in job_names
    ]


def _indices(text: str) -> list[int]:
    """Expand task indices such as `2-5,7%4`: tasks cancelled while they waited can stay on one line."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text.partition("%")[0])
    return [index for first, last in spans for index in range(int(first), int(last or first) + 1)]


def array_limit() -> int:
    """The most tasks that an array may have here, or by default if SLURM cannot be asked."""
    try:
        settings = _run("scontrol", "show", "config")
    except RunError:
        return _DEFAULT_ARRAY_LIMIT
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", settings)
    return min(map(int, limits), default=_DEFAULT_ARRAY_LIMIT)


def sbatch(script: Path, options: Sequence[str], variables: Mapping[str, str]) -> str:
    """Submit a script, and return the id of its job, which inherits this environment and `variables`."""
    answer = _run("sbatch", "--parsable", *options, str(script.absolute()), variables=variables)
    if not (found := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):
        raise RunError(f"sbatch gave no job id: {answer.strip()}")
    return found[1]


def forbid_requeueing() -> None:
    """Keep this process's batch job, if any, from requeueing: its script takes any stop for a time limit."""
    array, index = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    if job := f"{array}_{index}" if array else os.environ.get("SLURM_JOB_ID"):
        with contextlib.suppress(RunError):  # an interactive job, or a container without SLURM's commands
            _run("scontrol", "update", f"JobId={job}", "Requeue=0")


def _run(*command: str, variables: Mapping[str, str] | None = None) -> str:
    # These would hide our jobs from squeue, or give them the resources of the job that we are in.
    foreign = ("SQUEUE_", "SLURM_") if "SLURM_JOB_ID" in os.environ else ("SQUEUE_",)
    kept = {k: v for k, v in os.environ.items() if k in _ABOUT_THE_CLUSTER or not k.startswith(foreign)}
    try:
        done = subprocess.run(
            command,
            env={**kept, **(variables or {})},
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise RunError(f"{command[0]} gave no answer in {_TIMEOUT_SECONDS} s.") from None
    except OSError as error:
        raise RunError(f"{command[0]} cannot be run: {error.strerror}.") from None
    if done.returncode:
        said = [line.removeprefix(f"{command[0]}: error: ").rstrip(".") for line in done.stderr.splitlines()]
        raise RunError(f"{command[0]} failed: {'; '.join(filter(None, said))}.")
    return done.stdout
