#!/bin/bash
# A traced job that may be requeued. From a folder that all nodes share:
#   OTEL_TRAIN_ENDPOINT=http://monitor:4318 sbatch examples/cluster/train.sbatch train.py [args]
# If the Collector wants a token, put it in ~/.otel-train-token. See docs/cluster.md.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${OTEL_TRAIN_ENDPOINT:?set it to the address of the Collector, or to none}"
if [[ -f ~/.otel-train-token ]]; then
    OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer%20$(<~/.otel-train-token)"
    export OTEL_EXPORTER_OTLP_HEADERS
fi

export OTEL_TRAIN_RUN_NAME="$SLURM_JOB_NAME"
# A requeued job keeps its job id, so its launches join into one run. To continue that run in a
# new job, submit it with OTEL_TRAIN_RUN_ID set.
export OTEL_TRAIN_RUN_ID="${OTEL_TRAIN_RUN_ID:-$SLURM_JOB_NAME-$SLURM_JOB_ID}"
# Shared storage, not the node's scratch disk: the journals must outlive the allocation.
export OTEL_TRAIN_DIR="${OTEL_TRAIN_DIR:-$SLURM_SUBMIT_DIR/otel_runs}"

# This script runs on the first node of the allocation.
srun torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend=c10d \
    --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 10000))" \
    -m otel_train run "$@"
