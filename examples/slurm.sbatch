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
# Worker 0 saves after the others have exited, so Slurm must not kill it then. sayso ends a failed run itself.
# Without on_interrupt, a large model keeps no copy of its last update to save.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=0 \
    sayso train "$1" checkpoint.on_interrupt=true "${@:2}"
