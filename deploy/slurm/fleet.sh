#!/usr/bin/env bash
# Submits the router and its engines, and prints their job ids.
#   fleet.sh PREFILLS DECODES [SBATCH_OPTION_FOR_ENGINES]...
# Without MODEL the engines are simulated. With it: MODEL=Qwen/Qwen3-8B fleet.sh 2 2 --gpus=1
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

if [[ ! ${1-} =~ ^[1-9][0-9]*$ || ! ${2-} =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: ${0##*/} PREFILLS DECODES [SBATCH_OPTION_FOR_ENGINES]..." >&2
  exit 2
fi

submit() {
  local job=$1 id
  shift
  id=$(sbatch --parsable "$@" "$job.sbatch")
  echo "$job ${id%%;*}"
}

submit router
for _ in $(seq "$1"); do submit prefill "${@:3}"; done
for _ in $(seq "$2"); do submit decode "${@:3}"; done
