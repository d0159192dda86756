#!/usr/bin/env bash
# The body of an engine's job: engine.sh ROLE
#   MODEL        what vLLM serves; without it, a simulated engine runs
#   BATON        the binary (baton)
#   ENGINE_HOST  the address to listen on (0.0.0.0)
#   ENGINE_PORT  the port (one derived from the job's id, since jobs may share a node)
set -euo pipefail

role=$1
host=${ENGINE_HOST:-0.0.0.0}
port=${ENGINE_PORT:-$((20000 + SLURM_JOB_ID % 5000 * 2))}

# Baton reads the comment, and sends requests once the engine passes its health probe.
scontrol update JobId="$SLURM_JOB_ID" Comment="baton role=$role port=$port protocol=vllm-nixl"

if [[ -z ${MODEL-} ]]; then
  exec "${BATON:-baton}" sim --role "$role" --protocol vllm-nixl --listen "$host:$port"
fi

if [[ $role == prefill ]]; then kv_role=kv_producer; else kv_role=kv_consumer; fi
export VLLM_NIXL_SIDE_CHANNEL_HOST=$SLURMD_NODENAME VLLM_NIXL_SIDE_CHANNEL_PORT=$((port + 1))
exec vllm serve "$MODEL" --host "$host" --port "$port" \
  --tensor-parallel-size "${SLURM_GPUS_ON_NODE:-1}" \
  --kv-transfer-config "{\"kv_connector\":\"NixlConnector\",\"kv_role\":\"$kv_role\"}"
