#!/usr/bin/env bash
# Three vLLM servers on CPU and loopback: a P and a D that take token ids, and one that transcribes.
#   vllm-routes.sh up | down
# Ports: BATON_REAL_ROUTES_PORT (18170) is P, +1 is D, +2 and +3 are their side channels, +4 is Whisper.
NAME=vllm-routes
. "$(dirname "${BASH_SOURCE[0]}")/vllm.sh"

PORT=${BATON_REAL_ROUTES_PORT:-18170}
WHISPER=openai/whisper-tiny

install_audio() {
  UV_CACHE_DIR=$ROOT/uv-cache "$ROOT/tools/bin/uv" pip install -q --python "$VENV/bin/python" av scipy soundfile
}

up() {
  free_ports $(seq "$PORT" $((PORT + 4)))
  once tools install_tools
  once distilgpt2 download_model
  MODEL=$WHISPER MODEL_DIR=$ROOT/whisper once whisper download_weights
  once vllm-0.32.0 install_vllm
  once vllm-audio install_audio
  engine prefill "$PORT" --kv-transfer-config "$(nixl kv_producer)" --enable-scale-out
  engine decode $((PORT + 1)) --kv-transfer-config "$(nixl kv_consumer)" --enable-scale-out
  MODEL=$WHISPER MODEL_DIR=$ROOT/whisper engine whisper $((PORT + 4)) --max-model-len 448
  await_engine prefill "$PORT"
  await_engine decode $((PORT + 1))
  await_engine whisper $((PORT + 4))
  publish BATON_TEST_MODEL "$MODEL"
}

main "$@"
