#!/usr/bin/env bash
# Trains on several nodes over fabtrace. If the job fails, hangs or is cancelled, it prints one
# verdict and leaves a page.
#
#     sbatch examples/slurm.sbatch [FLAG of `fabtrace run` ...]
#
# Submit it from a folder that all nodes share.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=00:30:00
# Ends the training two minutes before the limit, which leaves this script time to diagnose a hang.
#SBATCH --signal=TERM@120
set -euo pipefail

export FABTRACE_DIR=$PWD/fabtrace/$SLURM_JOB_ID
# Prometheus cannot search a folder for each job.
export FABTRACE_PROMETHEUS_TARGET_DIR=$PWD/fabtrace
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# scancel signals this script too, and then gives it Slurm's KillWait, which is 30 s by default.
trap 'echo "The job was told to end." >&2' TERM

status=0
srun fabtrace run "$@" -- torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    examples/ddp_train.py || status=$?

if ((status != 0)); then
    # Each node's `fabtrace run` has copied its ranks' records to the folder.
    fabtrace diagnose "$FABTRACE_DIR" --html "$FABTRACE_DIR/report.html" || true
fi
exit "$status"
