#!/bin/bash
# One worker for each GPU:  sbatch examples/slurm.sbatch glam model.name=... distributed.shard=true
# Submit it from a folder that all nodes share, with sayso's environment active.
# Where nodes have no internet, download the model first and set HF_HUB_OFFLINE=1.
#SBATCH --job-name=sayso
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
# SIGTERM five minutes before the limit makes the run save. The same submission then resumes it.
#SBATCH --signal=TERM@300
#SBATCH --requeue

export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit sayso train "$@"
