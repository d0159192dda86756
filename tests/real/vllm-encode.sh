#!/usr/bin/env bash
# Two vLLM servers with a small vision model, on CPU and loopback: an E, and a hybrid that takes
# its encodings from a shared folder. The connectors that use the network need a GPU.
#   vllm-encode.sh up [VLLM_ARGUMENT]... | down
# Ports: BATON_REAL_ENCODE_PORT (18110) is E, +1 is the hybrid.
NAME=vllm-encode
USAGE='up [VLLM_ARGUMENT]...'
. "$(dirname "${BASH_SOURCE[0]}")/vllm.sh"

PORT=${BATON_REAL_ENCODE_PORT:-18110}
MODEL=HuggingFaceTB/SmolVLM-256M-Instruct
MODEL_DIR=$ROOT/smolvlm

connector() {
  printf '{"ec_connector":"ECExampleConnector","ec_role":"%s",' "$1"
  printf '"ec_connector_extra_config":{"shared_storage_path":"encodings"}}'
}

up() {
  free_ports "$PORT" $((PORT + 1))
  once tools install_tools
  once smolvlm download_weights
  once vllm-0.32.0 install_vllm
  # One tile for each image, or a CPU would take minutes.
  set -- --mm-processor-kwargs '{"size":{"longest_edge":512},"do_image_splitting":false}' \
    --limit-mm-per-prompt '{"image":2}' --skip-mm-profiling "$@"
  engine encode "$PORT" --ec-transfer-config "$(connector ec_producer)" \
    --no-enable-prefix-caching "$@"
  # Only its debug log tells that it loaded an encoding instead of making one.
  VLLM_LOGGING_LEVEL=DEBUG engine hybrid $((PORT + 1)) \
    --ec-transfer-config "$(connector ec_consumer)" "$@"
  await_engine encode "$PORT"
  await_engine hybrid $((PORT + 1))
  publish BATON_TEST_VLLM_HYBRID_LOG "$RUN/hybrid.log"
}

main "$@"
