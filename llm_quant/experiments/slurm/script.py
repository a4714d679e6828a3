"""The text of every sbatch script: a sweep's arrays, and the ready ones in slurm/.

`python -m llm_quant.experiments.slurm.script slurm` writes the ready ones again.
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
# A job that was cancelled is no longer RUNNING, and a failure would only repeat itself.
if ((code == {STOPPED} || code == 143)); then
    job=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
    about=$(SLURM_TIME_FORMAT=standard scontrol show job "$job") || true
    if [[ $about == *JobState=RUNNING* && ($code == {STOPPED} || $about == *PreemptTime=[0-9]*) ]]; then
        echo "== requeueing $job"
        scontrol requeue "$job" || true
    fi
fi
exit "$code"
"""


def requeue_options(save_seconds: int) -> list[str]:
    return [f"--signal=USR1@{save_seconds}", "--requeue", "--open-mode=append"]


def render(about: str, options: Sequence[str], body: str) -> str:
    """`body` must set `python`, and `arguments` for `train`."""
    comment = "".join(f"# {line}".rstrip() + "\n" for line in about.splitlines())
    directives = "".join(f"#SBATCH {_quoted(option)}\n" for option in options)
    return f"#!/bin/bash\n{comment}{directives}\n{_START}\n{body.strip()}\n\n{_TRAIN}"


def _quoted(option: str) -> str:
    """sbatch reads these lines itself: it knows quotes and backslashes, and expands nothing."""
    name, _, value = option.partition("=")
    if re.fullmatch(r"[\w@%:,./=+-]*", value):
        return option
    return name + '="' + re.sub(r'(["\\])', r"\\\1", value) + '"'


_SET_UP = """\
# Put `module load` or `conda activate` here. The job inherits the environment that it was submitted from.
python=${PYTHON:-python}
"""

_ONE = """\
Train one config on any number of nodes, with one task per GPU:

  sbatch --nodes=2 --ntasks-per-node=4 --gres=gpu:4 -c 4 slurm/train.sbatch CONFIG OUT [--set KEY=VALUE]...
"""
_ONE_BODY = """\
if (($# < 2)) || [[ $2 == --* ]]; then
    echo "llm-quant: give a config file and a run folder: sbatch slurm/train.sbatch CONFIG OUT" >&2
    exit 2
fi
arguments=(--config="$1" --out="$2" "${@:3}")
"""

_MANY = """\
Train a list of configs as an array, each into OUT/<the config's name>:

  sbatch --array=0-2 --gres=gpu:1 -c 4 slurm/array.sbatch OUT a.py b.py c.py [--set KEY=VALUE]...
"""
_MANY_BODY = """\
refuse() {
    echo "llm-quant: $1" >&2
    exit 2
}
(($# >= 2)) || refuse "give a folder and config files: sbatch --array=0-1 slurm/array.sbatch OUT a.py b.py"
out=$1
shift
configs=()
while (($#)) && [[ $1 != --* ]]; do
    configs+=("$1")
    shift
done
count=${#configs[@]}
((${SLURM_ARRAY_TASK_ID:-count} < count)) || refuse "$count configs take --array=0-$((count - 1))."
((SLURM_ARRAY_TASK_COUNT == count)) || echo "This array runs $SLURM_ARRAY_TASK_COUNT of the $count configs."
config=${configs[SLURM_ARRAY_TASK_ID]}
name=$(basename -- "$config" .py)
(($(basename -a -s .py -- "${configs[@]}" | grep -cFx -- "$name") == 1)) ||
    refuse "two configs are called $name, and would share a folder. Rename one."
export WANDB_RUN_GROUP=${WANDB_RUN_GROUP:-${EXPERIMENT_START_TIME:-array-$SLURM_ARRAY_JOB_ID}}
unset WANDB_RUN_ID
arguments=(--config="$config" --out="$out/$name" "$@")
"""


def ready_scripts() -> dict[str, str]:
    note = (
        "\nIt asks for no GPU, memory, time or partition: give those to sbatch, or add them to a copy.\n"
        f"Written by `python -m {__package__}.script slurm`."
    )
    options = ["--job-name=llm-quant", "--ntasks-per-node=1", *requeue_options(SAVE_SECONDS)]
    return {
        "train.sbatch": render(_ONE + note, options, f"{_SET_UP}\n{_ONE_BODY}"),
        "array.sbatch": render(_MANY + note, options, f"{_SET_UP}\n{_MANY_BODY}"),
    }


if __name__ == "__main__":
    for file_name, text in ready_scripts().items():
        Path(sys.argv[1], file_name).write_text(text)
