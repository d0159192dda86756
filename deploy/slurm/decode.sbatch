#!/usr/bin/env bash
# One decode engine. From this folder: MODEL=Qwen/Qwen3-8B sbatch --gpus=1 decode.sbatch
#SBATCH --job-name=baton-decode
#SBATCH --comment="baton port=pending"
#SBATCH --nodes=1
#SBATCH --time=8:00:00
#SBATCH --output=%x-%j.log
exec ./engine.sh decode
