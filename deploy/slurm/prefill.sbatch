#!/usr/bin/env bash
# One prefill engine. From this folder: MODEL=Qwen/Qwen3-8B sbatch --gpus=1 prefill.sbatch
#SBATCH --job-name=baton-prefill
#SBATCH --comment="baton port=pending"
#SBATCH --nodes=1
#SBATCH --time=8:00:00
#SBATCH --output=%x-%j.log
exec ./engine.sh prefill
