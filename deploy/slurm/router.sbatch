#!/usr/bin/env bash
# The router. From this folder: sbatch router.sbatch [FLAG]...
# Other users can reach a compute node, so give it --api-key-file and --admin-token-file.
#SBATCH --job-name=baton-router
#SBATCH --nodes=1
#SBATCH --cpus-per-task=2
#SBATCH --time=8:00:00
#SBATCH --output=%x-%j.log
# Slurm kills soon after the time limit: start draining five minutes before it.
#SBATCH --signal=B:TERM@300
export BATON_LISTEN=${BATON_LISTEN:-0.0.0.0:8800} BATON_ADMIN_LISTEN=${BATON_ADMIN_LISTEN:-0.0.0.0:8801}
export BATON_CONFIG=${BATON_CONFIG:-baton.toml}
exec "${BATON:-baton}" serve "$@"
