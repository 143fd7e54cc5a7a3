#!/usr/bin/env bash
# `dstrain train` as a SLURM job that saves before its time limit and queues itself again:
#
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 \
#     --time 4:00:00 launch/train.sbatch run.yaml --ds_config zero3
#
# Submit it with dstrain on PATH. A task is a rank. The 300 s below must hold a step and a save.
#
#SBATCH --job-name=dstrain
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export SLURM_EXPORT_ENV=ALL # or sbatch's --export would keep these variables from the ranks
export LOCAL_WORLD_SIZE=${SLURM_NTASKS_PER_NODE:-1}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}
if ((${SLURM_GPUS_ON_NODE:-0} > LOCAL_WORLD_SIZE)); then
  echo "error: a node has $SLURM_GPUS_ON_NODE GPUs but $LOCAL_WORLD_SIZE task(s)" >&2
  echo "Submit with --ntasks-per-node $SLURM_GPUS_ON_NODE." >&2
  exit 2
fi

# No launcher stands between SLURM and the ranks, so nothing cuts their save short.
# shellcheck disable=SC2016  # each task fills in its own numbers
srun --ntasks-per-node="$LOCAL_WORLD_SIZE" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  --kill-on-bad-exit=0 bash -c \
  'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec dstrain train "$@"' \
  dstrain "$@" &
ranks=$!

is_out_of_time=false
trap 'is_out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
# On preemption this script gets SIGTERM too. It must outlive the ranks' save, or the job ends.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' TERM
# A trap cuts `wait` short, so only one that returns after srun has ended gives srun's status.
while kill -0 "$ranks" 2> /dev/null; do wait "$ranks"; done
wait "$ranks"
status=$?

# 75: saved. 138: the signal came before the first step or after the last, and ended the ranks.
if $is_out_of_time && ((status == 75 || status == 138)); then
  if ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-100})); then
    echo "Out of time: job $SLURM_JOB_ID goes back into the queue."
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Out of time, and requeued ${SLURM_RESTART_COUNT:-0} times already: submit it again." >&2
  fi
fi
exit "$status"
