#!/bin/bash
# Runs a training script on one or several nodes, and lets it requeue itself before the time limit.
#
#   sbatch --nodes 1 --gpus-per-node 1 accelerate_configs/slurm.sbatch scripts/pretrain_clove.py --data ...
#   sbatch --nodes 8 --gpus-per-node 4 --cpus-per-task 32 accelerate_configs/slurm.sbatch scripts/pretrain_clove.py --data ...
#
# It takes only the GPUs that you ask for. Give it 8 cores for each, and it asks for 4 GB for each core.
# Submit it with the Python environment active. ACCELERATE_CONFIG names another config than multi_node.yaml, and
# PROCESSES_PER_NODE another number of processes than one for each GPU.

#SBATCH --job-name=ssl_models
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# TERM and not the customary USR1, which would kill the launcher before the run has saved.
#SBATCH --signal=TERM@180

set -euo pipefail

processes=${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:?ask for GPUs with --gpus-per-node, or set PROCESSES_PER_NODE}}
config=${ACCELERATE_CONFIG:-$(python -m ssl_models multi_node)}
main_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Only the shell on each node knows that node's rank.
srun --kill-on-bad-exit=0 --wait=60 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' bash \
    --config_file "$config" \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes $((SLURM_JOB_NUM_NODES * processes)) \
    --main_process_ip "$main_host" \
    --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    "$@"
