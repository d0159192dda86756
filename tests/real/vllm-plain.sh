#!/usr/bin/env bash
# One vLLM server on CPU and loopback, with nothing beside it to disturb its timing.
#   vllm-plain.sh up | down
# Port: BATON_REAL_VLLM_PORT (18100) plus 60.
NAME=vllm-plain
. "$(dirname "${BASH_SOURCE[0]}")/vllm.sh"

PORT=$((${BATON_REAL_VLLM_PORT:-18100} + 60))

up() {
  free_ports "$PORT"
  once tools install_tools
  once distilgpt2 download_model
  once vllm-0.32.0 install_vllm
  engine plain "$PORT" --chat-template "$HERE/chat_template.jinja"
  await_engine plain "$PORT"
  publish BATON_TEST_MODEL "$MODEL"
}

main "$@"
