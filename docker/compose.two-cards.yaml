# A server on each of two cards. To split one model, use compose.split.yaml instead.
#   docker compose -f compose.yaml -f compose.two-cards.yaml up -d
# Each server sees one card: the driver mirrors the memory of a process with two in host RAM.
# The servers exchange nothing, so they need no capability.
services:
  vllm:
    environment:
      ZE_AFFINITY_MASK: ${FIRST_CARD:-0}

  vllm-2:
    extends: { file: compose.yaml, service: vllm }
    # It runs the image that the first service builds.
    build: !reset null
    pull_policy: never
    depends_on: [vllm]
    command: ${SECOND_MODEL:-${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}} ${SECOND_ARGS-${ARGS:-}}
    environment:
      ZE_AFFINITY_MASK: ${SECOND_CARD:-1}
    ports: !override
      - ${BIND_ADDRESS:-127.0.0.1}:${SECOND_PORT:-8001}:8000
