"""What every sbatch script does before and after its own body, be it a sweep's array or a ready one.

`python -m llm_quant.experiments.slurm.script slurm` brings those parts up to date in the ready ones.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from llm_quant.errors import STOPPED
from llm_quant.runs.log import ENDED, STARTED

SAVE_SECONDS = 120

_START = f"""\
set -e
echo "{STARTED} $(date '+%F %T') on $SLURM_JOB_NODELIST"
trap 'echo "{ENDED} $?"' EXIT
# Each rank takes its place, the first node's address and this job's own port from srun.
unset RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT
# Submitted from inside another job, this one has that job's variables too, and srun would obey them.
[[ -z ${{SLURM_STEP_ID:-}} ]] || unset "${{!SLURM_CPU_BIND@}}" "${{!SLURM_PTY_@}}"
[[ -z ${{SLURM_MEM_PER_CPU:-}} || -z ${{SLURM_MEM_PER_NODE:-}} ]] || unset "${{!SLURM_MEM_PER_@}}"
"""

_TRAIN = f"""\
# One task per rank, with no launcher between, so that SLURM's signals reach the ranks: they save and stop.
trap : TERM USR1
# The first to exit must not end the others, as it would where the cluster sets KillOnBadExit.
options=(--export=ALL --wait=60 --kill-on-bad-exit=0)
# --gpus-per-task would hide the node's other GPUs from each rank, and NCCL needs them.
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND
if [[ -n ${{SLURM_CPUS_PER_TASK:-}} ]]; then
    options+=(--cpus-per-task="$SLURM_CPUS_PER_TASK")
    export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}}
fi
code=0
srun "${{options[@]}}" "$python" -u -m llm_quant train "${{arguments[@]}}" || code=$?

# Go on later if the run saved and stopped ({STOPPED}), or was preempted before its first step (143).
# A job that was cancelled is no longer RUNNING, one that was stopped by hand has Requeue=0, and a failure
# would only repeat itself.
if ((code == {STOPPED} || code == 143)); then
    job=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
    about=$(SLURM_TIME_FORMAT=standard scontrol show job "$job") || true
    if [[ $about == *JobState=RUNNING*Requeue=1* ]] &&
        [[ $code == {STOPPED} || $about == *PreemptTime=[0-9]* ]]; then
        echo "== requeueing $job"
        scontrol requeue "$job" || true
    fi
fi
exit "$code"
"""


def requeue_options(save_seconds: int) -> list[str]:
    return [f"--signal=USR1@{save_seconds}", "--requeue", "--open-mode=append"]


def render(about: str, options: Sequence[str], body: str) -> str:
    """The text of an sbatch script. `body` must set `python`, and `arguments` for `train`."""
    comment = "".join(f"# {line}".rstrip() + "\n" for line in about.splitlines())
    directives = "".join(f"#SBATCH {_quoted(option)}\n" for option in options)
    return f"#!/bin/bash\n{comment}{directives}\n{_START}\n{body.strip()}\n\n{_TRAIN}"


def _quoted(option: str) -> str:
    """Quote an option for an #SBATCH line. sbatch knows quotes and backslashes, and expands nothing."""
    name, _, value = option.partition("=")
    if re.fullmatch(r"[\w@%:,./=+-]*", value):
        return option
    return name + '="' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def refreshed(script: str) -> str:
    """Renew a ready script's shared parts. It keeps its options, its body and its command."""
    start, body, train = (script.index(mark) for mark in ("set -e", "# Put `module load`", "# One task per"))
    command = re.findall(r"-u -m llm_quant \w+", script)[0]
    return f"{script[:start]}{_START}\n{script[body:train]}{_TRAIN.replace('-u -m llm_quant train', command)}"


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*.sbatch"):
        path.write_text(refreshed(path.read_text()))
