#!/bin/bash
# Quantize a model on any number of nodes, with one task per GPU. It takes the arguments of `llm-quant quantize`:
#
#   sbatch --ntasks-per-node=4 --gres=gpu:4 -c 4 slurm/quantize.sbatch MODEL --data FILE --quantization RECIPE --out DIR
#
# It asks for no GPU, memory, time or partition: give those to sbatch, or add them to a copy.
# `python -m llm_quant.experiments.slurm.script slurm` renews the parts that it shares with a sweep's scripts.
#SBATCH --job-name=llm-quant
#SBATCH --ntasks-per-node=1
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -e
echo "== started $(date '+%F %T') on $SLURM_JOB_NODELIST"
trap 'echo "== exit code $?"' EXIT
# Each rank takes its place, the first node's address and this job's own port from srun.
unset RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT
# Submitted from inside another job, this one has that job's variables too, and srun would obey them.
[[ -z ${SLURM_STEP_ID:-} ]] || unset "${!SLURM_CPU_BIND@}" "${!SLURM_PTY_@}"
[[ -z ${SLURM_MEM_PER_CPU:-} || -z ${SLURM_MEM_PER_NODE:-} ]] || unset "${!SLURM_MEM_PER_@}"

# Put `module load` or `conda activate` here. The job inherits the environment that it was submitted from.
python=${PYTHON:-python}

arguments=("$@")

# One task per rank, with no launcher between, so that SLURM's signals reach the ranks: they save and stop.
trap : TERM USR1
# The first to exit must not end the others, as it would where the cluster sets KillOnBadExit.
options=(--export=ALL --wait=60 --kill-on-bad-exit=0)
# --gpus-per-task would hide the node's other GPUs from each rank, and NCCL needs them.
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_TRES_BIND
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
    options+=(--cpus-per-task="$SLURM_CPUS_PER_TASK")
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}
fi
code=0
srun "${options[@]}" "$python" -u -m llm_quant quantize "${arguments[@]}" || code=$?

# Go on later if the run saved and stopped (75), or was preempted before its first step (143).
# A job that was cancelled is no longer RUNNING, one that was stopped by hand has Requeue=0, and a failure
# would only repeat itself.
if ((code == 75 || code == 143)); then
    job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
    about=$(SLURM_TIME_FORMAT=standard scontrol show job "$job") || true
    if [[ $about == *JobState=RUNNING*Requeue=1* ]] &&
        [[ $code == 75 || $about == *PreemptTime=[0-9]* ]]; then
        echo "== requeueing $job"
        scontrol requeue "$job" || true
    fi
fi
exit "$code"
