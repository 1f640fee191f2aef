#!/usr/bin/env bash
# Trains on several nodes over fabtrace, and diagnoses the whole job if it fails or hangs.
#
#     sbatch examples/slurm.sbatch
#
# Submit it from a folder that all nodes share. This script has not been run on a Slurm cluster.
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
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

status=0
srun fabtrace run -- torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    examples/ddp_train.py || status=$?

if ((status != 0)); then
    # Each node's `fabtrace run` has copied its ranks' records to the folder.
    fabtrace diagnose "$FABTRACE_DIR" --html "$FABTRACE_DIR/report.html" || true
fi
exit "$status"
