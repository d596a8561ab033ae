#!/usr/bin/env bash
# Several nodes under Slurm. From a clone on a shared file system:
#   sbatch configs/accelerate/slurm.sh CONFIG [KEY=VALUE ...]
# A preempted job is requeued, and resumes from its last complete checkpoint. After the time limit, submit
# the same command.
#SBATCH --job-name=rlmech
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540  # seconds that ranks get to save after SIGTERM, where the default is 30
export PATH="$PWD/.venv/bin:$PATH"
main_node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"

# The ranks listen on the cluster's network, without authentication.
# shellcheck disable=SC2016  # each node expands its own node rank
srun --kill-on-bad-exit --wait=0 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file "${LAYOUT:-configs/accelerate/zero3.yaml}" \
  --num_machines "$SLURM_NNODES" \
  --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "$main_node" \
  --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
  scripts/train.py "$@"
